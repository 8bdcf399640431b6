package layer

// This file knows how each format stores a whiteout, an opaque directory and
// an xattr in a layer directory. Whatever reads or writes such a directory asks
// here, so that all agree. fuse.go adds what fuse-overlayfs does differently.

import (
	"fmt"
	"io/fs"
	"strings"
	"syscall"
)

// Format has the values of whiteout.Format, which documents them.
type Format int

// The formats.
const (
	Overlay Format = iota + 1
	OverlayUser
	AUFS
	Flat
)

// Overlay's own xattrs, after the format's prefix.
const (
	OpaqueXattr   = "opaque"
	OriginXattr   = "origin"
	MadeXattr     = "made" // ours: the directory is no copy-up, although it has an origin
	whiteoutXattr = "whiteout"
	RedirectXattr = "redirect"
	metacopyXattr = "metacopy"
	impureXattr   = "impure"
	uuidXattr     = "uuid"
	escapeXattr   = "overlay."
)

const (
	// OpaqueValue is what OpaqueXattr holds on an opaque directory.
	OpaqueValue = "y"
	// AUFSFileMode is the mode of aufs's whiteouts and markers.
	AUFSFileMode = 0o444
)

const (
	nameMax     = 255
	symlinkMax  = 4095
	aufsNameMax = 242 // leaves aufs room for its prefixes and a suffix
)

// IsOverlay reports whether whiteouts are devices and markers are xattrs.
func (f Format) IsOverlay() bool { return f == Overlay || f == OverlayUser }

// Xattr returns the full name of one of overlay's own xattrs.
func (f Format) Xattr(name string) string {
	if f == OverlayUser {
		return "user.overlay." + name
	}
	return "trusted.overlay." + name
}

// Escape returns the name under which the format stores a file's xattr.
func (f Format) Escape(name string) string {
	rest, own := strings.CutPrefix(name, f.Xattr(""))
	if own && f.IsOverlay() {
		return f.Xattr(escapeXattr + rest)
	}
	return name
}

// IsHint reports whether a stored xattr is one that overlay leaves on the directories of
// an upper, and that changes no file in a lower.
func (f Format) IsHint(name string) bool {
	return f.IsOverlay() && (name == f.Xattr(OriginXattr) || name == f.Xattr(impureXattr) || name == f.Xattr(uuidXattr))
}

// CheckName refuses a file name that the format cannot hold.
func (f Format) CheckName(name string) error {
	holder, longest := "Linux", nameMax
	if f == AUFS {
		holder, longest = "aufs", aufsNameMax
	}
	if len(name) <= longest {
		return nil
	}
	return fmt.Errorf("%w: %w: %s allows at most %d bytes, not %d", ErrUnrepresentable, syscall.ENAMETOOLONG, holder, longest, len(name))
}

// CheckPath is CheckName for each component of a clean path.
func (f Format) CheckPath(path string) error {
	for name := range strings.SplitSeq(path, "/") {
		if err := f.CheckName(name); err != nil {
			return err
		}
	}
	return nil
}

// CheckSymlink refuses a symlink's text that Linux cannot store.
func CheckSymlink(text string) error {
	if len(text) <= symlinkMax {
		return nil
	}
	return fmt.Errorf("%w: %w: a symlink holds at most %d bytes, not %d", ErrUnrepresentable, syscall.ENAMETOOLONG, symlinkMax, len(text))
}

// PrivateXattrs is what overlay's own xattrs, which the kernel calls private, say
// about an inode.
type PrivateXattrs struct {
	Any      bool // there are some, if only bookkeeping
	Opaque   bool
	Whiteout bool // if the inode is an empty regular file
	Metacopy bool
	Origin   bool
	Made     bool
	Redirect string
	// RedirectErr says why there is a redirect whose value is not known.
	RedirectErr error

	// Kernel says that the kernel's overlay has written to the inode, and FUSE that
	// it has an xattr of fuse-overlayfs.
	Kernel, FUSE bool
	// FUSEOpaque is the opaque xattr of fuse-overlayfs, which the kernel ignores.
	FUSEOpaque bool
	// FUSEOrigin is the path from which fuse-overlayfs copied the file up.
	FUSEOrigin string
}

// MarksCopy reports whether the kernel or fuse-overlayfs made the inode by a copy-up.
func (p *PrivateXattrs) MarksCopy() bool { return p.Origin && !p.Made || p.FUSEOrigin != "" }

// SplitXattrs separates stored xattrs into the file's own, unescaped, and the
// bookkeeping of overlayfs and fuse-overlayfs.
func (f Format) SplitXattrs(stored []Xattr) (private PrivateXattrs, xattrs []Xattr) {
	if !f.IsOverlay() || len(stored) == 0 {
		return private, stored
	}
	for _, x := range stored {
		name, own := strings.CutPrefix(x.Name, f.Xattr(""))
		original, escaped := strings.CutPrefix(name, escapeXattr)
		switch {
		case own && escaped:
			x.Name = f.Xattr(original)
			xattrs = append(xattrs, x)
		case own:
			private.add(name, x)
		case !private.addFUSE(x):
			xattrs = append(xattrs, x)
		}
	}
	return private, xattrs
}

// add records one of overlay's own xattrs, whose name is given without the prefix.
func (p *PrivateXattrs) add(name string, x Xattr) {
	p.Any = true
	switch name {
	case OpaqueXattr:
		p.Opaque = saysOpaque(x)
	case whiteoutXattr:
		p.Whiteout = true
	case metacopyXattr:
		p.Metacopy = true
	case OriginXattr:
		p.Origin = true
	case MadeXattr:
		p.Made = true
	case RedirectXattr:
		p.Redirect, p.RedirectErr = x.Value, x.Err
	case impureXattr, uuidXattr:
		p.Kernel = true
	}
}

// saysOpaque reads an opaque xattr. The value "x" only announces xattr whiteouts.
// An unreadable value is on a directory that denies its owner access, where only
// "y" is written.
func saysOpaque(x Xattr) bool { return x.Value == OpaqueValue || x.Err != nil }

// Info describes an inode of a layer directory.
type Info struct {
	// Entry has no Path, and its Xattrs are the file's own, unescaped. Its Kind is
	// Whiteout if the inode is one of overlay's whiteouts, under whatever name.
	Entry
	Private    PrivateXattrs
	Identity   Inode
	Links      uint64
	ChangeTime int64 // in nanoseconds since 1970
	// OwnerErr is set if the owner, the group or an id in an ACL is a stand-in for
	// one that the caller's user namespace cannot show. It must not be copied.
	OwnerErr error
}

// IsDir reports whether the inode is a directory.
func (i *Info) IsDir() bool { return i.Type == TypeDir }

// IsLinked reports whether the inode has other names.
func (i *Info) IsLinked() bool { return i.Links > 1 && !i.IsDir() }

// NeedsLowers reports whether part of the inode lies in a lower layer: the data of
// a metacopy file, or the contents of a renamed directory.
func (i *Info) NeedsLowers() bool {
	if i.IsDir() {
		return i.Private.Redirect != "" && !i.Private.Opaque
	}
	return i.Type == TypeFile && i.Private.Metacopy
}

// XattrErr returns an error unless all of the file's own xattrs could be read.
func (i *Info) XattrErr() error {
	for _, x := range i.Xattrs {
		if x.Err != nil {
			return fmt.Errorf("xattr %q: %w", x.Name, x.Err)
		}
	}
	return nil
}

// DecodeXattrs completes an Info that has its type, size and device numbers with what
// its stored xattrs say.
func (f Format) DecodeXattrs(info *Info, stored []Xattr) {
	info.Private, info.Xattrs = f.SplitXattrs(stored)
	if f.IsDeviceWhiteout(&info.Entry) || info.Private.Whiteout && f.MayBeXattrWhiteout(&info.Entry) {
		info.Kind = Whiteout
	}
}

// IsDeviceWhiteout reports whether the format reads the entry as a whiteout.
func (f Format) IsDeviceWhiteout(e *Entry) bool {
	return f.IsOverlay() && e.Type == TypeChar && e.DevMajor == 0 && e.DevMinor == 0
}

// MayBeXattrWhiteout reports whether only its xattrs can tell if e is a whiteout.
func (f Format) MayBeXattrWhiteout(e *Entry) bool {
	return f.IsOverlay() && e.Type == TypeFile && e.Size == 0
}

// IsReserved reports whether a layer would read the file name as a whiteout, a
// marker or bookkeeping.
func IsReserved(name string) bool { return strings.HasPrefix(name, WhiteoutPrefix) }

// ErrReservedName is the error for a file of such a name.
var ErrReservedName = Unrepresentable("a layer would read the name as a whiteout")

// WhiteoutFile returns the name of the file by which aufs and fuse-overlayfs delete a name.
func WhiteoutFile(name string) string { return TarName(Whiteout, name) }

// DeletedBy is the reverse of WhiteoutFile. It returns any other name as it is.
func DeletedBy(file string) string { return strings.TrimPrefix(file, WhiteoutPrefix) }

// CheckUnreserved refuses a clean path that no tar can hold.
func CheckUnreserved(path string) error {
	if IsReserved(path) || strings.Contains(path, "/"+WhiteoutPrefix) {
		return ErrReservedName
	}
	return nil
}

// Classify says what the inode means under the file name. The subject is the name
// that a whiteout deletes. Opaque is a marker file, which applies to the directory
// that holds it; a directory that is opaque by an xattr is Ordinary.
func (f Format) Classify(name string, info *Info) (kind Kind, subject string, err error) {
	if f != AUFS || !IsReserved(name) {
		return info.Kind, name, CheckUnreserved(name)
	}
	kind, subject, err = Classify(name)
	if err == nil && kind != Bookkeeping && info.Type != TypeFile {
		err = Unrepresentable("aufs takes only a regular file for a whiteout")
	}
	return kind, subject, err
}

// ClassifyAlone is Classify for a clean path, with nothing else to go by. It calls
// an opaque directory Opaque, and refuses what only a walk could translate.
func (f Format) ClassifyAlone(path string, info *Info) (kind Kind, subject string, err error) {
	dir, name := Split(path)
	parentKind, _, err := Classify(dir)
	switch {
	case path == "" && info.Private.Origin:
		return 0, "", fmt.Errorf("%w: the directory was mounted with index=on; use Diff with Lowers", ErrHiddenLinks)
	case path == "":
		return Ordinary, "", f.CheckRoot(info)
	case f == AUFS && dir == PseudoLinkDir:
		return 0, "", fmt.Errorf("%w: this pseudo-link has not been flushed", ErrHiddenLinks)
	case f == AUFS && parentKind == Bookkeeping && err == nil:
		return Bookkeeping, path, nil
	case parentKind != Ordinary || err != nil:
		return 0, "", ErrInsideWhiteout
	}
	kind, subject, err = f.Classify(name, info)
	switch {
	case err != nil:
		return 0, "", err
	case kind == Opaque && dir == "":
		return Bookkeeping, path, nil
	case kind == Opaque:
		return Opaque, dir, nil
	case kind == Ordinary && info.NeedsLowers():
		return 0, "", fmt.Errorf("a metacopy file or a renamed directory %w; use Diff with Lowers", ErrNeedsLowers)
	case info.IsDir() && info.Private.Opaque:
		return Opaque, path, nil
	}
	return kind, Join(dir, subject), nil
}

// CheckRoot refuses a root directory that was mounted in the other overlay format,
// whose opaque directories would pass for ordinary ones.
func (f Format) CheckRoot(root *Info) error {
	if !f.IsOverlay() || root.Private.Any {
		return nil
	}
	other := Overlay
	if f == Overlay {
		other = OverlayUser
	}
	for _, x := range root.Xattrs {
		if x.Name == other.Xattr(uuidXattr) || x.Name == other.Xattr(impureXattr) {
			return fmt.Errorf("%w: the root's %s shows that the directory has the other overlay format", fs.ErrInvalid, x.Name)
		}
	}
	return nil
}
