package dirfd

import (
	"cmp"
	"errors"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// RetryEINTR repeats a call that FUSE or a network filesystem gave up on when the
// runtime sent a signal.
func RetryEINTR(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// uninterrupted is RetryEINTR with the name of the call in its error.
func uninterrupted(op string, call func() error) error {
	return os.NewSyscallError(op, RetryEINTR(call))
}

// Open opens name in dir.
func Open(dir int, name string, flags int, mode uint32) (fd int, err error) {
	err = uninterrupted("openat", func() error {
		fd, err = unix.Openat(dir, name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC|unix.O_LARGEFILE, mode)
		return err
	})
	return fd, err
}

// OpenDir opens the directory name in dir.
func OpenDir(dir int, name string) (int, error) {
	return Open(dir, name, unix.O_RDONLY|unix.O_DIRECTORY, 0)
}

// OpenDirWithin is OpenDir, but returns ErrOtherMount for a mount point.
func OpenDirWithin(dir int, name string) (int, error) {
	mount, err := MountOf(Inode{FD: dir})
	if err != nil {
		return -1, err
	}
	if err := mount.Require(Inode{FD: dir, Name: name}); err != nil {
		return -1, err
	}
	return OpenDir(dir, name)
}

// OpenRoot opens a directory that the caller named, following symlinks.
func OpenRoot(path string, flags int) (int, error) {
	fd, err := unix.Open(path, flags|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return fd, nil
}

// OpenQuietly opens a file or directory for reading, leaving its access time
// alone if permitted.
func OpenQuietly(dir int, name string, flags int) (int, error) {
	flags |= unix.O_RDONLY | unix.O_NONBLOCK | unix.O_NOCTTY
	fd, err := Open(dir, name, flags|unix.O_NOATIME, 0)
	if errors.Is(err, unix.EPERM) {
		return Open(dir, name, flags, 0)
	}
	return fd, err
}

// OpenWithinMount is OpenQuietly, but fails with EXDEV on a mount point before it has
// opened anything. It needs Linux 5.6.
func OpenWithinMount(dir int, name string) (int, error) {
	how := unix.OpenHow{
		Flags:   unix.O_RDONLY | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_NOFOLLOW | unix.O_CLOEXEC | unix.O_LARGEFILE | unix.O_NOATIME,
		Resolve: unix.RESOLVE_NO_XDEV,
	}
	fd, err := unix.Openat2(dir, name, &how)
	if errors.Is(err, unix.EPERM) {
		how.Flags &^= unix.O_NOATIME
		return unix.Openat2(dir, name, &how)
	}
	return fd, err
}

// Path returns a name, in /proc, for whatever fd is open on.
func Path(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// OpenPath opens a directory with O_PATH. It follows symlinks, and returns bare errnos.
func OpenPath(dir int, path string) (fd int, err error) {
	err = RetryEINTR(func() error {
		fd, err = unix.Openat(dir, path, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		return err
	})
	return fd, err
}

// WithShortName calls use with the inode under a name that the kernel takes, though
// i.Name may be a path of any length. Meanwhile it holds at most two descriptors.
func (i Inode) WithShortName(use func(Inode) error) error {
	const longest = unix.PathMax - 64 // leaves room for a Path before it
	opened := -1
	closeOpened := func() {
		if opened >= 0 {
			unix.Close(opened)
		}
	}
	defer closeOpened()
	for len(i.Name) > longest {
		slash := strings.LastIndexByte(i.Name[:longest], '/')
		if slash < 0 {
			return unix.ENAMETOOLONG
		}
		dir, err := OpenPath(i.FD, i.Name[:slash+1])
		if err != nil {
			return err
		}
		closeOpened()
		opened = dir
		rest := strings.TrimLeft(i.Name[slash:], "/") // or a doubled slash would make it absolute
		i = Inode{FD: dir, Name: cmp.Or(rest, ".")}
	}
	return use(i)
}
