package view

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// A directory may be written to while it is read. These checks turn what can be
// noticed of that into layer.ErrChanged.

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

// IDOf returns the inode's identity without its layer.
func IDOf(i *layer.Info) dirfd.ID { return dirfd.ID{Dev: i.Identity.Dev, Ino: i.Identity.Ino} }

// CheckUnmodified returns ErrChanged if the inode has been written or replaced since i
// described it. A directory is written when it gains or loses a name.
func CheckUnmodified(i *layer.Info, inode dirfd.Inode) error {
	st, err := inode.Stat()
	if err != nil {
		return err
	}
	resized := i.Type == layer.TypeFile && st.Size != i.Size
	if resized || dirfd.IDOf(&st) != IDOf(i) || !inode.ModTime(&st).Equal(i.ModTime) {
		return layer.ErrModified
	}
	return nil
}
