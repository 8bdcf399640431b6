package mountsys

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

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
