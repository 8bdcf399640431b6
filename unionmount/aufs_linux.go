package unionmount

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/aufsctl"
	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/procmounts"
)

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
