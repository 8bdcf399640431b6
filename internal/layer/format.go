package layer

// This file knows how each format stores a whiteout, an opaque directory and
// an xattr in a layer directory. Whatever reads or writes such a directory asks
// here, so that all agree.
//
// The rules make no system calls: format.go has the names, classify.go says what
// an inode means, and fuse.go adds what fuse-overlayfs does differently. The Linux
// files read an inode into the Info that those rules take, and write whiteouts and
// markers.

import (
	"fmt"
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
