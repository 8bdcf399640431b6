package unionmount

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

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

// errFlushedLate is the one failure after which the mount is gone.
var errFlushedLate = errors.New("unmounted, but a last write to a hard-linked file may be lost")

func isAUFSEntry(m *procmounts.Info) bool { return m.FSType == "aufs" }

// isAUFS reports whether top, the mount at path, must be flushed. In doubt it
// says yes, so that the flush either works or reports why it cannot.
func isAUFS(path string, top mountsys.Point) bool {
	if !aufsctl.InKernel() {
		return false
	}
	found, err := isType(path, top, aufsctl.Magic, "aufs")
	if err == nil || errors.Is(err, unix.EAGAIN) { // only aufs answers EAGAIN
		return found || err != nil
	}
	// There is no mount table. To wait for a server is better than to lose data.
	var st unix.Statfs_t
	err = unix.Statfs(path, &st)
	if err == nil {
		return uint32(st.Type) == aufsctl.Magic
	}
	isFUSE := errors.Is(err, unix.ENOTCONN) || errors.Is(err, unix.EACCES) // dead, or another user's
	return !isFUSE && !mountsys.IsMissing(err)
}

// unmountAUFS makes one attempt to flush and unmount the aufs at path.
func unmountAUFS(ctx context.Context, path string, opts UnmountOptions) error {
	if ctx.Err() != nil { // the attempt that is made all the same needs its flush
		ctx = context.WithoutCancel(ctx)
	}
	clone, writable, err := flushBeforeUnmount(ctx, path)
	if clone != nil {
		defer clone.Close()
	}
	if err != nil && !mayGoOn(ctx, path, err, opts) {
		return fmt.Errorf("%w: %w", ErrNotFlushed, err)
	}
	detach := opts.Lazy && (!writable || opts.DetachBusyAUFS)
	if err := umount2(path, detach); err != nil {
		if opts.Lazy && !detach && errors.Is(err, unix.EBUSY) {
			return fmt.Errorf("a writable aufs is in use; stop its users, or set DetachBusyAUFS: %w", err)
		}
		return err
	}
	if clone == nil {
		return nil
	}
	// A whole open, write and close fits between the flush and the unmount.
	// The clone has kept the filesystem alive so that this is not lost either.
	if err := clone.FlushDetached(context.WithoutCancel(ctx)); err != nil && !opts.IgnoreFlushError {
		// %v, because a retry would find nothing mounted and report success.
		return fmt.Errorf("%w: %w: %v", ErrNotFlushed, errFlushedLate, err) //nolint:errorlint // as above
	}
	return nil
}

// flushBeforeUnmount leaves no descriptor on the mount at path. The clone is nil
// where there is no need or no way to make one.
func flushBeforeUnmount(ctx context.Context, path string) (clone *aufsctl.FS, writable bool, err error) {
	fs, err := aufsctl.Open(path)
	if errors.Is(err, unix.ENOTDIR) { // a bind mount of one file
		err = aufsctl.ErrNotRoot
	}
	if err != nil {
		return nil, true, err
	}
	defer fs.Close()
	writable = fs.Writable()
	if err := fs.Flush(ctx); err != nil || !writable || !fs.IsRoot() {
		return nil, writable, err
	}
	clone, _ = fs.Clone()
	return clone, true, nil
}

// mayGoOn decides whether to unmount although the flush failed with err.
func mayGoOn(ctx context.Context, path string, err error, opts UnmountOptions) bool {
	switch {
	case errors.Is(err, aufsctl.ErrMaintenance), errors.Is(err, unix.EAGAIN), ctx.Err() != nil:
		return false
	case opts.IgnoreFlushError:
		return true
	}
	return (errors.Is(err, aufsctl.ErrNotRoot) || errors.Is(err, unix.EROFS)) && canFlushElsewhere(path)
}

// canFlushElsewhere reports whether the filesystem at path also has a writable
// mount of its root, whose own unmount will flush it.
func canFlushElsewhere(path string) bool {
	this, err := procmounts.Lookup(path)
	if err != nil {
		return false
	}
	all, err := procmounts.All()
	return err == nil && slices.ContainsFunc(all, func(m *procmounts.Info) bool {
		return m.ID != this.ID && m.Major == this.Major && m.Minor == this.Minor && m.Root == "/" &&
			strings.HasPrefix(m.Options, "rw") && strings.HasPrefix(m.VFSOptions, "rw")
	})
}
