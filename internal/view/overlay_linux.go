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
//
// fuse-overlayfs merges in the same way, and in every layer it also obeys whiteouts
// and markers that are .wh. files, as aufs stores them.

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/layer"
)

func (v *View) lookupOverlay(s search) (*File, error) {
	file, err := v.findNext(&s)
	if file == nil || err != nil || file.Kind == layer.Whiteout {
		return nil, err
	}
	if file.IsDir() {
		return file, v.startDirectory(file, file.asPart(), s)
	}
	if file.Private.Metacopy {
		file.rest = s
	}
	return file, nil
}

func (f *File) asPart() part { return f.location.asPart(idOf(&f.Info)) }

// startDirectory makes a merged directory of its topmost part, which s has just found.
func (v *View) startDirectory(dir *File, topmost part, s search) error {
	dir.dir = newDirectory([]part{topmost})
	if err := v.guessFUSE(dir); err != nil {
		return err
	}
	return v.continueBelow(dir.dir, dir, s)
}

// findNext describes the next inode of the name, or returns nil after the last.
func (v *View) findNext(s *search) (*File, error) {
	for {
		at, listed, ok, err := v.advance(s, AllLayers)
		if !ok {
			return nil, err
		}
		file, deleted, err := v.probe(at)
		if file != nil || deleted || err != nil {
			return file, err
		}
		if listed {
			return nil, v.errorAt(at, unix.ENOENT)
		}
	}
}

// probe describes what one layer has of a name, or says that a .wh. file deletes it.
func (v *View) probe(at location) (file *File, deleted bool, err error) {
	if v.hasWhiteoutFiles(at.dir.layer) && layer.IsReserved(at.name) {
		return nil, false, nil
	}
	file, err = v.describe(at)
	if file != nil || err != nil {
		return file, false, err
	}
	deleted, err = v.hasWhiteoutFile(at)
	return nil, deleted, err
}

// continueBelow sets where d goes on beneath its last part, which s has just found.
func (v *View) continueBelow(d *directory, last *File, s search) error {
	opaque, err := v.isOpaque(last)
	switch {
	case err != nil:
		return err
	case opaque:
		d.rest, d.sealedBy = search{}, last.Identity.Layer
		return nil
	case last.Private.Redirect == "":
		d.rest = s
		return nil
	}
	source, err := v.redirect(s, last.Identity.Layer, last.Private.Redirect)
	if err != nil {
		return err
	}
	// Without its source, the directory would silently lack most of its contents.
	found, err := v.startsWithDirectory(source)
	if err != nil {
		return err
	}
	if !found {
		return fmt.Errorf("%w: %q is a renamed directory, and no lower layer has %s", layer.ErrNeedsLowers, last.location.path(), last.Private.Redirect)
	}
	d.rest, d.renamedBy = source, min(d.renamedBy, last.Identity.Layer)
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
func (v *View) findNextPart(d *directory, layers int) error {
	s := d.rest
	at, _, ok, err := v.advance(&s, layers)
	if err != nil {
		return err
	}
	if !ok {
		d.rest, d.sealedBy = search{}, s.in.sealedBy
		return nil
	}
	// To a caller who cannot see those xattrs, an opaque directory would look ordinary.
	if v.layers[d.parts[len(d.parts)-1].layer].format == layer.Overlay {
		if err := v.checkTrustedXattrs(); err != nil {
			return err
		}
	}
	file, deleted, err := v.probe(at)
	switch {
	case err != nil:
		return err
	case file == nil && !deleted:
		d.rest = s
		return nil
	case !file.IsDir():
		d.rest, d.sealedBy = search{}, at.dir.layer
		return nil
	}
	previous := d.rest
	if err := v.continueBelow(d, file, s); err != nil {
		return err
	}
	if err := v.addPart(d, file.asPart()); err != nil {
		d.rest = previous
		return err
	}
	return nil
}

// hasWhiteoutFiles reports whether .wh. names in a layer are the format's own.
func (v *View) hasWhiteoutFiles(index int) bool {
	return v.opts.FUSE || v.layers[index].format == layer.AUFS
}

// hasWhiteoutFile reports whether such a file stands beside the location.
func (v *View) hasWhiteoutFile(at location) (bool, error) {
	if !v.hasWhiteoutFiles(at.dir.layer) {
		return false, nil
	}
	name := layer.WhiteoutFile(at.name)
	st, exists, err := v.stat(location{at.dir, name})
	isMarker := v.opts.FUSE && name == layer.FUSEMarkerDevice && !isRegular(&st)
	return exists && !isMarker, err
}

// hasMarker reports whether a part holds a marker file.
func (v *View) hasMarker(p part) (bool, error) {
	st, exists, err := v.stat(location{p, layer.OpaqueName})
	if errors.Is(err, unix.EACCES) {
		// Without permission to look inside, nothing in it is looked up either.
		return false, nil
	}
	return exists && (isRegular(&st) || !v.opts.FUSE), err
}

func (v *View) isOpaque(dir *File) (bool, error) {
	if dir.Private.Opaque || !v.hasWhiteoutFiles(dir.Identity.Layer) {
		return dir.Private.Opaque, nil
	}
	hasMarker, err := v.hasMarker(dir.asPart())
	if hasMarker || err != nil {
		return hasMarker, err
	}
	return v.hasWhiteoutFile(dir.location)
}

// guessFUSE recognises an opaque directory of fuse-overlayfs in a layer without a
// record, by its having both the marker file and an opaque xattr. A container can forge
// those under the kernel's overlay, so they count only while the root has none of the
// kernel's marks. It is marked at the first copy-up, and until then all directories
// are new ones, in which there is nothing to delete.
func (v *View) guessFUSE(dir *File) error {
	if !v.layers[dir.Identity.Layer].mayBeFUSE || !dir.Private.Any && len(dir.Xattrs) == 0 {
		return nil
	}
	asFUSE := layer.AsFUSE(dir.Info)
	if !asFUSE.Private.Opaque {
		return nil
	}
	marker, err := v.describe(location{dir.asPart(), layer.OpaqueName})
	if marker != nil && layer.IsFUSEFile(&marker.Info) {
		dir.Info, dir.dir.guessedFUSE = asFUSE, true
	}
	if errors.Is(err, unix.EACCES) {
		return nil
	}
	return err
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
	root, err := v.rootFrom(p.layer)
	if err != nil {
		return nil, err
	}
	found, size, err := v.descend(root, p.path)
	if err != nil {
		return nil, err
	}
	if err := v.opts.Budget.AddBytes(size); err != nil {
		return nil, err
	}
	if err := v.opts.Budget.Remember(p.path); err != nil {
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
	if file.Identity.Layer >= v.merged {
		return nil, nil // a data-only layer has nothing below it
	}
	if redirect != "" {
		s, err = v.redirect(s, file.Identity.Layer, redirect)
	}
	if err == nil && s.in != nil {
		source, err = v.lookup(s)
	}
	path, absolute := strings.CutPrefix(redirect, "/")
	for i := v.merged; absolute && i < len(v.roots) && source == nil && err == nil; i++ {
		root := &File{dir: newDirectory(v.roots[i : i+1])}
		root.Type = layer.TypeDir
		source, err = v.LookupPath(root, path)
	}
	return source, err
}
