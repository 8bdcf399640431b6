package whiteout

import (
	"context"

	pkgerrors "github.com/pkg/errors"
)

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
