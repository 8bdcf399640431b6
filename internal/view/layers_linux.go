package view

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// identity is the directory that a layer's path led to when it was first needed.
type identity struct {
	once  sync.Once
	known atomic.Bool
	id    dirfd.ID
	err   error
}

func (v *View) addLayers(paths []string, lazy bool) error {
	v.paths, v.roots = make([]string, len(paths)), make([]part, len(paths))
	v.identities = make([]identity, len(paths))
	for i, path := range paths {
		if err := v.addLayer(i, path); err != nil {
			return &os.PathError{Op: "open", Path: path, Err: err}
		}
		if lazy {
			continue
		}
		if err := v.reach(i); err != nil {
			return err
		}
		v.roots[i].id = v.identities[i].id
	}
	return nil
}

func (v *View) addLayer(index int, path string) error {
	if path == "" {
		return unix.ENOENT
	}
	if path[0] != '/' && v.workDir == unix.AT_FDCWD {
		workDir, err := dirfd.OpenRoot(".", unix.O_PATH)
		if err != nil {
			return err
		}
		v.workDir = workDir
	}
	// The slash makes the kernel follow a symlink and insist on a directory.
	v.paths[index] = path + "/"
	v.roots[index].layer = index
	return nil
}

// reach must precede any lookup in a layer, since to a lookup a missing layer merely
// lacks every name.
func (v *View) reach(index int) error {
	root := &v.identities[index]
	root.once.Do(func() {
		root.id, root.err = v.identify(index)
		root.known.Store(root.err == nil)
	})
	if root.err != nil {
		path := v.paths[index]
		return &os.PathError{Op: "open", Path: path[:len(path)-1], Err: root.err}
	}
	return nil
}

func (v *View) identify(index int) (dirfd.ID, error) {
	root := v.inodeAt(v.paths[index])
	st, err := root.Stat()
	if err != nil {
		return dirfd.ID{}, errors.Unwrap(err) // the errno, without the name of the call
	}
	if v.guard != nil {
		v.guard.mounts[index], err = dirfd.MountOf(root)
	}
	return dirfd.IDOf(&st), err
}

// CheckLayers returns ErrChanged if a layer that was reached, from top downwards, is no
// longer at its path. A caller must check after its last lookup, before it trusts what
// it did not find.
func (v *View) CheckLayers(top int) error {
	for _, root := range v.roots[top:] {
		before := &v.identities[root.layer]
		if !before.known.Load() {
			continue
		}
		st, err := v.inodeAt(v.paths[root.layer]).Stat()
		switch {
		case errors.Is(err, unix.EACCES): // which lookups report, if it matters
		case err != nil:
			return v.errorAt(location{dir: root}, err)
		case dirfd.IDOf(&st) != before.id:
			return v.errorAt(location{dir: root}, layer.ErrChanged)
		}
	}
	return nil
}
