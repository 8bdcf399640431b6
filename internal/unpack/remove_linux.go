package unpack

// This file makes a layer directory go away at once.
//
// It renames the directory to a hidden name beside it and deletes it there. That name
// follows from the directory's, so a later call finds whatever a killed one has left.
// Deletions under a hidden name need no lock: each deletes whatever it finds.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/internal/record"
)

// maxLayerDepth is how far below a directory that is removed a layer may lie, as the
// upper does in a container's directory.
const maxLayerDepth = 2

// Remove is the reverse of Build.
func Remove(ctx context.Context, dir string) error {
	p, err := openPlace(dir)
	switch {
	case p.name == "":
		return fmt.Errorf("the path must end in the directory's own name: %w", fs.ErrInvalid)
	case mountsys.IsMissing(err):
		return nil
	case err != nil:
		return err
	}
	defer unix.Close(p.parent)
	if err := p.checkUnused(ctx); err != nil {
		return err
	}
	return retryWhileInUse(ctx, lockGrace, func() error {
		if err := p.remove(ctx, maxLayerDepth); err != nil {
			return err
		}
		return p.clearStale(ctx)
	})
}

func (p place) checkUnused(ctx context.Context) error {
	dir, err := dirfd.Open(p.parent, p.name, unix.O_PATH|unix.O_DIRECTORY, 0)
	if mountsys.IsMissing(err) {
		return nil
	}
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	return checkUnused(ctx, dir)
}

// remove deletes what has p's name, and what an earlier removal has left.
func (p place) remove(ctx context.Context, layerDepth int) error {
	for {
		if err := ctx.Err(); err != nil {
			return err
		}
		err := p.discard(ctx, layerDepth)
		// An earlier directory of this name may still be in the way.
		blocked := errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.EEXIST)
		if err != nil && (!blocked || !p.hasDiscarded()) {
			return err
		}
		if err := p.deleteDiscarded(ctx); err != nil || !blocked {
			return err
		}
	}
}

func (p place) hasDiscarded() bool {
	_, err := dirfd.Inode{FD: p.parent, Name: p.discarded()}.Stat()
	return !errors.Is(err, unix.ENOENT)
}

func (p place) deleteDiscarded(ctx context.Context) error {
	if !p.hasDiscarded() { // where the parent is read-only, unlinking an absent name is an error too
		return nil
	}
	if err := dirfd.Destroy(ctx, p.parent, p.discarded()); err != nil {
		return fmt.Errorf("files remain in %s beside it until the next Remove or Sweep: %w", p.discarded(), err)
	}
	return nil
}

// discard frees p's name.
func (p place) discard(ctx context.Context, layerDepth int) error {
	dir, err := lockChild(p.parent, p.name)
	switch {
	case errors.Is(err, unix.ENOENT):
		return nil
	case errors.Is(err, unix.ENOTDIR), errors.Is(err, unix.ELOOP):
		return dirfd.Destroy(ctx, p.parent, p.name)
	case err != nil:
		return err
	}
	defer release(dir)
	return p.discardLocked(ctx, dir, layerDepth)
}

func (p place) discardLocked(ctx context.Context, dir, layerDepth int) error {
	flush, err := newFlusher(ctx, dir, false)
	if err != nil {
		return err
	}
	err = unix.Renameat(p.parent, p.name, p.parent, p.discarded())
	if errors.Is(err, unix.EPERM) {
		dirfd.Unlock(dir)
		err = unix.Renameat(p.parent, p.name, p.parent, p.discarded())
	}
	switch {
	case err == nil && flush.method == bySyncfs: // which may write the deletions before the rename
		return p.flushParent()
	case errors.Is(err, unix.EBUSY):
		return dirfd.ErrOtherMount
	// The new name takes room. XFS renames nothing out of its project, and overlay no
	// directory of a lower layer.
	case errors.Is(err, unix.ENOSPC), errors.Is(err, unix.EDQUOT), errors.Is(err, unix.EXDEV):
		return p.deleteInPlace(ctx, flush, layerDepth)
	}
	return os.NewSyscallError("rename", err)
}

func (p place) flushParent() error {
	parent, err := dirfd.OpenDir(p.parent, ".")
	if err != nil {
		return nil // a directory that cannot be read cannot be flushed, but space can be freed
	}
	defer unix.Close(parent)
	return dirfd.Fsync(parent)
}

// deleteInPlace first marks the flusher's root as unfinished, and likewise the layers
// in it, so that nothing that a kill leaves passes for a layer.
func (p place) deleteInPlace(ctx context.Context, flush *flusher, layerDepth int) error {
	dir := flush.root
	dirfd.Unlock(dir)
	if _, err := (dirfd.Inode{FD: dir}).Grant(0o700); err != nil {
		return err
	}
	// Freeing the space comes first, even where there is no room for the mark.
	record.Spoil(dir)
	_ = flush.orderRoot()
	names, err := dirfd.List(dir)
	if err != nil {
		return err
	}
	for _, name := range names {
		switch {
		case name == record.File:
		case layerDepth > 0:
			err = placeIn(dir, name).remove(ctx, layerDepth-1)
		default:
			err = dirfd.Destroy(ctx, dir, name)
		}
		if err != nil {
			return err
		}
	}
	return dirfd.Destroy(ctx, p.parent, p.name)
}

// Sweep removes from the directory parent what killed calls have left there.
func Sweep(ctx context.Context, parent string) error {
	fd, err := dirfd.OpenRoot(parent, unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	names, err := dirfd.List(fd)
	if err != nil {
		return err
	}
	var failures []error
	for _, name := range names {
		if err := ctx.Err(); err != nil {
			return err
		}
		err := sweepName(ctx, fd, name)
		if err != nil && !errors.Is(err, layer.ErrInUse) {
			failures = append(failures, fmt.Errorf("%s: %w", name, err))
		}
	}
	return errors.Join(failures...)
}

func sweepName(ctx context.Context, parent int, name string) error {
	if strings.HasPrefix(name, partialPrefix) {
		p := place{parent: parent, partial: strings.TrimSuffix(name, discardedSuffix)}
		if name == p.partial {
			return p.clearStale(ctx)
		}
		return p.deleteDiscarded(ctx)
	}
	p := placeIn(parent, name)
	if !isUnfinished(parent, name) {
		return nil
	}
	if err := p.checkUnused(ctx); err != nil {
		return err
	}
	if err := p.deleteDiscarded(ctx); err != nil {
		return err
	}
	dir, err := lockChild(parent, name)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err != nil {
		return err
	}
	if isUnfinished(dir, ".") { // still, now that nobody else can finish it
		err = p.discardLocked(ctx, dir, maxLayerDepth)
	}
	release(dir)
	return errors.Join(err, p.deleteDiscarded(ctx))
}

// isUnfinished is false for a symlink, a mount point and whatever cannot be read.
func isUnfinished(parent int, name string) bool {
	dir, err := dirfd.OpenDirWithin(parent, name)
	if err != nil {
		return false
	}
	defer unix.Close(dir)
	_, err = record.Read(dirfd.Inode{FD: dir})
	return errors.Is(err, record.ErrUnfinished)
}
