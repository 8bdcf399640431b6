package dirfd

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// maxPasses bounds the work on a tree that another process keeps filling. A
// quiet tree takes three passes at most, or a few more on a filesystem that
// skips entries when a directory changes during a listing.
const maxPasses = 32

// RemoveAll removes name from the open directory dir, with all that is below it,
// whatever the depth and the modes. An absent name is not an error.
//
// It removes nothing from another mount than that of root, which is dir or an
// open directory above it. If dir is on another mount, or name is or holds a
// mount point, the error matches EBUSY.
//
// It uses several goroutines and at most 36 descriptors, but needs only three, so
// that it can clean up after a caller who has run out of them.
func RemoveAll(ctx context.Context, root, dir int, name string) error {
	if err := requireSameMount(root, dir); err != nil {
		return &os.PathError{Op: "remove", Path: name, Err: err}
	}
	isDir, err := unlink(dir, name)
	switch {
	case isDir:
		return removeInPasses(ctx, dir, name, false)
	case err == nil || errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENAMETOOLONG):
		return nil
	}
	return &os.PathError{Op: "remove", Path: name, Err: err}
}

// Destroy is RemoveAll that also lifts the immutable and append-only flags and the
// read-only flag of subvolumes, where the caller may.
func Destroy(ctx context.Context, dir int, name string) error {
	err := RemoveAll(ctx, dir, dir, name)
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.EROFS) {
		return removeInPasses(ctx, dir, name, true)
	}
	return err
}

// Clear is RemoveAll for every name in dir.
func Clear(ctx context.Context, root, dir int) error {
	if err := requireSameMount(root, dir); err != nil {
		return err
	}
	return removeInPasses(ctx, dir, "", false)
}

// removeInPasses walks until it finds nothing. The first pass does nearly all the
// work, in parallel, and leaves the directories that its walkers shared.
func removeInPasses(ctx context.Context, dir int, name string, unlock bool) error {
	for pass := range maxPasses {
		r := remover{unlock: unlock}
		w := walk{op: "remove", visitor: &r, fewDescriptors: pass > 0 || unlock}
		err := w.run(ctx, dir, name)
		if !w.fewDescriptors && isOutOfDescriptors(err) {
			continue
		}
		if err != nil || !r.foundAny.Load() {
			return err
		}
	}
	return fmt.Errorf("another process keeps adding files to what is being removed: %w", unix.ENOTEMPTY)
}

// remover is the visitor that deletes.
type remover struct {
	unlock   bool
	foundAny atomic.Bool
}

func (r *remover) found() {
	if !r.foundAny.Load() { // a store would move the cache line between processors
		r.foundAny.Store(true)
	}
}

func (r *remover) file(dir int, name string) (isDir bool, err error) {
	isDir, err = unlink(dir, name)
	if r.unlock && (errors.Is(err, unix.EPERM) || errors.Is(err, unix.EROFS)) {
		isDir, err = unlinkLocked(dir, name, err)
	}
	if err == nil {
		r.found()
	}
	return isDir, err
}

func (r *remover) enter(dir int, name string) (*level, error) {
	r.found()
	sub, _, err := openLevel(dir, name, 0o700)
	// An empty directory can go without being opened.
	if err != nil && unlinkat(dir, name, unix.AT_REMOVEDIR) == nil {
		return nil, nil
	}
	if err == nil && r.unlock {
		Unlock(sub.fd)
	}
	return sub, err
}

func (r *remover) leave(dir int, sub *level) error {
	err := unlinkat(dir, sub.name, unix.AT_REMOVEDIR)
	if errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.EEXIST) || errors.Is(err, unix.ENOENT) {
		return nil // the next pass will see
	}
	return err
}

// unlink removes name unless it is a directory.
func unlink(dir int, name string) (isDir bool, err error) {
	err = unlinkat(dir, name, 0)
	if errors.Is(err, unix.EISDIR) {
		return true, nil
	}
	return false, err
}

// unlinkat relies on every kernel's refusal to remove a mount point.
func unlinkat(dir int, name string, flags int) error {
	err := uninterrupted("unlinkat", func() error { return unix.Unlinkat(dir, name, flags) })
	if errors.Is(err, unix.EBUSY) {
		return ErrOtherMount
	}
	return err
}
