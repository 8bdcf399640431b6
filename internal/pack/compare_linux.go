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
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/view"
)

type comparison struct {
	output
	ids              layer.IDMapping // from those in the new tree to those in the old
	newRoot, oldRoot *view.File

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

// Compare sends what turns the second layer, if there is one, into the first. The
// View's format is Flat. A directory that has not changed is sent too, marked so.
func (s Stack) Compare(ctx context.Context, ids layer.IDMapping, sink layer.Sink) (err error) {
	c := &comparison{
		output: output{s, ctx, sink}, ids: ids,
		verdicts: map[layer.Inode]verdict{}, taken: map[layer.Inode]bool{},
	}
	c.newRoot, err = s.View.Root(0)
	if err != nil {
		return err
	}
	c.oldRoot, err = s.View.Root(1)
	if err != nil {
		return err
	}
	if err := c.add("", c.newRoot, false, func() error { return c.visitDir("", c.newRoot, c.oldRoot) }); err != nil {
		return err
	}
	return s.View.CheckLayers(0)
}

// visit sends a file unless older, which may be nil, is the same.
func (c *comparison) visit(path string, newer, older *view.File) error {
	unchanged, err := c.isUnchanged(newer, older)
	if c.NamesOnly && errors.Is(err, layer.ErrChanged) {
		unchanged, err = false, nil
	}
	if err != nil {
		return layer.EntryError(path, err)
	}
	if unchanged && !newer.IsDir() {
		return nil
	}
	// A socket is left out of the layer, so what it replaced must be deleted.
	if newer.Type == layer.TypeSocket && older != nil {
		if err := c.addDeletion(layer.Whiteout, path); err != nil {
			return err
		}
	}
	return c.add(path, newer, unchanged, func() error { return c.visitDir(path, newer, older) })
}

func (c *comparison) visitDir(path string, newDir, oldDir *view.File) error {
	return c.View.List(newDir, math.MaxInt, func(newNames []view.Name) error {
		return c.View.List(oldDir, math.MaxInt, func(oldNames []view.Name) error {
			for _, name := range oldNames {
				_, kept := find(newNames, name.Name)
				if kept {
					continue
				}
				if err := c.addDeletion(layer.Whiteout, layer.Join(path, name.Name)); err != nil {
					return err
				}
			}
			for _, name := range newNames {
				newer, err := c.View.LookupListed(newDir, name)
				if err != nil {
					return err
				}
				oldName, _ := find(oldNames, name.Name)
				older, err := c.View.LookupListed(oldDir, oldName)
				if err != nil {
					return err
				}
				if err := c.visit(layer.Join(path, name.Name), newer, older); err != nil {
					return err
				}
			}
			return nil
		})
	})
}

func (c *comparison) isUnchanged(newer, older *view.File) (bool, error) {
	if !newer.IsLinked() {
		return c.take(newer, older)
	}
	known, decided := c.verdicts[newer.Identity]
	if decided {
		if known.size != newer.Size || !known.modTime.Equal(newer.ModTime) {
			return false, fmt.Errorf("%w: it differs from another name of the same inode", layer.ErrChanged)
		}
		return known.unchanged, nil
	}
	unchanged, err := c.take(newer, older)
	if err != nil {
		return false, err
	}
	c.verdicts[newer.Identity] = verdict{unchanged, newer.Size, newer.ModTime}
	return unchanged, c.View.Reserve(mapEntrySize)
}

// take reports whether the old inode can serve as the new one, and if so keeps it
// from serving as another.
func (c *comparison) take(newer, older *view.File) (bool, error) {
	if older == nil || c.taken[older.Identity] || !c.sameMetadata(newer, older) {
		return false, nil
	}
	same, err := c.sameNames(newer, older)
	if !same || err != nil {
		return false, err
	}
	same, err = c.sameContents(newer, older)
	if !same || err != nil {
		return false, err
	}
	if !older.IsLinked() {
		return true, nil
	}
	c.taken[older.Identity] = true
	return true, c.View.Reserve(mapEntrySize)
}

// sameMetadata compares all but the contents.
func (c *comparison) sameMetadata(newer, older *view.File) bool {
	entry := newer.Entry
	var err error
	entry.Attrs, err = c.ids.Attrs(entry.Attrs)
	return err == nil && newer.OwnerErr == nil && SameMetadata(&entry, older)
}

// sameNames reports whether each name of the new inode leads to the old one.
func (c *comparison) sameNames(newer, older *view.File) (bool, error) {
	if !newer.IsLinked() {
		return true, nil
	}
	if c.links == nil {
		links, err := c.View.FindHardLinks(c.newRoot)
		if err != nil {
			return false, err
		}
		c.links = links
	}
	// A directory that could not be searched either fails the walk or is dropped
	// by the filter, so the names in it do not matter.
	for _, path := range c.links.Names[newer.Identity] {
		found, err := c.View.LookupPath(c.oldRoot, path)
		if found == nil || found.Identity != older.Identity {
			return false, err
		}
	}
	return true, nil
}

func (c *comparison) sameContents(newer, older *view.File) (bool, error) {
	if newer.Size == 0 {
		return true, nil
	}
	newData, err := c.View.OpenData(newer)
	if err != nil {
		return false, err
	}
	defer unix.Close(newData)
	oldData, err := c.View.OpenData(older)
	if err != nil {
		return false, err
	}
	defer unix.Close(oldData)
	return view.SameContents(c.ctx, newData, oldData, newer.Size)
}
