package layer

// fuse-overlayfs writes an upper directory in a mixture of the formats:
//
//   - A whiteout is a 0:0 device if it can make one, and otherwise an empty file
//     .wh.NAME of mode 0700. Some renames leave the file in either case.
//   - An opaque directory gets an empty file .wh..wh..opq of mode 0700, and the
//     first xattr that can be set of trusted.overlay.opaque and
//     user.fuseoverlayfs.opaque, or in version 2 user.overlay.opaque. Version 1.10
//     may add a 0:0 device .wh..opq.
//   - A file that it copies up gets user.fuseoverlayfs.origin.
//
// It refuses to create a .wh. name for its users, but the kernel's overlay does
// not. So these rules hold only for a directory known to be fuse-overlayfs's.

import (
	"slices"
	"strings"
)

const (
	fuseOriginXattr = "user.fuseoverlayfs.origin"
	fuseOpaqueXattr = "user.fuseoverlayfs.opaque"
	fuseFileMode    = 0o700

	// FUSEMarkerDevice is the name of the device in an opaque directory.
	FUSEMarkerDevice = ".wh..opq"
)

// addFUSE records the xattr if it is one of fuse-overlayfs's.
func (p *PrivateXattrs) addFUSE(x Xattr) bool {
	if x.Name != fuseOriginXattr && x.Name != fuseOpaqueXattr {
		return false
	}
	p.Any, p.FUSE = true, true
	if x.Name == fuseOpaqueXattr {
		p.FUSEOpaque = saysOpaque(x)
	}
	return true
}

// AsFUSE returns the inode as fuse-overlayfs reads it, which obeys the opaque
// xattr of every namespace and shows none of them.
func AsFUSE(info Info) Info {
	info.Xattrs = slices.DeleteFunc(slices.Clone(info.Xattrs), func(x Xattr) bool {
		if x.Name != Overlay.Xattr(OpaqueXattr) && x.Name != OverlayUser.Xattr(OpaqueXattr) {
			return info.Private.addFUSE(x)
		}
		info.Private.add(OpaqueXattr, x)
		return true
	})
	info.Private.Opaque = info.Private.Opaque || info.Private.FUSEOpaque
	if Overlay.IsDeviceWhiteout(&info.Entry) {
		info.Kind = Whiteout
	}
	return info
}

// IsFUSEFile reports whether the inode is like those that fuse-overlayfs makes for
// whiteouts and markers.
func IsFUSEFile(info *Info) bool {
	return info.Type == TypeFile && info.Size == 0 && info.Mode == fuseFileMode
}

// ClassifyFUSE is Format.Classify for a directory that fuse-overlayfs wrote.
func ClassifyFUSE(name string, info *Info) (kind Kind, subject string, err error) {
	isDevice := Overlay.IsDeviceWhiteout(&info.Entry)
	switch {
	case isDevice && IsReserved(name):
		return Bookkeeping, name, nil // it hides a lower layer's marker file
	case isDevice:
		return Whiteout, name, nil
	}
	return AUFS.Classify(name, info)
}

// MisleadsFUSE reports whether fuse-overlayfs would take a directory's own xattr, as the
// format stores it, for an opaque mark.
func (f Format) MisleadsFUSE(x Xattr) bool {
	name := f.Escape(x.Name)
	isMark := name == fuseOpaqueXattr || name == Overlay.Xattr(OpaqueXattr) || name == OverlayUser.Xattr(OpaqueXattr)
	return isMark && strings.HasPrefix(x.Value, OpaqueValue)
}
