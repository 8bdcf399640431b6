// Package sandbox gives the example programs a mount namespace of their own, so
// that an ordinary user can run them and no mount can outlive them.
package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

// Exit statuses that are not a command's own, as in docker run.
const (
	StatusUsage     = 2
	StatusFailure   = 125
	StatusCannotRun = 126
	StatusNotFound  = 127
)

// ErrNoNamespace says that the machine lets this user make no mount namespace.
var ErrNoNamespace = errors.New("cannot make a mount namespace")

// Signals are those that ask a program to clean up and end.
var Signals = []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE}

// Interrupted is the cause of a context that a signal has ended.
type Interrupted struct{ Signal syscall.Signal }

func (i Interrupted) Error() string { return fmt.Sprintf("stopped by a signal (%v)", i.Signal) }

// Status is the exit status that a shell would report.
func (i Interrupted) Status() int { return 128 + int(i.Signal) }

// Context returns a context that ends at the first of Signals.
func Context() context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, Signals...)
	go func() { cancel(Interrupted{(<-signals).(syscall.Signal)}) }()
	return ctx
}

// Exit ends the program with status, or as a signal or err says. failure is the
// status for an error.
func Exit(ctx context.Context, program string, status, failure int, err error) {
	var interrupted Interrupted
	if errors.As(context.Cause(ctx), &interrupted) {
		status, failure = interrupted.Status(), interrupted.Status()
		err = withoutCancellation(err)
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", program, err)
		status = failure
	}
	os.Exit(status)
}

// withoutCancellation keeps only what went wrong besides, such as the cleanup.
func withoutCancellation(err error) error {
	joined, isJoined := err.(interface{ Unwrap() []error })
	if isJoined {
		var rest error
		for _, part := range joined.Unwrap() {
			rest = errors.Join(rest, withoutCancellation(part))
		}
		return rest
	}
	if errors.Is(err, context.Canceled) {
		return nil
	}
	return err
}
