package view

// This file follows ovl_lookup in fs/overlayfs/namei.c.
//
// A directory merges with the directories of its name in lower layers, down to the
// first that is marked opaque. A whiteout or any other file ends it too.
//
// Renaming a lower directory leaves a redirect on the upper one: the old name, or
// the old path from the root. The layers below are then searched for that instead,
// and may redirect again. A metacopy file has attributes only. Its data is the next
// file of its name, or of its redirect, that is not a metacopy file itself.

import (
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

func (v *View) lookupOverlay(s search) (*File, error) {
	file, err := v.findNext(&s)
	if file == nil || err != nil || file.Kind == layer.Whiteout {
		return nil, err
	}
	if !file.IsDir() {
		if file.Private.Metacopy {
			file.rest = s
		}
		return file, nil
	}
	file.dir = &directory{parts: []part{file.location.asPart(IDOf(&file.Info))}}
	if err := v.continueBelow(file.dir, file.location, IDOf(&file.Info), file.Private, s); err != nil {
		return nil, err
	}
	return file, nil
}

// findNext describes the next inode of the name, or returns nil after the last.
func (v *View) findNext(s *search) (*File, error) {
	for {
		at, listed, ok, err := v.advance(s)
		if !ok {
			return nil, err
		}
		file, err := v.describe(at)
		if file != nil || err != nil {
			return file, err
		}
		deleted, err := v.hasFUSEWhiteout(at)
		if deleted || err != nil {
			return nil, err
		}
		if listed {
			return nil, v.errorAt(at, unix.ENOENT)
		}
	}
}

// continueBelow sets where d goes on beneath its last part, which was found at the
// given location by s and has the given private xattrs.
func (v *View) continueBelow(d *directory, at location, id dirfd.ID, private layer.PrivateXattrs, s search) error {
	opaque, err := v.isFUSEOpaque(at, id)
	switch {
	case err != nil:
		return err
	case opaque || private.Opaque:
		d.rest, d.sealed = search{}, true
		return nil
	case private.Redirect == "":
		d.rest = s
		return nil
	}
	source, err := v.redirect(s, at.dir.layer, private.Redirect)
	if err != nil {
		return err
	}
	// Without its source, the directory would silently lack most of its contents.
	found, err := v.startsWithDirectory(source)
	if err != nil {
		return err
	}
	if !found {
		return fmt.Errorf("%w: %q is a renamed directory, and no lower layer has %s", layer.ErrNeedsLowers, at.path(), private.Redirect)
	}
	d.rest, d.renamed = source, true
	return nil
}

func (v *View) startsWithDirectory(s search) (bool, error) {
	if s.in == nil {
		return false, nil
	}
	file, err := v.findNext(&s)
	return file.IsDir(), err
}

// findNextPart tries one more location for a part of d, which is locked. After an
// error d is as it was, so that the next call fails in the same way.
func (v *View) findNextPart(d *directory) error {
	s := d.rest
	at, _, ok, err := v.advance(&s)
	if err != nil {
		return err
	}
	if !ok {
		d.rest, d.sealed = search{}, s.in.sealed
		return nil
	}
	// To a caller who cannot see those xattrs, an opaque directory would look ordinary.
	if err := v.checkReadable(); err != nil {
		return err
	}
	st, exists, err := v.stat(at)
	if err == nil && !exists {
		exists, err = v.hasFUSEWhiteout(at) // which ends the directory like any file
	}
	switch {
	case err != nil:
		return err
	case !exists:
		d.rest = s
		return nil
	case st.Mode&unix.S_IFMT != unix.S_IFDIR:
		d.rest, d.sealed = search{}, true
		return nil
	}
	private, err := v.readOpaqueAndRedirect(at, &st)
	if err != nil {
		return err
	}
	previous := d.rest
	if err := v.continueBelow(d, at, dirfd.IDOf(&st), private, s); err != nil {
		return err
	}
	if err := v.addPart(d, at.asPart(dirfd.IDOf(&st))); err != nil {
		d.rest = previous
		return err
	}
	return nil
}

// redirect returns the search that takes over from s after a redirect in the given
// layer. Its directory is nil if the redirect leads nowhere.
func (v *View) redirect(s search, from int, redirect string) (search, error) {
	path, absolute := strings.CutPrefix(redirect, "/")
	name := path
	if absolute {
		var parent string
		var err error
		parent, name = layer.Split(path)
		s.next = 0
		s.in, err = v.directoryAt(layerPath{from + 1, parent})
		if err != nil {
			return search{}, err
		}
	}
	if !isComponent(name) {
		return search{}, nil
	}
	s.name = Name{Name: name}
	return s, nil
}

// directoryAt returns the directory that the layers from p's downwards show at its
// path, or nil. It remembers its answers: renames nested in every layer would
// otherwise take exponential time.
func (v *View) directoryAt(p layerPath) (*directory, error) {
	known, ok := v.redirects.Load(p)
	if ok {
		return known.(*directory), nil
	}
	found, size, err := v.descend(v.rootFrom(p.layer), p.path)
	if err != nil {
		return nil, err
	}
	const overhead = 128 // of an entry in the map
	if err := v.Reserve(overhead + len(p.path) + size); err != nil {
		return nil, err
	}
	v.redirects.Store(p, found)
	return found, nil
}

// descend returns the directory at path below dir, or nil, and the memory that it
// takes with its parents.
func (v *View) descend(dir *directory, path string) (_ *directory, size int, _ error) {
	if path == "" {
		return dir, 0, nil
	}
	for name := range strings.SplitSeq(path, "/") {
		file, err := v.lookup(search{in: dir, name: Name{Name: name}})
		if !file.IsDir() {
			return nil, 0, err
		}
		dir = file.dir
		size += file.Footprint()
	}
	return dir, size, nil
}

// findData returns the file that holds a regular file's contents.
func (v *View) findData(file *File) (*File, error) {
	for file.Private.Metacopy {
		source, err := v.findBelowMetacopy(file)
		if err != nil {
			return nil, err
		}
		if source == nil || source.Kind == layer.Whiteout || source.Type != layer.TypeFile || source.Size != file.Size {
			return nil, fmt.Errorf("%w: %q is a metacopy file, and no lower layer has its data", layer.ErrNeedsLowers, file.location.path())
		}
		file = source
	}
	return file, nil
}

func (v *View) findBelowMetacopy(file *File) (source *File, err error) {
	s, redirect := file.rest, file.Private.Redirect
	if file.Identity.Layer >= v.layers {
		return nil, nil // a data-only layer has nothing below it
	}
	if redirect != "" {
		s, err = v.redirect(s, file.Identity.Layer, redirect)
	}
	if err == nil && s.in != nil {
		source, err = v.lookup(s)
	}
	path, absolute := strings.CutPrefix(redirect, "/")
	for i := v.layers; absolute && i < len(v.roots) && source == nil && err == nil; i++ {
		root := &File{dir: &directory{parts: v.roots[i : i+1]}}
		root.Type = layer.TypeDir
		source, err = v.LookupPath(root, path)
	}
	return source, err
}
