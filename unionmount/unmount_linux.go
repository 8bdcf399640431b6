package unionmount

import (
	"context"
	"errors"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/mountid"
	"github.com/unionkit/unionkit/internal/retry"
)

func mount(c Call) error { return unix.Mount(c.Source, c.Target, c.FSType, c.Flags, c.Data) }

func unmount(ctx context.Context, target string, opts UnmountOptions) error {
	target = trimTarget(target)
	for {
		point, err := mountid.Lstat(target)
		if mountid.IsMissing(err) || err == nil && !point.IsRoot {
			return nil
		}
		if err != nil {
			return newError("unmount", target, err)
		}
		flags := unix.UMOUNT_NOFOLLOW
		if opts.Lazy {
			flags |= unix.MNT_DETACH
		}
		err = retry.Do(ctx, opts.Timeout, func(err error) bool { return errors.Is(err, unix.EBUSY) }, func() error { return unix.Unmount(target, flags) })
		if err != nil {
			return newError("unmount", target, err)
		}
	}
}

// trimTarget drops a final "/" or "/.", which would make the kernel follow a
// symlink whatever the flags say.
func trimTarget(target string) string {
	for len(target) > 1 && (strings.HasSuffix(target, "/") || strings.HasSuffix(target, "/.")) {
		target = target[:len(target)-1]
	}
	return target
}
