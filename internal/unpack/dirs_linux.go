package unpack

import (
	"errors"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tree"
)

// dirState is what is kept until Finish about a directory that is listed or was
// there before the layer.
type dirState struct {
	listed *layer.Attrs // with the host's ids
	before *layer.Attrs
	// hasDefaultACL says that new files inherit an ACL, which must be taken off them.
	hasDefaultACL bool
}

func (s *Sink) stateOf(n *tree.Node) *dirState {
	state := s.dirs[n]
	if state == nil {
		state = new(dirState)
		s.dirs[n] = state
	}
	return state
}

func (s *Sink) hasDefaultACL(n *tree.Node) bool {
	state := s.dirs[n]
	return state != nil && state.hasDefaultACL
}

// open returns the directory n, which stays open until the next call.
func (s *Sink) open(n *tree.Node) (*openDir, error) {
	if int(s.openDirs.count.Load()) > keptOpen+s.workers.maxHeldDirs() {
		if err := s.workers.drain(); err != nil {
			return nil, err
		}
	}
	return s.openDirs.open(n)
}

// SetDirAttrs keeps a directory's attributes for LeaveDir.
func (s *Sink) SetDirAttrs(n *tree.Node, attrs layer.Attrs) error {
	attrs, err := s.hostAttrs(n, layer.TypeDir, attrs)
	if err != nil {
		return err
	}
	s.stateOf(n).listed = &attrs
	return s.opts.Budget.AddDir(attrs.Xattrs)
}

// MakeDir puts n on disk, open to its owner until LeaveDir gives it its attributes.
func (s *Sink) MakeDir(n *tree.Node) error {
	if err := s.opts.Format.CheckName(n.Name()); err != nil {
		return err
	}
	var inTheWay tree.Lower
	if s.isFlat() {
		var err error
		inTheWay, err = s.tree.Lower(n)
		if err != nil {
			return err
		}
	}
	parent, err := s.open(n.Parent())
	if err != nil {
		return err
	}
	inode := dirfd.Inode{FD: parent.fd, Name: n.Name()}
	s.hasPseudoLinks = s.hasPseudoLinks || n.Name() == layer.PseudoLinkDir
	if fileOf(inTheWay).IsDir() {
		return s.adoptDir(n, inode, &inTheWay.Entry().Attrs)
	}
	if inTheWay != nil {
		if err := dirfd.RemoveAll(s.ctx, s.rootFD, inode.FD, inode.Name); err != nil {
			return err
		}
	}
	return s.createDir(n, inode)
}

func (s *Sink) createDir(n *tree.Node, inode dirfd.Inode) error {
	mode := uint32(0o755)
	state := s.dirs[n]
	if state != nil {
		mode = state.listed.Mode&0o055 | 0o700 // usually the final mode, which saves a chmod
	}
	if err := unix.Mkdirat(inode.FD, inode.Name, mode); err != nil {
		return os.NewSyscallError("mkdirat", err)
	}
	if s.hasDefaultACL(n.Parent()) {
		if err := errors.Join(inode.RemoveXattr(layer.DefaultACL), inode.RemoveXattr(layer.AccessACL)); err != nil {
			return err
		}
	}
	if s.euid == 0 {
		return nil
	}
	_, err := inode.Grant(0o700) // the umask may have shut the owner out
	return err
}

// adoptDir prepares a directory that was there before the layer.
func (s *Sink) adoptDir(n *tree.Node, inode dirfd.Inode, before *layer.Attrs) error {
	state := s.stateOf(n)
	state.before = before
	state.hasDefaultACL = slices.ContainsFunc(before.Xattrs, func(x layer.Xattr) bool { return x.Name == layer.DefaultACL })
	_, err := inode.Grant(0o700)
	return err
}

// Remove takes whatever is at n off the disk, once no worker can be writing to it.
func (s *Sink) Remove(n *tree.Node) error {
	if err := s.workers.drain(); err != nil {
		return err
	}
	parent, err := s.open(n.Parent())
	if err != nil {
		return err
	}
	s.openDirs.closeFrom(n.Depth())
	delete(s.dirs, n)
	if s.recipe != nil {
		return s.recipe.SetAside(n.Path(), dirfd.Inode{FD: parent.fd, Name: n.Name()})
	}
	return dirfd.RemoveAll(s.ctx, s.rootFD, parent.fd, n.Name())
}
