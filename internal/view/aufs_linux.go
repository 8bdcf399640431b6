package view

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// Under returns the directory that aufs would merge with a new one called name,
// in a layer on top of dir, or nil. It is Private.Opaque if any part has a marker.
func (v *View) Under(dir *File, name string) (*File, error) {
	if !dir.IsDir() || !isComponent(name) {
		return nil, nil
	}
	s := search{in: dir.dir, name: Name{Name: name}}
	var under *File
	var err error
	if dir.dir.asAUFS {
		under, err = v.lookupAUFS(s, true)
	} else {
		under, err = v.lookupOverlay(s)
	}
	if !under.IsDir() || err != nil {
		return nil, err
	}
	return under, nil
}

// lookupAUFS follows au_lkup_dentry, which differs from overlay in two ways. Once
// it has a directory it passes over other files, and stops only at a whiteout. And
// of several markers it obeys the lowest, so all parts must be found at once.
func (v *View) lookupAUFS(start search, dirsOnly bool) (*File, error) {
	if layer.IsReserved(start.name.Name) {
		return nil, nil
	}
	var found *File
	partsToMarker := 0
	for s := start; ; {
		at, listed, ok, err := v.advance(&s, AllLayers)
		if err != nil {
			return nil, err
		}
		if !ok {
			break
		}
		if v.layers[at.dir.layer].format != layer.AUFS { // a mixture, which only fuse-overlayfs mounts
			return v.lookupOverlay(start)
		}
		st, exists, err := v.stat(at)
		isDir := exists && st.Mode&unix.S_IFMT == unix.S_IFDIR
		switch {
		case err != nil:
			return nil, err
		case exists && !isDir && found == nil && !dirsOnly:
			return v.describeKnown(at, &st)
		case isDir:
			var hasMarker bool
			found, hasMarker, err = v.mergeAUFS(found, at, &st)
			if err != nil {
				return nil, err
			}
			if hasMarker {
				partsToMarker = len(found.dir.parts)
			}
		}
		deleted, err := v.hasWhiteoutFile(at)
		if err != nil {
			return nil, err
		}
		if deleted {
			break
		}
		if listed && !exists {
			return nil, v.errorAt(at, unix.ENOENT)
		}
	}
	if partsToMarker > 0 {
		found.dir.parts = found.dir.parts[:partsToMarker]
		found.Private.Opaque = true
	}
	return found, nil
}

// mergeAUFS adds the directory at a location to found, which may be nil, and
// reports whether it holds an opaque marker.
func (v *View) mergeAUFS(found *File, at location, st *unix.Stat_t) (_ *File, hasMarker bool, err error) {
	p := at.asPart(dirfd.IDOf(st))
	if found == nil {
		found, err = v.describeKnown(at, st)
		if err != nil {
			return nil, false, err
		}
		found.dir = newDirectory([]part{p})
		found.dir.asAUFS = true
	} else if err := v.addPart(found.dir, p); err != nil {
		return nil, false, err
	}
	hasMarker, err = v.hasMarker(p)
	return found, hasMarker, err
}

// checkFlushed refuses a topmost branch that has pseudo-links.
func (v *View) checkFlushed() error {
	at := location{v.roots[0], layer.PseudoLinkDir}
	count := 0
	err := v.at(at, func(inode dirfd.Inode) error {
		dir, err := dirfd.OpenQuietly(inode.FD, inode.Name, unix.O_DIRECTORY)
		if err != nil {
			return err
		}
		defer unix.Close(dir)
		return dirfd.Each(dir, func(dirfd.Entry) { count++ })
	})
	switch {
	case count > 0:
		return fmt.Errorf("%w: %d pseudo-links have not been flushed; flush them before unmounting", layer.ErrHiddenLinks, count)
	case errors.Is(err, unix.ENOENT):
		return nil
	}
	return v.errorAt(at, err)
}
