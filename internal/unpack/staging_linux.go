package unpack

// This file makes a layer directory appear whole or not at all, and go away
// at once.
//
// An absent directory is built beside its place, under a name that is derived from
// its own, and renamed when it is finished. The builder holds a flock on it, so a
// later call can tell what a killed process left, which it clears, from the work of
// a live one. A directory that exists is filled where it is, and emptied again if
// that fails.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/view"
)

// Fill writes into the open directory root, which was either made for it or
// existed before.
type Fill func(root int, existed bool) error

// builder is one call of Build or InPlace.
type builder struct {
	ctx  context.Context
	sync bool
	fill Fill
}

// Build fills dir, which must be absent or empty, and leaves it as it was if that
// fails. An absent one is built beside its place, under a lock, and then renamed.
func Build(ctx context.Context, dir string, sync bool, fill Fill) error {
	b := builder{ctx, sync, fill}
	root, err := dirfd.OpenRoot(dir, unix.O_RDONLY)
	if errors.Is(err, unix.ENOENT) {
		return b.buildAbsent(dir)
	}
	if err != nil {
		return err
	}
	defer unix.Close(root)
	p, err := openPlace(dir)
	if err == nil {
		_ = p.clearStale(ctx) // it is not in this call's way
		unix.Close(p.parent)
	}
	return b.fillEmpty(root)
}

// InPlace fills dir, making it if it is absent. Nothing is undone.
func InPlace(ctx context.Context, dir string, sync bool, fill Fill) error {
	err := os.Mkdir(dir, 0o700)
	existed := errors.Is(err, os.ErrExist)
	if err == nil {
		err = disinherit(dirfd.Inode{FD: unix.AT_FDCWD, Name: dir})
	}
	if err != nil && !existed {
		return err
	}
	root, err := dirfd.OpenRoot(dir, unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer unix.Close(root)
	return builder{ctx, sync, fill}.fillAndSync(root, existed)
}

// disinherit undoes what the umask and the parent did to a new directory.
func disinherit(dir dirfd.Inode) error {
	if _, err := dir.Grant(0o700); err != nil {
		return err
	}
	fd, err := dirfd.OpenDir(dir.FD, dir.Name)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	opened := dirfd.Inode{FD: fd}
	return errors.Join(opened.RemoveXattr(layer.DefaultACL), opened.RemoveXattr(layer.AccessACL), opened.Chmod(0o700))
}

func (b builder) fillAndSync(root int, existed bool) error {
	if err := b.fill(root, existed); err != nil || !b.sync {
		return err
	}
	// One call for the filesystem is far quicker than one for each file.
	return cmp.Or(os.NewSyscallError("syncfs", unix.Syncfs(root)), b.ctx.Err())
}

func lock(dir int) error {
	err := unix.Flock(dir, unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return layer.ErrInUse
	}
	return os.NewSyscallError("flock", err)
}

// unlock does not wait for the last close, which a forked child can delay.
func unlock(dir int) { _ = unix.Flock(dir, unix.LOCK_UN) }

func (b builder) fillEmpty(root int) (err error) {
	if err := lock(root); err != nil {
		return err
	}
	defer unlock(root)
	names, err := dirfd.List(root)
	if err != nil || len(names) > 0 {
		return cmp.Or(err, layer.ErrNotEmpty)
	}
	inode := dirfd.Inode{FD: root}
	before, err := inode.Stat()
	if err != nil {
		return err
	}
	xattrs, err := view.ReadXattrs(inode)
	if err != nil {
		return err
	}
	whole := false
	defer func() { // also when a caller's callback panics
		if !whole {
			err = withCleanup(err, restore(inode, &before, xattrs))
		}
	}()
	err = b.fillAndSync(root, true)
	whole = err == nil
	return err
}

// restore undoes a failed fill. It goes on when the context has ended.
func restore(root dirfd.Inode, before *unix.Stat_t, xattrs []layer.Xattr) error {
	_, err := root.Grant(0o700)
	errs := []error{err, dirfd.Clear(context.Background(), root.FD, root.FD)}
	xattrsNow, err := view.ReadXattrs(root)
	if err != nil || !slices.Equal(xattrsNow, xattrs) {
		errs = append(errs, view.ClearXattrs(root))
		for _, x := range xattrs {
			errs = append(errs, root.SetXattr(x.Name, x.Value))
		}
	}
	now, err := root.Stat()
	if now.Uid != before.Uid || now.Gid != before.Gid {
		errs = append(errs, root.Chown(before.Uid, before.Gid))
	}
	if now.Mode != before.Mode {
		errs = append(errs, root.Chmod(before.Mode&0o7777))
	}
	_ = root.SetTimes(time.Unix(before.Atim.Unix()), time.Unix(before.Mtim.Unix())) // only its owner may
	return errors.Join(append(errs, err)...)
}

func withCleanup(err, cleanup error) error {
	if cleanup == nil {
		return err
	}
	return errors.Join(err, fmt.Errorf("cleaning up: %w", cleanup))
}
