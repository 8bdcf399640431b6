package unionmount

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/aufsctl"
	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/procmounts"
)

var (
	// errProcessRoot guards against umount2, which answers a request for the
	// caller's root by making the filesystem read-only and reporting success.
	errProcessRoot = fmt.Errorf("it is this process's root directory: %w", unix.EINVAL)
	errCovered     = fmt.Errorf("another mount covers it: %w", unix.EBUSY)
	// errLeft says that a mount is no longer at its path, but not through this
	// call. It never reaches a caller of the package.
	errLeft = errors.New("the mount has left its path")
)

// stackedAfterCancel is how many stacked mounts Unmount removes once its context
// has ended. Another process could add them for ever.
const stackedAfterCancel = 256

func mount(c Call) error {
	err := unix.Mount(c.Source, c.Target, c.FSType, c.Flags, c.Data)
	if errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("the kernel has no filesystem of type %q: %w: %w", c.FSType, errors.ErrUnsupported, err)
	}
	return err
}

func unmount(ctx context.Context, target string, opts UnmountOptions) error {
	// An absolute path outlives the mount that the working directory is on. It also
	// has no final "/" or "/.", after which the kernel would follow a symlink.
	path, err := mountsys.AbsPath(target)
	if err != nil {
		return newError("unmount", target, err)
	}
	if mountsys.IsSymlink(path) {
		return newError("unmount", path, checkNothingBehind(path, opts))
	}
	if opts.Recursive {
		if err := unmountAllUnder(ctx, path, opts); err != nil {
			return err
		}
	}
	for removed := 0; ; removed++ {
		top, err := retryEAGAIN(ctx, opts, topMount, path)
		if err != nil || !top.IsRoot {
			return newError("unmount", path, err)
		}
		if removed >= stackedAfterCancel && ctx.Err() != nil {
			return newError("unmount", path, ctx.Err())
		}
		err = unmountOne(ctx, path, top, opts)
		if err != nil && !errors.Is(err, errLeft) {
			return err
		}
	}
}

// checkNothingBehind refuses a symlink that leads to what the caller wants unmounted.
// It is not followed, since whoever could write it may not be the caller.
func checkNothingBehind(link string, opts UnmountOptions) error {
	resolved, err := mountsys.Resolve(link)
	if mountsys.IsMissing(err) || errors.Is(err, unix.ELOOP) {
		return nil
	}
	if err != nil {
		return err
	}
	mounted, err := procmounts.Mounted(resolved)
	if err == nil && !mounted && opts.Recursive {
		var mounts []*procmounts.Info
		mounts, err = procmounts.Under(resolved)
		mounted = len(mounts) > 0
	}
	if mounted {
		return fmt.Errorf("it is a symlink, which is not followed; unmount %s: %w", resolved, fs.ErrInvalid)
	}
	return err
}

// topMount describes the topmost mount at path, or returns the zero Point.
func topMount(path string) (mountsys.Point, error) {
	point, err := mountsys.LstatPoint(path)
	if mountsys.IsMissing(err) || err == nil && !point.IsRoot {
		return mountsys.Point{}, nil
	}
	return point, err
}

// isProcessRoot reports whether the mount point at path may be this process's root.
func isProcessRoot(path string, point mountsys.Point) bool {
	root, err := mountsys.StatPoint("/")
	if err == nil && root.Unique == point.Unique {
		return root.ID == point.ID
	}
	// The ids are of two kinds where a filesystem has refused statx.
	resolved, err := mountsys.Resolve(path)
	return resolved == "/" || err != nil && !mountsys.IsMissing(err)
}

// isType reports whether top, the mount at path, is of a filesystem type, without
// waiting for the server of a FUSE or NFS mount.
func isType(path string, top mountsys.Point, magic uint32, name string) (bool, error) {
	found, err := top.IsType(path, magic)
	if err == nil || errors.Is(err, unix.EAGAIN) {
		return found, err
	}
	info, err := procmounts.Lookup(path)
	return err == nil && info.FSType == name, err
}

// unmountOne removes the mount top from path. What lies beneath it stays, and so
// does a mount that takes its place meanwhile. It returns errLeft if top goes by
// other means.
func unmountOne(ctx context.Context, path string, top mountsys.Point, opts UnmountOptions) error {
	if err := prepareUnmount(ctx, path, top, opts); err != nil {
		return err
	}
	return unmountPrepared(ctx, path, top, opts)
}

// prepareUnmount keeps the unmount of top from harming anything else.
func prepareUnmount(ctx context.Context, path string, top mountsys.Point, opts UnmountOptions) error {
	if isProcessRoot(path, top) {
		return newError("unmount", path, errProcessRoot)
	}
	if !opts.Lazy {
		return nil
	}
	// This tells an idle mount without submounts, and looks at no other mount. It only
	// marks the mount, unless somebody has just done the same.
	if !isAUFS(path, top) {
		switch err := unix.Unmount(path, unix.MNT_EXPIRE|unix.UMOUNT_NOFOLLOW); {
		case err == nil:
			return newError("unmount", path, errLeft)
		case errors.Is(err, unix.EAGAIN):
			return nil
		}
	}
	if top.Unique {
		submounts, err := mountsys.Listmount(top.ID)
		if err == nil && len(submounts) == 0 {
			return nil
		}
	}
	// Detaching takes the submounts along: an aufs unflushed, and the peers of a bind.
	return unmountSubmounts(ctx, path, isAUFSEntry, opts)
}

func unmountPrepared(ctx context.Context, path string, top mountsys.Point, opts UnmountOptions) error {
	attempt := func() error { return umount2(path, opts.Lazy) }
	if isAUFS(path, top) {
		attempt = func() error { return unmountAUFS(ctx, path, opts) }
	}
	first := true
	err := mountsys.Retry(ctx, opts.Timeout, aufsctl.IsTransient, func() error {
		if !first {
			if err := checkOnTop(path, top); err != nil {
				return err
			}
		}
		first = false
		err := attempt()
		// EINVAL can mean that someone else was faster, but also that the mount
		// is locked into a user namespace.
		if err != nil && !errors.Is(err, errFlushedLate) && errors.Is(checkOnTop(path, top), errLeft) {
			return errLeft
		}
		return err
	})
	return newError("unmount", path, err)
}

// checkOnTop returns errCovered or errLeft if a mount that was the topmost at path
// no longer is.
func checkOnTop(path string, was mountsys.Point) error {
	now, err := topMount(path)
	if err != nil || now.SameMount(was) {
		return nil // in doubt, the next attempt will tell
	}
	_, err = was.Magic()
	switch {
	case err == nil:
		return errCovered
	case !errors.Is(err, unix.ENOENT) && now.IsRoot && mayBeBeneath(path, was):
		return errCovered
	}
	return errLeft
}

// mayBeBeneath reports whether one of the covered mounts at path may be was.
func mayBeBeneath(path string, was mountsys.Point) bool {
	resolved, err := mountsys.Resolve(path)
	if err != nil {
		return true
	}
	mounts, err := procmounts.Under(resolved)
	if err != nil {
		return true
	}
	stacked := slices.DeleteFunc(mounts, func(m *procmounts.Info) bool { return m.Mountpoint != resolved })
	return len(stacked) > 1 && slices.ContainsFunc(stacked[1:], func(m *procmounts.Info) bool { return mayHaveDevice(m, was.Dev) })
}

func umount2(path string, lazy bool) error {
	if lazy {
		return unix.Unmount(path, unix.UMOUNT_NOFOLLOW|unix.MNT_DETACH)
	}
	return unix.Unmount(path, unix.UMOUNT_NOFOLLOW)
}
