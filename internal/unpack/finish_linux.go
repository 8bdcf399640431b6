package unpack

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tree"
	"github.com/unionkit/unionkit/internal/view"
)

// EnterDir plans how a directory will hide what lies below it.
func (s *Sink) EnterDir(dir tree.Dir) error {
	plan, err := s.planOpacity(dir)
	s.opacities = append(s.opacities, plan)
	return err
}

// LeaveDir hides what a directory must hide and gives it its attributes.
func (s *Sink) LeaveDir(dir tree.Dir) error {
	plan := *s.innermostOpacity()
	s.opacities = s.opacities[:len(s.opacities)-1]
	opened, err := s.open(dir.Node)
	if err != nil {
		return err
	}
	inode := dirfd.Inode{FD: opened.fd}
	state := s.stateOf(dir.Node)
	delete(s.dirs, dir.Node)
	switch {
	case !s.isFlat():
		err = s.writeOpacity(inode, plan)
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
	if state.before != nil {
		if err := view.ClearXattrs(inode); err != nil {
			return err
		}
	}
	return s.setAttrs(dir.Node, inode, &attrs)
}

// removeOthers empties a Flat directory of all that this layer has not put there.
func (s *Sink) removeOthers(n *tree.Node, fd int) error {
	names, err := dirfd.List(fd)
	if err != nil {
		return err
	}
	for _, name := range names {
		if n.Holds(name) {
			continue
		}
		if err := dirfd.RemoveAll(s.ctx, s.rootFD, fd, name); err != nil {
			return err
		}
	}
	return nil
}

// keepsOwnAttrs reports whether a directory was there before the layer and stays
// as it was.
func (s *Sink) keepsOwnAttrs(dir tree.Dir, state *dirState) bool {
	switch {
	case state.before == nil || state.listed != nil || dir.Hidden:
		return false
	case s.isFlat() || s.opts.IgnoreRoot:
		return true
	}
	// This is a layer's root, made by the caller. Does nothing ask for other attributes?
	return dir.Inherits == nil && s.opts.IDs.IsIdentity()
}

func (s *Sink) dirAttrs(dir tree.Dir, state *dirState) (layer.Attrs, error) {
	implied := layer.Attrs{Mode: 0o755, ModTime: time.Unix(0, 0)}
	switch {
	case state.listed != nil:
		return *state.listed, nil
	case dir.Inherits != nil && !s.isFlat():
		return s.lowerAttrs(dir.Node, fileOf(dir.Inherits))
	case dir.Node == s.tree.Root() && s.opts.IDs.IsIdentity(): // nothing asks for another owner than the caller
		implied.UID, implied.GID = uint32(s.euid), uint32(os.Getegid())
		return implied, nil
	}
	return s.hostAttrs(dir.Node, layer.TypeDir, implied)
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
