package overlay

import (
	"context"
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/internal/record"
)

// What the kernel makes in Work.
const (
	scratchDir     = "/work"
	volatileMarker = "/work/incompat/volatile"
	indexDir       = "/index"
)

// A workState remembers what Work held before a mount. The kernel writes there
// before it has checked the lowers, and does not clean up if it then fails. Even
// a volatile marker stays, and would make the next mount fail.
type workState struct {
	path       string // empty if there is no Work
	fd         int    // open for reading
	hadScratch bool
	mayIndex   bool // the mount may make an index that was not there
	mayMark    bool // the mount may leave a volatile marker
	mayFill    bool // the mount may make fuseFiller

	// With an index the kernel ties Upper to the top lower by an xattr. These
	// are empty unless the mount may be the one to do so.
	upper, origin string
}

func (m *mounter) inspectWork() error {
	fd, err := mountsys.OpenLayer(m.dirs[1].name)
	if err != nil {
		return mountError(m.dirs[1].path, err)
	}
	m.cleanups = append(m.cleanups, func() { unix.Close(fd) })
	path, err := m.usablePath(m.dirs[1])
	if err != nil {
		return err
	}
	m.work = workState{
		path:       path,
		fd:         fd,
		hadScratch: exists(path + scratchDir),
		mayIndex:   m.stack.Index && !exists(path+indexDir),
		mayMark:    m.stack.Volatile,
		mayFill:    m.stack.FUSEProgram != "" && len(m.lowers()) == 0 && !exists(path+fuseFiller),
	}
	if m.stack.Index {
		return m.inspectOrigin()
	}
	return nil
}

// checkCopyUp refuses a Work from which files cannot be renamed into Upper. The kernel
// only checks that the two are on one mount.
func (m *mounter) checkCopyUp() error {
	upper, err := identifyAt(m.upper.FD, "")
	if err != nil {
		return err
	}
	work, err := identifyAt(m.work.fd, "")
	switch {
	case err != nil:
		return err
	case upper.dev != work.dev:
		return wrap(withCause(ErrDifferentMounts, unix.EINVAL), "it is in another filesystem or subvolume than Upper")
	case inheritedProject(m.upper.FD) != inheritedProject(m.work.fd):
		return wrap(withCause(ErrDifferentMounts, unix.EINVAL), "it is in another quota project than Upper")
	}
	return nil
}

// inheritedProject returns the quota project that new files in an open directory get.
func inheritedProject(dir int) uint32 {
	var attributes struct { // fsxattr
		flags, _, _, project uint32
		_                    [3]uint32
	}
	const (
		request        = mountsys.IoctlRead | unsafe.Sizeof(attributes)<<16 | 'X'<<8 | 31 // FS_IOC_FSGETXATTR
		inheritProject = 0x200                                                            // FS_XFLAG_PROJINHERIT
	)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(dir), request, uintptr(unsafe.Pointer(&attributes)))
	if errno != 0 || attributes.flags&inheritProject == 0 {
		return 0
	}
	return attributes.project
}

// noteLowers is for a mount that hides their paths from the mount table, where
// whiteout.Remove looks for them. A container must start on a full disk all the same.
func (m *mounter) noteLowers() error {
	if m.work.path == "" || m.hasNotedLowers {
		return nil
	}
	m.hasNotedLowers = true
	var paths []string
	for _, dir := range m.lowers() {
		paths = append(paths, dir.name)
	}
	err := mountsys.NoteLowers(m.work.path, m.source, paths)
	if err != nil && !mountsys.IsDiskFull(err) && !errors.Is(err, unix.EROFS) {
		return mountError(m.stack.Work, err)
	}
	return nil
}

// usablePath returns a name of dir that leaves room for what the kernel makes in it.
func (m *mounter) usablePath(dir directory) (string, error) {
	if len(dir.name+volatileMarker+"/dirty") < unix.PathMax {
		return dir.name, nil
	}
	fd, err := m.open(dir)
	if err != nil {
		return "", mountError(dir.path, err)
	}
	return dirfd.Path(fd), nil
}

func (m *mounter) inspectOrigin() error {
	upper, err := m.usablePath(m.dirs[0])
	if err != nil {
		return err
	}
	origin := "trusted.overlay.origin"
	if m.stack.UserXattr {
		origin = "user.overlay.origin"
	}
	if _, err := unix.Getxattr(upper, origin, nil); errors.Is(err, unix.ENODATA) {
		m.work.upper, m.work.origin = upper, origin
	}
	return nil
}

func (m *mounter) checkMarker() error {
	if m.work.path != "" && exists(m.work.path+volatileMarker) {
		return mountError(m.dirs[1].name+volatileMarker, withCause(ErrVolatileMarker, unix.EINVAL))
	}
	return nil
}

func exists(path string) bool {
	var st unix.Stat_t
	return unix.Lstat(path, &st) == nil
}

// restore removes what a failed mount has made, by name and never recursively.
// How much of it exists depends on how far the kernel got.
func (w workState) restore() {
	if w.path == "" {
		return
	}
	if w.mayMark {
		_ = unix.Unlink(w.path + volatileMarker + "/dirty")
		_ = unix.Rmdir(w.path + volatileMarker)
		_ = unix.Rmdir(w.path + scratchDir + "/incompat")
	}
	if w.origin != "" {
		_ = unix.Removexattr(w.upper, w.origin)
	}
	if w.mayIndex {
		_ = unix.Rmdir(w.path + indexDir)
	}
	if w.mayFill {
		_ = unix.Rmdir(w.path + fuseFiller)
	}
	if !w.hadScratch {
		_ = unix.Rmdir(w.path + scratchDir)
	}
}

// checkUpperUnused refuses an Upper or a Work that another mount is writing to. It
// asks nothing about those that have never been used.
func (m *mounter) checkUpperUnused(ctx context.Context) error {
	if !m.upper.IsNew() || m.work.hadScratch {
		if err := m.awaitUnused(ctx, m.dirs[0], m.upper.FD); err != nil {
			return err
		}
	}
	if !m.work.hadScratch || m.upper.Record.Mounted {
		return nil
	}
	// Work may have served another upper.
	return m.awaitUnused(ctx, m.dirs[1], m.work.fd)
}

// checkLowerUnused refuses a lower that is the upper of a live mount.
func (m *mounter) checkLowerUnused(ctx context.Context, lower directory) error {
	fd, err := mountsys.OpenLayer(lower.name)
	if err != nil {
		return mountError(lower.path, err)
	}
	// The question takes the kernel's lock for a moment, which another question, or a
	// mount with an index, would take for a live mount's.
	release := func() {
		record.Asking.Drop(fd)
		unix.Close(fd)
	}
	if m.stack.Index {
		m.cleanups = append(m.cleanups, release)
	} else {
		defer release()
	}
	_ = mountsys.ClaimAlone(ctx, fd, record.Asking) // without it, a wrong answer is only asked again
	return m.awaitUnused(ctx, lower, fd)
}

func (m *mounter) awaitUnused(ctx context.Context, dir directory, fd int) error {
	err := mountsys.AwaitUnused(ctx, func() bool {
		claimed, _ := record.AsUpper.IsHeld(fd) // where locks fail, nobody has one
		return claimed || m.isLockedByKernel(dir, fd)
	})
	if err != nil {
		return mountError(dir.path, err)
	}
	return nil
}

// isLockedByKernel reports whether dir is the upper or work directory of an overlay,
// in whatever namespace. The kernel locks both, but heeds the lock only for a mount
// with an index. This one cannot succeed, since its upper is its own work directory.
func (m *mounter) isLockedByKernel(dir directory, fd int) bool {
	const longestName = 1 << 10 // three of them must fit a page
	name := dir.name
	if len(name) > longestName || escape(name) != name {
		name = dirfd.Path(fd)
	}
	err := unix.Mount(fsType, m.target, fsType, 0, "index=on,lowerdir="+name+",upperdir="+name+",workdir="+name)
	return errors.Is(err, unix.EBUSY)
}
