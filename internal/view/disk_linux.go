package view

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// access is what a call needs from the inode that it is made on.
type access bool

const (
	needsLookup access = false
	needsRead   access = true
)

// at calls use with the inode at a location. It may do so twice.
func (v *View) at(l location, need access, use func(dirfd.Inode) error) error {
	if v.guard != nil {
		return v.atGuarded(l, need, use)
	}
	if !l.dir.isDeep() {
		return v.inodeAt(v.paths[l.dir.layer] + l.path()).WithShortName(use)
	}
	dir, err := v.openPart(l.dir)
	if err != nil {
		return err
	}
	defer v.openDirs.release(dir)
	return use(dirfd.Inode{FD: dir.fd, Name: l.name})
}

func (v *View) inodeAt(path string) dirfd.Inode {
	if path[0] == '/' {
		return dirfd.Inode{FD: unix.AT_FDCWD, Name: path}
	}
	return dirfd.Inode{FD: v.workDir, Name: path}
}

// errorAt says where an error happened. The View asks only for what it has seen,
// so if that is gone, the layer has changed. It returns nil for nil.
func (v *View) errorAt(l location, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("in %s: %w", v.paths[l.dir.layer], layer.EntryError(l.path(), AsChanged(err)))
}

// stat returns the status of what is at a location, if anything is.
func (v *View) stat(l location) (st unix.Stat_t, exists bool, err error) {
	err = v.at(l, needsLookup, func(inode dirfd.Inode) (err error) {
		if v.guard != nil {
			// The kernel would show what a mount covers, which cannot be reached from here.
			st, err = v.guard.mounts[l.dir.layer].StatWithin(inode)
		} else {
			st, err = inode.Stat()
		}
		exists = err == nil
		if errors.Is(err, unix.ENOENT) {
			return nil
		}
		return err
	})
	if err != nil && !errors.Is(err, unix.ENAMETOOLONG) {
		return st, false, v.errorAt(l, err)
	}
	return st, exists, nil
}

// describe returns the inode at a location with all its attributes, or nil.
func (v *View) describe(l location) (*File, error) {
	st, exists, err := v.stat(l)
	if !exists {
		return nil, err
	}
	return v.describeKnown(l, &st)
}

// describeKnown is describe for a caller who has the status.
func (v *View) describeKnown(l location, st *unix.Stat_t) (*File, error) {
	file := &File{location: l}
	if v.inspector == nil {
		file.Info = FromStat(v.format, l.dir.layer, st)
		return file, nil
	}
	var acl string
	err := v.at(l, needsRead, func(inode dirfd.Inode) (err error) {
		file.Info, err = v.inspector.Describe(inode, l.dir.layer, st)
		if err != nil || v.guard == nil {
			return cmp.Or(err, file.Private.RedirectErr)
		}
		// An ACL follows the mode, so keep what it was before any was added.
		index := slices.IndexFunc(file.Xattrs, func(x layer.Xattr) bool { return x.Name == layer.AccessACL })
		if index >= 0 {
			acl = cmp.Or(acl, file.Xattrs[index].Value)
			file.Xattrs[index].Value = acl
		}
		return cmp.Or(file.XattrErr(), file.Private.RedirectErr)
	})
	if err != nil {
		return nil, v.errorAt(l, err)
	}
	if v.fuse {
		file.Info = layer.AsFUSE(file.Info)
	}
	return file, nil
}

// readOpaqueAndRedirect reads no more of a directory than it takes to merge it.
func (v *View) readOpaqueAndRedirect(l location, st *unix.Stat_t) (private layer.PrivateXattrs, err error) {
	if v.fuse { // which obeys more xattrs than the format's own
		dir, err := v.describeKnown(l, st)
		if err != nil {
			return private, err
		}
		return dir.Private, nil
	}
	err = v.at(l, needsRead, func(inode dirfd.Inode) (err error) {
		private, err = ReadOpaqueAndRedirect(v.format, inode)
		return cmp.Or(err, private.RedirectErr)
	})
	return private, v.errorAt(l, err)
}

// openListing opens a part for reading its names.
func (v *View) openListing(p part) (fd int, err error) {
	fd = -1
	err = v.at(location{p, "."}, needsLookup, func(inode dirfd.Inode) (err error) {
		fd, err = dirfd.OpenQuietly(inode.FD, inode.Name, unix.O_DIRECTORY)
		return err
	})
	if err != nil && fd >= 0 { // a mode could not be restored
		unix.Close(fd)
	}
	return fd, err
}
