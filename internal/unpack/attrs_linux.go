package unpack

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tree"
)

// isRefusal tells what the filesystem or the caller's privilege does not allow
// from a failure such as a full disk, which no option turns into a loss.
func isRefusal(err error) bool {
	var errno unix.Errno
	return errors.As(err, &errno) && slices.Contains([]unix.Errno{
		unix.EPERM, unix.EACCES, unix.EINVAL, unix.ENOTSUP, unix.ENOSYS, unix.EOVERFLOW, unix.E2BIG, unix.ERANGE,
	}, errno)
}

// isTooLarge recognises how ext4 and btrfs refuse xattrs that do not fit one block.
// They say ENOSPC, as for a full disk, so the xattrs must really be that large, and
// the disk must have both blocks and inodes to spare.
func isTooLarge(err error, inode dirfd.Inode, xattrsSize int) bool {
	const spareBytes, spareInodes, blockOverhead = 1 << 20, 1 << 10, 256
	var fs unix.Statfs_t
	if !errors.Is(err, unix.ENOSPC) || unix.Fstatfs(inode.FD, &fs) != nil {
		return false
	}
	blockSize := uint64(fs.Bsize)
	hasInodes := fs.Files == 0 || fs.Ffree > spareInodes // btrfs does not count them
	return uint64(xattrsSize)+blockOverhead > blockSize && fs.Bavail*blockSize > spareBytes && hasInodes
}

// setAttrs changes only what differs. Asking the inode costs less than a chown
// and a chmod, and is right whatever the umask, the parent or the mount did.
//
// The order matters: chown clears capabilities and setuid bits, user xattrs need
// write permission, and chmod rewrites an ACL's mask.
func (s *Sink) setAttrs(n *tree.Node, inode dirfd.Inode, attrs *layer.Attrs) error {
	st, err := inode.Stat()
	if err != nil {
		return err
	}
	if st.Uid != attrs.UID || st.Gid != attrs.GID {
		if err := s.setOwner(n, inode, attrs); err != nil {
			return err
		}
	}
	if attrs.CopiedUp {
		// A file that can take no mark passes for a new one, so its contents are never dropped.
		if err := markAsCopy(s.opts.Format, inode); err != nil && !isRefusal(err) {
			return err
		}
	}
	if st.Mode&unix.S_IFMT == unix.S_IFLNK {
		err = s.setXattrs(n, inode, attrs.Xattrs, false)
	} else {
		err = s.setModeAndXattrs(n, inode, st.Mode&0o7777, attrs)
	}
	if err != nil {
		return err
	}
	accessed := attrs.AccessTime
	if accessed.IsZero() {
		accessed = attrs.ModTime
	}
	if err := inode.SetTimes(accessed, attrs.ModTime); err != nil {
		return err
	}
	return s.checkTime(n, inode, attrs.ModTime)
}

// checkTime reports a time that the kernel has clamped to the filesystem's range, which it
// does without an error. Those that can hold a layer all reach from 1970 to 2038.
func (s *Sink) checkTime(n *tree.Node, inode dirfd.Inode, wanted time.Time) error {
	if wanted.Unix() >= 0 && wanted.Unix() <= math.MaxInt32 {
		return nil
	}
	st, err := inode.Stat()
	if err != nil {
		return err
	}
	stored := inode.ModTime(&st)
	if stored.Unix() == wanted.Unix() {
		return nil
	}
	cause := fmt.Errorf("the filesystem holds %v in place of %v: %w", stored.UTC(), wanted.UTC(), unix.ERANGE)
	return s.losses.add("the time", Loss{Kind: Times, Path: n.Path(), Err: cause})
}

func (s *Sink) setOwner(n *tree.Node, inode dirfd.Inode, attrs *layer.Attrs) error {
	err := inode.Chown(attrs.UID, attrs.GID)
	if err == nil {
		// Some filesystems, FUSE ones above all, report success and change nothing.
		var st unix.Stat_t
		st, err = inode.Stat()
		if err == nil && (st.Uid != attrs.UID || st.Gid != attrs.GID) {
			err = fmt.Errorf("chown left %d:%d: %w", st.Uid, st.Gid, unix.ENOTSUP)
		}
	}
	if isRefusal(err) {
		return s.loseOwner(n, fmt.Errorf("%d:%d: %w", attrs.UID, attrs.GID, err))
	}
	return err
}

func (s *Sink) setModeAndXattrs(n *tree.Node, inode dirfd.Inode, mode uint32, attrs *layer.Attrs) error {
	if mode == attrs.Mode && len(attrs.Xattrs) == 0 {
		return nil
	}
	if len(attrs.Xattrs) > 0 && mode&0o200 == 0 {
		mode |= 0o200
		if err := inode.Chmod(mode); err != nil {
			return err
		}
	}
	if err := s.setXattrs(n, inode, attrs.Xattrs, false); err != nil {
		return err
	}
	if mode != attrs.Mode {
		if err := inode.Chmod(attrs.Mode); err != nil {
			return err
		}
	}
	if err := s.setXattrs(n, inode, attrs.Xattrs, true); err != nil {
		return err
	}
	return s.checkMode(n, inode, attrs)
}

// checkMode notices the bits that were dropped without an error. Both chmod and
// an ACL clear setgid unless the caller is in the file's group or has CAP_FSETID.
func (s *Sink) checkMode(n *tree.Node, inode dirfd.Inode, attrs *layer.Attrs) error {
	st, err := inode.Stat()
	if err != nil {
		return err
	}
	compared := uint32(0o7777)
	if slices.ContainsFunc(attrs.Xattrs, func(x layer.Xattr) bool { return x.Name == layer.AccessACL }) {
		compared = 0o7000 // the ACL sets the permissions
	}
	if st.Mode&compared == attrs.Mode&compared {
		return nil
	}
	cause := fmt.Errorf("chmod to %04o left %04o: %w", attrs.Mode, st.Mode&0o7777, unix.EPERM)
	return s.losses.add("a mode bit", Loss{Kind: Owners, Path: n.Path(), Err: cause})
}

// setXattrs sets either the ACLs or the other xattrs.
func (s *Sink) setXattrs(n *tree.Node, inode dirfd.Inode, xattrs []layer.Xattr, acls bool) error {
	size := layer.XattrFootprint(xattrs)
	for _, x := range xattrs {
		if layer.IsACL(x.Name) != acls {
			continue
		}
		if err := s.ctx.Err(); err != nil {
			return err
		}
		err := x.Err // from a lower layer that the caller may not read
		if err == nil {
			err = inode.SetXattr(s.opts.Format.Escape(x.Name), x.Value)
		}
		if isRefusal(err) || isTooLarge(err, inode, size) {
			err = s.loseXattr(n, inode, x, err)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *Sink) loseXattr(n *tree.Node, inode dirfd.Inode, x layer.Xattr, cause error) error {
	if err := s.losses.addXattr(Xattrs, n.Path(), x.Name, cause); err != nil || x.Name != layer.AccessACL {
		return err
	}
	st, err := inode.Stat()
	if err != nil {
		return err
	}
	return inode.Chmod(layer.ModeWithoutACL(st.Mode&0o7777, x.Value))
}
