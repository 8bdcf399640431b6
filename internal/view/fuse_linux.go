package view

// fuse-overlayfs merges directories as overlay does, and in every layer it also
// obeys whiteouts and markers that are .wh. files, as aufs stores them.

import (
	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// hasFUSEWhiteout reports whether a whiteout file stands beside the location.
func (v *View) hasFUSEWhiteout(at location) (bool, error) {
	return v.isFUSEFile(location{at.dir, layer.WhiteoutFile(at.name)})
}

// isFUSEOpaque reports whether such files make the directory at a location opaque.
func (v *View) isFUSEOpaque(at location, id dirfd.ID) (bool, error) {
	if !v.fuse {
		return false, nil
	}
	hasMarker, err := v.isFUSEFile(location{at.asPart(id), layer.OpaqueName})
	if hasMarker || err != nil {
		return hasMarker, err
	}
	return v.hasFUSEWhiteout(at)
}

func (v *View) isFUSEFile(at location) (bool, error) {
	if !v.fuse {
		return false, nil
	}
	st, exists, err := v.stat(at)
	return exists && isRegular(&st), err
}
