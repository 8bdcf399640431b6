package dirfd

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// openLevel opens the directory name in dir and returns its status. It fails
// with ErrOtherMount, having changed nothing, if name is a mount point. The
// owner gets the permission bits in grant, if that is the caller.
func openLevel(dir int, name string, grant uint32) (*level, unix.Stat_t, error) {
	fd, err := unix.Openat2(dir, name, &unix.OpenHow{
		Flags:   unix.O_RDONLY | unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_NOATIME | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_NO_XDEV,
	})
	if errors.Is(err, unix.EXDEV) {
		return nil, unix.Stat_t{}, ErrOtherMount
	}
	if err == nil {
		st, err := Inode{FD: fd}.Stat()
		if err == nil && st.Mode&grant == grant {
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
	return openPinned(pinned, grant)
}

// openPinned is openLevel for the directory behind an O_PATH descriptor.
func openPinned(pinned int, grant uint32) (*level, unix.Stat_t, error) {
	st, err := Inode{FD: pinned}.Stat()
	if err != nil {
		return nil, st, err
	}
	const ownerShift = 6
	mayGrant := st.Mode&grant != grant && st.Uid == uint32(os.Geteuid())
	if mayGrant && errors.Is(unix.Faccessat(pinned, ".", grant>>ownerShift, unix.AT_EACCESS), unix.EACCES) {
		if err := unix.Chmod(Path(pinned), st.Mode&0o7777|grant); err != nil {
			// Not wrapped: ENOENT would pass for a directory that has vanished.
			return nil, st, fmt.Errorf("%w, and chmod through /proc failed: %s", unix.EACCES, err.Error())
		}
	}
	fd, err := OpenQuietly(pinned, ".", unix.O_DIRECTORY)
	if err != nil {
		return nil, st, err
	}
	return &level{fd: fd, id: IDOf(&st)}, st, nil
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
