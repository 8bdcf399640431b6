package layerstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

// notLayers are the directories of a store that hold something else.
var notLayers = []string{"l", "staging", "tempdirs"}

// A Store is a directory of layers. Set its fields, then call Open.
type Store struct {
	Dir string
	// Borrowed are the directories of other stores, whose layers this one may build
	// on but never changes. They are mounted in RunDir.
	Borrowed []string
	RunDir   string

	// Format is that of a new store. Open refuses a store with another, unless FUSE
	// says that fuse-overlayfs serves the mounts, which reads them all.
	Format whiteout.Format
	FUSE   bool
	// RootMode is the mode of an empty base layer's root.
	RootMode fs.FileMode
	// NoSync leaves it to the kernel to flush new layers.
	NoSync bool

	// ReadOnly returns a stack that shows the given directories, topmost first.
	ReadOnly func(layers []string) unionmount.Stack
	// Flush, if set, makes a mounted layer's directory hold all of its changes.
	Flush func(ctx context.Context, target string) error
	// Abandoned, if set, reports whether the host has lost track of a layer, which
	// then does not keep those below it from being removed.
	Abandoned func(id string) bool

	mounts *unionmount.Manager
}

// A Layer is one layer's place in the store.
type Layer struct {
	ID, Parent              string
	Dir, Diff, Work, Target string
	Lowers                  []string // topmost first
	// Borrowed says that the layer is another store's, and must not be written.
	Borrowed bool
	// Shifted says that one of Lowers is a copy with other owners.
	Shifted bool

	ancestors []string // ids, the parent's first
}

// Stack returns the layer's directory and those below it, topmost first.
func (l Layer) Stack() []string { return append([]string{l.Diff}, l.Lowers...) }

// Used reports whether dir has been opened as a store, by this release or an earlier one.
func Used(dir string) bool { return exists(dir+"/l") || exists(dir+"/layers") }

// Open makes the store if it is absent, and migrates one of an earlier release. Any
// other store opens on a full disk too.
func (s *Store) Open(ctx context.Context) error {
	// One podman process mounts a layer, and another unmounts it. As in the stock
	// drivers, a process that lingers in the mount does not fail that.
	s.mounts = unionmount.NewManager(unionmount.ManagerOptions{ForgetRemoved: true, Unmount: unionmount.UnmountOptions{Lazy: true}})
	if err := os.MkdirAll(s.Dir+"/l", 0o711); err != nil {
		return err
	}
	if err := s.settleFormat(); err != nil {
		return err
	}
	if err := s.migrate(ctx); err != nil {
		return fmt.Errorf("migrate %s from an earlier release: %w", s.Dir, err)
	}
	return nil
}

// settleFormat is for the layers that do not say what they are, as the stock drivers'
// do not. A symlink stores the name in one step, which a crash cannot cut short.
func (s *Store) settleFormat() error {
	link := s.Dir + "/format"
	if !exists(link) {
		err := os.Symlink(s.Format.String(), link)
		if errors.Is(err, unix.ENOSPC) { // it can wait, since no layer can be added either
			return nil
		}
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	name, err := os.Readlink(link)
	if err != nil {
		return err
	}
	if !s.FUSE && name != s.Format.String() {
		return fmt.Errorf("%s holds layers in the %s format, but this process needs %s; use another directory", s.Dir, name, s.Format)
	}
	s.Format, err = whiteout.ParseFormat(name)
	return err
}

// locate returns the paths of a layer, which need not exist.
func (s *Store) locate(id string) (Layer, error) {
	if id == "" || id[0] == '.' || strings.ContainsAny(id, "/:") || slices.Contains(notLayers, id) || slices.Contains(oldLayout, id) {
		return Layer{}, fmt.Errorf("invalid layer id %q", id)
	}
	dir := s.find(id)
	l := Layer{ID: id, Dir: dir, Diff: dir + "/diff", Work: dir + "/work", Target: dir + "/merged"}
	if dir != filepath.Join(s.Dir, id) {
		l.Borrowed, l.Target = true, filepath.Join(s.RunDir, id, "merged")
	}
	return l, nil
}

// find returns the path of name in the first store that has it, or else in s.
func (s *Store) find(name string) string {
	own := filepath.Join(s.Dir, name)
	if len(s.Borrowed) == 0 || exists(own) {
		return own
	}
	for _, store := range s.Borrowed {
		if path := filepath.Join(store, name); exists(path) {
			return path
		}
	}
	return own
}

// Load finds a layer and those below it. If one is absent, the error is fs.ErrNotExist.
func (s *Store) Load(id string) (Layer, error) {
	l, err := s.locate(id)
	if err != nil {
		return Layer{}, err
	}
	if _, err := readLink(l.Dir); err != nil {
		return Layer{}, err
	}
	ancestors, err := s.readAncestors(l.Dir)
	if err != nil {
		return Layer{}, fmt.Errorf("find the layers below %s: %w", id, err)
	}
	return s.stackOn(l, ancestors)
}

// stackOn fills in what lies below l.
func (s *Store) stackOn(l Layer, ancestors []string) (Layer, error) {
	l.ancestors = ancestors
	if len(ancestors) > 0 {
		l.Parent = ancestors[0]
	}
	var stack []string
	for _, id := range append([]string{l.ID}, ancestors...) {
		dir := s.find(id)
		for _, kind := range []string{"composefs-data", "additionallayer"} {
			if exists(dir + "/" + kind) {
				return Layer{}, fmt.Errorf("layer %s has %s, which only the stock driver reads: %w", id, kind, errors.ErrUnsupported)
			}
		}
		stack = append(stack, dir+"/diff")
		for n := 1; exists(fmt.Sprint(dir, "/diff", n)); n++ {
			stack, l.Shifted = append(stack, fmt.Sprint(dir, "/diff", n)), true
		}
	}
	l.Lowers = stack[1:]
	return l, nil
}

// Exists reports whether the store has a layer.
func (s *Store) Exists(id string) bool {
	l, err := s.locate(id)
	if err == nil {
		_, err = readLink(l.Dir)
	}
	return err == nil
}

// List returns the ids of the store's own layers, half-made ones included, in an
// order in which they can be removed.
func (s *Store) List() ([]string, error) {
	lowers, err := s.lowersByID()
	ids := slices.SortedFunc(maps.Keys(lowers), func(a, b string) int {
		return cmp.Or(len(lowers[b])-len(lowers[a]), strings.Compare(a, b))
	})
	return ids, err
}

// ids is List in no particular order.
func (s *Store) ids() (ids []string, err error) {
	entries, err := os.ReadDir(s.Dir)
	for _, entry := range entries {
		if id := entry.Name(); entry.IsDir() && id[0] != '.' && !slices.Contains(notLayers, id) {
			ids = append(ids, id)
		}
	}
	return ids, err
}

// lowersByID returns the list in the file "lower" of each of the store's own layers.
func (s *Store) lowersByID() (map[string][]string, error) {
	ids, err := s.ids()
	if err != nil {
		return nil, err
	}
	lowers := map[string][]string{}
	for _, id := range ids {
		lowers[id], err = readList(filepath.Join(s.Dir, id, "lower"))
		if err != nil {
			return nil, err
		}
	}
	return lowers, nil
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
