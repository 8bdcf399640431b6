package layerstore

import (
	"context"
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
)

// Get takes a reference to the mount on l.Target, and mounts stack there if there is
// none. As with the stock drivers, a mount that is there already serves whatever
// its options: podman's Check asks for a read-only one of a running container, and
// takes an error for damage.
func (s *Store) Get(ctx context.Context, l Layer, stack unionmount.Stack, writable bool) error {
	lock, err := l.lock(unix.LOCK_EX)
	if err != nil {
		return err
	}
	defer unlock(lock)
	if writable && isReadOnly(l.Target) { // as a killed Check leaves it
		if err := s.mounts.Cleanup(ctx, l.Target); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(l.Target, 0o700); err != nil {
		return err
	}
	return s.mounts.Get(ctx, l.Target, layerStack{stack, l.ID})
}

func isReadOnly(target string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(target, &stat) == nil && stat.Flags&unix.ST_RDONLY != 0
}

// hasTarget is true also of a mount whose fuse-overlayfs has ended, which fails every call.
func (l Layer) hasTarget() bool {
	_, err := os.Lstat(l.Target)
	return !errors.Is(err, fs.ErrNotExist)
}

// A layerStack takes any mount on its layer's target for its own.
type layerStack struct {
	unionmount.Stack
	id string
}

func (s layerStack) Key() string { return s.id }

func (s layerStack) Verify(_ context.Context, target string) error {
	mounted, err := procmounts.Mounted(target)
	if err == nil && !mounted {
		return procmounts.ErrNotMounted
	}
	return err
}

// Put gives up a reference that Get took, in this process or another. A layer that
// is not mounted is success, since podman also counts mounts that have gone.
func (s *Store) Put(ctx context.Context, id string) error {
	l, err := s.locate(id)
	if err != nil {
		return err
	}
	lock, err := l.lock(unix.LOCK_EX)
	if err != nil {
		return err
	}
	defer unlock(lock)
	if !l.hasTarget() {
		return nil
	}
	if err := s.mounts.Put(ctx, l.Target); err != nil && !errors.Is(err, procmounts.ErrNotMounted) {
		return err
	}
	// Deleting the mount point detaches the copies in other mount namespaces, also in
	// private ones. It is busy while this namespace still holds the mount.
	err = os.Remove(l.Target)
	if errors.Is(err, unix.EBUSY) || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// Close unmounts every layer, whoever mounted it.
func (s *Store) Close(ctx context.Context) error {
	// The store's directory may be a filesystem of its own, which has to stay.
	ids, err := s.ids()
	for _, id := range ids {
		l, locateErr := s.locate(id)
		if locateErr == nil && l.hasTarget() {
			err = errors.Join(err, s.unmount(ctx, l))
		}
	}
	return errors.Join(err, s.mounts.Close(ctx))
}

// unmount removes a layer's mount whatever its references, and the mount point.
func (s *Store) unmount(ctx context.Context, l Layer) error {
	if err := s.mounts.Cleanup(ctx, l.Target); err != nil {
		return err
	}
	if err := unix.Rmdir(l.Target); err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ENOTEMPTY) {
		return &fs.PathError{Op: "rmdir", Path: l.Target, Err: err}
	}
	return nil
}
