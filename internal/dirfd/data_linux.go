package dirfd

import (
	"cmp"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// WriteAt writes all of data.
func WriteAt(fd int, data []byte, offset int64) error {
	for len(data) > 0 {
		n, err := unix.Pwrite(fd, data, offset)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return os.NewSyscallError("write", err)
		case n == 0:
			return io.ErrShortWrite
		default:
			data, offset = data[n:], offset+int64(n)
		}
	}
	return nil
}

// ReadAt makes one read, which returns 0 at the end of the file.
func ReadAt(fd int, buffer []byte, offset int64) (n int, err error) {
	err = uninterrupted("read", func() error {
		n, err = unix.Pread(fd, buffer, offset)
		return err
	})
	return max(n, 0), err
}

// ReadFull fills buffer, or returns io.ErrUnexpectedEOF if the file ends first.
func ReadFull(fd int, buffer []byte, offset int64) error {
	for len(buffer) > 0 {
		n, err := ReadAt(fd, buffer, offset)
		if n == 0 {
			return cmp.Or(err, io.ErrUnexpectedEOF)
		}
		buffer, offset = buffer[n:], offset+int64(n)
	}
	return nil
}

// NextData returns the first offset from the given one on that is not in a hole, or
// size if there is none. It moves the file's offset.
func NextData(fd int, offset, size int64) int64 {
	next, err := unix.Seek(fd, offset, unix.SEEK_DATA)
	switch {
	case errors.Is(err, unix.ENXIO):
		return size
	case err != nil: // a filesystem that cannot tell has no holes
		return offset
	}
	return max(next, offset)
}
