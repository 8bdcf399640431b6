package dirfd

import (
	"errors"

	"golang.org/x/sys/unix"
)

// ID tells an inode from all others, whatever its name.
type ID struct{ Dev, Ino uint64 }

// IDOf returns the ID in a status.
func IDOf(st *unix.Stat_t) ID {
	return ID{uint64(st.Dev), st.Ino} //nolint:unconvert // Dev has 32 bits on MIPS
}

// ErrMoved says that a name no longer leads to the directory that it led to.
var ErrMoved = errors.New("a directory was moved during the call")

// Reopen opens a directory that was seen before, or returns ErrMoved.
func Reopen(dir int, name string, flags int, want ID) (int, error) {
	fd, err := Open(dir, name, flags|unix.O_DIRECTORY, 0)
	if err != nil {
		return -1, err
	}
	st, err := Inode{FD: fd}.Stat()
	if err == nil && IDOf(&st) != want {
		err = ErrMoved
	}
	if err != nil {
		unix.Close(fd)
		return -1, err
	}
	return fd, nil
}
