package whiteout

import (
	"archive/tar"
	"cmp"
	"fmt"
	"io/fs"
	"strings"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/record"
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

// Limits bound what a layer may ask for. Past one comes ErrLimit, which names it. It
// is the same type as xattrscan.Limits. Each field is an int64, and zero means its default:
//
//	PathBytes    16 KiB   of a name or link target
//	PathDepth    2048     components of a name, symlinks followed
//	Entries      4 Mi     implied directories included
//	HeaderBytes  4 MiB    of one extended header or sparse map
//	XattrBytes   1 MiB    of one entry's xattrs
//	TotalBytes   1 TiB    of the uncompressed tar, with the holes of sparse files
//	IndexBytes   1 GiB    of memory that one call keeps, about 200 bytes an entry
//	ZstdWindow   512 MiB  the decoder takes up to twice what a frame asks for
type Limits = layer.Limits

// An IDMap has the uint32 fields ContainerID, HostID and Size, and maps Size
// consecutive user or group ids. Layers hold container ids, and directories host
// ids. Maps also apply to the ids in ACLs and capabilities. It is the same type as
// overlay.IDMap.
type IDMap = record.IDMap

type direction bool

const (
	toHost      direction = true
	toContainer direction = false
)

func newIDMap(uids, gids []IDMap, way direction) (layer.IDMapping, error) {
	if err := cmp.Or(record.CheckIDMap(uids), record.CheckIDMap(gids)); err != nil {
		return layer.IDMapping{}, fmt.Errorf("%w: id map: %w", fs.ErrInvalid, err)
	}
	convert := func(maps []IDMap) (ranges layer.IDRanges) {
		for _, m := range maps {
			r := layer.IDRange{From: m.ContainerID, To: m.HostID, Size: m.Size}
			if way == toContainer {
				r.From, r.To = r.To, r.From
			}
			ranges = append(ranges, r)
		}
		return ranges
	}
	return layer.IDMapping{UIDs: convert(uids), GIDs: convert(gids)}, nil
}

func checkBelow(lowers []string, base bool) error {
	if base && len(lowers) > 0 {
		return fmt.Errorf("%w: a base layer cannot have Lowers", fs.ErrInvalid)
	}
	return nil
}

// Filter decides whether an entry is kept, and may edit its header, which is then
// checked like any other. Dropping a directory drops what is in it, but dropping
// the root drops only its attributes.
//
// Whatever wrote the layer, the header has a clean relative name, with a slash
// after a directory's and "./" for the root, and each xattr and ACL is in
// PAXRecords as "SCHILY.xattr.NAME". Whiteouts and markers have their .wh. names.
// Typeflag and Size must stay as they are. Calls never overlap.
type Filter func(h *tar.Header) (keep bool, err error)
