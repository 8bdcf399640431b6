package unpack

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tree"
	"github.com/unionkit/unionkit/internal/view"
)

func (s *Sink) writeOpacity(dir dirfd.Inode, plan opacity) error {
	var err error
	f := s.opts.Format
	switch {
	case plan.opaque:
		err = errors.Join(writeOpaque(f, dir.FD), s.whiteOutAll(dir.FD, plan.under))
	case plan.hasStrayWhiteouts && len(s.opacities) > 0: // not the root, which overlay always merges
		err = hideWhiteouts(f, dir.FD)
	}
	if isRefusal(err) {
		return fmt.Errorf("the marker that hides lower files %w: %w", layer.ErrLoss, err)
	}
	return err
}

// whiteOutAll hides each name in under, which may be nil, that dir does not have itself.
func (s *Sink) whiteOutAll(dir int, under *view.File) error {
	return s.lowers.Each(under, func(name string, _ *view.File) error {
		_, err := dirfd.Inode{FD: dir, Name: name}.Stat()
		if !errors.Is(err, unix.ENOENT) {
			return err
		}
		err = writeWhiteout(s.opts.Format, dir, name)
		if errors.Is(err, unix.EEXIST) {
			return nil
		}
		return err
	})
}

// Hide writes a whiteout, or in a Flat directory removes the name.
func (s *Sink) Hide(n *tree.Node, certain bool) error {
	if s.isFlat() {
		return s.Remove(n)
	}
	if err := s.opts.Format.CheckName(n.Name()); err != nil {
		return err
	}
	dir, err := s.open(n.Parent())
	if err != nil {
		return err
	}
	if !certain {
		s.innermostOpacity().hasStrayWhiteouts = true
	}
	return explainTaken(writeWhiteout(s.opts.Format, dir.fd, n.Name()))
}

// writeWhiteout makes the whiteout of a name in the open directory dir.
func writeWhiteout(f layer.Format, dir int, name string) error {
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

// writeOpaque makes the open directory dir opaque.
func writeOpaque(f layer.Format, dir int) error {
	if f == layer.AUFS {
		return createEmpty(dir, layer.OpaqueName)
	}
	return dirfd.Inode{FD: dir}.SetXattr(f.Xattr(layer.OpaqueXattr), layer.OpaqueValue)
}

// hideWhiteouts keeps the whiteouts in the open directory dir from showing if no
// lower layer has that directory. Overlay lists them unless it has an origin.
func hideWhiteouts(f layer.Format, dir int) error {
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
