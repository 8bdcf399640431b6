package whiteout

import (
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/record"
)

// Match these with errors.Is, which also reaches the errno, the context's error
// and the errors of the caller's reader or writer. Options that make no sense
// match fs.ErrInvalid.
var (
	// ErrDamaged matches input that is not a sound layer or recipe: cut short,
	// failing a checksum or WantDigest, or with an entry that makes no sense, such as
	// a hard link to nothing.
	ErrDamaged = layer.ErrDamaged
	// ErrCompression matches a compression other than gzip, zstd and bzip2.
	ErrCompression = layer.ErrCompression
	// ErrLimit matches a layer that is over one of the Limits.
	ErrLimit = layer.ErrLimit
	// ErrUnrepresentable matches an entry that the output cannot hold, such as a
	// 0:0 device in overlay or a file named .wh.x in a tar.
	ErrUnrepresentable = layer.ErrUnrepresentable
	// ErrLoss matches what the filesystem or the caller's privilege does not
	// allow to be stored. See ApplyOptions.AllowLoss.
	ErrLoss = layer.ErrLoss
	// ErrNeedsLowers matches work that depends on lower layers which were not given.
	ErrNeedsLowers = layer.ErrNeedsLowers
	// ErrHiddenLinks matches a directory whose changes to hard-linked files may lie
	// in unflushed aufs pseudo-links or in overlay's index.
	ErrHiddenLinks = layer.ErrHiddenLinks
	// ErrChanged matches a file that changed size or vanished while it was read.
	ErrChanged = layer.ErrChanged
	// ErrConflict matches paths that both the host and the layers have changed. See Promote.
	ErrConflict = layer.ErrConflict
	// ErrNotEmpty matches a layer directory that already has entries.
	ErrNotEmpty = layer.ErrNotEmpty
	// ErrInUse matches a layer directory that another call is writing, or that a mount uses.
	ErrInUse = layer.ErrInUse
	// ErrUnfinished matches a layer directory whose writer has not finished, or was
	// killed. It also matches the error of a mount of such a directory.
	ErrUnfinished = record.ErrUnfinished
)
