package unpack

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// WriteWhiteout makes the whiteout of a name in the open directory dir.
func WriteWhiteout(f layer.Format, dir int, name string) error {
	if f == layer.AUFS {
		return createEmpty(dir, layer.WhiteoutFile(name))
	}
	err := unix.Mknodat(dir, name, unix.S_IFCHR, 0)
	if errors.Is(err, unix.EPERM) {
		return fmt.Errorf("%w: making a whiteout device takes privilege before Linux 5.8, and a filesystem that has devices; "+
			"fuse-overlayfs also reads the AUFS format: %w", errors.ErrUnsupported, err)
	}
	return os.NewSyscallError("mknodat", err)
}

// WriteOpaque makes the open directory dir opaque.
func WriteOpaque(f layer.Format, dir int) error {
	if f == layer.AUFS {
		return createEmpty(dir, layer.OpaqueName)
	}
	return dirfd.Inode{FD: dir}.SetXattr(f.Xattr(layer.OpaqueXattr), layer.OpaqueValue)
}

// HideWhiteouts keeps the whiteouts in the open directory dir from showing if no
// lower layer has that directory. Overlay lists them unless it has an origin.
func HideWhiteouts(f layer.Format, dir int) error {
	if !f.IsOverlay() {
		return nil
	}
	return dirfd.Inode{FD: dir}.SetXattr(f.Xattr(layer.OriginXattr), "")
}

func createEmpty(dir int, name string) error {
	fd, err := dirfd.Open(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, layer.AUFSFileMode)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return dirfd.Inode{FD: fd}.Chmod(layer.AUFSFileMode) // whatever the umask
}
