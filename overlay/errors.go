package overlay

import (
	"errors"
	"fmt"
	"io/fs"

	pkgerrors "github.com/pkg/errors"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/unionmount"
)

var (
	// ErrDifferentMounts says that Upper and Work are not on one mount of one
	// filesystem, or not in one btrfs subvolume and one quota project.
	ErrDifferentMounts = errors.New("upper and work directories are on different filesystems or mounts")

	// ErrOverlap says that a lower is at or inside another directory of its stack,
	// or that Upper and Work overlap. Those two may lie inside a lower, except on
	// some kernels before 5.13.
	ErrOverlap = errors.New("directories overlap")

	// ErrVolatileMarker says that Work has served a volatile mount, so that Upper
	// may have lost data if the machine has crashed since. The Path of the
	// [unionmount.Error] is the marker. A caller who trusts Upper, and has
	// unmounted it, removes that with os.RemoveAll and mounts again.
	ErrVolatileMarker = errors.New("left by a volatile mount: the upper directory may be incomplete")

	// ErrDowngraded says that the kernel quietly made a writable stack read-only,
	// or turned off a feature that was asked for. The mount has been undone.
	ErrDowngraded = errors.New("the kernel mounted less than was asked for")
)

// withCause returns an error that matches both a sentinel and its cause.
func withCause(sentinel, cause error) error { return fmt.Errorf("%w: %w", sentinel, cause) }

func invalidf(format string, args ...any) error {
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), fs.ErrInvalid)
}

// An unsupportedError matches errors.ErrUnsupported without adding that
// error's text to the message.
type unsupportedError struct {
	reason string // may be empty
	cause  error
}

func unsupported(reason string, cause error) error { return &unsupportedError{reason, cause} }

func (e *unsupportedError) Error() string {
	if e.reason == "" {
		return e.cause.Error()
	}
	return e.reason + ": " + e.cause.Error()
}

func (e *unsupportedError) Is(target error) bool { return target == errors.ErrUnsupported }
func (e *unsupportedError) Unwrap() error        { return e.cause }

// wrap says what was being done when err occurred. It passes nil through.
func wrap(err error, action string) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", action, err)
}

// publicError is for exported functions. It returns err with a stack trace and as a
// *unionmount.Error, unless err holds one already. It returns nil for nil.
func publicError(op, path string, err error) error {
	if err != nil && !errors.As(err, new(*unionmount.Error)) {
		err = failureAt(op, path, err)
	}
	return pkgerrors.WithStack(err)
}

// failureAt keeps the kernel's message, if err has one.
func failureAt(op, path string, err error) *unionmount.Error {
	failure := &unionmount.Error{Op: op, Path: path, Err: err}
	var explained *mountsys.KernelError
	if errors.As(err, &explained) {
		failure.Err, failure.Message = explained.Err, explained.Message
	}
	return failure
}
