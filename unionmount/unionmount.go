// Package unionmount holds what every union filesystem shares: mount data that
// fits a page ([Data]), the mount call ([Call]), unmounting ([Unmount]) and
// reference counting for many concurrent users ([Manager]).
//
// Mount data is never cut: the kernel would accept it and silently drop layers.
// A nil from Unmount means that the target is no mount point any more, and on
// aufs that no write to a hard-linked file was lost. Nothing here creates or
// deletes a target, or reads the files of a mount except to flush an aufs.
//
// All of that is about the caller's mount namespace. A copy of a mount in
// another one keeps the upper directory in use: see [IsolateDir].
//
// Everything but a Data is safe for concurrent use. Data works on every system;
// what mounts or unmounts returns [errors.ErrUnsupported] except on Linux.
package unionmount

import (
	"context"
	"errors"

	pkgerrors "github.com/pkg/errors"
)

// A Stack is a set of layers that can be mounted as one tree. The Stack types
// of the overlay and aufs packages are two.
type Stack interface {
	// Mount mounts the stack on target, which exists. If it fails it leaves
	// nothing mounted.
	Mount(ctx context.Context, target string) error

	// Verify returns nil if target shows this very stack, all of it. The error
	// matches [ErrMismatch] if target shows something else, and
	// procmounts.ErrNotMounted if it is no mount point. It matches ENOTCONN
	// if target has this stack's FUSE mount, but the server has ended.
	Verify(ctx context.Context, target string) error

	// Key is equal for stacks that mount the same.
	Key() string
}

var (
	// ErrTooManyLayers says that a stack is deeper than its filesystem allows.
	ErrTooManyLayers = errors.New("too many layers")

	// ErrDataTooLong says that mount data would exceed a page or an entry limit.
	ErrDataTooLong = errors.New("mount data does not fit")

	// ErrMismatch says that a target shows, or is held for, something other
	// than the stack in question.
	ErrMismatch = errors.New("target has a different mount")

	// ErrNotFlushed says that an aufs's pseudo-links could not be flushed.
	ErrNotFlushed = errors.New("aufs pseudo-links not flushed")

	// ErrClosed says that a [Manager] has been closed.
	ErrClosed = errors.New("mount manager is closed")
)

// Error is a failure to mount or unmount.
type Error struct {
	// Op is what failed, such as "mount", "remount" or "unmount".
	Op string
	// Path is the path at fault: a layer if one is to blame, else the target.
	Path string
	// Err is the cause. It matches the errno where there is one.
	Err error
	// Message is the kernel's own explanation, where it gives the caller one.
	// mount(2) and umount2(2) do not: they write to the kernel log.
	Message string
}

func (e *Error) Error() string {
	text := e.Op + " " + e.Path
	if e.Err != nil {
		text += ": " + e.Err.Error()
	}
	if e.Message != "" {
		text += " (" + e.Message + ")"
	}
	return text
}

// Unwrap returns e.Err.
func (e *Error) Unwrap() error { return e.Err }

// newError returns err as an *Error with a stack trace, or nil for nil.
func newError(op, path string, err error) error {
	if err == nil {
		return nil
	}
	return pkgerrors.WithStack(&Error{Op: op, Path: path, Err: err})
}

// asError is newError for an error that may hold an *Error already.
func asError(op, path string, err error) error {
	var known *Error
	if errors.As(err, &known) {
		return err
	}
	return newError(op, path, err)
}
