package unpack

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/layer/dirfd"
	"github.com/unionkit/unionkit/internal/layer/fault"
	"github.com/unionkit/unionkit/internal/layer/ondisk"
	"github.com/unionkit/unionkit/internal/layer/tarfile"
)

// Finish gives effect to the whiteouts and sets the directories' attributes.
func (u *Unpacker) Finish() (Result, error) {
	if err := u.workers.drain(); err != nil {
		return Result{}, err
	}
	root := u.root.more
	if plnk := root.children[layer.PseudoLinkDir]; plnk != nil && plnk.isMade() {
		if err := u.remove(plnk); err != nil {
			return Result{}, err
		}
		delete(root.children, plnk.name)
	}
	if root.marked && !u.flat() {
		if err := u.spreadRootMarker(); err != nil {
			return Result{}, err
		}
	}
	if err := u.finishDir(u.root, false); err != nil {
		return Result{}, err
	}
	return Result{Losses: u.losses.sorted(), GuessedParents: u.guessed}, nil
}

// spreadRootMarker replaces the marker, which kernels ignore in a layer's root,
// with a whiteout for every name.
func (u *Unpacker) spreadRootMarker() error {
	root := u.root.more
	names, err := u.lowers.Names(root.below)
	for i := 0; i < len(names) && err == nil; i++ {
		_, err = u.child(u.root, names[i])
	}
	for _, n := range root.children {
		n.deleted = true
	}
	root.marked = false
	return err
}

// finishDir works from the leaves up, since filling a directory changes its time
// and may need permissions that it is about to lose. With hidden, the layer has
// deleted what lower layers have at n.
func (u *Unpacker) finishDir(n *node, hidden bool) error {
	if err := u.ctx.Err(); err != nil {
		return err
	}
	d := n.more
	emptied := hidden || d.marked
	var names []string
	for name, child := range d.children {
		if child.state != file {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	stray := false
	for _, name := range names {
		child := d.children[name]
		childHidden := emptied || child.deleted || child.replaced
		isDir, err := u.settle(child, childHidden)
		if err == nil && !isDir && !emptied && child.state != borrowed && childHidden && !u.flat() {
			var unsure bool
			unsure, err = u.whiteOut(child)
			stray = stray || unsure
		}
		if err != nil {
			return fault.Entry(child.path(), err)
		}
		if isDir {
			if err := u.finishDir(child, childHidden); err != nil {
				return err
			}
		}
	}
	if err := u.sealDir(n, hidden, stray); err != nil {
		return fault.Entry(n.path(), err)
	}
	return nil
}

// settle puts a directory at n, or takes away what the layer has deleted.
func (u *Unpacker) settle(n *node, hidden bool) (isDir bool, err error) {
	if n.state == borrowed && hidden {
		n.state = untouched
		if err := u.remove(n); err != nil {
			return false, err
		}
	}
	switch d := n.details(); {
	case n.state != untouched:
		return n.state == directory, nil
	case hidden:
		// Whiteouts under a deleted directory are stale; a marker means a new one.
		isDir = d.holdsMarker
	case d.made:
		isDir = true
	case d.holdsMarker || d.holdsWhiteout:
		lower, err := u.below(n)
		if err != nil {
			return false, err
		}
		isDir = lower == nil || lower.IsDir()
	}
	switch {
	case isDir:
		return true, u.makeDir(n)
	case n.isMade() || hidden && u.flat():
		n.more = nil
		return false, u.remove(n)
	}
	return false, nil
}

// whiteOut writes a whiteout unless it is known to hide nothing, and reports
// whether it is unsure that it hides anything.
func (u *Unpacker) whiteOut(n *node) (unsure bool, err error) {
	n.replaced = false // so that below looks
	lower, err := u.below(n)
	unsure = u.blind() || errors.Is(err, unix.EACCES)
	if !unsure && (err != nil || lower == nil) {
		return false, err
	}
	dir, err := u.open(n.parent)
	if err != nil {
		return false, err
	}
	if err := u.opts.Format.CheckName(n.name); err != nil {
		return false, err
	}
	if !u.opts.Format.IsOverlay() {
		return unsure, makeAUFSMark(dir.fd, layer.WhiteoutPrefix+n.name)
	}
	return unsure, os.NewSyscallError("mknodat", unix.Mknodat(dir.fd, n.name, unix.S_IFCHR, 0))
}

func makeAUFSMark(dir int, name string) error {
	fd, err := dirfd.Open(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, 0o444)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return dirfd.Inode{FD: fd}.Chmod(0o444)
}

// sealDir finishes the directory itself. With stray, it has whiteouts that may
// hide nothing.
func (u *Unpacker) sealDir(n *node, hidden, stray bool) error {
	dir, err := u.open(n)
	if err != nil {
		return err
	}
	inode := dirfd.Inode{FD: dir.fd}
	if u.flat() && n.more.existed && (hidden || n.more.marked) {
		err = removeOthers(dir.fd, n.more.children)
	} else if !u.flat() && n != u.root {
		err = u.markDir(n, inode, hidden, stray)
	}
	if err != nil {
		return err
	}
	attrs, err := u.dirAttrs(n, hidden)
	switch {
	case err != nil:
		return err
	case attrs == nil:
		return restoreDir(inode, u.before(n))
	case n.more.existed:
		if err := inode.ClearXattrs(); err != nil {
			return err
		}
	}
	return u.setAttrs(n, inode, attrs)
}

// removeOthers removes the names that the layer has not dealt with.
func removeOthers(dir int, settled map[string]*node) error {
	names, err := dirfd.List(dir)
	for i := 0; i < len(names) && err == nil; i++ {
		if settled[names[i]] == nil {
			err = dirfd.RemoveAll(dir, names[i])
		}
	}
	return err
}

func (u *Unpacker) markDir(n *node, dir dirfd.Inode, hidden, stray bool) (err error) {
	format := u.opts.Format
	opaque := n.more.marked || n.deleted || n.replaced
	if format == ondisk.AUFS && !opaque && !hidden {
		// aufs would merge the directory with one further down, past a file.
		lower, err := u.below(n)
		if err != nil && !errors.Is(err, unix.EACCES) {
			return err
		}
		opaque = lower != nil && !lower.IsDir()
	}
	switch {
	case opaque && format == ondisk.AUFS:
		err = makeAUFSMark(dir.FD, layer.OpaqueName)
	case opaque:
		err = dir.SetXattr(format.Xattr(ondisk.OpaqueXattr), "y")
	case stray && format.IsOverlay():
		// Without an origin, overlay lists the whiteouts of an unmerged directory.
		err = dir.SetXattr(format.Xattr(ondisk.OriginXattr), "")
	}
	if isRefusal(err) {
		return fmt.Errorf("the mark that hides lower files %w: %w", fault.ErrLoss, err)
	}
	return err
}

// dirAttrs returns nil for a directory that keeps what it had before the layer.
func (u *Unpacker) dirAttrs(n *node, hidden bool) (*layer.Attrs, error) {
	d := n.more
	if d.attrs != nil || u.flat() && d.existed && !hidden {
		return d.attrs, nil
	}
	if !hidden && !u.flat() {
		lower, err := u.below(n)
		if err != nil {
			return nil, err
		}
		if lower.IsDir() {
			return &lower.Attrs, nil
		}
		u.guessed = u.guessed || u.blind() && n != u.root
	}
	attrs := layer.Attrs{Mode: 0o755, ModTime: time.Unix(0, 0)}
	switch {
	case n == u.root && d.existed:
		return nil, nil
	case n == u.root && u.opts.IDs.IsIdentity(): // no entry asked for it, so it is the caller's
		attrs.UID, attrs.GID = uint32(u.euid), uint32(os.Getegid())
		return &attrs, nil
	}
	attrs, err := u.hostAttrs(n, tarfile.TypeDir, attrs)
	return &attrs, err
}

// restoreDir undoes what working in a directory did to it.
func restoreDir(dir dirfd.Inode, before *layer.Attrs) error {
	st, err := dir.Stat()
	if err == nil && st.Mode&0o7777 != before.Mode {
		err = dir.Chmod(before.Mode)
	}
	if err != nil || time.Unix(st.Mtim.Unix()).Equal(before.ModTime) {
		return err
	}
	if err = dir.SetTimes(time.Unix(st.Atim.Unix()), before.ModTime); errors.Is(err, unix.EPERM) {
		return nil // someone else's directory, of which the layer says nothing
	}
	return err
}
