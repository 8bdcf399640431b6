package upper

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/view"
)

// maxOpenDirs is how many of the directories on the current path stay open. The
// walk returns to the others through "..".
const maxOpenDirs = 8

var errReplaced = fmt.Errorf("%w: it has been moved or replaced", layer.ErrChanged)

// openInode is an entry, with a descriptor if it is a file or a directory.
type openInode struct {
	info    layer.Info
	fd      int  // or -1
	granted bool // its mode has been changed
	fuse    bool // fuse-overlayfs wrote it
}

func (o *openInode) close() (err error) {
	if o.fd < 0 {
		return nil
	}
	if o.granted {
		err = dirfd.Inode{FD: o.fd}.Chmod(o.info.Mode)
	}
	unix.Close(o.fd)
	return err
}

// enter makes dir the current directory.
func (s *Source) enter(dir *openInode) {
	s.dirs = append(s.dirs, dir)
	if len(s.dirs) <= maxOpenDirs {
		return
	}
	far := s.dirs[len(s.dirs)-1-maxOpenDirs]
	if far.fd >= 0 {
		unix.Close(far.fd)
		far.fd = -1
	}
}

// leave returns to the parent of the current directory.
func (s *Source) leave() error {
	dir := s.dirs[len(s.dirs)-1]
	s.dirs = s.dirs[:len(s.dirs)-1]
	if len(s.dirs) == 0 || dir.fd < 0 { // an earlier leave could not reopen it, and has said so
		return nil
	}
	parent := s.dirs[len(s.dirs)-1]
	if parent.fd >= 0 {
		return nil
	}
	fd, err := dirfd.OpenDir(dir.fd, "..")
	if err != nil {
		return asChanged(err)
	}
	st, err := s.stat(dirfd.Inode{FD: fd})
	if err == nil && dirfd.IDOf(&st) != view.IDOf(&parent.info) {
		err = errReplaced
	}
	if err != nil {
		unix.Close(fd)
		return err
	}
	parent.fd = fd
	return nil
}

// stat refuses an inode that is on another mount.
func (s *Source) stat(inode dirfd.Inode) (unix.Stat_t, error) {
	st, err := s.mount.StatWithin(inode)
	return st, asChanged(err)
}

// describeBriefly is describe without the xattrs.
func (s *Source) describeBriefly(inode dirfd.Inode) (layer.Info, error) {
	st, err := s.stat(inode)
	return view.FromStat(s.opts.Format, 0, &st), err
}

func (s *Source) describe(inode dirfd.Inode) (layer.Info, error) {
	st, err := s.stat(inode)
	if err != nil {
		return layer.Info{}, err
	}
	info, err := s.inspector.Describe(inode, 0, &st)
	switch {
	case errors.Is(err, unix.EINVAL) && st.Mode&unix.S_IFMT == unix.S_IFLNK:
		err = errReplaced // by something that readlink does not take
	case errors.Is(err, unix.ENOENT) && unix.Access("/proc/self/fd", unix.F_OK) != nil:
		err = fmt.Errorf("%w: reading its xattrs needs /proc: %w", errors.ErrUnsupported, err)
	}
	return info, asChanged(err)
}

func (s *Source) open(parent *openInode, entry listed) (*openInode, error) {
	inode := dirfd.Inode{FD: parent.fd, Name: entry.name}
	needed := dirfd.OwnerReadBits(entry.mode)
	if s.euid != 0 && entry.uid == s.euid && entry.mode&needed != needed {
		return s.openGranted(inode, entry, needed)
	}
	return s.openListed(inode, entry)
}

func (s *Source) openListed(inode dirfd.Inode, entry listed) (o *openInode, err error) {
	o = &s.file
	if entry.entryType() == layer.TypeDir {
		o = new(openInode)
	}
	*o = openInode{fd: -1}
	if entry.entryType() == layer.TypeFile || entry.entryType() == layer.TypeDir {
		o.fd, err = dirfd.OpenQuietly(inode.FD, inode.Name, 0)
		if err != nil {
			return nil, s.explainOpenError(inode, entry, err)
		}
		inode = dirfd.Inode{FD: o.fd}
	}
	o.info, err = s.describe(inode)
	if err == nil && (!entry.matches(&o.info) || o.info.Kind != layer.Ordinary) {
		err = errReplaced
	}
	if err != nil {
		return nil, errors.Join(err, o.close())
	}
	return o, nil
}

// openGranted opens an inode whose mode denies its owner, the caller, access. It
// adds the permission until the inode is closed.
func (s *Source) openGranted(inode dirfd.Inode, entry listed, needed uint32) (*openInode, error) {
	before, err := s.describe(inode)
	if err != nil {
		return nil, err
	}
	if !entry.matches(&before) {
		return nil, errReplaced
	}
	if dirfd.ChmodDropsSetgid(before.Mode, before.GID) {
		return s.openListed(inode, entry)
	}
	if err := inode.Chmod(before.Mode | needed); err != nil {
		return nil, s.explainOpenError(inode, entry, err)
	}
	o, err := s.openListed(inode, entry)
	if err != nil {
		if !errors.Is(err, errReplaced) {
			err = errors.Join(err, inode.Chmod(before.Mode))
		}
		return nil, err
	}
	o.granted, o.info.Mode = true, before.Mode
	// The ACL has changed along with the mode.
	isACL := func(x layer.Xattr) bool { return x.Name == layer.AccessACL }
	original := slices.IndexFunc(before.Xattrs, isACL)
	current := slices.IndexFunc(o.info.Xattrs, isACL)
	if original >= 0 && current >= 0 {
		o.info.Xattrs[current] = before.Xattrs[original]
	}
	return o, nil
}

// explainOpenError returns ErrChanged if the entry is no longer as it was listed.
func (s *Source) explainOpenError(inode dirfd.Inode, entry listed, err error) error {
	now, statErr := s.describeBriefly(inode)
	if errors.Is(statErr, layer.ErrChanged) || statErr == nil && (!entry.matches(&now) || now.Mode != entry.mode&0o7777) {
		return fmt.Errorf("%w: %w", layer.ErrChanged, err)
	}
	return asChanged(err)
}

// asChanged also knows the errors of a name that has become a socket or a device, or
// that a server has removed.
func asChanged(err error) error { return view.AsChanged(err, unix.ENXIO, unix.ENODEV, unix.ESTALE) }
