package pack

// Comparing walks two whole trees side by side. A file is left out only if the old
// tree has the same attributes and the same bytes at its path. Sizes and times
// prove nothing: tars round times to seconds, the kernel's clock ticks every few
// milliseconds, and any process can set them.
//
// Hard links are decided for an inode, not for a name. A new inode is left out
// only if all its names lead to one old inode, which no other new inode has taken.
// Otherwise all its names are sent. That covers a new name, links that were joined
// (two old inodes) and links that were split (the second finds the old one taken).

import (
	"errors"
	"fmt"
	"time"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/view"
)

type comparison struct {
	view         *view.View
	visitor      visitor
	dropsSockets bool
	newRoot      *view.File
	oldTree      *view.Finder

	links    *view.HardLinks         // of the new tree; nil until needed
	verdicts map[layer.Inode]verdict // on new inodes with several names
	taken    map[layer.Inode]bool    // old inodes with several names
}

// verdict is what was decided at an inode's first name.
type verdict struct {
	unchanged bool
	size      int64
	modTime   time.Time
}

// compare sends what turns the second tree of a Flat view into the first. A directory
// that has not changed is sent too, marked so.
func (c *comparison) compare() (err error) {
	c.oldTree, c.verdicts, c.taken = view.NewFinder(c.view, 1), map[layer.Inode]verdict{}, map[layer.Inode]bool{}
	c.newRoot, err = c.view.Root(0)
	if err != nil {
		return err
	}
	oldRoot, err := c.oldTree.Find("")
	if err != nil {
		return err
	}
	if err := c.send("", c.newRoot, oldRoot, false); err != nil {
		return err
	}
	return c.view.CheckLayers()
}

// visit sends a file unless older is the same. Either may be nil.
func (c *comparison) visit(path string, newer, older *view.File) error {
	isGone := newer == nil || newer.Type == layer.TypeSocket && c.dropsSockets
	unchanged := false
	if newer != nil {
		var err error
		unchanged, err = c.isUnchanged(path, newer, older)
		if err != nil || unchanged && !newer.IsDir() {
			return layer.EntryError(path, err)
		}
	}
	if isGone && older != nil {
		if err := c.sendWhiteout(path); err != nil {
			return err
		}
	}
	if newer == nil { // it has vanished from a live tree
		return nil
	}
	defer newer.Close()
	return c.send(path, newer, older, unchanged)
}

func (c *comparison) sendWhiteout(path string) error {
	return layer.EntryError(path, c.visitor.Deletion(layer.Whiteout, path))
}

func (c *comparison) send(path string, newer, older *view.File, unchanged bool) error {
	err := c.visitor.File(path, newer, unchanged)
	if errors.Is(err, layer.ErrSkipDir) {
		return nil
	}
	if err != nil || !newer.IsDir() {
		return layer.EntryError(path, err)
	}
	err = c.view.List(newer, view.AllLayers, func(newNames []view.Name) error {
		return c.view.List(older, view.AllLayers, func(oldNames []view.Name) error {
			return c.visitNames(path, newer, older, newNames, oldNames)
		})
	})
	if err != nil {
		return err
	}
	return c.view.CheckUnmodified(newer)
}

func (c *comparison) visitNames(path string, newDir, oldDir *view.File, newNames, oldNames []view.Name) error {
	for _, name := range oldNames {
		if view.Find(newNames, name.Name).Listed() {
			continue
		}
		if err := c.sendWhiteout(layer.Join(path, name.Name)); err != nil {
			return err
		}
	}
	for _, name := range newNames {
		newer, err := c.view.LookupListed(newDir, name)
		if err != nil && !c.view.HasVanished(err) {
			return err
		}
		var older *view.File
		oldName := view.Find(oldNames, name.Name)
		if oldName.Listed() {
			older, err = c.view.LookupListed(oldDir, oldName)
			if err != nil && !c.view.HasVanished(err) {
				return err
			}
		}
		if err := c.visit(layer.Join(path, name.Name), newer, older); err != nil {
			return err
		}
	}
	return nil
}

func (c *comparison) isUnchanged(path string, newer, older *view.File) (bool, error) {
	if !newer.IsLinked() {
		return c.take(path, newer, older)
	}
	known, decided := c.verdicts[newer.Identity]
	if decided {
		isSameVersion := known.size == newer.Size && known.modTime.Equal(newer.ModTime)
		if known.unchanged && !isSameVersion {
			return false, fmt.Errorf("%w: it differs from another name of the same inode", layer.ErrChanged)
		}
		return known.unchanged, nil
	}
	unchanged, err := c.take(path, newer, older)
	if err != nil {
		return false, err
	}
	c.verdicts[newer.Identity] = verdict{unchanged, newer.Size, newer.ModTime}
	return unchanged, c.view.Budget().Remember("")
}

// take reports whether the old inode can serve as the new one, and if so keeps it
// from serving as another.
func (c *comparison) take(path string, newer, older *view.File) (bool, error) {
	if older == nil || c.taken[older.Identity] || !c.view.SameMetadata(newer, older) {
		return false, nil
	}
	same, err := c.sameNames(path, newer, older)
	if same && err == nil {
		same, err = c.view.SameContents(newer, older)
	}
	if view.IsOutOfReach(err) {
		return false, nil
	}
	if !same || err != nil || !older.IsLinked() {
		return same, err
	}
	c.taken[older.Identity] = true
	return true, c.view.Budget().Remember("")
}

// sameNames reports whether the new inode's other names lead to the old one too.
func (c *comparison) sameNames(path string, newer, older *view.File) (bool, error) {
	if !newer.IsLinked() {
		return true, nil
	}
	if c.links == nil {
		links, err := c.view.FindHardLinks(c.newRoot)
		if err != nil {
			return false, err
		}
		c.links = links
	}
	// A directory that could not be searched either fails the walk or is dropped
	// by the filter, so the names in it do not matter.
	for _, other := range c.links.Names[newer.Identity] {
		if other == path {
			continue
		}
		found, err := c.oldTree.Find(other)
		if found == nil || found.Identity != older.Identity {
			return false, err
		}
	}
	return true, nil
}
