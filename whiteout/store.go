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

// Remove deletes a layer directory of any format and depth, whatever its modes and
// flags, also on a full disk. An absent directory is success. A symlink is removed,
// never followed.
//
// No failure or kill leaves half a layer at dir: Remove first renames it to a hidden
// name beside it or, where it cannot, marks it as unfinished. Calling it again finishes
// the job, and also clears what a killed [Apply] has left for that path.
//
// If a mount uses anything in dir, or a call is writing it, the error matches
// [ErrInUse]. If anything is mounted on or in dir, it matches EBUSY. Either way nothing
// has changed.
func Remove(ctx context.Context, dir string) error {
	return pkgerrors.Wrapf(removeLayer(ctx, dir), "remove %s", dir)
}

// Sweep removes from the directory parent what killed calls have left there: hidden
// directories, and those that are unfinished. It leaves what a live call is making.
func Sweep(ctx context.Context, parent string) error {
	return pkgerrors.Wrapf(sweep(ctx, parent), "sweep %s", parent)
}

// UsageResult is the space that a directory takes, the directory itself included.
type UsageResult struct {
	// Bytes counts allocated blocks, not file sizes.
	Bytes  int64
	Inodes int64
}

// Usage measures a directory of any format and depth, as du does. A file with
// several names counts once, and no symlink is followed, not even dir itself.
// Mounts within dir are left out, and so are files that vanish during the call.
func Usage(ctx context.Context, dir string) (UsageResult, error) {
	result, err := usage(ctx, dir)
	return result, pkgerrors.Wrapf(err, "measure %s", dir)
}
