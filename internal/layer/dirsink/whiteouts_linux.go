package dirsink

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/layer/format"
	"github.com/unionkit/unionkit/internal/layer/merged"
	"github.com/unionkit/unionkit/internal/layer/tree"
	"github.com/unionkit/unionkit/internal/sys/dirfd"
)

// cover says how a directory hides what lies below it.
type cover struct {
	opaque bool
	// hasStrayWhiteouts says that some of its whiteouts may hide nothing.
	hasStrayWhiteouts bool
	// under is what aufs will merge with the directory, marker or not.
	under *merged.File
}

func (s *Sink) innermostCover() *cover { return &s.covers[len(s.covers)-1] }

// planCover makes up for two faults of aufs. It merges directories across a layer
// in which their name is a file, and of several markers it obeys only the lowest.
// So a directory gets a marker wherever aufs would find something to hide, and
// nowhere else; and if there is a marker further down, a whiteout for each name.
func (s *Sink) planCover(dir tree.Dir) (cover, error) {
	plain := cover{opaque: dir.Opaque}
	if s.opts.Format != format.AUFS || len(s.opts.Lowers) == 0 {
		return plain, nil
	}
	if dir.Node == s.tree.Root() {
		return cover{under: s.lowerRoot}, nil
	}
	under, err := s.lowers.Under(s.innermostCover().under, dir.Node.Name())
	if errors.Is(err, unix.EACCES) {
		return plain, nil
	}
	if err != nil || under == nil {
		return cover{}, err
	}
	lower, err := s.tree.Lower(dir.Node)
	opaque := dir.Emptied || !fileOf(lower).IsDir()
	if opaque && !under.Private.Opaque {
		under = nil // this marker is the lowest
	}
	return cover{opaque: opaque, under: under}, err
}

func (s *Sink) writeCover(dir dirfd.Inode, c cover) error {
	var err error
	f := s.opts.Format
	switch {
	case c.opaque && f == format.AUFS:
		err = errors.Join(createAUFSMark(dir.FD, layer.OpaqueName), s.whiteOutAll(dir.FD, c.under))
	case c.opaque:
		err = dir.SetXattr(f.Xattr(format.OpaqueXattr), "y")
	case c.hasStrayWhiteouts && f.IsOverlay() && len(s.covers) > 0:
		// Without an origin, overlay lists the whiteouts of an unmerged directory. A
		// root is always merged.
		err = dir.SetXattr(f.Xattr(format.OriginXattr), "")
	}
	if isRefusal(err) {
		return fmt.Errorf("the marker that hides lower files %w: %w", layer.ErrLoss, err)
	}
	return err
}

// whiteOutAll hides each name in under that dir does not have itself.
func (s *Sink) whiteOutAll(dir int, under *merged.File) error {
	return s.lowers.Each(under, func(name string, _ *merged.File) error {
		_, err := dirfd.Inode{FD: dir, Name: name}.Stat()
		if !errors.Is(err, unix.ENOENT) {
			return err
		}
		err = createAUFSMark(dir, layer.WhiteoutPrefix+name)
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
		s.innermostCover().hasStrayWhiteouts = true
	}
	if s.opts.Format == format.AUFS {
		return createAUFSMark(dir.fd, layer.WhiteoutPrefix+n.Name())
	}
	err = unix.Mknodat(dir.fd, n.Name(), unix.S_IFCHR, 0)
	if errors.Is(err, unix.EPERM) {
		return fmt.Errorf("%w: making a whiteout device takes privilege before Linux 5.8, and a filesystem that has devices; "+
			"fuse-overlayfs also reads the AUFS format: %w", errors.ErrUnsupported, err)
	}
	return os.NewSyscallError("mknodat", err)
}

func createAUFSMark(dir int, name string) error {
	fd, err := dirfd.Open(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, 0o444)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return dirfd.Inode{FD: fd}.Chmod(0o444) // whatever the umask
}
