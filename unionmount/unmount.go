package unionmount

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/unionkit/unionkit/internal/mountsys"
)

// UnmountOptions adjusts [Unmount].
type UnmountOptions struct {
	// Lazy detaches a busy mount, which then lives on, unseen, until its last
	// user leaves. Success then does not mean that the upper directory is free.
	Lazy bool
	// Recursive also unmounts all that is below the target, which need not be a
	// mount point itself. It goes on past failures and returns them all.
	Recursive bool
	// Timeout bounds the retries of each busy mount. Zero means two seconds, and
	// a negative value a single attempt.
	Timeout time.Duration

	// IgnoreFlushError unmounts an aufs whose pseudo-links could not be flushed.
	// Other hard links of a written file then return to their old data.
	IgnoreFlushError bool
	// DetachBusyAUFS lets Lazy detach a busy, writable aufs, although what its
	// users write to hard-linked files from then on can never be flushed.
	DetachBusyAUFS bool
}

// Unmount removes every mount stacked on target. It is safe on any filesystem.
//
// A target that is no mount point, or does not exist, is success. A final symlink
// is not followed, and if it leads to a mount the error matches [io/fs.ErrInvalid].
// A busy mount is retried until opts.Timeout or the end of ctx; the error then
// matches EBUSY, and ctx's error if that ended it.
// One attempt is made even if ctx has ended, so that cleanup after a
// cancellation works. Errors are of type [*Error].
//
// Where the target holds a recursive bind of a shared directory, such as /dev, the
// original keeps its submounts. The bind is made a slave to that end.
//
// Success does not free the upper directory while another mount namespace holds
// a copy of the mount. See [IsolateDir].
//
// An aufs has its pseudo-links flushed before every attempt, and stays mounted
// if that fails; the error then matches [ErrNotFlushed]. A flush stops if ctx
// ends during it, but runs to its end if ctx had ended before.
func Unmount(ctx context.Context, target string, opts UnmountOptions) error {
	return unmount(ctx, target, opts)
}

// retryEAGAIN asks about path until the answer is not EAGAIN, which is all that an
// aufs says while another thread finishes a flush.
func retryEAGAIN[T any](ctx context.Context, opts UnmountOptions, ask func(string) (T, error), path string) (answer T, err error) {
	again := func(err error) bool { return errors.Is(err, syscall.EAGAIN) }
	err = mountsys.Retry(ctx, opts.Timeout, again, func() error {
		answer, err = ask(path)
		return err
	})
	if again(err) {
		err = fmt.Errorf("%w: %w", syscall.EBUSY, err)
	}
	return answer, err
}

// Propagation says which other mount namespaces see the mounts under a
// directory. See mount_namespaces(7).
type Propagation int

const (
	// Shared receives mounts and unmounts from the directory's parent mount, and sends
	// its own to the namespaces that are created afterwards.
	Shared Propagation = iota
	// Slave only receives them.
	Slave
	// Private neither sends nor receives them.
	Private
)

// IsolateDir makes dir, the directory that holds a driver's targets, a mount of
// its own with the given propagation. Call it at startup, before the first Get.
//
// For each layer of a new overlay the kernel scans all mounts attached to the
// layer's own mount. With the targets among them, each container slows down the
// next; on their own mount they cost nothing. So keep the layers outside dir.
//
// A new mount namespace starts with a copy of every mount, which keeps an upper
// directory in use after Unmount, so that its next mount is refused. With [Shared],
// the unmount also removes the copies, except in a namespace that has made its own
// private. Removing the target directory removes those too.
//
// If dir is a mount point already, as after a restart, only its propagation is
// set. If it is not, but has mounts under it, which a new mount would hide, the
// error matches EBUSY. [Unmount] or [Manager.Cleanup] of dir undoes it.
func IsolateDir(dir string, propagation Propagation) error {
	if err := isolateDir(dir, propagation); err != nil {
		return newError("isolate", dir, err)
	}
	return nil
}
