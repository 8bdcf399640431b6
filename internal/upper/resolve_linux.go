package upper

// Overlay can leave part of a change in the lower layers, where a tar cannot refer
// to it. A metacopy file has new attributes and a lower file's data, so it is sent
// with that data. A renamed directory only records its old path, so it is sent as
// an opaque directory with all that the mount showed in it.
//
// That copies lower files, which may have other names outside the renamed directory.
// To keep them one inode, those names are sent too, after everything else.

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/view"
)

// renamedLinks remembers the lower files with several names that have been sent.
type renamedLinks struct {
	inodes    []*layer.Info // in the order sent
	firstName map[layer.Inode]string
	sent      map[string]bool
	dropped   map[string]bool // directories whose contents the sink does not want
	// withheld has the directories that were sent but may not have been written. One
	// that still has not is sent again before a name in it.
	withheld map[string]*layer.Disk
	budget   layer.Budget
}

func (r *renamedLinks) recordWithheld(path string, e *layer.Entry) error {
	const overhead = 384 // an Entry and its place in the map
	if !e.Disk.Withheld {
		return nil
	}
	e.Xattrs = nil // its Disk keeps the Entry alive
	r.withheld[path] = e.Disk
	return r.budget.AddBytes(overhead + len(path))
}

func (r *renamedLinks) isWithheld(path string) bool {
	disk := r.withheld[path]
	return disk != nil && disk.Withheld
}

// recordSent reports whether the path is new.
func (r *renamedLinks) recordSent(path string) (bool, error) {
	const overhead = 512 // an Info and its places in the maps
	if r.sent[path] {
		return false, nil
	}
	r.sent[path] = true
	return true, r.budget.AddBytes(overhead + len(path))
}

func (r *renamedLinks) recordDropped(dir string) error {
	const overhead = 64 // a place in the map
	r.dropped[dir] = true
	return r.budget.AddBytes(overhead + len(dir))
}

// isDropped reports whether path is a dropped directory or lies in one.
func (r *renamedLinks) isDropped(path string) bool {
	for ; path != ""; path, _ = layer.Split(path) {
		if r.dropped[path] {
			return true
		}
	}
	return false
}

func (r *renamedLinks) add(path string, file *view.File) error {
	if r.firstName[file.Identity] == "" {
		r.firstName[file.Identity] = path
		r.inodes = append(r.inodes, &layer.Info{Identity: file.Identity, Links: file.Links})
	}
	_, err := r.recordSent(path)
	return err
}

// findMounted returns what the mount showed at path, or nil. Its view is guarded,
// since the directory may be in use, and is opened late, since few layers need it.
func (s *Source) findMounted(path string) (*view.File, error) {
	if s.mounted == nil {
		s.layers.Guarded = true
		stack, err := view.New(s.ctx, s.layers)
		if err != nil {
			return nil, err
		}
		s.mounted = view.NewFinder(stack, 0)
	}
	return s.mounted.Find(path)
}

// walkResolved sends a metacopy file or a renamed directory.
func (s *Source) walkResolved(path string, listed layer.Inode) error {
	file, err := s.findMounted(path)
	if err != nil {
		return err
	}
	if file == nil || file.Identity != listed { // the view goes by the directory's path
		return errReplaced
	}
	return s.walkMerged(path, file, true)
}

func (s *Source) walkMerged(path string, file *view.File, opaque bool) error {
	if file.Identity.Layer > 0 && file.IsLinked() {
		if err := s.renamed.add(path, file); err != nil {
			return err
		}
	}
	err := s.sendMerged(file.EntryAt(path), file)
	if errors.Is(err, layer.ErrSkipDir) {
		return s.renamed.recordDropped(path)
	}
	if err != nil || !file.IsDir() {
		return err
	}
	if opaque {
		if err := s.sendDeletion(layer.Opaque, path); err != nil {
			return err
		}
	}
	err = s.mounted.View.Each(file, func(name string, child *view.File) error {
		childPath := layer.Join(path, name)
		err := cmp.Or(s.checkPath(childPath), layer.CheckUnreserved(name))
		if err == nil {
			err = s.walkMerged(childPath, child, false)
		}
		return withEntry(childPath, err)
	})
	if err != nil || s.opts.AllowWrites {
		return err
	}
	return s.mounted.View.CheckUnmodified(file) // as walkChildren does
}

func (s *Source) sendMerged(e *layer.Entry, file *view.File) error {
	if file.Type != layer.TypeFile {
		return s.sink.Add(e)
	}
	data, err := s.mounted.View.OpenData(file)
	if s.opts.AllowWrites && errors.Is(err, layer.ErrChanged) {
		return s.sink.Add(e)
	}
	if err != nil {
		return err
	}
	defer unix.Close(data)
	e.Disk.FD = data
	return s.sink.Add(e)
}

// sendOtherNames sends the names that a renamed directory's files have outside it,
// which would otherwise stay with the inode in the lower layer.
func (s *Source) sendOtherNames() error {
	if len(s.renamed.inodes) == 0 {
		return nil
	}
	root, err := s.findMounted("")
	if err != nil {
		return err
	}
	if root.Private.Origin {
		return withEntry(s.renamed.firstName[s.renamed.inodes[0].Identity], errIndexed)
	}
	links, err := s.mounted.View.FindHardLinks(root)
	if err != nil {
		return err
	}
	for _, inode := range s.renamed.inodes {
		paths, err := links.Of(inode)
		if err != nil {
			return err
		}
		for _, path := range paths {
			if err := s.sendUnchanged(path); err != nil {
				return withEntry(path, err)
			}
		}
	}
	return nil
}

// sendUnchanged sends what a lower layer has at path, after its parents.
func (s *Source) sendUnchanged(path string) error {
	again := s.renamed.isWithheld(path)
	isNew, err := s.renamed.recordSent(path)
	if err != nil || !isNew && !again || path == "" {
		return err
	}
	file, err := s.findMounted(path)
	if err != nil || file == nil || file.Identity.Layer == 0 && !again || file.Type == layer.TypeSocket {
		return err
	}
	dir, name := layer.Split(path)
	if err := cmp.Or(s.checkPath(path), layer.CheckUnreserved(name)); err != nil {
		return err
	}
	if err := s.sendUnchanged(dir); err != nil || s.renamed.isDropped(dir) {
		return err
	}
	e := file.EntryAt(path)
	e.Disk.Unchanged = true
	err = s.sendMerged(e, file)
	if errors.Is(err, layer.ErrSkipDir) {
		return s.renamed.recordDropped(path)
	}
	if err != nil {
		return err
	}
	return s.renamed.recordWithheld(path, e)
}

var errIndexed = fmt.Errorf("%w: with index=on, overlay keeps this lower file's changes in its work directory", layer.ErrHiddenLinks)

// checkIndex is for a directory that was mounted with index=on, as the origin xattr
// on its root shows. A lower file enters the index only when one of its names is
// written, renamed or removed. So the directory holds every change, unless it covers
// some names of a file and not others.
func (s *Source) checkIndex() error {
	if len(s.opts.Lowers) == 0 {
		return fmt.Errorf("%w: the directory was mounted with index=on, so checking its hard links %w", layer.ErrHiddenLinks, layer.ErrNeedsLowers)
	}
	root, err := s.lowers.Find("")
	if err != nil {
		return err
	}
	links, err := s.lowers.View.FindHardLinks(root)
	if err != nil {
		return err
	}
	if links.Unread != nil {
		return links.Unread
	}
	// The index goes by inode alone, and layers may share inodes.
	covered := map[layer.Inode]bool{}
	firstShown := map[layer.Inode]string{}
	for identity, paths := range links.Names {
		inode := layer.Inode{Dev: identity.Dev, Ino: identity.Ino}
		for _, path := range paths {
			file, err := s.findMounted(path)
			if err := cmp.Or(s.ctx.Err(), err); err != nil {
				return err
			}
			if file == nil || file.Identity != identity {
				covered[inode] = true
			} else {
				firstShown[inode] = min(path, cmp.Or(firstShown[inode], path))
			}
		}
	}
	maps.DeleteFunc(firstShown, func(inode layer.Inode, _ string) bool { return !covered[inode] })
	if len(firstShown) > 0 {
		return withEntry(slices.Min(slices.Collect(maps.Values(firstShown))), errIndexed)
	}
	return nil
}
