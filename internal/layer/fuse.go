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
	"fmt"
	"slices"
	"strconv"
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
	} else {
		p.FUSEOrigin = strings.TrimSuffix(x.Value, "\x00")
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

// DropFUSEXattrs takes fuse-overlayfs's own xattrs out of a file's.
func DropFUSEXattrs(info *Info) { info.Xattrs = slices.DeleteFunc(info.Xattrs, info.Private.addFUSE) }

// StatXattr returns the xattr in which a layer's files keep their owners and modes, as
// under podman's force_mask, or "". fuse-overlayfs goes by the xattrs of the layer's root.
func StatXattr(rootXattrs []string) string {
	for _, name := range []string{"security.fuseoverlayfs.override_stat", "user.containers.override_stat", "user.fuseoverlayfs.override_stat"} {
		if slices.Contains(rootXattrs, name) {
			return name
		}
	}
	return ""
}

// Unmask replaces a file's owner and mode with those in that xattr, if it has it. The
// value is UID:GID:MODE, to which later versions add the type.
func Unmask(info *Info, statXattr string) (masked bool, err error) {
	index := slices.IndexFunc(info.Xattrs, func(x Xattr) bool { return x.Name == statXattr })
	if index < 0 || info.Xattrs[index].Err != nil {
		return false, nil
	}
	value := info.Xattrs[index].Value
	fields := append(strings.Split(value, ":"), "", "", "")
	uid, uidErr := strconv.ParseUint(fields[0], 10, 32)
	gid, gidErr := strconv.ParseUint(fields[1], 10, 32)
	mode, modeErr := strconv.ParseUint(fields[2], 8, 32)
	sameType := fields[3] == "" || fields[3] == "file" && info.Type == TypeFile || fields[3] == "dir" && info.IsDir()
	if uidErr != nil || gidErr != nil || modeErr != nil || !sameType {
		return false, Unrepresentable(fmt.Sprintf("%s is %.80q, and only the owner and mode of a file or directory can be taken from it", statXattr, value))
	}
	info.UID, info.GID, info.Mode = uint32(uid), uint32(gid), uint32(mode)&0o7777
	info.Xattrs = slices.Delete(info.Xattrs, index, index+1)
	return true, nil
}

// MisleadsFUSE reports whether fuse-overlayfs would take a directory's own xattr, as the
// format stores it, for an opaque mark.
func (f Format) MisleadsFUSE(x Xattr) bool {
	name := f.Escape(x.Name)
	isMark := name == fuseOpaqueXattr || name == Overlay.Xattr(OpaqueXattr) || name == OverlayUser.Xattr(OpaqueXattr)
	return isMark && strings.HasPrefix(x.Value, OpaqueValue)
}
