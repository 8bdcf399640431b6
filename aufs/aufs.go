// Package aufs mounts a stack of directories with aufs, and flushes the
// pseudo-links that aufs keeps in place of hard links.
//
// A stack is mounted whole or not at all, in as few calls as fit the kernel's
// page and its table of options; overflowing the first drops layers silently and
// the second crashes the kernel. Only a process that is killed between two calls
// leaves part of a stack, which [Stack.Verify] then rejects.
//
// Unmount with [unionmount.Unmount], which flushes first. Any other way silently
// returns the other hard links of a written file to their old data.
//
// aufs is in no mainline kernel, and mounting it needs CAP_SYS_ADMIN in the initial
// user namespace.
//
// Everything is safe for concurrent use. [Stack.Plan] and [Stack.Key] work on
// every system; the rest return [errors.ErrUnsupported] except on Linux.
package aufs

import (
	"context"
	"errors"
	"fmt"
	"time"

	pkgerrors "github.com/pkg/errors"
)

var errNoAUFS = fmt.Errorf("the kernel has no aufs: %w", errors.ErrUnsupported)

// Supported says whether the kernel has aufs, loading the module if need be. nil
// is yes, an error that matches [errors.ErrUnsupported] is no, and any other
// means that it could not tell.
func Supported() error { return pkgerrors.WithStack(supported()) }

// Probe says whether this process can use aufs with layers in dir, by mounting
// dir under a tmpfs in a private mount namespace. It writes nothing in dir, and so
// works on a full disk. The answers are those of [Supported], and the text of a no
// is the reason.
func Probe(ctx context.Context, dir string) error {
	return publicError("probe", dir, probe(ctx, dir))
}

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
