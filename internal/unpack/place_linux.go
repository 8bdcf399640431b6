package unpack

// This file has the hidden names beside a layer, and the lock that guards a directory.
// Only the holder of that lock may fill, rename or remove the directory.

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

const (
	partialPrefix   = ".unionkit-partial-"
	discardedSuffix = "-removed"
	// lockGrace outlasts a Sweep or Remove, which holds the lock only for a rename.
	lockGrace = 250 * time.Millisecond
)

var errBeingWritten = fmt.Errorf("%w: another call is writing or removing it", layer.ErrInUse)

// place is where a layer directory is, or is to appear.
type place struct {
	parent        int
	name, partial string
}

func placeIn(parent int, name string) place {
	sum := sha256.Sum256([]byte(name))
	return place{parent: parent, name: name, partial: fmt.Sprintf("%s%x", partialPrefix, sum[:12])}
}

func openPlace(dir string) (place, error) {
	// Not Clean, which would misread ".." after a symlink.
	parent, name := filepath.Split(strings.TrimRight(dir, "/"))
	if name == "" || name == "." || name == ".." {
		return place{}, &os.PathError{Op: "open", Path: dir, Err: unix.ENOENT}
	}
	fd, err := dirfd.OpenRoot(cmp.Or(parent, "."), unix.O_PATH)
	return placeIn(fd, name), err
}

func (p place) discarded() string { return p.partial + discardedSuffix }

// lockNamed locks an open directory, if it still has its name. Otherwise it closes it.
func lockNamed(fd int, named dirfd.Inode) error {
	err := unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB)
	if err != nil {
		unix.Close(fd)
		if errors.Is(err, unix.EWOULDBLOCK) {
			return errBeingWritten
		}
		return os.NewSyscallError("flock", err)
	}
	held, heldErr := dirfd.Inode{FD: fd}.Stat()
	found, foundErr := named.Stat()
	if heldErr != nil || foundErr != nil || held.Ino != found.Ino {
		release(fd)
		return errBeingWritten
	}
	return nil
}

// release does not leave the lock to the last close, which a forked child can delay.
func release(dir int) {
	_ = unix.Flock(dir, unix.LOCK_UN)
	unix.Close(dir)
}

// retryWhileInUse repeats try for as long as patience lasts.
func retryWhileInUse(ctx context.Context, patience time.Duration, try func() error) error {
	deadline := time.Now().Add(patience)
	for pause := time.Millisecond; ; pause = min(2*pause, patience/8) {
		err := try()
		if !errors.Is(err, layer.ErrInUse) || time.Now().After(deadline) {
			return err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// lockPath opens and locks a directory that the caller named.
func lockPath(ctx context.Context, dir string) (fd int, err error) {
	err = retryWhileInUse(ctx, lockGrace, func() error {
		fd, err = dirfd.OpenRoot(dir, unix.O_RDONLY)
		if err != nil {
			return err
		}
		return lockNamed(fd, dirfd.Inode{FD: unix.AT_FDCWD, Name: dir + "/"})
	})
	return fd, err
}

// lockChild opens and locks a directory that is ours to change, whatever its mode.
func lockChild(parent int, name string) (int, error) {
	inode := dirfd.Inode{FD: parent, Name: name}
	fd, err := dirfd.OpenDir(parent, name)
	if errors.Is(err, unix.EACCES) {
		_, err = inode.Grant(0o700)
		if err == nil {
			fd, err = dirfd.OpenDir(parent, name)
		}
	}
	if err != nil {
		return -1, err
	}
	return fd, lockNamed(fd, inode)
}

// clearStale removes the partial directory that a killed process left.
func (p place) clearStale(ctx context.Context) error {
	stale := place{parent: p.parent, name: p.partial, partial: p.partial}
	_, err := dirfd.Inode{FD: p.parent, Name: p.partial}.Stat()
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return stale.remove(ctx, 0)
}

func (p place) makePartial(ctx context.Context) (fd int, err error) {
	err = retryWhileInUse(ctx, lockGrace, func() error {
		err := unix.Mkdirat(p.parent, p.partial, 0o700)
		if errors.Is(err, unix.EEXIST) {
			if err := p.clearStale(ctx); err != nil {
				return err
			}
			err = unix.Mkdirat(p.parent, p.partial, 0o700)
		}
		if errors.Is(err, unix.EEXIST) { // another call came between
			return errBeingWritten
		}
		if err != nil {
			return os.NewSyscallError("mkdirat", err)
		}
		fd, err = lockChild(p.parent, p.partial)
		switch {
		case errors.Is(err, unix.ENOENT):
			return errBeingWritten
		case err != nil && !errors.Is(err, layer.ErrInUse):
			_ = unix.Unlinkat(p.parent, p.partial, unix.AT_REMOVEDIR)
		}
		return err
	})
	return fd, err
}

// dropPartial deletes the partial directory through its descriptor, root. That takes no
// more descriptors than filling it did.
func (p place) dropPartial(root int) error {
	if _, err := (dirfd.Inode{FD: root}).Grant(0o700); err != nil {
		return err
	}
	if err := dirfd.Clear(context.Background(), root, root); err != nil {
		return err
	}
	return os.NewSyscallError("rmdir", unix.Unlinkat(p.parent, p.partial, unix.AT_REMOVEDIR))
}

// publish gives the partial directory its name. It replaces nothing but an empty directory.
func (p place) publish() error {
	err := unix.Renameat(p.parent, p.partial, p.parent, p.name)
	if errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.EEXIST) {
		return layer.ErrNotEmpty
	}
	return os.NewSyscallError("rename", err)
}
