package mountsys

import (
	"errors"
	"syscall"
)

// KernelError is a call that the kernel refused.
type KernelError struct {
	Err     error  // the errno
	Message string // empty where the kernel wrote only to its log
}

func (e *KernelError) Error() string {
	if e.Message == "" {
		return e.Err.Error()
	}
	return e.Err.Error() + " (" + e.Message + ")"
}

func (e *KernelError) Unwrap() error { return e.Err }

// IsDiskFull reports whether err says that a filesystem or a quota has no room.
func IsDiskFull(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}
