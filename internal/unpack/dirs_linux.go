package unpack

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tree"
	"github.com/unionkit/unionkit/internal/view"
)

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

// MakeDir puts n on disk, open to its owner until LeaveDir gives it its attributes.
func (s *Sink) MakeDir(n *tree.Node) error {
	if err := s.opts.Format.CheckName(n.Name()); err != nil {
		return err
	}
	if err := s.checkSpelling(n); err != nil {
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
		if err := s.adoptDir(n, inode, &inTheWay.Entry().Attrs); err != nil {
			return err
		}
		if err := s.flush.includeFilesystem(inode, fileOf(inTheWay).Identity.Dev); err != nil {
			return err
		}
		return s.learnSpellings(n)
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
		return explainTaken(os.NewSyscallError("mkdirat", err))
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

// Remove takes whatever is at n off the disk.
func (s *Sink) Remove(n *tree.Node) error {
	if err := s.checkSpelling(n); err != nil {
		return err
	}
	if err := s.forget(n); err != nil {
		return err
	}
	parent, err := s.open(n.Parent())
	if err != nil {
		return err
	}
	delete(s.spellings, spelling{n.Parent(), n.Name()})
	if s.recipe != nil {
		return s.recipe.SetAside(n.Path(), dirfd.Inode{FD: parent.fd, Name: n.Name()})
	}
	return dirfd.RemoveAll(s.ctx, s.rootFD, parent.fd, n.Name())
}

// MakeRoom is Remove, except that a Flat directory's file stays until its successor is whole.
func (s *Sink) MakeRoom(n *tree.Node) error {
	if s.isFlat() {
		return s.forget(n)
	}
	return s.Remove(n)
}

// forget returns once no worker is writing to n, and no directory in it is open.
func (s *Sink) forget(n *tree.Node) error {
	if err := s.workers.drain(); err != nil {
		return err
	}
	s.openDirs.closeFrom(n.Depth())
	delete(s.dirs, n)
	return nil
}

// LeaveDir hides what a directory must hide and gives it its attributes.
func (s *Sink) LeaveDir(dir tree.Dir) error {
	plan := s.leaveOpacity()
	opened, err := s.open(dir.Node)
	if err != nil {
		return err
	}
	inode := dirfd.Inode{FD: opened.fd}
	state := s.stateOf(dir.Node)
	delete(s.dirs, dir.Node)
	switch {
	case !s.isFlat():
		err = s.writeOpacity(inode, plan, state)
	case dir.Emptied && state.before != nil:
		err = s.removeOthers(dir.Node, opened.fd)
	}
	if err != nil {
		return err
	}
	if s.keepsOwnAttrs(dir, state) {
		return s.restoreDir(dir.Node, inode, state.before)
	}
	attrs, err := s.dirAttrs(dir, state)
	if err != nil {
		return err
	}
	if err := s.admit(layer.TypeDir, &attrs); err != nil {
		return err
	}
	if state.before != nil {
		if err := clearXattrs(inode); err != nil {
			return err
		}
	}
	return s.setAttrs(dir.Node, inode, &attrs)
}

// restoreDir undoes what working in a directory did to it.
func (s *Sink) restoreDir(n *tree.Node, dir dirfd.Inode, before *layer.Attrs) error {
	st, err := dir.Stat()
	if err != nil {
		return err
	}
	if err := s.setModeAndXattrs(n, dir, st.Mode&0o7777, &layer.Attrs{Mode: before.Mode}); err != nil {
		return err
	}
	if dir.ModTime(&st).Equal(before.ModTime) {
		return nil
	}
	err = dir.SetTimes(time.Unix(st.Atim.Unix()), before.ModTime)
	if errors.Is(err, unix.EPERM) {
		return nil // someone else's directory, of which the layer says nothing
	}
	return err
}

func (s *Sink) writeOpacity(dir dirfd.Inode, plan opacity, state *dirState) error {
	var err error
	f := s.opts.Format
	switch {
	case plan.opaque:
		err = errors.Join(writeOpaque(f, dir.FD), s.whiteOutAll(dir.FD, plan.under))
	case plan.hasStrayWhiteouts && len(s.opacities) > 0: // not the root, which overlay always merges
		// If no lower has the directory, overlay lists its whiteouts unless it is a copy.
		err = markAsCopy(f, dir)
		wasMadeInSnapshot := !s.opts.Record.Begun.IsZero() && state.listed != nil && !state.listed.CopiedUp
		if err == nil && wasMadeInSnapshot && f.IsOverlay() {
			err = dir.SetXattr(f.Xattr(layer.MadeXattr), "")
		}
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

// markAsCopy sets the origin that overlay gives a copy-up whose source it cannot name.
func markAsCopy(f layer.Format, inode dirfd.Inode) error {
	if !f.IsOverlay() {
		return nil
	}
	return inode.SetXattr(f.Xattr(layer.OriginXattr), "")
}

func createEmpty(dir int, name string) error {
	fd, err := dirfd.Open(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, layer.AUFSFileMode)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return dirfd.Inode{FD: fd}.Chmod(layer.AUFSFileMode) // whatever the umask
}
