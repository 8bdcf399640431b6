// Package whiteout translates between OCI layers and the directories that union
// filesystems stack, and looks after those directories. Lowers is always topmost
// first. A directory's record tells its [Format] and id maps to every later call, so
// only an image's first layer, and directories that others wrote, need them given.
//
// A stack of layers shows the same tree in every format:
//
//   - Whiteouts and opaque markers hide only lower layers, wherever they stand.
//   - An entry replaces what had its path. A parent that is not listed keeps the
//     lower directory's attributes; if it is a symlink, it is followed.
//   - No name or link reaches outside the directory, and nothing is deleted on
//     another mount. [Apply] never changes the lowers.
//   - What a layer holds is stored, or is an error, or is a reported [Loss].
//   - What container runtimes tolerate, such as ".." above the root or entries
//     after the end marker, is a reported [Irregularity] unless Strict is set.
//   - A directory appears whole or not at all, also across a power loss.
//
// All functions are safe for concurrent use on different directories, which may
// share lowers. Apply does not guard against other processes that write to them.
// Translating single entries works everywhere. The rest needs Linux with /proc,
// and elsewhere returns [errors.ErrUnsupported]. The manual starts at docs/guide.md.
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
