package dirfd

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// openLevel opens the directory name in dir and returns its status. It fails
// with ErrOtherMount, having changed nothing, if name is a mount point. Where
// the caller owns the directory and lacks access, a set of the owner's
// permission bits, it adds those to the mode.
func openLevel(dir int, name string, access uint32) (*level, unix.Stat_t, error) {
	fd, err := unix.Openat2(dir, name, &unix.OpenHow{
		Flags:   unix.O_RDONLY | unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_NOATIME | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_NO_XDEV,
	})
	if errors.Is(err, unix.EXDEV) {
		return nil, unix.Stat_t{}, ErrOtherMount
	}
	if err == nil {
		st, err := Inode{FD: fd}.Stat()
		if err == nil && st.Mode&access == access {
			return &level{fd: fd, id: IDOf(&st)}, st, nil
		}
		unix.Close(fd)
	}
	// The mode is restrictive, the directory is another user's, or the kernel is
	// older than 5.6.
	pinned, err := Open(dir, name, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, unix.Stat_t{}, err
	}
	defer unix.Close(pinned)
	if err := requireSameMount(dir, pinned); err != nil {
		return nil, unix.Stat_t{}, err
	}
	return openPinned(pinned, access)
}

// openPinned is openLevel for the directory behind an O_PATH descriptor.
func openPinned(pinned int, access uint32) (*level, unix.Stat_t, error) {
	st, err := Inode{FD: pinned}.Stat()
	if err != nil {
		return nil, st, err
	}
	l := &level{id: IDOf(&st), mode: st.Mode & 0o7777}
	if st.Mode&access != access && mayChmod(&st, access) {
		const ownerShift = 6
		l.modeChanged = errors.Is(unix.Faccessat(pinned, ".", access>>ownerShift, unix.AT_EACCESS), unix.EACCES)
	}
	if l.modeChanged {
		if err := unix.Chmod(Path(pinned), l.mode|access); err != nil {
			// Not wrapped: ENOENT would pass for a directory that has vanished.
			return nil, st, fmt.Errorf("%w, and chmod through /proc failed: %s", unix.EACCES, err.Error())
		}
	}
	l.fd, err = OpenQuietly(pinned, ".", unix.O_DIRECTORY)
	if err != nil {
		if l.modeChanged {
			err = errors.Join(err, unix.Chmod(Path(pinned), l.mode))
		}
		return nil, st, err
	}
	return l, st, nil
}

// mayChmod reports whether the caller can change a directory's mode and, unless
// it is about to empty the directory, change it back.
func mayChmod(st *unix.Stat_t, access uint32) bool {
	if st.Uid != uint32(os.Geteuid()) {
		return false
	}
	return access&unix.S_IWUSR != 0 || !ChmodDropsSetgid(st.Mode, st.Gid)
}

// OwnerReadBits returns the owner's permission bits that it takes to read a file of
// the mode's type, or to list a directory and look at its entries.
func OwnerReadBits(mode uint32) uint32 {
	switch mode & unix.S_IFMT {
	case unix.S_IFREG:
		return unix.S_IRUSR
	case unix.S_IFDIR:
		return readAccess
	}
	return 0
}

// ChmodDropsSetgid reports whether an ordinary user could not put a file's mode
// back: chmod drops the setgid bit for an owner who is not in the group.
func ChmodDropsSetgid(mode, gid uint32) bool {
	if mode&unix.S_ISGID == 0 {
		return false
	}
	groups, _ := os.Getgroups() // without them, only the primary group counts
	return !slices.Contains(append(groups, os.Getegid()), int(gid))
}

func requireSameMount(first, second int) error {
	if first == second {
		return nil
	}
	mount, err := MountOf(Inode{FD: first})
	if err != nil {
		return err
	}
	return mount.Require(Inode{FD: second})
}
