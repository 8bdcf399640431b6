package unpack

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/mountsys"
)

// Remove is the reverse of Build. It renames dir to a hidden name beside it and
// deletes it there. That name follows from dir's, so a later call finds whatever
// a killed one has left. Removals need no lock among themselves: each deletes
// whatever it finds under the hidden name.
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
	for {
		if err := ctx.Err(); err != nil {
			return err
		}
		err := p.discard(ctx)
		// An earlier directory of this name may still be in the way.
		blocked := errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.EEXIST)
		if err != nil && !blocked {
			return err
		}
		if err := p.deleteDiscarded(ctx); err != nil {
			return fmt.Errorf("files remain in %s beside it until the next Remove: %w", p.discarded(), err)
		}
		if !blocked {
			return p.clearStale(ctx)
		}
	}
}

func (p place) discarded() string { return p.partial + "-removed" }

func (p place) deleteDiscarded(ctx context.Context) error {
	// Where the parent is read-only, unlinking an absent name is an error too.
	_, err := dirfd.Inode{FD: p.parent, Name: p.discarded()}.Stat()
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return dirfd.RemoveAll(ctx, p.parent, p.parent, p.discarded())
}

// discard frees p's name, by renaming a directory or unlinking anything else.
func (p place) discard(ctx context.Context) error {
	dir, err := dirfd.Open(p.parent, p.name, unix.O_PATH|unix.O_DIRECTORY, 0)
	switch {
	case errors.Is(err, unix.ENOENT):
		return nil
	case errors.Is(err, unix.ENOTDIR):
		return dirfd.RemoveAll(ctx, p.parent, p.parent, p.name)
	case err != nil:
		return err
	}
	defer unix.Close(dir)
	// The rename would take a mount along, out of its owner's sight.
	mountpoint := FindMountBelow(dir)
	if mountpoint != "" {
		return fmt.Errorf("%s: %w", mountpoint, dirfd.ErrOtherMount)
	}
	// A directory that cannot be opened is not being filled either.
	opened, err := dirfd.OpenDir(dir, ".")
	if err == nil {
		defer unix.Close(opened)
		if errors.Is(unix.Flock(opened, unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK) {
			return layer.ErrInUse
		}
		defer unlock(opened)
	}
	err = unix.Renameat(p.parent, p.name, p.parent, p.discarded())
	if errors.Is(err, unix.ENOENT) { // another Remove was faster
		return nil
	}
	if errors.Is(err, unix.EBUSY) {
		return dirfd.ErrOtherMount
	}
	return os.NewSyscallError("rename", err)
}
