// Package mountsys wraps the kernel's mount interfaces: filesystem contexts, mount
// ids, statmount, user namespaces for id maps, and the paths and labels in mounts.
package mountsys

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"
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

// defaultTimeout outlasts a process that is exiting, or that has forked with a
// descriptor and not yet executed, without hiding a real user for long.
const defaultTimeout = 2 * time.Second

const (
	firstPause = 200 * time.Microsecond
	maxPause   = 50 * time.Millisecond
)

// Retry calls attempt, at least once, until it returns nil or an error that is not
// transient. After timeout (two seconds if zero) it returns the last error;
// when ctx ends, one that matches both that and ctx's.
func Retry(ctx context.Context, timeout time.Duration, transient func(error) bool, attempt func() error) error {
	if timeout == 0 {
		timeout = defaultTimeout
	}
	start := time.Now()
	for pause := firstPause; ; pause = min(2*pause, maxPause) {
		err := attempt()
		if err == nil || !transient(err) {
			return err
		}
		left := timeout - time.Since(start)
		if timeout < 0 || left <= 0 {
			return err
		}
		select {
		case <-time.After(min(pause, left)):
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", err, ctx.Err())
		}
	}
}
