package overlay

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
)

// diagnose finds out why a mount failed, since the kernel mostly says only EINVAL.
// Checking after a failure, and not before every mount, keeps success cheap.
func (m *mounter) diagnose(err error) error {
	failure := failureAt("mount", m.target, err)
	errors.As(err, &failure)
	// Without /proc, short names and auxiliary mounts fail as missing files.
	if errors.Is(err, fs.ErrNotExist) && !exists(descriptorDir) && m.allExist() {
		return mountError(m.target, errNoProc)
	}
	errno, fromKernel := failure.Err.(unix.Errno) //nolint:errorlint // a wrapped one has been explained
	if !fromKernel {
		return failure
	}
	if err := m.checkMarker(); err != nil && errno == unix.EINVAL {
		return err
	}
	switch errno {
	case unix.ENOENT, unix.ENOTDIR, unix.EACCES, unix.ENAMETOOLONG, unix.EINVAL, unix.ELOOP:
		path, cause := m.findFault(errno)
		if cause != nil {
			failure.Path, failure.Err = path, cause
		} else if errno == unix.EINVAL {
			failure.Path, failure.Err = m.explainInvalid(failure)
		}
	case unix.EPERM:
		// Before 5.11 the capability counts only in the initial user namespace.
		if dirfd.HasCapability(unix.CAP_SYS_ADMIN) && runningVersion().before(5, 11) {
			failure.Err = unsupported("overlay in a user namespace needs Linux 5.11; set FUSEProgram", errno)
		}
	case unix.ENODEV:
		failure.Err = unsupported("the kernel has no overlayfs", errno)
	case unix.EBUSY:
		failure.Err = wrap(errno, "another mount uses a directory of this stack as its upper or work directory")
	case unix.ESTALE:
		failure.Err = wrap(errno, "the index was made for other directories")
	}
	return failure
}

var errNoProc = unsupported("this stack needs /proc to be mounted", errors.ErrUnsupported)

// allExist reports whether the target and every directory of the stack exist.
func (m *mounter) allExist() bool {
	_, cause := m.findFault(unix.ENOENT)
	return !errors.Is(cause, fs.ErrNotExist)
}

// findFault returns the directory that the kernel must refuse, and why.
func (m *mounter) findFault(errno unix.Errno) (path string, cause error) {
	if _, err := identifyAt(unix.AT_FDCWD, m.target); err != nil {
		return m.target, err
	}
	fds := make([]int, len(m.dirs))
	for i, dir := range m.dirs {
		fd, err := m.open(dir)
		if err != nil {
			return dir.path, err
		}
		fds[i] = fd
	}
	if m.stack.Upper != "" {
		upper, upperErr := dirfd.MountOf(dirfd.Inode{FD: fds[0]})
		work, workErr := dirfd.MountOf(dirfd.Inode{FD: fds[1]})
		if upperErr == nil && workErr == nil && upper != work {
			return m.stack.Work, withCause(ErrDifferentMounts, errno)
		}
	}
	inner, outer := findOverlap(fds)
	if inner != outer {
		return m.dirs[inner].path, wrap(withCause(ErrOverlap, errno), "at or inside "+m.dirs[outer].path)
	}
	return "", nil
}

// findOverlap returns the indexes of a directory and of another that equals or
// contains it on the same filesystem. Without such a pair, both results are 0.
func findOverlap(fds []int) (inner, outer int) {
	index := make(map[identity]int, len(fds))
	ids := make([]identity, len(fds))
	for i, fd := range fds {
		id, err := identifyAt(fd, "")
		if err != nil {
			return 0, 0
		}
		other, taken := index[id]
		if taken {
			return i, other
		}
		ids[i], index[id] = id, i
	}
	for i, fd := range fds {
		for up, below := "..", ids[i]; ; up += "/.." {
			id, err := identifyAt(fd, up)
			if err != nil || id == below || id.dev != below.dev {
				break
			}
			other, taken := index[id]
			if taken {
				return i, other
			}
			below = id
		}
	}
	return 0, 0
}

// explainInvalid returns the path at fault in a failure with EINVAL, and the cause.
func (m *mounter) explainInvalid(failure *unionmount.Error) (path string, cause error) {
	s := m.stack
	upper, err := statfs(s.Upper)
	switch {
	case err != nil:
	case upper.Type == unix.OVERLAYFS_SUPER_MAGIC:
		return s.Upper, wrap(unix.EINVAL, "the upper directory is itself on an overlay")
	case upper.Flags&unix.ST_RDONLY != 0:
		return s.Upper, wrap(unix.EINVAL, "the upper directory is on a read-only mount")
	}
	kernel, kernelErr := runningKernel()
	missing := missingFeature(s, runningVersion())
	switch {
	case s.Label != "" && kernelErr == nil && !kernel.SELinux:
		return failure.Path, unsupported("Label needs SELinux, with a policy loaded", unix.EINVAL)
	case failure.Message != "":
		return failure.Path, unix.EINVAL
	case missing != "":
		return failure.Path, unsupported(missing, unix.EINVAL)
	}
	for _, dir := range m.dirs {
		if err := explainUnbindable(dir.name); err != nil {
			return dir.path, err
		}
	}
	for _, dir := range m.lowers() {
		if isOnNestedOverlay(dir.name) {
			return dir.path, wrap(unix.EINVAL, "it is on an overlay of an overlay, and the kernel allows no third")
		}
	}
	return failure.Path, wrap(unix.EINVAL, "see the kernel's log for the reason")
}

// explainUnbindable says why the kernel makes no private mount of dir, as it must of
// every layer. It returns nil if the kernel does.
func explainUnbindable(dir string) error {
	fd, err := cloneMount(dir)
	if err == nil {
		unix.Close(fd)
	}
	if !errors.Is(err, unix.EINVAL) {
		return nil
	}
	resolved, _ := mountsys.Resolve(dir)
	mounts, _ := procmounts.Under(dir) // without them the reason is less exact
	if len(mounts) > 0 && mounts[0].Mountpoint != resolved && mountsys.InUserNamespace() {
		return fmt.Errorf("it has a mount at %s, which a user namespace may not hide: %w", mounts[0].Mountpoint, unix.EINVAL)
	}
	return wrap(unix.EINVAL, "its mount is unbindable, or belongs to another mount namespace")
}

// isOnNestedOverlay reports whether dir is on an overlay that is too deep to be a layer.
// Beside a layer from /sys, only its depth keeps it from making a filesystem, which
// then cannot be mounted on a file.
func isOnNestedOverlay(dir string) bool {
	st, err := statfs(dir)
	if err != nil || st.Type != unix.OVERLAYFS_SUPER_MAGIC {
		return false
	}
	err = unix.Mount(fsType, os.DevNull, fsType, 0, "lowerdir="+escape(dir)+":"+parameterDir)
	return errors.Is(err, unix.EINVAL)
}

// hasOldParser reports whether overlayfs is known to be older than Linux 6.5.
func hasOldParser() bool {
	filesystem, err := mountsys.OpenFS(fsType)
	if err != nil {
		return false
	}
	defer filesystem.Close()
	return filesystem.IsLegacy()
}

// runningVersion returns the kernel's version, or one that lacks nothing if it
// cannot be read.
func runningVersion() version {
	var name unix.Utsname
	_ = unix.Uname(&name) // a failure leaves no release to parse
	v, err := parseRelease(unix.ByteSliceToString(name.Release[:]))
	if err != nil {
		return version{math.MaxInt}
	}
	return v
}

// needsUserXattr reports whether this process is in a user namespace, where overlay
// cannot use trusted xattrs, on a kernel that has the other kind.
func needsUserXattr() bool { return mountsys.InUserNamespace() && !runningVersion().before(5, 11) }
