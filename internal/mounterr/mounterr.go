// Package mounterr makes the errors that the overlay and aufs packages return.
package mounterr

import (
	"errors"

	pkgerrors "github.com/pkg/errors"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/unionmount"
)

// New is for exported functions. It returns err with a stack trace and as a
// *unionmount.Error, unless err holds one already. It returns nil for nil.
func New(op, path string, err error) error {
	var known *unionmount.Error
	if err == nil || errors.As(err, &known) {
		return pkgerrors.WithStack(err)
	}
	return pkgerrors.WithStack(At(op, path, err))
}

// At is for inner functions, which know the path at fault. It keeps the kernel's
// message, if err has one.
func At(op, path string, err error) *unionmount.Error {
	failure := &unionmount.Error{Op: op, Path: path, Err: err}
	var explained *mountsys.KernelError
	if errors.As(err, &explained) {
		failure.Err, failure.Message = explained.Err, explained.Message
	}
	return failure
}
