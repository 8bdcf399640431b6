package promote

// This file compares what the stack shows with the tree beneath it.

import (
	"cmp"
	"slices"
	"time"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/view"
)

// change is a path at which the stack may differ from the tree.
type change struct {
	path   string
	parent *change // nil for the root
	// shown is what the stack has there, and host what the tree has. One may be nil.
	shown, host *view.File

	// inherits says that the stack shows the tree's own contents in this directory.
	inherits bool
	// moved says that the host may have put another directory at this path or above it.
	moved bool
	// copiedUp says that shown began as a copy of what the tree had at this path.
	copiedUp bool

	needed    bool // the tree must be changed here
	hasNeeded bool // or somewhere below
	givesWay  bool // the host has changed it, and the layers have not
	conflicts []Change
	hostState string // see stateOf
}

// keepsDir reports whether the tree's directory stays, and at most gets other attributes.
func (c *change) keepsDir() bool { return c.shown.IsDir() && c.host.IsDir() }

// planner finds the changes, each before those inside it.
type planner struct {
	stack   *view.View
	begun   time.Time
	changes []*change
	// removed has the host's files that are deleted or replaced.
	removed []*view.File
	// mayRename says that the layers delete or replace something, as any rename does.
	mayRename bool
	origins   *view.Origins // nil until needed
}

// plan returns the changes that are needed, for layers that were begun at the given time.
func plan(stack *view.View, begun time.Time) ([]*change, error) {
	p := &planner{stack: stack, begun: begun}
	shown, err := stack.RootAsWritten(0)
	if err != nil {
		return nil, err
	}
	host, err := stack.Root(stack.Top())
	if err != nil {
		return nil, err
	}
	root := &change{shown: shown, host: host, copiedUp: true}
	if err := p.visitContents(root); err != nil {
		return nil, err
	}
	if err := p.findConflicts(); err != nil {
		return nil, err
	}
	if err := p.keepLinks(root); err != nil {
		return nil, err
	}
	needed := slices.DeleteFunc(p.changes, func(c *change) bool { return !c.needed })
	for _, c := range needed {
		if err := checkPossible(c, host); err != nil {
			return nil, layer.EntryError(c.path, err)
		}
	}
	return needed, stack.CheckLayers()
}

// visitContents looks at the names that can differ in a directory that the stack shows.
func (p *planner) visitContents(dir *change) error {
	history, err := p.stack.History(dir.shown)
	if err != nil {
		return err
	}
	dir.inherits = (dir.parent == nil || dir.parent.inherits) && !history.Emptied && !history.Renamed
	p.mayRename = p.mayRename || history.Emptied
	layers, hostDir := view.AllLayers, dir.host
	if dir.inherits {
		layers, hostDir = p.stack.Top(), nil
	}
	err = p.stack.List(dir.shown, layers, func(shownNames []view.Name) error {
		return p.stack.List(hostDir, view.AllLayers, func(hostNames []view.Name) error {
			hidden := slices.DeleteFunc(hostNames, func(name view.Name) bool { return view.Find(shownNames, name.Name).Listed() })
			for _, name := range hidden {
				if err := p.visitName(dir, view.Name{Name: name.Name}); err != nil {
					return err
				}
			}
			for _, name := range shownNames {
				if err := p.visitName(dir, name); err != nil {
					return err
				}
			}
			return nil
		})
	})
	if err != nil {
		return err
	}
	return p.stack.CheckUnmodified(dir.shown)
}

func (p *planner) visitName(dir *change, name view.Name) (err error) {
	c := &change{path: layer.Join(dir.path, name.Name), parent: dir}
	if err := layer.CheckPath(c.path, p.stack.Budget().Limits); err != nil {
		return err
	}
	c.shown, err = p.stack.LookupListed(dir.shown, name)
	if err != nil {
		return err
	}
	c.host, err = p.stack.Lookup(dir.host, name.Name)
	p.mayRename = p.mayRename || c.shown == nil || c.host != nil && !c.keepsDir() && !c.shown.Private.MarksCopy()
	switch {
	case err != nil || c.shown == nil && c.host == nil:
		return err
	case c.shown != nil && c.shown.Err != nil:
		return c.shown.Err
	}
	c.moved = dir.moved || p.mayHaveMoved(c)
	if err := p.compare(c); err != nil {
		return layer.EntryError(c.path, err)
	}
	if err := p.add(c); err != nil || !c.shown.IsDir() {
		return err
	}
	return p.visitContents(c)
}

func (p *planner) add(c *change) error {
	p.changes = append(p.changes, c)
	const perChange = 512 // with its step in the journal
	return p.stack.Budget().AddBytes(perChange + len(c.path) + c.shown.Footprint() + c.host.Footprint())
}

// compare sets whether a change is needed, and notes what it would destroy.
func (p *planner) compare(c *change) error {
	switch {
	case c.host == nil:
		c.needed = true
		return nil
	case c.keepsDir():
		c.needed = !p.stack.SameAttrs(c.shown, c.host)
		if c.needed && p.hostChanged(c.host, c.moved) {
			c.conflicts = []Change{{Path: c.path, Existed: true, Remains: true}}
		}
		return nil
	}
	same, err := p.isSame(c)
	if err != nil {
		return err
	}
	c.needed = !same
	c.hostState, err = stateOf(p.stack, c.path, c.host, func(path string, file *view.File) error {
		if !c.needed {
			return nil
		}
		if p.hostChanged(file, c.moved) {
			c.conflicts = append(c.conflicts, Change{Path: path, Existed: true, Remains: path == c.path && c.shown != nil})
		}
		p.removed = append(p.removed, file)
		return p.stack.Budget().AddBytes(file.Footprint())
	})
	return err
}

// isSame overlooks the time of a file to which the host has made the same change.
func (p *planner) isSame(c *change) (bool, error) {
	if c.shown == nil || !p.stack.SameAttrs(c.shown, c.host) {
		return false, nil
	}
	bothChanged := !p.begun.IsZero() && p.hostChanged(c.host, c.moved)
	if !bothChanged && !c.shown.ModTime.Equal(c.host.ModTime) {
		return false, nil
	}
	return p.stack.SameContents(c.shown, c.host)
}

// keepLinks writes all the names of a file or none, since they must stay one inode.
func (p *planner) keepLinks(root *change) error {
	names := map[layer.Inode][]*change{}
	var inOrder []layer.Inode
	for _, c := range p.changes {
		if c.shown == nil || !c.shown.IsLinked() || !c.needed && c.givesWay {
			continue
		}
		if names[c.shown.Identity] == nil {
			inOrder = append(inOrder, c.shown.Identity)
		}
		names[c.shown.Identity] = append(names[c.shown.Identity], c)
	}
	var partly []*view.File // of which the tree may have further names
	for _, inode := range inOrder {
		first := names[inode][0]
		if !slices.ContainsFunc(names[inode], func(c *change) bool { return c.needed || c.host.Identity != first.host.Identity }) {
			continue
		}
		for _, c := range names[inode] {
			c.needed = true
		}
		if p.stack.HasLowerNames(first.shown) {
			partly = append(partly, first.shown)
		}
	}
	return p.addOtherNames(root, partly)
}

// addOtherNames is for the tree's own files that a renamed directory takes along. They
// are copied, so their other names must get the copy too.
func (p *planner) addOtherNames(root *change, files []*view.File) error {
	if len(files) == 0 {
		return nil
	}
	links, err := p.stack.FindHardLinks(root.shown)
	if err != nil {
		return err
	}
	seen := map[string]bool{}
	for _, c := range p.changes {
		seen[c.path] = true
	}
	tree := view.NewFinder(p.stack, p.stack.Top())
	for _, file := range files {
		paths, err := links.Of(&file.Info)
		if err != nil {
			return err
		}
		for _, path := range paths {
			if seen[path] {
				continue
			}
			if err := p.addOtherName(tree, path, file); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *planner) addOtherName(tree *view.Finder, path string, file *view.File) (err error) {
	c := &change{path: path, shown: file, needed: true}
	c.host, err = tree.Find(path)
	if err != nil {
		return err
	}
	c.hostState, err = stateOf(p.stack, path, c.host, nil)
	if err != nil {
		return err
	}
	if c.host != nil && file.Identity.Layer < p.stack.Top() && p.hostChanged(c.host, false) {
		c.conflicts = []Change{{Path: path, Existed: true, Remains: true}}
	}
	return p.add(c)
}

// checkPossible refuses what would fail halfway through the journal.
func checkPossible(c *change, root *view.File) error {
	if c.path == stageName {
		return layer.Unrepresentable("the name is the one under which a promotion is prepared")
	}
	if c.parent != nil && c.parent.host.IsDir() && c.parent.host.Identity.Dev != root.Identity.Dev {
		return layer.Unrepresentable("it lies in a subvolume of the tree, into which no file can be renamed")
	}
	if c.shown == nil {
		return nil
	}
	return cmp.Or(c.shown.XattrErr(), c.shown.OwnerErr)
}

func conflictsAmong(changes []*change) (conflicts []Change) {
	for _, c := range changes {
		conflicts = append(conflicts, c.conflicts...)
	}
	return conflicts
}
