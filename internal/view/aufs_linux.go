package view

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// Under returns the directory that aufs would merge with a new one called name,
// in a layer on top of dir, or nil. It is Private.Opaque if any part has a marker.
func (v *View) Under(dir *File, name string) (*File, error) {
	if !dir.IsDir() || !v.mayShow(name) {
		return nil, nil
	}
	return v.lookupAUFS(search{in: dir.dir, name: Name{Name: name}}, true)
}

// lookupAUFS follows au_lkup_dentry, which differs from overlay in two ways. Once
// it has a directory it passes over other files, and stops only at a whiteout. And
// of several markers it obeys the lowest, so all parts must be found at once.
func (v *View) lookupAUFS(s search, dirsOnly bool) (*File, error) {
	var found *File
	partsToMarker := 0
	for {
		at, listed, ok, err := v.advance(&s)
		if err != nil {
			return nil, err
		}
		if !ok {
			if found != nil {
				found.dir.sealed = s.in.sealed
			}
			break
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
		_, deleted, err := v.stat(location{at.dir, layer.WhiteoutFile(at.name)})
		if err != nil {
			return nil, err
		}
		if deleted {
			if found != nil {
				found.dir.sealed = true
			}
			break
		}
		if listed && !exists {
			return nil, v.errorAt(at, unix.ENOENT)
		}
	}
	if partsToMarker > 0 {
		found.dir.parts = found.dir.parts[:partsToMarker]
		found.dir.sealed, found.Private.Opaque = true, true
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
		found.dir = &directory{parts: []part{p}}
	} else if err := v.addPart(found.dir, p); err != nil {
		return nil, false, err
	}
	_, hasMarker, err = v.stat(location{p, layer.OpaqueName})
	if errors.Is(err, unix.EACCES) {
		// Without permission to look inside, nothing in it is looked up either.
		return found, false, nil
	}
	return found, hasMarker, err
}
