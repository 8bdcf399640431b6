package layerstore

// Earlier releases kept a layer in layers/ID, with the id of the one below in the file
// "parent" and any copy with other owners in "shifted", and mounted it under mnt.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

var oldLayout = []string{"layers", "mnt"}

// migrate moves each such layer to its place by a rename. After a kill, the next
// call goes on from there.
func (s *Store) migrate(ctx context.Context) error {
	layers, mounts := s.Dir+"/layers", s.Dir+"/mnt"
	if !exists(layers) {
		return nil
	}
	lock, err := s.lockStore()
	if err != nil {
		return err
	}
	defer unlock(lock)
	if err := removeOldMounts(ctx, mounts); err != nil {
		return err
	}
	entries, err := os.ReadDir(layers)
	if err != nil && !errors.Is(err, fs.ErrNotExist) { // another process came first
		return err
	}
	for _, entry := range entries {
		if err := s.migrateLayer(entry.Name()); err != nil {
			return err
		}
	}
	return whiteout.Remove(ctx, layers) // with the layers that were never finished
}

func removeOldMounts(ctx context.Context, dir string) error {
	if !exists(dir) {
		return nil
	}
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return err
	}
	mounts, err := procmounts.Under(dir)
	if err != nil {
		return err
	}
	for _, mount := range mounts {
		if mount.Mountpoint != dir {
			return fmt.Errorf("%s is mounted; stop its container with the earlier release first: %w", mount.Mountpoint, whiteout.ErrInUse)
		}
	}
	if err := unionmount.Unmount(ctx, dir, unionmount.UnmountOptions{}); err != nil {
		return err
	}
	return whiteout.Remove(ctx, dir)
}

// migrateLayer moves a layer after those below it.
func (s *Store) migrateLayer(id string) error {
	old := filepath.Join(s.Dir, "layers", id)
	parentID, err := os.ReadFile(old + "/parent")
	if errors.Is(err, fs.ErrNotExist) || id[0] == '.' { // moved already, half made or half removed
		return nil
	}
	if err != nil {
		return err
	}
	if err := os.Rename(old+"/shifted", old+"/diff1"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	var parent Layer
	if len(parentID) > 0 {
		if err := s.migrateLayer(string(parentID)); err != nil {
			return err
		}
		parent, err = s.Load(string(parentID))
	}
	// A copy needs nothing below it. Any other layer whose parent is lost keeps its
	// files, and without links cannot be mounted, as before.
	lost := errors.Is(err, fs.ErrNotExist)
	if err == nil || lost && exists(old+"/diff1") {
		err = s.writeLinks(old, id, parent)
	} else if lost {
		err = nil
	}
	if err != nil {
		return err
	}
	if err := os.Rename(old, filepath.Join(s.Dir, id)); err != nil {
		return err
	}
	return s.sync(s.Dir)
}
