package aufs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/aufsctl"
	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/unionmount"
)

func flush(ctx context.Context, target string, opts FlushOptions) error {
	err := mountsys.Retry(ctx, opts.Timeout, isTransient, func() error { return flushOnce(ctx, target, opts.Auplink) })
	if err != nil {
		return fmt.Errorf("%w: %w", unionmount.ErrNotFlushed, err)
	}
	return nil
}

// isTransient knows that auplink exits with an errno, and with EINVAL when a
// torn mount table has hidden the mount from it.
func isTransient(err error) bool {
	var exit *exec.ExitError
	if errors.As(err, &exit) {
		errno := unix.Errno(exit.ExitCode())
		return errno == unix.EINVAL || aufsctl.IsTransient(errno)
	}
	return aufsctl.IsTransient(err)
}

func flushOnce(ctx context.Context, target, auplink string) error {
	// Open during auplink's run too, which holds nothing against an unmount.
	fs, err := open(target)
	if auplink != "" && errors.Is(err, aufsctl.ErrNotAUFS) {
		return runAuplink(ctx, auplink, target) // whose verdict the caller asked for
	}
	if err != nil {
		return err
	}
	defer fs.Close()
	switch {
	case !fs.IsRoot():
		return aufsctl.ErrNotRoot
	case auplink != "":
		return runAuplink(ctx, auplink, target)
	}
	return fs.Flush(ctx)
}

func runAuplink(ctx context.Context, program, target string) error {
	target, err := mountsys.Resolve(target) // absolute, so never taken for a flag
	if err != nil {
		return err
	}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, program, target, "flush")
	cmd.Stderr = &stderr
	cmd.WaitDelay = time.Second // for a child of its own that keeps stderr open
	err = cmd.Run()
	if err == nil {
		return nil
	}
	err = fmt.Errorf("%s: %w: %.1000s", program, err, bytes.TrimSpace(stderr.Bytes()))
	if ctx.Err() != nil {
		return fmt.Errorf("%w: %w", err, ctx.Err())
	}
	return err
}
