package layerstore

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/whiteout"
)

// Remove unmounts and deletes a layer. An absent layer is success. One that another
// lies on is whiteout.ErrInUse.
func (s *Store) Remove(ctx context.Context, id string) error {
	return s.remove(ctx, id, s.Abandoned, func(dir string) error { return whiteout.Remove(ctx, dir) })
}

// Discard is Remove for a host that has made sure that it needs no layer above this
// one, so that only a mounted one is an obstacle. It leaves the slow part, deleting
// the files, to finish, which must be called even after an error.
func (s *Store) Discard(ctx context.Context, id string) (finish func() error, err error) {
	finish = func() error { return nil }
	err = s.remove(ctx, id, func(string) bool { return true }, func(dir string) error {
		temp, err := s.NewTemp()
		if err == nil {
			finish = func() error { return removeOrLeave(ctx, temp) }
			err = os.Rename(dir, temp.Dir+"/layer")
		}
		if err != nil { // as on a full disk
			return whiteout.Remove(ctx, dir)
		}
		return nil
	})
	return finish, err
}

// removeOrLeave leaves to a later Sweep what a detached fuse-overlayfs is still serving.
func removeOrLeave(ctx context.Context, temp *Temp) error {
	if err := temp.Remove(ctx); !errors.Is(err, whiteout.ErrInUse) {
		return err
	}
	return nil
}

func (s *Store) remove(ctx context.Context, id string, abandoned func(id string) bool, dispose func(dir string) error) error {
	l, err := s.locate(id)
	if err != nil {
		return err
	}
	if l.Borrowed {
		return fmt.Errorf("layer %s belongs to a read-only store", id)
	}
	lock, err := l.lock(unix.LOCK_EX)
	if errors.Is(err, fs.ErrNotExist) { // a half-made layer, or half of a removal
		return whiteout.Remove(ctx, l.Dir)
	}
	if err != nil {
		return err
	}
	defer unlock(lock)
	link, err := readLink(l.Dir)
	if err != nil {
		return whiteout.Remove(ctx, l.Dir)
	}
	if err := s.checkNothingAbove(id, "l/"+link, abandoned); err != nil {
		return err
	}
	if err := s.unmount(ctx, l); err != nil {
		return err
	}
	if err := dispose(l.Dir); err != nil {
		return err
	}
	if err := os.Remove(filepath.Join(s.Dir, "l", filepath.Base(link))); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func (s *Store) checkNothingAbove(id, link string, abandoned func(id string) bool) error {
	lowers, err := s.lowersByID()
	if err != nil {
		return err
	}
	for above, links := range lowers {
		if !slices.Contains(links, link) {
			continue
		}
		mounted, err := Layer{Target: filepath.Join(s.Dir, above, "merged")}.Mounted()
		if err != nil {
			return err
		}
		if mounted || s.Exists(above) && (abandoned == nil || !abandoned(above)) {
			return fmt.Errorf("layer %s lies on %s: %w", above, id, whiteout.ErrInUse)
		}
	}
	return nil
}
