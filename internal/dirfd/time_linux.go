package dirfd

import (
	"errors"
	"math"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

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
