package overlay

import (
	"crypto/sha256"
	"fmt"
	"io/fs"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/mountsys"
)

// dropAliases looks up every directory, and keeps only the topmost of lowers
// that are one directory under several names. Directories at or below covered,
// if that is not empty, are hidden by a mount and count as distinct.
func (p *spec) dropAliases(covered string) error {
	for i := range p.dirs {
		dir := &p.dirs[i]
		if covered != "" && mountsys.PathWithin(dir.name, covered) {
			dir.id = identity{ino: uint64(i)} // unique, since no device is 0
			continue
		}
		id, err := identifyPath(dir.name)
		if err != nil {
			return &fs.PathError{Op: "stat", Path: dir.path, Err: err}
		}
		dir.id = id
	}
	p.dirs = dropRepeats(p.dirs, func(dir *directory) identity { return dir.id })
	return nil
}

// dataDigest returns the end of the source of a stack with data-only lowers: a
// digest of their identities, which cannot be checked through the mount. It leaves
// out those that the mount on target covers.
func (p *spec) dataDigest(target string) string {
	if len(p.stack.DataLowers) == 0 {
		return ""
	}
	var text []byte
	for _, dir := range p.dirs {
		if dir.role == roleData && !mountsys.PathWithin(dir.name, target) {
			id, _ := identifyPath(dir.name) // the caller will get any error again, and report it
			text = id.appendTo(text)
		}
	}
	digest := sha256.Sum256(text)
	return fmt.Sprintf("%s%x", dataSeparator, digest[:8])
}

// listedInode returns the inode number with which dir lists ".", or 0 if it does
// not or cannot be read.
func listedInode(dir int) uint64 {
	fd, err := unix.Openat(dir, ".", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0
	}
	defer unix.Close(fd)
	ino, _ := dirfd.ListedInode(fd)
	return ino
}

// identifyPath returns the identity of the directory at a path of any length.
func identifyPath(path string) (id identity, err error) {
	err = dirfd.Inode{FD: unix.AT_FDCWD, Name: path}.WithShortName(func(dir dirfd.Inode) error {
		id, err = identifyAt(dir.FD, dir.Name)
		return err
	})
	return id, err
}

// identifyAt returns the identity of a directory below fd, or of fd itself.
func identifyAt(fd int, path string) (identity, error) {
	var st unix.Stat_t
	err := dirfd.RetryEINTR(func() error { return unix.Fstatat(fd, path, &st, unix.AT_EMPTY_PATH) })
	if err == nil && st.Mode&unix.S_IFMT != unix.S_IFDIR {
		err = unix.ENOTDIR
	}
	id := dirfd.IDOf(&st)
	return identity{dev: id.Dev, ino: id.Ino}, err
}

// openDir opens a directory by an absolute path of any length, with O_PATH.
func openDir(path string) (fd int, err error) {
	fd = -1
	err = dirfd.Inode{FD: unix.AT_FDCWD, Name: path}.WithShortName(func(dir dirfd.Inode) error {
		fd, err = dirfd.OpenPath(dir.FD, dir.Name)
		return err
	})
	return fd, err
}

func statfs(path string) (unix.Statfs_t, error) {
	var st unix.Statfs_t
	err := dirfd.RetryEINTR(func() error { return unix.Statfs(path, &st) })
	return st, err
}
