package pack

// Squashing divides a stack into the top layers and the lowers, and asks of each
// directory that the top layers have: does the stack show there the same lower
// directories as the lowers do by themselves?
//
// If so, the lowers supply the rest, and only the names that the top layers hold
// are sent: as files, or as whiteouts if nothing is visible. If not, the directory
// is opaque or was renamed. It then gets a marker and all that it shows.
//
// A renamed directory can thus bring up a lower file that has hard links elsewhere.
// Those names must come along, or the one inode would become two. A first pass
// finds them, so that the second can send them in their place.

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/view"
)

// squasher is one pass over the top layers.
type squasher struct {
	view      *view.View
	top       int // how many layers are squashed
	hasLowers bool
	// add and addDeletion are those of an output.
	add         func(path string, file *view.File, unchanged bool, addContents func() error) error
	addDeletion func(kind layer.Kind, path string) error
	// alsoVisit has, by directory, the names that lead to hard links in the lowers.
	alsoVisit map[string][]string
}

// below is what lies under a path once the entries sent so far have been applied.
type below struct {
	file    *view.File // may be nil
	unknown bool       // there may be lowers that the caller has not given
}

// Squash sends the topmost so many layers as one. If the stack has no others, it
// keeps every whiteout and marker that could hide something.
func (s Stack) Squash(ctx context.Context, top int, sink layer.Sink) error {
	root, err := s.View.Root(0)
	if err != nil {
		return err
	}
	lowerRoot, err := s.View.Root(top)
	if err != nil {
		return err
	}
	out := &output{s, ctx, sink}
	pass := &squasher{view: s.View, top: top, hasLowers: lowerRoot != nil, add: out.add, addDeletion: out.addDeletion}
	if pass.hasLowers {
		pass.alsoVisit, err = s.findLinkedNames(top, root, lowerRoot)
		if err != nil {
			return err
		}
	}
	if err := pass.visit("", root, below{file: lowerRoot, unknown: !pass.hasLowers}); err != nil {
		return err
	}
	return s.View.CheckLayers(0)
}

// findLinkedNames is the first pass. It returns the second's alsoVisit.
func (s Stack) findLinkedNames(top int, root, lowerRoot *view.File) (map[string][]string, error) {
	linkCounts := map[layer.Inode]uint64{}
	pass := &squasher{view: s.View, top: top, hasLowers: true, addDeletion: func(layer.Kind, string) error { return nil }}
	pass.add = func(path string, file *view.File, _ bool, addContents func() error) error {
		if err := layer.CheckPath(path, s.Limits); err != nil {
			return layer.EntryError(path, err)
		}
		if file.IsDir() {
			err := addContents()
			if errors.Is(err, dirfd.ErrOtherMount) {
				return nil // the second pass reports it, unless the filter drops the directory
			}
			return err
		}
		if file.IsLinked() && file.Identity.Layer >= top && linkCounts[file.Identity] == 0 {
			linkCounts[file.Identity] = file.Links
			return s.View.Reserve(mapEntrySize)
		}
		return nil
	}
	if err := pass.visit("", root, below{file: lowerRoot}); err != nil || len(linkCounts) == 0 {
		return nil, err
	}
	links, err := s.View.FindHardLinks(root)
	if err != nil {
		return nil, err
	}
	byDir, seen := map[string][]string{}, map[string]bool{}
	for inode, count := range linkCounts {
		paths, err := links.Of(&layer.Info{Identity: inode, Links: count})
		if err != nil {
			return nil, err
		}
		for _, path := range paths {
			for path != "" && !seen[path] {
				if err := s.View.Reserve(2 * mapEntrySize); err != nil {
					return nil, err
				}
				seen[path] = true
				dir, name := layer.Split(path)
				byDir[dir] = append(byDir[dir], name)
				path = dir
			}
		}
	}
	return byDir, nil
}

// visit sends a file, and what is needed of its contents if it is a directory.
func (s *squasher) visit(path string, file *view.File, under below) error {
	unchanged := under.file != nil && under.file.Identity == file.Identity
	return s.add(path, file, unchanged, func() error { return s.visitContents(path, file, under) })
}

func (s *squasher) visitContents(path string, file *view.File, under below) error {
	inherits, err := s.inherits(path, file, under)
	if err != nil {
		return err
	}
	if inherits {
		return s.view.List(file, s.top, func(names []view.Name) error {
			if err := s.addWhiteouts(path, file, names, under); err != nil {
				return err
			}
			return s.visitNames(path, file, withNames(names, s.alsoVisit[path]), under)
		})
	}
	hides, err := s.view.HasEntries(under.file)
	if err == nil && (hides || under.unknown) {
		err = s.addDeletion(layer.Opaque, path)
	}
	if err != nil {
		return err
	}
	return s.view.List(file, math.MaxInt, func(names []view.Name) error {
		return s.visitNames(path, file, names, below{})
	})
}

// inherits reports whether dir shows the contents of the directory under it.
func (s *squasher) inherits(path string, dir *view.File, under below) (bool, error) {
	shown, err := s.view.Backdrop(dir, s.top)
	if err != nil {
		return false, err
	}
	if shown.Renamed && !shown.Sealed && !s.hasLowers {
		return false, layer.EntryError(path, fmt.Errorf("%w: the directory was renamed, and may have more files below; "+
			"set Lowers, or use Export for a whole stack", layer.ErrNeedsLowers))
	}
	if under.unknown {
		return !shown.Sealed, nil
	}
	lower, err := s.view.Backdrop(under.file, s.top)
	return shown.Equal(lower), err
}

func (s *squasher) addWhiteouts(path string, dir *view.File, names []view.Name, under below) error {
	if !under.unknown && !under.file.IsDir() {
		return nil
	}
	for _, name := range names {
		file, err := s.view.LookupListed(dir, name)
		if err != nil {
			return err
		}
		// A socket is left out of the layer, so what it replaced must be deleted.
		if file != nil && file.Type != layer.TypeSocket {
			continue
		}
		lower, err := s.view.Lookup(under.file, name.Name)
		if err == nil && (lower != nil || under.unknown) {
			err = s.addDeletion(layer.Whiteout, layer.Join(path, name.Name))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *squasher) visitNames(path string, dir *view.File, names []view.Name, under below) error {
	for _, name := range names {
		file, err := s.view.LookupListed(dir, name)
		if err != nil {
			return err
		}
		if file == nil {
			continue
		}
		underFile := below{unknown: under.unknown}
		if file.IsDir() || file.Identity.Layer >= s.top {
			underFile.file, err = s.view.Lookup(under.file, name.Name)
			if err != nil {
				return err
			}
		}
		if err := s.visit(layer.Join(path, name.Name), file, underFile); err != nil {
			return err
		}
	}
	return nil
}

// withNames adds names to a sorted listing.
func withNames(listing []view.Name, names []string) []view.Name {
	if len(names) == 0 {
		return listing
	}
	all := slices.Clone(listing)
	for _, name := range names {
		_, listed := find(listing, name)
		if !listed {
			all = append(all, view.Name{Name: name})
		}
	}
	slices.SortFunc(all, func(a, b view.Name) int { return strings.Compare(a.Name, b.Name) })
	return all
}

// find looks for a name in a sorted listing.
func find(listing []view.Name, name string) (view.Name, bool) {
	index, found := slices.BinarySearchFunc(listing, name, func(n view.Name, name string) int { return strings.Compare(n.Name, name) })
	if !found {
		return view.Name{}, false
	}
	return listing[index], true
}
