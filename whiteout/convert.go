package whiteout

import (
	"context"

	pkgerrors "github.com/pkg/errors"
)

// ConvertOptions configure Convert. From and To must be set, and not to Flat.
type ConvertOptions struct {
	From, To Format

	// FUSE says that source was the upper of fuse-overlayfs, as in DiffOptions.
	FUSE bool

	// Lowers are the layers below, already converted, and Base says that there
	// are none, as in ApplyOptions. With neither, every whiteout is kept.
	Lowers []string
	Base   bool

	// NoSync and SharedStore are as in ApplyOptions.
	NoSync, SharedStore bool

	Limits Limits
}

// Convert builds dir as a copy, in another format, of the layer directory source,
// which keeps its contents. Like Apply, it needs dir absent or empty, and an
// absent one appears whole or not at all.
//
// Files are shared by hard links, so neither directory may be written afterwards
// while the other is still needed. A file is copied if it is on another
// filesystem, or if its stored xattrs differ between the formats.
//
// Metacopy files and renamed directories are ErrNeedsLowers, and unflushed
// pseudo-links and overlay's index are ErrHiddenLinks. Diff and Apply can carry
// the first two.
func Convert(ctx context.Context, dir, source string, opts ConvertOptions) error {
	return pkgerrors.Wrapf(convert(ctx, dir, source, opts), "convert %s to %s", source, dir)
}
