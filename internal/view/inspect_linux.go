package view

// This file describes one inode.

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/record"
)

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
	setStatus(&file.Info, v.layers[l.dir.layer].format, l.dir.layer, st)
	if v.opts.ContentsOnly || file.Kind == layer.Whiteout {
		return file, nil
	}
	err := v.at(l, func(inode dirfd.Inode) error { return v.inspect(file, inode, st) })
	switch {
	case err == nil:
		return file, nil
	case errors.Is(err, unix.EINVAL) && file.Type == layer.TypeSymlink:
		err = layer.ErrChanged // into something that readlink does not take
	case errors.Is(err, unix.ENOENT) && unix.Access("/proc/self/fd", unix.F_OK) != nil:
		err = fmt.Errorf("%w: reading its xattrs needs /proc: %w", errors.ErrUnsupported, err)
	}
	return nil, v.errorAt(l, err)
}

// inspect completes a File that has its location.
func (v *View) inspect(file *File, inode dirfd.Inode, st *unix.Stat_t) error {
	index := file.location.dir.layer
	l := &v.layers[index]
	setStatus(&file.Info, l.format, index, st)
	if err := readAttrs(&file.Info, l.format, inode, st, v.opts.Budget.Limits.XattrBytes); err != nil {
		return err
	}
	if file.Private.RedirectErr != nil {
		return file.Private.RedirectErr
	}
	if file.location.name == "" {
		file.Xattrs = slices.DeleteFunc(file.Xattrs, func(x layer.Xattr) bool { return record.IsXattr(x.Name) })
	}
	if v.opts.FUSE {
		file.Info = layer.AsFUSE(file.Info)
	} else if l.mayBeFUSE && !file.IsDir() && len(file.Xattrs) > 0 {
		layer.DropFUSEXattrs(&file.Info)
	}
	if l.statXattr != "" {
		file.masked, file.OwnerErr = layer.Unmask(&file.Info, l.statXattr)
	}
	if !file.masked && file.OwnerErr == nil {
		file.OwnerErr = v.checkIDs(file, inode)
	}
	return nil
}

// setStatus sets all but the time, the xattrs and a symlink's text.
func setStatus(info *layer.Info, f layer.Format, layerIndex int, st *unix.Stat_t) {
	info.Type = EntryType(st.Mode)
	info.Mode, info.UID, info.GID = st.Mode&0o7777, st.Uid, st.Gid
	id := dirfd.IDOf(st)
	info.Identity = layer.Inode{Layer: layerIndex, Dev: id.Dev, Ino: id.Ino}
	info.ChangeTime = st.Ctim.Nano()
	info.Links = uint64(st.Nlink) //nolint:unconvert // 32 bits on arm64
	switch info.Type {
	case layer.TypeFile:
		info.Size = st.Size
	case layer.TypeChar, layer.TypeBlock:
		device := uint64(st.Rdev) //nolint:unconvert // 32 bits on mips
		info.DevMajor, info.DevMinor = unix.Major(device), unix.Minor(device)
	}
	if f.IsDeviceWhiteout(&info.Entry) {
		info.Kind = layer.Whiteout
	}
}

// readAttrs adds what setStatus leaves out.
func readAttrs(info *layer.Info, f layer.Format, inode dirfd.Inode, st *unix.Stat_t, xattrBytes int64) (err error) {
	info.ModTime = inode.ModTime(st)
	if info.Type == layer.TypeSymlink {
		info.Link, err = inode.Readlink()
		if err != nil {
			return err
		}
	}
	stored, err := readXattrs(inode, xattrBytes)
	if len(stored) > 0 {
		f.DecodeXattrs(info, stored)
	}
	return err
}

func idOf(i *layer.Info) dirfd.ID { return dirfd.ID{Dev: i.Identity.Dev, Ino: i.Identity.Ino} }

func isRegular(st *unix.Stat_t) bool { return st.Mode&unix.S_IFMT == unix.S_IFREG }

// typeShift is the position of S_IFMT in a mode.
const typeShift = 12

var entryTypes = [16]byte{
	unix.S_IFREG >> typeShift:  layer.TypeFile,
	unix.S_IFDIR >> typeShift:  layer.TypeDir,
	unix.S_IFLNK >> typeShift:  layer.TypeSymlink,
	unix.S_IFCHR >> typeShift:  layer.TypeChar,
	unix.S_IFBLK >> typeShift:  layer.TypeBlock,
	unix.S_IFIFO >> typeShift:  layer.TypeFIFO,
	unix.S_IFSOCK >> typeShift: layer.TypeSocket,
}

// EntryType returns the entry type of a mode that stat gave.
func EntryType(mode uint32) byte { return entryTypes[(mode&unix.S_IFMT)>>typeShift] }

// FileType returns the S_IFMT bits of an entry type, or 0 if it has none.
func FileType(entryType byte) uint32 {
	index := bytes.IndexByte(entryTypes[:], entryType)
	return uint32(max(index, 0)) << typeShift
}

// XattrNames returns the sorted names of an inode's xattrs, without those that the
// host's security module or filesystem keeps for itself.
func XattrNames(inode dirfd.Inode) ([]string, error) {
	names, err := inode.XattrNames()
	return slices.DeleteFunc(names, func(name string) bool {
		return layer.IsHostLabel(name) || layer.BelongsToFilesystem(name)
	}), err
}

// ReadXattrs returns what XattrNames lists, as it is stored. One that the inode's
// mode keeps the caller from reading has Err set.
func ReadXattrs(inode dirfd.Inode) ([]layer.Xattr, error) { return readXattrs(inode, math.MaxInt64) }

// readXattrs bounds memory: one inode can have half a gigabyte of xattrs. The limit
// is on the file's own, so whoever stores them checks it exactly.
func readXattrs(inode dirfd.Inode, limit int64) ([]layer.Xattr, error) {
	const bookkeeping = 128 << 10 // room for escapes and overlay's own xattrs
	names, err := XattrNames(inode)
	if err != nil {
		return nil, err
	}
	var xattrs []layer.Xattr
	var size int64
	for _, name := range names {
		value, err := inode.Xattr(name)
		switch {
		case err == nil || errors.Is(err, unix.EACCES):
			xattrs = append(xattrs, layer.Xattr{Name: name, Value: value, Err: WithRemedy(err)})
		case !errors.Is(err, unix.ENODATA):
			return nil, err
		}
		size += int64(len(name) + len(value))
		if size-bookkeeping > limit {
			return nil, layer.OverLimit("XattrBytes", limit)
		}
	}
	return xattrs, nil
}

// CheckTrustedXattrs refuses the Overlay format to a caller from whom the kernel hides
// its xattrs: opaque directories would silently pass for ordinary ones.
func CheckTrustedXattrs() error {
	if err := checkHostAdmin(); err != nil {
		return fmt.Errorf("reading trusted.overlay xattrs needs CAP_SYS_ADMIN in the initial user namespace: %w", err)
	}
	return nil
}

// checkHostAdmin asks the kernel whether the caller may use trusted xattrs, which
// takes no /proc. Reading one that is hidden looks like reading an absent one, so
// it removes one from a pipe: the privilege is checked before the pipe is found to
// have no xattrs (xattr_permission in fs/xattr.c).
func checkHostAdmin() error {
	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		return err
	}
	defer unix.Close(pipe[0])
	defer unix.Close(pipe[1])
	err := unix.Fremovexattr(pipe[0], layer.Overlay.Xattr(layer.OpaqueXattr))
	// EACCES comes from a security module, which is asked later still.
	if errors.Is(err, unix.ENOTSUP) || errors.Is(err, unix.ENODATA) || errors.Is(err, unix.EACCES) {
		return nil
	}
	return err
}

// InspectStored describes an inode as it is, with its xattrs as they are stored.
func InspectStored(inode dirfd.Inode, st *unix.Stat_t, limits *layer.Limits) (layer.Entry, error) {
	var info layer.Info
	setStatus(&info, layer.Flat, 0, st)
	err := readAttrs(&info, layer.Flat, inode, st, limits.XattrBytes)
	return info.Entry, err
}
