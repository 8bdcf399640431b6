package dirfd

import (
	"errors"
	"os"
	"slices"
	"strings"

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

// readSized asks for the size first, since the answer is nearly always zero.
func readSized(op string, read func([]byte) (int, error)) (string, error) {
	var buffer []byte
	for {
		n, err := read(buffer)
		switch {
		case errors.Is(err, unix.EINTR):
		case errors.Is(err, unix.ERANGE) && buffer != nil: // it has grown meanwhile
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
	list, err := readSized("listxattr", func(buffer []byte) (int, error) {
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
	return readSized("getxattr", func(buffer []byte) (int, error) {
		if i.Name == "" {
			return unix.Fgetxattr(i.FD, name, buffer)
		}
		return unix.Lgetxattr(i.path(), name, buffer)
	})
}
