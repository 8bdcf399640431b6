package whiteout

import (
	"fmt"
	"io/fs"
	"strings"

	"github.com/unionkit/unionkit/internal/layer"
)

// Format says how a directory stores whiteouts and opaque directories. The zero
// Format is an error.
type Format int

const (
	// Overlay has 0:0 character devices and trusted.overlay.* xattrs, which only
	// root outside any user namespace can set or see.
	Overlay Format = iota + 1
	// OverlayUser has user.overlay.* xattrs instead, for mounts with userxattr.
	OverlayUser
	// AUFS has empty .wh. files, as a tar does.
	AUFS
	// Flat has no whiteouts: the directory is a whole tree, and a layer changes it.
	Flat
)

// ParseFormat is the reverse of Format.String. It ignores case.
func ParseFormat(name string) (Format, error) {
	for f := Overlay; f <= Flat; f++ {
		if strings.EqualFold(name, f.String()) {
			return f, nil
		}
	}
	return 0, fmt.Errorf("%w: the format is %q; it must be Overlay, OverlayUser, AUFS or Flat", fs.ErrInvalid, name)
}

func (f Format) String() string {
	if f.check() != nil {
		return fmt.Sprintf("Format(%d)", int(f))
	}
	return [...]string{Overlay: "Overlay", OverlayUser: "OverlayUser", AUFS: "AUFS", Flat: "Flat"}[f]
}

func (f Format) check() error {
	if f < Overlay || f > Flat {
		return fmt.Errorf("%w: the format is %d; it must be Overlay, OverlayUser, AUFS or Flat", fs.ErrInvalid, int(f))
	}
	return nil
}

// checkLayered is check for what needs a directory with whiteouts.
func (f Format) checkLayered() error {
	if f == Flat {
		return fmt.Errorf("%w: a Flat directory is a whole tree, not a layer", fs.ErrInvalid)
	}
	return f.check()
}

func (f Format) onDisk() layer.Format { return layer.Format(f) }
