package format

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/sys/dirfd"
)

// A directory may be written to while it is read. These checks turn what can be
// noticed of that into layer.ErrChanged.

var errModified = fmt.Errorf("%w: it was modified; pause the processes that write to the directory", layer.ErrChanged)

// AsChanged explains the errors that a name which has been seen gives if it is gone or
// has become a symlink, and any others that the caller takes for signs of a change.
func AsChanged(err error, others ...unix.Errno) error {
	if err == nil || errors.Is(err, layer.ErrChanged) || errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	for _, sign := range append(others, unix.ENOENT, unix.ELOOP, unix.ENOTDIR) {
		if errors.Is(err, sign) {
			return fmt.Errorf("%w: %w", layer.ErrChanged, err)
		}
	}
	return err
}

// ID returns the inode's identity without its layer.
func (i *Info) ID() dirfd.ID { return dirfd.ID{Dev: i.Identity.Dev, Ino: i.Identity.Ino} }

// CheckUnmodified returns ErrChanged if the inode has been written or replaced since i
// described it. A directory is written when it gains or loses a name.
func (i *Info) CheckUnmodified(inode dirfd.Inode) error {
	st, err := inode.Stat()
	if err != nil {
		return err
	}
	resized := i.Type == layer.TypeFile && st.Size != i.Size
	if resized || dirfd.IDOf(&st) != i.ID() || !inode.ModTime(&st).Equal(i.ModTime) {
		return errModified
	}
	return nil
}

// ReadUnmodified calls read, and returns ErrChanged if the open file was written
// meanwhile or does not have the given size.
func ReadUnmodified(fd int, size int64, read func() error) error {
	before, err := dirfd.Inode{FD: fd}.Stat()
	if err != nil {
		return err
	}
	if err := read(); err != nil {
		return err
	}
	after, err := dirfd.Inode{FD: fd}.Stat()
	if err == nil && (after.Size != size || after.Mtim != before.Mtim) {
		return errModified
	}
	return err
}
