package mountsys

// This file repeats an operation within a time bound and a context.

import (
	"context"
	"fmt"
	"time"
)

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
