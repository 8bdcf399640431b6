package dirfd

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

var (
	// ErrOtherMount is the error for work that stops at a mount. It matches EBUSY.
	ErrOtherMount = fmt.Errorf("another filesystem is mounted there; unmount it first: %w", unix.EBUSY)
	// ErrUnknownMount says that the kernel has no way to name a file's mount.
	ErrUnknownMount = fmt.Errorf("cannot tell which mount a file is on; mount /proc or use Linux 5.8 or later: %w",
		errors.ErrUnsupported)
)

// Mount is a mount's id in the mount table. Unlike a device number, it tells a
// bind mount from its source and takes a btrfs subvolume for part of its mount.
// The id is not reused while a file on the mount is open.
type Mount uint64

// MountOf returns the mount that an inode is on: for a mount point, the topmost
// mount there. It takes one system call from Linux 5.8, and never guesses.
func MountOf(i Inode) (Mount, error) {
	// DONT_SYNC keeps FUSE and NFS from asking a server that may be gone.
	st, err := i.statx(unix.AT_STATX_DONT_SYNC, unix.STATX_MNT_ID)
	if err == nil && st.Mask&unix.STATX_MNT_ID != 0 {
		return Mount(st.Mnt_id), nil
	}
	if errors.Is(err, unix.ENOENT) {
		return 0, err
	}
	return mountWithoutStatx(i)
}

// Contains reports whether the inode is on m.
func (m Mount) Contains(i Inode) (bool, error) {
	found, err := MountOf(i)
	return err == nil && found == m, err
}

// Require returns ErrOtherMount unless the inode is on m.
func (m Mount) Require(i Inode) error {
	contained, err := m.Contains(i)
	if err == nil && !contained {
		return ErrOtherMount
	}
	return err
}

// Stat is Inode.Stat and Contains for the price of one of them. It returns no
// status for an inode on another mount.
func (m Mount) Stat(i Inode) (st unix.Stat_t, contained bool, err error) {
	const wanted = unix.STATX_BASIC_STATS | unix.STATX_MNT_ID
	extended, err := i.statx(unix.AT_STATX_SYNC_AS_STAT, wanted)
	switch {
	case errors.Is(err, unix.ENOENT):
		return st, false, err
	case err != nil: // an old kernel, or a mounted filesystem that does not answer
		contained, err = m.Contains(i)
		if contained {
			st, err = i.Stat()
		}
		return st, contained, err
	}
	found := Mount(extended.Mnt_id)
	if extended.Mask&unix.STATX_MNT_ID == 0 {
		found, err = mountWithoutStatx(i)
	}
	if err != nil || found != m {
		return st, false, err
	}
	return plainStat(&extended), true, nil
}

// StatWithin is Stat, but returns ErrOtherMount for an inode on another mount.
func (m Mount) StatWithin(i Inode) (unix.Stat_t, error) {
	st, contained, err := m.Stat(i)
	if err == nil && !contained {
		err = ErrOtherMount
	}
	return st, err
}

// mountWithoutStatx serves kernels before 5.8. Most disk filesystems give file
// handles, which come with the mount's id. The rest need /proc.
func mountWithoutStatx(i Inode) (Mount, error) {
	_, id, err := unix.NameToHandleAt(i.FD, i.Name, unix.AT_EMPTY_PATH)
	if err == nil {
		return Mount(id), nil
	}
	if i.Name == "" {
		return mountInProc(i.FD)
	}
	// O_PATH never calls the filesystem's open.
	fd, err := Open(i.FD, i.Name, unix.O_PATH, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	return mountInProc(fd)
}

func mountInProc(fd int) (Mount, error) {
	value, err := FDInfo(fd, "mnt_id")
	if err != nil {
		return 0, err
	}
	id, err := strconv.ParseUint(value, 10, 64)
	if err != nil {
		return 0, ErrUnknownMount
	}
	return Mount(id), nil
}

// FDInfo returns a field of a descriptor's file in /proc/self/fdinfo, or "" if
// the field or /proc is missing.
func FDInfo(fd int, field string) (string, error) {
	info, err := os.ReadFile("/proc/self/fdinfo/" + strconv.Itoa(fd))
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) {
		return "", nil
	}
	_, rest, _ := strings.Cut(string(info), "\n"+field+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	return value, err
}

func (i Inode) statx(flags, mask int) (st unix.Statx_t, err error) {
	flags |= unix.AT_SYMLINK_NOFOLLOW | unix.AT_NO_AUTOMOUNT | unix.AT_EMPTY_PATH
	err = uninterrupted("statx", func() error { return unix.Statx(i.FD, i.Name, flags, mask, &st) })
	return st, err
}

// plainStat converts the result of statx to that of stat.
func plainStat(from *unix.Statx_t) unix.Stat_t {
	st := unix.Stat_t{
		Ino:    from.Ino,
		Mode:   uint32(from.Mode),
		Uid:    from.Uid,
		Gid:    from.Gid,
		Size:   int64(from.Size),
		Blocks: int64(from.Blocks),
		Atim:   nearestTimespec(time.Unix(from.Atime.Sec, int64(from.Atime.Nsec))),
		Mtim:   nearestTimespec(time.Unix(from.Mtime.Sec, int64(from.Mtime.Nsec))),
		Ctim:   nearestTimespec(time.Unix(from.Ctime.Sec, int64(from.Ctime.Nsec))),
	}
	assign(&st.Dev, unix.Mkdev(from.Dev_major, from.Dev_minor))
	assign(&st.Rdev, unix.Mkdev(from.Rdev_major, from.Rdev_minor))
	assign(&st.Nlink, uint64(from.Nlink))
	assign(&st.Blksize, uint64(from.Blksize))
	return st
}

// assign sets a field whose type depends on the architecture.
func assign[T int32 | int64 | uint32 | uint64](field *T, value uint64) { *field = T(value) }
