package mountsys

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
)

// StatPoint describes the topmost mount at path, following a final symlink. It gives
// only one of the two ids, the unique one if it can.
func StatPoint(path string) (Point, error) { return stat(path, true, unix.STATX_MNT_ID_UNIQUE) }

// StatForTable is like StatPoint but always gives the id that the mount table uses.
func StatForTable(path string) (Point, error) { return stat(path, true, unix.STATX_MNT_ID) }

// LstatPoint is like StatPoint but does not follow a final symlink, and gives both ids of a
// mount point: the table's serves where statmount is denied.
func LstatPoint(path string) (Point, error) {
	point, err := stat(path, false, unix.STATX_MNT_ID_UNIQUE)
	if err != nil || !point.IsRoot || !point.Unique {
		return point, err
	}
	again, err := stat(path, false, unix.STATX_MNT_ID)
	if err == nil && again.IsRoot && again.Dev == point.Dev && again.Ino == point.Ino {
		point.TableID = again.TableID
	}
	return point, nil
}

func stat(path string, follow bool, idMask int) (Point, error) {
	// DONT_SYNC keeps FUSE and NFS from asking a server that may be gone.
	flags := unix.AT_STATX_DONT_SYNC | unix.AT_NO_AUTOMOUNT
	if !follow {
		flags |= unix.AT_SYMLINK_NOFOLLOW
	}
	var st unix.Statx_t
	statxErr := unix.Statx(unix.AT_FDCWD, path, flags, idMask|unix.STATX_INO, &st)
	if statxErr == nil && st.Attributes_mask&unix.STATX_ATTR_MOUNT_ROOT != 0 {
		point := Point{
			IsRoot: st.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0,
			ID:     st.Mnt_id,
			Unique: st.Mask&unix.STATX_MNT_ID_UNIQUE != 0,
			Dev:    unix.Mkdev(st.Dev_major, st.Dev_minor),
			Ino:    st.Ino,
		}
		if !point.Unique {
			point.TableID = point.ID
		}
		return point, nil
	}
	if IsMissing(statxErr) || errors.Is(statxErr, unix.EAGAIN) {
		return Point{}, &fs.PathError{Op: "statx", Path: path, Err: statxErr}
	}
	// Either the kernel is older than 5.8 or the filesystem refuses, as another
	// user's FUSE mount does.
	point, err := withoutStatx(path, follow)
	if statxErr == nil {
		point.Dev, point.Ino = unix.Mkdev(st.Dev_major, st.Dev_minor), st.Ino
	}
	return point, err
}

// withoutStatx compares the mounts of the path and of its parent.
func withoutStatx(path string, follow bool) (Point, error) {
	id, err := tableID(path, follow)
	if err != nil || !follow && IsSymlink(path) {
		return Point{ID: id, TableID: id}, err
	}
	resolved, err := Resolve(path)
	if err != nil {
		return Point{}, err
	}
	parentID, err := tableID(filepath.Dir(resolved), true)
	return Point{IsRoot: id != parentID || resolved == "/", ID: id, TableID: id}, err
}

func tableID(path string, follow bool) (uint64, error) {
	flags := unix.O_PATH | unix.O_CLOEXEC // O_PATH never calls the filesystem's open
	if !follow {
		flags |= unix.O_NOFOLLOW
	}
	fd, err := unix.Open(path, flags, 0)
	if err != nil {
		return 0, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	defer unix.Close(fd)
	mount, err := dirfd.MountOf(dirfd.Inode{FD: fd})
	return uint64(mount), err
}

// Magic returns the statfs type of the mount that p described, wherever it is
// now, without asking its filesystem. The error is ENOENT if the mount has left
// this namespace. Any other means that the kernel cannot say.
func (p Point) Magic() (uint64, error) {
	if !p.Unique {
		return 0, errors.ErrUnsupported
	}
	mount, err := Statmount(p.ID, Superblock)
	return mount.Magic, err
}

// IsType reports whether the mount that p describes, at path, has the given
// statfs type, which is overlay's or aufs's. It does not wait for the server of a
// FUSE or NFS mount. If it could only find out by waiting, or statfs fails, it
// returns an error.
func (p Point) IsType(path string, magic uint32) (bool, error) {
	if unix.Major(p.Dev) != 0 { // on a block device, as fuseblk is too
		return false, nil
	}
	found, err := p.Magic()
	if err == nil {
		return found == uint64(magic), nil
	}
	// FUSE and NFS register a backing device under their number. Overlay and aufs
	// do not.
	const backingDevices = "/sys/class/bdi"
	if p.Dev == 0 || unix.Access(backingDevices, unix.F_OK) != nil {
		return false, errors.New("statfs may wait for a server")
	}
	if unix.Access(fmt.Sprintf("%s/0:%d", backingDevices, unix.Minor(p.Dev)), unix.F_OK) == nil {
		return false, nil
	}
	var st unix.Statfs_t
	err = unix.Statfs(path, &st)
	return err == nil && uint32(st.Type) == magic, err
}
