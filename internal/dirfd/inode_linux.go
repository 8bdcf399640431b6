package dirfd

import (
	"errors"
	"math"
	"os"
	"slices"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Inode is Name in the directory FD, or with no Name the open file FD itself.
type Inode struct {
	FD   int
	Name string
}

// Stat returns the inode's status. On 32-bit systems its times are clamped to the
// years 1901 to 2038: see ModTime.
func (i Inode) Stat() (st unix.Stat_t, err error) {
	if hasShortTimes { // where stat would wrap them around
		extended, err := i.statx(unix.AT_STATX_SYNC_AS_STAT, unix.STATX_BASIC_STATS)
		if err == nil {
			return plainStat(&extended), nil
		}
	}
	err = uninterrupted("stat", func() error {
		if i.Name == "" {
			return unix.Fstat(i.FD, &st)
		}
		return unix.Fstatat(i.FD, i.Name, &st, unix.AT_SYMLINK_NOFOLLOW)
	})
	return st, err
}

// Chown sets the owner.
func (i Inode) Chown(uid, gid uint32) error {
	return uninterrupted("chown", func() error {
		return unix.Fchownat(i.FD, i.Name, int(uid), int(gid), unix.AT_SYMLINK_NOFOLLOW|unix.AT_EMPTY_PATH)
	})
}

// Chmod sets the mode of anything but a symlink.
func (i Inode) Chmod(mode uint32) error {
	if i.Name == "" {
		return uninterrupted("chmod", func() error { return unix.Fchmod(i.FD, mode) })
	}
	// fchmodat follows symlinks, so pin the inode and look at it first.
	fd, err := Open(i.FD, i.Name, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	st, err := Inode{FD: fd}.Stat()
	if err != nil {
		return err
	}
	if st.Mode&unix.S_IFMT == unix.S_IFLNK {
		return os.NewSyscallError("chmod", unix.ELOOP)
	}
	return uninterrupted("chmod", func() error { return unix.Chmod(Path(fd), mode) })
}

// Grant gives the owner the permission bits, if the caller is the owner, and
// reports whether that changed the mode.
func (i Inode) Grant(bits uint32) (changed bool, err error) {
	st, err := i.Stat()
	if err != nil || st.Mode&bits == bits || st.Uid != uint32(os.Geteuid()) {
		return false, err
	}
	return true, i.Chmod(st.Mode&0o7777 | bits)
}

// Readlink returns a symlink's text.
func (i Inode) Readlink() (string, error) {
	var text [unix.PathMax]byte
	n, err := unix.Readlinkat(i.FD, i.Name, text[:])
	return string(text[:max(n, 0)]), os.NewSyscallError("readlinkat", err)
}

// path serves the xattr calls, which have no *at form before Linux 6.13.
func (i Inode) path() string {
	if i.FD == unix.AT_FDCWD {
		return i.Name
	}
	return Path(i.FD) + "/" + i.Name
}

// SetXattr sets an xattr.
func (i Inode) SetXattr(name, value string) error {
	return uninterrupted("setxattr", func() error {
		if i.Name == "" {
			return unix.Fsetxattr(i.FD, name, []byte(value), 0)
		}
		return unix.Lsetxattr(i.path(), name, []byte(value), 0)
	})
}

// RemoveXattr removes an xattr if it is there.
func (i Inode) RemoveXattr(name string) error {
	err := uninterrupted("removexattr", func() error {
		if i.Name == "" {
			return unix.Fremovexattr(i.FD, name)
		}
		return unix.Lremovexattr(i.path(), name)
	})
	if errors.Is(err, unix.ENODATA) || errors.Is(err, unix.ENOTSUP) {
		return nil
	}
	return err
}

// readSized tries the buffer, and without one or if that is too small, asks for the size.
func readSized(op string, buffer []byte, read func([]byte) (int, error)) (string, error) {
	for {
		n, err := read(buffer)
		switch {
		case errors.Is(err, unix.EINTR):
		case errors.Is(err, unix.ERANGE) && buffer != nil:
			buffer = nil
		case err != nil:
			return "", os.NewSyscallError(op, err)
		case n <= len(buffer):
			return string(buffer[:n]), nil
		default:
			buffer = make([]byte, n)
		}
	}
}

// XattrNames returns the sorted names of the xattrs.
func (i Inode) XattrNames() ([]string, error) {
	list, err := readSized("listxattr", nil, func(buffer []byte) (int, error) {
		if i.Name == "" {
			return unix.Flistxattr(i.FD, buffer)
		}
		return unix.Llistxattr(i.path(), buffer)
	})
	if errors.Is(err, unix.ENOTSUP) {
		return nil, nil
	}
	if list == "" {
		return nil, err
	}
	names := strings.Split(strings.TrimSuffix(list, "\x00"), "\x00")
	slices.Sort(names)
	return names, nil
}

// Xattr returns the value of an xattr.
func (i Inode) Xattr(name string) (string, error) {
	return readSized("getxattr", make([]byte, 128), func(buffer []byte) (int, error) {
		if i.Name == "" {
			return unix.Fgetxattr(i.FD, name, buffer)
		}
		return unix.Lgetxattr(i.path(), name, buffer)
	})
}

// ID tells an inode from all others, whatever its name.
type ID struct{ Dev, Ino uint64 }

// IDOf returns the ID in a status.
func IDOf(st *unix.Stat_t) ID {
	return ID{uint64(st.Dev), st.Ino} //nolint:unconvert // Dev has 32 bits on MIPS
}

// SetTimes sets the access and modification times. On a 32-bit system before
// Linux 5.1 it clamps them to the years 1901 to 2038.
func (i Inode) SetTimes(accessed, modified time.Time) error {
	long := [2]struct{ seconds, nanoseconds int64 }{
		{accessed.Unix(), int64(accessed.Nanosecond())},
		{modified.Unix(), int64(modified.Nanosecond())},
	}
	err := i.utimensat(sysUtimensat64, unsafe.Pointer(&long))
	// Older seccomp profiles answer EPERM to calls that they do not know.
	if hasShortTimes && (errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EPERM)) {
		short := [2]unix.Timespec{nearestTimespec(accessed), nearestTimespec(modified)}
		return i.utimensat(unix.SYS_UTIMENSAT, unsafe.Pointer(&short))
	}
	return err
}

// utimensat makes the raw call, since x/sys cannot pass the null path that means
// the descriptor itself.
func (i Inode) utimensat(number uintptr, times unsafe.Pointer) error {
	return uninterrupted("utimensat", func() (err error) {
		var name *byte
		var flags uintptr
		if i.Name != "" {
			flags = unix.AT_SYMLINK_NOFOLLOW
			name, err = unix.BytePtrFromString(i.Name)
			if err != nil {
				return err
			}
		}
		_, _, errno := unix.Syscall6(number, uintptr(i.FD), uintptr(unsafe.Pointer(name)), uintptr(times), flags, 0, 0)
		if errno != 0 {
			return errno
		}
		return nil
	})
}

// ModTime returns the modification time in st, which is the inode's status. It
// asks the kernel again only if a 32-bit system had to clamp that time.
func (i Inode) ModTime(st *unix.Stat_t) time.Time {
	seconds, nanoseconds := st.Mtim.Unix()
	if hasShortTimes && (seconds == math.MaxInt32 || seconds == math.MinInt32) {
		extended, err := i.statx(unix.AT_STATX_SYNC_AS_STAT, unix.STATX_MTIME)
		if err == nil {
			return time.Unix(extended.Mtime.Sec, int64(extended.Mtime.Nsec))
		}
	}
	return time.Unix(seconds, nanoseconds)
}

// nearestTimespec clamps t to what a unix.Timespec can hold.
func nearestTimespec(t time.Time) unix.Timespec {
	spec, err := unix.TimeToTimespec(t)
	if err == nil {
		return spec
	}
	if t.Unix() < 0 {
		return unix.Timespec{Sec: math.MinInt32}
	}
	return unix.Timespec{Sec: math.MaxInt32}
}

// HasCapability reports whether this thread has a CAP_* capability in its own user
// namespace.
func HasCapability(capability int) bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[capability/32].Effective&(1<<(capability%32)) != 0
}
