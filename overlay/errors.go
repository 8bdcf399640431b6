package overlay

import (
	"errors"
	"fmt"
	"io/fs"

	pkgerrors "github.com/pkg/errors"

	"github.com/unionkit/unionkit/unionmount"
)

var (
	// ErrDifferentMounts says that Upper and Work are not on one mount of one
	// filesystem.
	ErrDifferentMounts = errors.New("upper and work directories are on different filesystems or mounts")

	// ErrOverlap says that a lower is at or inside another directory of its stack,
	// or that Upper and Work overlap. The kernel accepts those two inside a lower.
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

func newError(op, path string, err error) error {
	return pkgerrors.WithStack(&unionmount.Error{Op: op, Path: path, Err: err})
}

// because returns an error that matches both a sentinel and its cause.
func because(sentinel, cause error) error { return fmt.Errorf("%w: %w", sentinel, cause) }

func invalidf(format string, args ...any) error {
	return pkgerrors.Wrapf(fs.ErrInvalid, format, args...)
}

// An unsupportedError matches errors.ErrUnsupported and says only why.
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
