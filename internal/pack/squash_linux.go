package pack

// Squashing asks of each directory that the Layers have: does it show what the Lowers
// have at its path?
//
// If so, they supply the rest, and only the names that the Layers hold are sent: as
// files, or as whiteouts if nothing is visible. If not, the directory was emptied or
// renamed. It then gets a marker and all that it shows. Flattening is the same walk
// from a root that inherits nothing.
//
// A renamed directory can bring up a lower file that has hard links elsewhere. Those
// names must come along, or the one inode would become two. They follow at the end.

import (
	"errors"
	"fmt"
	"slices"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/view"
)

// visitor takes what a walk finds.
type visitor interface {
	// File takes a file, which is valid during the call unless it is a directory. With
	// unchanged, the Lowers show the same already, and the file is there only as a parent
	// of what follows or to keep hard links together. For a directory, layer.ErrSkipDir
	// keeps the walk out of it.
	File(path string, file *view.File, unchanged bool) error
	// Deletion takes a whiteout or an opaque marker.
	Deletion(kind layer.Kind, path string) error
}

// squasher walks a view's Layers as one. It is for one walk.
type squasher struct {
	view    *view.View
	visitor visitor

	moreBelow     bool // there may be lowers that the view lacks
	skipUnchanged bool
	dropsSockets  bool // so that what one has replaced must be deleted

	lowers *view.Finder
	spare  view.File

	// These serve the other names of lower files.
	linked  map[layer.Inode]uint64 // the link counts of those that were sent
	sent    map[string]bool
	dropped map[string]bool // the directories that the visitor has skipped
}

// squash sends what the Layers change.
func (s *squasher) squash() error {
	s.lowers = view.NewFinder(s.view, s.view.Top())
	s.linked, s.sent, s.dropped = map[layer.Inode]uint64{}, map[string]bool{}, map[string]bool{}
	root, err := s.view.RootAsWritten(0)
	if err != nil {
		return err
	}
	if err := s.visit("", root, true); err != nil {
		return err
	}
	if err := s.sendOtherNames(root); err != nil {
		return err
	}
	return s.view.CheckLayers()
}

// flatten sends all that the stack shows.
func (s *squasher) flatten() error {
	root, err := s.view.Root(0)
	if err != nil {
		return err
	}
	if err := s.visit("", root, false); err != nil {
		return err
	}
	return s.view.CheckLayers()
}

// visit sends a file, and what is needed of its contents if it is a directory. Unless
// it is overLowers, the entries sent so far hide whatever the Lowers have at its path.
func (s *squasher) visit(path string, file *view.File, overLowers bool) error {
	unchanged := false
	if overLowers {
		var err error
		unchanged, err = s.isUnchanged(path, file)
		if err != nil || unchanged && !file.IsDir() {
			return layer.EntryError(path, err)
		}
	}
	if err := s.noteLowerNames(path, file); err != nil {
		return err
	}
	entered, err := s.send(path, file, unchanged)
	if !entered {
		return err
	}
	overLowers, err = s.inherits(path, file, overLowers)
	if err != nil {
		return err
	}
	layers := view.AllLayers
	if overLowers {
		layers = s.view.Top()
	}
	err = s.view.List(file, layers, func(names []view.Name) error { return s.visitNames(path, file, names, overLowers) })
	if err != nil {
		return err
	}
	// A file that has moved here from a directory not yet walked would be lost.
	return s.view.CheckUnmodified(file)
}

// send reports whether the file is a directory whose contents are wanted.
func (s *squasher) send(path string, file *view.File, unchanged bool) (entered bool, _ error) {
	err := s.visitor.File(path, file, unchanged)
	if !errors.Is(err, layer.ErrSkipDir) {
		return err == nil && file.IsDir(), layer.EntryError(path, err)
	}
	if s.dropped == nil {
		return false, nil
	}
	s.dropped[path] = true
	return false, s.view.Budget().Remember(path)
}

// inherits reports whether dir shows the contents that the Lowers have at its path. If
// it hides them, it sends a marker.
func (s *squasher) inherits(path string, dir *view.File, overLowers bool) (bool, error) {
	if !overLowers && !s.moreBelow {
		return false, nil
	}
	history, err := s.view.History(dir)
	switch {
	case err != nil:
		return false, err
	case history.Renamed && !history.Emptied && s.moreBelow:
		return false, layer.EntryError(path, fmt.Errorf("%w: the directory was renamed, and may have more files below; "+
			"set Lowers, or use Export for a whole stack", layer.ErrNeedsLowers))
	case !overLowers || !history.Emptied && !history.Renamed:
		return overLowers, nil
	}
	return false, s.sendDeletion(layer.Opaque, path)
}

func (s *squasher) visitNames(path string, dir *view.File, names []view.Name, overLowers bool) (err error) {
	if overLowers {
		names, err = s.sendWhiteouts(path, dir, names)
		if err != nil {
			return err
		}
	}
	for _, name := range names {
		if err := s.visitName(layer.Join(path, name.Name), dir, name, overLowers); err != nil {
			return err
		}
	}
	return nil
}

func (s *squasher) visitName(path string, dir *view.File, name view.Name, overLowers bool) error {
	file, err := s.view.OpenListed(dir, name, &s.spare)
	switch {
	case s.view.HasVanished(err):
		return nil
	case err != nil:
		return err
	case file != nil:
		defer file.Close()
		return s.visit(path, file, overLowers)
	case overLowers: // a whiteout that the listing did not give away
		return s.sendDeletion(layer.Whiteout, path)
	}
	return nil
}

// sendWhiteouts returns the names that are left. It reuses the slice.
func (s *squasher) sendWhiteouts(path string, dir *view.File, names []view.Name) ([]view.Name, error) {
	left := names[:0]
	for _, name := range names {
		if !name.MayBeAbsent() {
			left = append(left, name)
			continue
		}
		file, err := s.view.LookupListed(dir, name)
		if s.view.HasVanished(err) {
			continue
		}
		if err != nil {
			return nil, err
		}
		if file != nil {
			left = append(left, name)
		}
		if file != nil && (file.Type != layer.TypeSocket || !s.dropsSockets) {
			continue
		}
		if err := s.sendDeletion(layer.Whiteout, layer.Join(path, name.Name)); err != nil {
			return nil, err
		}
	}
	return left, nil
}

// sendDeletion sends a whiteout or a marker, unless it is known to hide nothing. If the
// Lowers cannot be asked, keeping it is always right.
func (s *squasher) sendDeletion(kind layer.Kind, path string) error {
	hides, err := s.hidesSomething(kind, path)
	if !hides && !view.IsOutOfReach(err) {
		return err
	}
	return layer.EntryError(layer.TarName(kind, path), s.visitor.Deletion(kind, path))
}

func (s *squasher) hidesSomething(kind layer.Kind, path string) (bool, error) {
	if s.moreBelow {
		return true, nil
	}
	lower, err := s.lowers.Find(path)
	if err != nil || kind == layer.Whiteout {
		return lower != nil, err
	}
	return s.view.HasEntries(lower)
}

// isUnchanged is false for a file with several names on either side: copying one name
// up separates it from the others. The root has a rule of its own.
func (s *squasher) isUnchanged(path string, file *view.File) (bool, error) {
	if !s.skipUnchanged || path == "" || file.IsLinked() || file.Type == layer.TypeSocket {
		return false, nil
	}
	same := false
	lower, err := s.lowers.Find(path)
	if lower != nil && !lower.IsLinked() && s.view.SameMetadata(file, lower) {
		same, err = s.view.SameContents(file, lower)
	}
	if view.IsOutOfReach(err) {
		return false, nil
	}
	return same, err
}

func (s *squasher) noteLowerNames(path string, file *view.File) error {
	if s.linked == nil || !s.view.HasLowerNames(file) || file.Type == layer.TypeSocket {
		return nil
	}
	s.linked[file.Identity], s.sent[path] = file.Links, true
	return s.view.Budget().Remember(path)
}

func (s *squasher) sendOtherNames(root *view.File) error {
	if len(s.linked) == 0 {
		return nil
	}
	links, err := s.view.FindHardLinks(root)
	if err != nil {
		return err
	}
	var paths []string
	for inode, count := range s.linked {
		names, err := links.Of(&layer.Info{Identity: inode, Links: count})
		if err != nil {
			return err
		}
		paths = append(paths, names...)
	}
	slices.Sort(paths)
	stack := view.NewFinder(s.view, 0)
	for _, path := range paths {
		if err := s.sendLate(stack, path); err != nil {
			return err
		}
	}
	return nil
}

// sendLate sends a path after those of its parents that may not have been written.
func (s *squasher) sendLate(stack *view.Finder, path string) error {
	if path == "" || s.sent[path] || s.dropped[path] {
		return nil
	}
	s.sent[path] = true
	if err := s.view.Budget().Remember(path); err != nil {
		return err
	}
	parent, _ := layer.Split(path)
	if err := s.sendLate(stack, parent); err != nil {
		return err
	}
	if s.dropped[parent] {
		s.dropped[path] = true
		return nil
	}
	file, err := stack.Find(path)
	if file == nil {
		return err
	}
	defer file.Close()
	unchanged := file.Identity.Layer >= s.view.Top()
	if file.IsDir() && !unchanged {
		unchanged, err = s.isUnchanged(path, file)
		if !unchanged {
			return err // the walk has sent it
		}
	}
	_, err = s.send(path, file, unchanged)
	return err
}
