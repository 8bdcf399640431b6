package unpack

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// place is where an absent directory is to appear.
type place struct {
	parent        int
	name, partial string
}

func openPlace(dir string) (place, error) {
	// Not Clean, which would misread ".." after a symlink.
	parent, name := filepath.Split(strings.TrimRight(dir, "/"))
	if name == "" || name == "." || name == ".." {
		return place{}, &os.PathError{Op: "open", Path: dir, Err: unix.ENOENT}
	}
	fd, err := dirfd.OpenRoot(cmp.Or(parent, "."), unix.O_PATH)
	sum := sha256.Sum256([]byte(name))
	return place{fd, name, fmt.Sprintf(".unionkit-partial-%x", sum[:12])}, err
}

// lockPartial opens and locks the partial directory. Only the lock's holder may
// remove or rename it, so the name is checked once the lock is held.
func (p place) lockPartial() (int, error) {
	fd, err := dirfd.OpenDir(p.parent, p.partial)
	if errors.Is(err, unix.EACCES) { // its maker died after setting the layer's mode
		_, err = dirfd.Inode{FD: p.parent, Name: p.partial}.Grant(0o700)
		if err == nil {
			fd, err = dirfd.OpenDir(p.parent, p.partial)
		}
	}
	if err != nil {
		return -1, err
	}
	err = lock(fd)
	if err == nil {
		held, heldErr := dirfd.Inode{FD: fd}.Stat()
		named, namedErr := dirfd.Inode{FD: p.parent, Name: p.partial}.Stat()
		if heldErr == nil && namedErr == nil && held.Ino == named.Ino {
			return fd, nil
		}
		unlock(fd)
		err = layer.ErrInUse
	}
	unix.Close(fd)
	return -1, err
}

// clearStale removes what a killed process left.
func (p place) clearStale(ctx context.Context) error {
	fd, err := p.lockPartial()
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	defer unlock(fd)
	return dirfd.RemoveAll(ctx, p.parent, p.parent, p.partial)
}

func (p place) makePartial(ctx context.Context) (int, error) {
	if err := p.clearStale(ctx); err != nil {
		return -1, err
	}
	err := os.NewSyscallError("mkdirat", unix.Mkdirat(p.parent, p.partial, 0o700))
	fd := -1
	if err == nil {
		fd, err = p.lockPartial()
	}
	if errors.Is(err, unix.EEXIST) || errors.Is(err, unix.ENOENT) { // another call came between
		err = fmt.Errorf("%w (%w)", layer.ErrInUse, err)
	}
	return fd, err
}

func (b builder) buildAbsent(dir string) (err error) {
	p, err := openPlace(dir)
	if err != nil {
		return err
	}
	defer unix.Close(p.parent)
	root, err := p.makePartial(b.ctx)
	if err != nil {
		return err
	}
	defer unix.Close(root)
	defer unlock(root)
	renamed := false
	defer func() { // also when a caller's callback panics
		if !renamed {
			err = withCleanup(err, dirfd.RemoveAll(context.WithoutCancel(b.ctx), p.parent, p.parent, p.partial))
		}
	}()
	if err := disinherit(dirfd.Inode{FD: p.parent, Name: p.partial}); err != nil {
		return err
	}
	if err := b.fillAndSync(root, false); err != nil {
		return err
	}
	// This replaces nothing but an empty directory.
	err = unix.Renameat(p.parent, p.partial, p.parent, p.name)
	if errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.EEXIST) {
		return layer.ErrNotEmpty
	}
	if err != nil {
		return os.NewSyscallError("rename", err)
	}
	renamed = true
	if !b.sync {
		return nil
	}
	err = unix.Syncfs(root)
	if err != nil && unix.Renameat(p.parent, p.name, p.parent, p.partial) == nil {
		renamed = false
	}
	return os.NewSyscallError("syncfs", err)
}
