package unpack

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tree"
	"github.com/unionkit/unionkit/internal/view"
)

// opacity says how a directory hides what lies below it.
type opacity struct {
	opaque bool
	// hasStrayWhiteouts says that some of its whiteouts may hide nothing.
	hasStrayWhiteouts bool
	// under is what aufs will merge with the directory, marker or not.
	under *view.File
}

func (s *Sink) innermostOpacity() *opacity { return &s.opacities[len(s.opacities)-1] }

// planOpacity makes up for two faults of aufs. It merges directories across a layer
// in which their name is a file, and of several markers it obeys only the lowest.
// So a directory gets a marker wherever aufs would find something to hide, and
// nowhere else; and if there is a marker further down, a whiteout for each name.
func (s *Sink) planOpacity(dir tree.Dir) (opacity, error) {
	plain := opacity{opaque: dir.Opaque}
	if s.opts.Format != layer.AUFS || len(s.opts.Lowers) == 0 {
		return plain, nil
	}
	if dir.Node == s.tree.Root() {
		return opacity{under: s.lowerRoot}, nil
	}
	under, err := s.lowers.Under(s.innermostOpacity().under, dir.Node.Name())
	if errors.Is(err, unix.EACCES) {
		return plain, nil
	}
	if err != nil || under == nil {
		return opacity{}, err
	}
	lower, err := s.tree.Lower(dir.Node)
	opaque := dir.Emptied || !fileOf(lower).IsDir()
	if opaque && !under.Private.Opaque {
		under = nil // this marker is the lowest
	}
	return opacity{opaque: opaque, under: under}, err
}

func (s *Sink) writeOpacity(dir dirfd.Inode, plan opacity) error {
	var err error
	f := s.opts.Format
	switch {
	case plan.opaque:
		err = errors.Join(WriteOpaque(f, dir.FD), s.whiteOutAll(dir.FD, plan.under))
	case plan.hasStrayWhiteouts && len(s.opacities) > 0: // not the root, which overlay always merges
		err = HideWhiteouts(f, dir.FD)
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
		err = WriteWhiteout(s.opts.Format, dir, name)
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
	return WriteWhiteout(s.opts.Format, dir.fd, n.Name())
}
