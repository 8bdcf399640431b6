// Package layerstore keeps layers in directories, using unionkit's public API and
// nothing else. It is what the moby driver and the podman driver have in common.
//
// A store's directory holds:
//
//	format             how the layers store whiteouts
//	layers/ID/parent   the id of the layer below; the layer exists once this does
//	layers/ID/diff     the layer's files
//	layers/ID/work     overlay's work directory
//	layers/ID/recipe   what Reassemble needs besides diff, if the layer was pulled
//	layers/ID/shifted  a copy of the layers below with other owners; see Shift
//	mnt/ID             where the layer is mounted; mnt is a mount of its own
//
// Layers hold setuid programs and world-writable files, so layers/ID and mnt/ID are
// closed to the host's users.
package layerstore

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

// A Store is a directory of layers. Set its fields, then call Init.
type Store struct {
	Dir    string
	Format whiteout.Format
	FUSE   bool // whether fuse-overlayfs serves the mounts
	Mounts *unionmount.Manager
	// MountName, if set, puts each mount in mnt/ID/MountName, since a mount on mnt/ID
	// hides that directory's mode. Without it, close Dir itself with IDs.Restrict.
	MountName string
	// RootMode is the mode of an empty base layer's root.
	RootMode fs.FileMode
	// ReadOnly returns a stack that shows the given directories, topmost first.
	ReadOnly func(layers []string) unionmount.Stack
	// Flush, if set, makes a mounted layer's directory hold all of its changes.
	Flush func(ctx context.Context, target string) error
}

// IDs map a layer's ids to the host's. The zero value changes none.
type IDs struct{ UIDs, GIDs []whiteout.IDMap }

// Restrict lets only the owner and the containers' root group enter dir.
func (ids IDs) Restrict(dir string) error {
	for _, m := range ids.GIDs {
		if m.ContainerID == 0 {
			return errors.Join(os.Chown(dir, -1, int(m.HostID)), os.Chmod(dir, 0o710))
		}
	}
	return os.Chmod(dir, 0o700)
}

// A Layer is one layer's place in the store.
type Layer struct {
	Parent             string
	Diff, Work, Target string
	Lowers             []string // topmost first

	dir, mountDir string
}

// Stack returns the layer's directory and those below it, topmost first.
func (l Layer) Stack() []string { return append([]string{l.Diff}, l.Lowers...) }

// Init makes the store's directories if they are absent.
func (s *Store) Init() error {
	if err := errors.Join(os.MkdirAll(s.Dir+"/layers", 0o711), os.MkdirAll(s.MountDir(), 0o711)); err != nil {
		return err
	}
	// Nothing in a layer tells its format, and the wrong one shows deleted files.
	// A symlink records it in one step, which a crash cannot cut short.
	if err := os.Symlink(s.Format.String(), s.Dir+"/format"); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	recorded, err := os.Readlink(s.Dir + "/format")
	if err != nil {
		return err
	}
	if recorded != s.Format.String() {
		return fmt.Errorf("%s holds layers in the %s format, but this process needs %s; use another directory", s.Dir, recorded, s.Format)
	}
	return unionmount.IsolateDir(s.MountDir(), unionmount.Private)
}

// MountDir returns the directory that holds every mount of the store.
func (s *Store) MountDir() string { return filepath.Join(s.Dir, "mnt") }

func (s *Store) paths(id string) (Layer, error) {
	if id == "" || id[0] == '.' || strings.Contains(id, "/") {
		return Layer{}, fmt.Errorf("invalid layer id %q", id)
	}
	dir := filepath.Join(s.Dir, "layers", id)
	mountDir := filepath.Join(s.MountDir(), id)
	return Layer{dir: dir, mountDir: mountDir, Diff: dir + "/diff", Work: dir + "/work", Target: filepath.Join(mountDir, s.MountName)}, nil
}

// Load finds a layer and those below it.
func (s *Store) Load(id string) (Layer, error) {
	l, err := s.paths(id)
	if err != nil {
		return Layer{}, err
	}
	parent, err := os.ReadFile(l.dir + "/parent")
	if err != nil {
		return Layer{}, err
	}
	return s.withParent(l, string(parent))
}

func (s *Store) withParent(l Layer, id string) (Layer, error) {
	l.Parent = id
	_, err := os.Lstat(l.dir + "/shifted")
	switch {
	case err == nil:
		l.Lowers = []string{l.dir + "/shifted"}
		return l, nil
	case !errors.Is(err, fs.ErrNotExist):
		return Layer{}, err
	case id == "":
		return l, nil
	}
	parent, err := s.Load(id)
	l.Lowers = parent.Stack()
	return l, err
}

// Exists reports whether the store has a layer.
func (s *Store) Exists(id string) bool {
	l, err := s.paths(id)
	if err == nil {
		_, err = os.Lstat(l.dir + "/parent")
	}
	return err == nil
}

// List returns the ids of all layers, half-made ones included.
func (s *Store) List() ([]string, error) {
	entries, err := os.ReadDir(s.Dir + "/layers")
	var ids []string
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), ".") {
			ids = append(ids, entry.Name())
		}
	}
	return ids, err
}

// Create makes an empty layer. An empty parent makes it a base layer.
func (s *Store) Create(ctx context.Context, id, parent string, ids IDs) error {
	l, err := s.paths(id)
	if err != nil {
		return err
	}
	l, err = s.withParent(l, parent)
	if err != nil {
		return err
	}
	if err := os.Mkdir(l.dir, 0o700); err != nil {
		return err
	}
	err = errors.Join(s.makeEmpty(ctx, l, ids), os.Mkdir(l.Work, 0o700), os.MkdirAll(l.Target, 0o700))
	if err == nil {
		err = errors.Join(ids.Restrict(l.dir), ids.Restrict(l.mountDir))
	}
	if err == nil {
		err = recordParent(l)
	}
	if err != nil {
		return errors.Join(err, s.Remove(ctx, id))
	}
	return nil
}

// recordParent flushes the record before it appears. One that a crash had left
// empty would pass for a base layer's, and a commit would delete the whole image.
func recordParent(l Layer) error {
	file, err := os.OpenFile(l.dir+"/parent.new", os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = file.WriteString(l.Parent)
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), l.dir+"/parent")
}

// makeEmpty applies an empty layer, which gives the root its lower's mode and owner.
func (s *Store) makeEmpty(ctx context.Context, l Layer, ids IDs) error {
	_, err := s.replace(ctx, l, strings.NewReader(""), whiteout.ApplyOptions{UIDMap: ids.UIDs, GIDMap: ids.GIDs})
	if err != nil || len(l.Lowers) > 0 {
		return err
	}
	return os.Chmod(l.Diff, s.RootMode)
}

func (s *Store) replace(ctx context.Context, l Layer, tar io.Reader, opts whiteout.ApplyOptions) (whiteout.ApplyResult, error) {
	if err := whiteout.Remove(ctx, l.Diff); err != nil {
		return whiteout.ApplyResult{}, err
	}
	opts.Format, opts.Lowers, opts.Base = s.Format, l.Lowers, len(l.Lowers) == 0
	return whiteout.Apply(ctx, l.Diff, tar, opts)
}

// loadUnused is Load for a layer that must be empty and unmounted.
func (s *Store) loadUnused(ctx context.Context, id string, ids IDs) (Layer, error) {
	l, err := s.Load(id)
	if err != nil {
		return Layer{}, err
	}
	mounted, err := procmounts.Mounted(l.Target)
	if err != nil {
		return Layer{}, err
	}
	own, err := s.Changes(ctx, id, l.Parent, whiteout.DiffOptions{UIDMap: ids.UIDs, GIDMap: ids.GIDs})
	if err != nil {
		return Layer{}, err
	}
	if mounted || len(own.Changes) > 0 {
		return Layer{}, fmt.Errorf("layer %s must be empty and unmounted", id)
	}
	return l, nil
}

// Pull fills an empty layer from a tar, and keeps the recipe that Files needs.
// After an error the layer is empty again.
func (s *Store) Pull(ctx context.Context, id string, tar io.Reader, opts whiteout.ApplyOptions) (whiteout.ApplyResult, error) {
	ids := IDs{opts.UIDMap, opts.GIDMap}
	l, err := s.loadUnused(ctx, id, ids)
	if err != nil {
		return whiteout.ApplyResult{}, err
	}
	recipe, err := os.OpenFile(l.dir+"/recipe", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return whiteout.ApplyResult{}, err
	}
	opts.Recipe = recipe
	result, err := s.replace(ctx, l, tar, opts)
	if err := errors.Join(err, recipe.Close()); err != nil {
		return whiteout.ApplyResult{}, errors.Join(err, os.Remove(recipe.Name()), s.makeEmpty(ctx, l, ids))
	}
	return result, nil
}

// Shift makes an empty layer show the files below it with the host ids of to, in
// place of those of from. It copies them, for hosts that cannot map a mount's ids.
func (s *Store) Shift(ctx context.Context, id string, from, to IDs) error {
	l, err := s.loadUnused(ctx, id, from)
	if err != nil {
		return err
	}
	current := l.Stack()
	tar := pipe(func(w io.Writer) error {
		_, err := whiteout.Export(ctx, w, current, whiteout.DiffOptions{Format: s.Format, FUSE: s.FUSE, UIDMap: from.UIDs, GIDMap: from.GIDs})
		return err
	})
	defer tar.Close()
	l.Lowers = []string{l.dir + "/shifted"}
	_, err = whiteout.Apply(ctx, l.Lowers[0], tar, whiteout.ApplyOptions{Format: s.Format, Base: true, UIDMap: to.UIDs, GIDMap: to.GIDs})
	if err != nil {
		return err
	}
	return s.makeEmpty(ctx, l, to)
}

// Remove unmounts and deletes a layer. An absent layer is success.
func (s *Store) Remove(ctx context.Context, id string) error {
	l, err := s.paths(id)
	if err != nil {
		return err
	}
	if err := errors.Join(s.Mounts.Cleanup(ctx, l.Target), s.Mounts.Cleanup(ctx, l.dir)); err != nil {
		return err
	}
	for _, dir := range []string{l.Target, l.mountDir} {
		if err := os.Remove(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return whiteout.Remove(ctx, l.dir)
}
