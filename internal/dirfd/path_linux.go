package dirfd

import (
	"cmp"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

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
