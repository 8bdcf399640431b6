package aufs

import (
	"context"
	"time"
)

// FlushOptions adjusts [Flush].
type FlushOptions struct {
	// Timeout bounds the retries of what is transient, such as someone else's
	// flush. Zero means two seconds, and a negative value a single attempt.
	Timeout time.Duration
	// Auplink, if set, is the name or path of aufs-util's auplink, to be run
	// instead. It clears setuid bits, fails on files with capabilities and
	// misses names under submounts.
	Auplink string
}

// Flush turns the pseudo-links of the aufs at target into hard links in its
// upper directory, so that the directory holds all that the mount shows. Call it
// before reading the upper directory of a live mount; unionmount.Unmount does it
// by itself. Modes, capabilities and mtimes are kept.
//
// With no pseudo-links it costs next to nothing. Otherwise it walks the whole
// tree, and at the end others' calls on the mount fail with EAGAIN for a moment.
// It also removes the entries that an earlier, unflushed mount has left.
//
// Errors match unionmount.ErrNotFlushed. Target must show the root of the
// filesystem, since a walk from a subdirectory would miss names.
func Flush(ctx context.Context, target string, opts FlushOptions) error {
	return publicError("flush", target, flush(ctx, target, opts))
}
