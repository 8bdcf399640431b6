package whiteout

import (
	"context"

	pkgerrors "github.com/pkg/errors"
)

// ConvertOptions configure Merge and Convert.
type ConvertOptions struct {
	// From is needed for sources without a record. To is by default the format in the
	// record of Lowers, or else that of the sources. Neither can be Flat.
	From, To Format
	// FUSE says that a source without a record was the upper of fuse-overlayfs.
	FUSE bool

	// Lowers are the layers below, in the format To, and Base says that there are none,
	// as in ApplyOptions. With neither, every whiteout is kept. Metacopy files and renamed
	// directories that draw on the lowers are ErrNeedsLowers unless Lowers has the
	// format of the sources.
	Lowers []string
	Base   bool

	// NoSync and SharedStore are as in ApplyOptions.
	NoSync, SharedStore bool

	Limits Limits
}

// Merge makes dir one layer directory that has the effect of the layers, which are
// topmost first. It keeps holes, sockets and names that no tar can hold. Like Apply it
// needs dir absent or empty, and makes it whole and durable. The layers may then be removed.
//
// On one filesystem it copies no data: it makes reflinks or, where there are none, hard
// links. It marks the records of both ends of those, and a mount refuses either directory
// as its upper while the other is there. A file is copied if a mount is writing to its
// layer, or if dir must store its xattrs or owner otherwise.
//
// Unflushed pseudo-links and overlay's index are ErrHiddenLinks.
func Merge(ctx context.Context, dir string, layers []string, opts ConvertOptions) error {
	return pkgerrors.Wrapf(merge(ctx, dir, layers, opts), "merge layers into %s", dir)
}

// Convert is [Merge] of one layer directory, to get it in another format.
func Convert(ctx context.Context, dir, source string, opts ConvertOptions) error {
	return pkgerrors.Wrapf(merge(ctx, dir, []string{source}, opts), "convert %s to %s", source, dir)
}
