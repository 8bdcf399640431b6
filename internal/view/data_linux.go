package view

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// OpenData opens a regular file's contents.
func (v *View) OpenData(file *File) (int, error) {
	data, err := v.findData(file)
	if err != nil {
		return -1, err
	}
	return v.open(data.location, IDOf(&data.Info), data.Size)
}

// open opens the regular file that was seen at a location.
func (v *View) open(l location, id dirfd.ID, size int64) (int, error) {
	fd := -1
	err := v.at(l, needsRead, func(inode dirfd.Inode) (err error) {
		fd, err = dirfd.OpenQuietly(inode.FD, inode.Name, 0)
		return err
	})
	var st unix.Stat_t
	if err == nil {
		st, err = dirfd.Inode{FD: fd}.Stat()
	}
	// The name may have been given to something else, such as a device or a socket.
	if errors.Is(err, unix.ENXIO) || err == nil && (dirfd.IDOf(&st) != id || !isRegular(&st) || st.Size != size) {
		err = layer.ErrChanged
	}
	if err != nil {
		if fd >= 0 {
			unix.Close(fd)
		}
		return -1, v.errorAt(l, err)
	}
	return fd, nil
}

func isRegular(st *unix.Stat_t) bool { return st.Mode&unix.S_IFMT == unix.S_IFREG }

// ReadData calls read with a regular file's open contents. If they were written
// meanwhile, so that read may have seen two versions, it returns ErrChanged.
func (v *View) ReadData(file *File, read func(fd int) error) error {
	data, err := v.findData(file)
	if err != nil {
		return err
	}
	fd := data.fd
	if !data.isOpen {
		fd, err = v.open(data.location, IDOf(&data.Info), data.Size)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
	}
	if err := read(fd); err != nil {
		return err
	}
	return v.errorAt(data.location, CheckUnmodified(&data.Info, dirfd.Inode{FD: fd}))
}

// CheckUnmodified returns ErrChanged if the topmost part of a directory has been
// written or replaced since it was looked up.
func (v *View) CheckUnmodified(dir *File) error {
	check := func(inode dirfd.Inode) error { return CheckUnmodified(&dir.Info, inode) }
	return v.errorAt(dir.location, v.at(dir.location, needsLookup, check))
}

// Visit calls visit with what LookupListed would return, unless that is nil. It is
// for a caller who will call ReadData during the visit: it opens a regular file
// first, since reading xattrs by name costs more than reading a small file.
func (v *View) Visit(dir *File, name Name, visit func(*File) error) error {
	file, err := v.openListed(dir, name)
	if file != nil {
		defer func() {
			unix.Close(file.fd)
			file.isOpen = false
		}()
	} else if err == nil {
		file, err = v.LookupListed(dir, name)
	}
	if file == nil || err != nil {
		return err
	}
	return visit(file)
}

// openListed returns the name's topmost inode, open, if that is an ordinary file
// that its owner may read. In every format, such a file hides what is below it.
func (v *View) openListed(dir *File, name Name) (*File, error) {
	if !name.startsRegular || v.fuse || v.inspector == nil {
		return nil, nil
	}
	at, _, ok, err := v.advance(&search{in: dir.dir, name: name})
	if !ok {
		return nil, err
	}
	st, exists, err := v.stat(at)
	if !exists || !isRegular(&st) || st.Mode&0o400 == 0 {
		return nil, err
	}
	fd, err := v.open(at, dirfd.IDOf(&st), st.Size)
	if err != nil {
		return nil, err
	}
	info, err := v.inspector.Describe(dirfd.Inode{FD: fd}, at.dir.layer, &st)
	if err == nil && info.Kind == layer.Ordinary && !info.Private.Metacopy {
		return &File{Info: info, location: at, fd: fd, isOpen: true}, nil
	}
	unix.Close(fd)
	return nil, nil // LookupListed deals with it, or reports the error
}
