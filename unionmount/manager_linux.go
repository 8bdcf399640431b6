package unionmount

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/procmounts"
)

var (
	errOtherKey       = fmt.Errorf("held for another stack: %w", ErrMismatch)
	errNothingMounted = fmt.Errorf("the stack reported success: %w", procmounts.ErrNotMounted)
)

// lockTarget returns the locked entry of the path that target leads to.
//
// Any system call on a mount point makes the mount busy for a moment, which could
// fail another caller's Put. So only the parent is resolved beforehand, and the
// last element is examined under its own lock.
func (m *Manager) lockTarget(ctx context.Context, target string) (*entry, error) {
	path, err := mountsys.AbsPath(target)
	if err != nil {
		return nil, err
	}
	for range mountsys.MaxSymlinks + 1 {
		path, err = retryEAGAIN(ctx, m.opts.Unmount, resolveParent, path)
		if err != nil {
			return nil, err
		}
		e, err := m.lock(ctx, path)
		if err != nil {
			return nil, err
		}
		link, err := retryEAGAIN(ctx, m.opts.Unmount, os.Readlink, path)
		if errors.Is(err, unix.EINVAL) || mountsys.IsMissing(err) { // not a symlink
			return e, nil
		}
		m.unlock(e)
		if err != nil {
			return nil, err
		}
		path = mountsys.JoinPath(filepath.Dir(path), link)
	}
	return nil, unix.ELOOP
}

// resolveParent resolves all but the last element of a tidy, absolute path.
func resolveParent(path string) (string, error) {
	dir, name := filepath.Split(path)
	if name == "" || name == ".." {
		return mountsys.Resolve(path)
	}
	dir, err := mountsys.ResolveExisting(dir)
	return filepath.Join(dir, name), err
}

func (m *Manager) topMount(ctx context.Context, path string) (mountsys.Point, error) {
	return retryEAGAIN(ctx, m.opts.Unmount, topMount, path)
}

func (m *Manager) get(ctx context.Context, e *entry, s Stack) error {
	start := time.Now()
	key := s.Key()
	m.forgetIfRemoved(ctx, e, start)
	if e.stack != nil && e.key != key {
		return newError("mount", e.path, errOtherKey)
	}
	top, err := m.topMount(ctx, e.path)
	if err != nil {
		return m.failed(e, start, newError("mount", e.path, err))
	}
	if top.IsRoot && !isServed(e.path) {
		top, err = m.removeDead(ctx, e, s, top)
		if err != nil {
			return m.failed(e, start, err)
		}
	}
	owned := e.owns(ctx, e.path, top)
	if owned && e.stack != nil {
		e.refs++
		return nil
	}
	adopting := top.IsRoot
	if adopting {
		if err := s.Verify(ctx, e.path); err != nil {
			return m.failed(e, start, asError("mount", e.path, err))
		}
	}
	if !owned { // it is owned without a stack if a failed Put has adopted it
		if err := m.checkGone(ctx, e); err != nil {
			return m.failed(e, start, newError("mount", e.path, err))
		}
	}
	if !adopting {
		m.gone(e, start)
		top, err = m.mountStack(ctx, e.path, s)
		if err != nil {
			return m.failed(e, start, err)
		}
	}
	top = withSettledInode(e.path, top)
	if adopting && e.refs == 0 {
		e.refs = 1 // that of the container which survived a restart
	}
	announced := e.mount.IsRoot
	e.refs++
	e.mount, e.seenAt, e.stack, e.key = top, time.Now(), s, key
	if !announced {
		m.observe(Event{Kind: Mounted, Target: e.path, Duration: time.Since(start), Adopted: adopting})
	}
	return nil
}

// withSettledInode is for a kernel that tells mounts apart only with the help of their
// roots' inode numbers. FUSE shows 1 there until somebody has asked its server.
func withSettledInode(path string, top mountsys.Point) mountsys.Point {
	var st unix.Stat_t
	if !top.Unique && top.Ino == 1 && unix.Lstat(path, &st) == nil {
		top.Ino = st.Ino
	}
	return top
}

// isServed reports whether the mount at path has not lost a FUSE server.
func isServed(path string) bool { return !isDisconnected(unix.Statfs(path, new(unix.Statfs_t))) }

func isDisconnected(err error) bool {
	return errors.Is(err, unix.ENOTCONN) || errors.Is(err, unix.ECONNABORTED)
}

// removeDead detaches top, whose server has ended, if it is a FUSE mount of s. It
// returns what the target shows then.
func (m *Manager) removeDead(ctx context.Context, e *entry, s Stack, top mountsys.Point) (mountsys.Point, error) {
	info, err := procmounts.Lookup(e.path)
	if err != nil {
		return top, newError("mount", e.path, err)
	}
	if !strings.HasPrefix(info.FSType, "fuse") {
		return top, newError("mount", e.path, fmt.Errorf("the server of one of its layers has ended: %w", unix.ENOTCONN))
	}
	if e.stack == nil || !top.SameMount(e.mount) {
		if err := s.Verify(ctx, e.path); !isDisconnected(err) && err != nil {
			return top, asError("mount", e.path, err)
		}
	}
	opts := m.opts.Unmount
	opts.Lazy = true // whoever still has it open can do nothing with it
	if err := unmountOne(ctx, e.path, top, opts); err != nil && !errors.Is(err, errLeft) {
		return top, err
	}
	top, err = m.topMount(ctx, e.path)
	return top, newError("mount", e.path, err)
}

// mountStack mounts s on path, which has no mount, and leaves none if it fails.
func (m *Manager) mountStack(ctx context.Context, path string, s Stack) (mountsys.Point, error) {
	if err := s.Mount(ctx, path); err != nil {
		return mountsys.Point{}, asError("mount", path, err)
	}
	ctx = context.WithoutCancel(ctx)
	top, err := m.topMount(ctx, path)
	switch {
	case errors.Is(err, unix.EAGAIN): // an aufs in maintenance mode, which a bare unmount would hang on
		err = errors.Join(err, unmount(ctx, path, m.opts.Unmount))
	case err != nil: // unmount would ask the same question, and fail too
		err = errors.Join(err, os.NewSyscallError("umount2", umount2(path, true)))
	case !top.IsRoot:
		err = errNothingMounted
	}
	return top, newError("mount", path, err)
}

// forgetIfRemoved carries out ManagerOptions.ForgetRemoved, and reports whether it
// has dropped any references. In doubt it keeps them.
func (m *Manager) forgetIfRemoved(ctx context.Context, e *entry, start time.Time) bool {
	if !m.opts.ForgetRemoved || e.refs == 0 {
		return false
	}
	top, err := m.topMount(ctx, e.path)
	if err != nil || e.owns(ctx, e.path, top) || m.checkGone(ctx, e) != nil {
		return false
	}
	m.forget(e, start)
	return true
}

func (m *Manager) put(ctx context.Context, e *entry) error {
	start := time.Now()
	if e.refs > 1 {
		if !m.forgetIfRemoved(ctx, e, start) {
			e.refs--
		}
		return nil
	}
	top, err := m.topMount(ctx, e.path)
	if err != nil {
		return m.failed(e, start, newError("unmount", e.path, err))
	}
	if e.refs == 0 {
		if !top.IsRoot {
			return newError("unmount", e.path, procmounts.ErrNotMounted)
		}
		e.refs, e.mount, e.seenAt = 1, top, time.Now()
		m.observe(Event{Kind: Mounted, Target: e.path, Duration: time.Since(start), Adopted: true})
	}
	err = errLeft
	if e.owns(ctx, e.path, top) {
		err = m.unmountOwn(ctx, e, top, start)
	}
	if errors.Is(err, errLeft) {
		err = newError("unmount", e.path, m.checkGone(ctx, e))
	}
	if err != nil {
		return m.failed(e, start, err)
	}
	m.forget(e, start)
	return nil
}

func (m *Manager) unmountOwn(ctx context.Context, e *entry, top mountsys.Point, start time.Time) error {
	opts := m.opts.Unmount
	if m.opts.MaxDeferred > 0 && isOverlay(e.path, top) {
		return m.detachOverlay(ctx, e, top, start)
	}
	if opts.Recursive && !opts.Lazy { // detaching takes the submounts along
		done, err := tryUnmountTree(ctx, e.path, top, opts, &m.table)
		if done {
			return err
		}
		if err := unmountSubmounts(ctx, e.path, func(*procmounts.Info) bool { return true }, opts); err != nil {
			return err
		}
		// That can have taken seconds, in which another mount may have come on top.
		if err := checkOnTop(e.path, top); err != nil {
			return newError("unmount", e.path, err)
		}
	}
	return unmountOne(ctx, e.path, top, opts)
}

// detachOverlay detaches top, and lets go of it in the background if there is
// room. The kernel tears a filesystem down in whoever lets go of it last.
func (m *Manager) detachOverlay(ctx context.Context, e *entry, top mountsys.Point, start time.Time) error {
	opts := m.opts.Unmount
	opts.Lazy = true
	if err := prepareUnmount(ctx, e.path, top, opts); err != nil {
		return err
	}
	holder, err := dirfd.Open(unix.AT_FDCWD, e.path, unix.O_PATH, 0)
	if err != nil { // then the teardown cannot be deferred
		return unmountPrepared(ctx, e.path, top, opts)
	}
	if err := unmountPrepared(ctx, e.path, top, opts); err != nil {
		unix.Close(holder)
		return err
	}
	select {
	case m.deferred <- struct{}{}:
		e.mount = mountsys.Point{} // the event is the teardown's to send
		e.teardown = func() {
			unix.Close(holder)
			<-m.deferred
			m.observe(Event{Kind: Unmounted, Target: e.path, Duration: time.Since(start)})
		}
	default:
		unix.Close(holder)
	}
	return nil
}

// isOverlay reports whether top, the mount at path, is known to be an overlay.
func isOverlay(path string, top mountsys.Point) bool {
	found, err := isType(path, top, unix.OVERLAYFS_SUPER_MAGIC, "overlay")
	return found && err == nil
}

// gone notes that e's mount is no more.
func (m *Manager) gone(e *entry, start time.Time) {
	if e.mount.IsRoot {
		e.mount = mountsys.Point{}
		m.observe(Event{Kind: Unmounted, Target: e.path, Duration: time.Since(start)})
	}
}

// forget is like gone, and drops all references too.
func (m *Manager) forget(e *entry, start time.Time) {
	e.refs, e.stack, e.key = 0, nil, ""
	m.gone(e, start)
}

func (m *Manager) failed(e *entry, start time.Time, err error) error {
	m.observe(Event{Kind: Failed, Target: e.path, Duration: time.Since(start), Err: err})
	return err
}

func (m *Manager) cleanup(ctx context.Context, dir string) error {
	e, err := m.lockTarget(ctx, dir) // dir may be a target itself
	if err != nil {
		return newError("clean up", dir, err)
	}
	mounted, err := retryEAGAIN(ctx, m.opts.Unmount, prepareUnmountsUnder, e.path)
	m.unlock(e)
	if err != nil {
		return newError("clean up", dir, err)
	}
	// Targets that the table does not show may be mounting, being torn down, or
	// held although gone.
	unlisted := m.pathsWithin(e.path)
	known := slices.Collect(maps.Keys(unlisted))
	for _, path := range mounted {
		delete(unlisted, path)
	}
	err = m.forEachLocked(ctx, append(slices.Collect(maps.Keys(unlisted)), mounted...), m.removeTop)
	if err != nil && ctx.Err() != nil {
		return err
	}
	// Whatever covered a held mount has been unmounted by now, if it can be.
	return errors.Join(err, m.forEachLocked(ctx, known, m.forgetUnlessHidden))
}

// forEachLocked does work for each of paths, which are in an order fit for unmounting.
func (m *Manager) forEachLocked(ctx context.Context, paths []string, work func(context.Context, *entry) error) error {
	return inParallel(paths, func(path string) error {
		e, err := m.lock(ctx, path)
		if err != nil {
			return err
		}
		defer m.unlock(e)
		return work(ctx, e)
	})
}

func (m *Manager) pathsWithin(dir string) map[string]bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	paths := make(map[string]bool)
	for path := range m.entries {
		if mountsys.PathWithin(path, dir) {
			paths[path] = true
		}
	}
	return paths
}

// removeTop unmounts the topmost mount of e's target, whoever made it.
func (m *Manager) removeTop(ctx context.Context, e *entry) error {
	start := time.Now()
	removed, err := unmountTop(ctx, e.path, m.opts.Unmount)
	if err != nil {
		return m.failed(e, start, err)
	}
	// While e's mount exists, no other has its id.
	if removed.SameMount(e.mount) {
		m.forget(e, start)
	}
	return nil
}

// forgetUnlessHidden deals with a target that is still held although it shows no mount.
func (m *Manager) forgetUnlessHidden(ctx context.Context, e *entry) error {
	if e.refs == 0 {
		return nil
	}
	start := time.Now()
	top, err := m.topMount(ctx, e.path)
	if top.IsRoot { // its failure has been reported, or a Get has mounted anew
		return nil
	}
	if err == nil {
		err = m.checkGone(ctx, e)
	}
	if err != nil {
		return m.failed(e, start, newError("unmount", e.path, err))
	}
	m.forget(e, start)
	return nil
}
