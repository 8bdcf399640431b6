package view

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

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

// Inspector reads inodes for one operation. It is safe for concurrent use.
type Inspector struct {
	format     layer.Format
	xattrBytes int64
	namespace  func() *namespace // nil if owners are not checked
}

// NewInspector returns an Inspector that sets Info.OwnerErr, and that stops reading
// an inode's xattrs soon after the limit.
func NewInspector(f layer.Format, limits *layer.Limits) *Inspector {
	return &Inspector{format: f, xattrBytes: limits.XattrBytes, namespace: sync.OnceValue(readNamespace)}
}

// Inspect describes an inode without an Inspector's checks.
func Inspect(f layer.Format, inode dirfd.Inode, layerIndex int) (layer.Info, error) {
	st, err := inode.Stat()
	if err != nil {
		return layer.Info{}, err
	}
	unchecked := Inspector{format: f, xattrBytes: math.MaxInt64}
	return unchecked.Describe(inode, layerIndex, &st)
}

// Describe describes an inode of the given layer, whose status is st.
func (in *Inspector) Describe(inode dirfd.Inode, layerIndex int, st *unix.Stat_t) (info layer.Info, err error) {
	info = FromStat(in.format, layerIndex, st)
	info.ModTime = inode.ModTime(st)
	if info.Type == layer.TypeSymlink {
		info.Link, err = inode.Readlink()
		if err != nil {
			return layer.Info{}, err
		}
	}
	stored, err := readXattrs(inode, in.xattrBytes)
	if err != nil {
		return layer.Info{}, err
	}
	in.format.DecodeXattrs(&info, stored)
	if in.namespace != nil {
		info.OwnerErr = cmp.Or(in.checkOwner(inode, &info), checkACLs(info.Xattrs))
	}
	return info, nil
}

// FromStat describes an inode without its time, its xattrs and a symlink's text.
func FromStat(f layer.Format, layerIndex int, st *unix.Stat_t) (info layer.Info) {
	info.Type = EntryType(st.Mode)
	info.Mode, info.UID, info.GID = st.Mode&0o7777, st.Uid, st.Gid
	id := dirfd.IDOf(st)
	info.Identity = layer.Inode{Layer: layerIndex, Dev: id.Dev, Ino: id.Ino}
	info.Links = uint64(st.Nlink) //nolint:unconvert // 32 bits on arm64
	switch info.Type {
	case layer.TypeFile:
		info.Size = st.Size
	case layer.TypeChar, layer.TypeBlock:
		device := uint64(st.Rdev) //nolint:unconvert // 32 bits on mips
		info.DevMajor, info.DevMinor = unix.Major(device), unix.Minor(device)
	}
	f.DecodeXattrs(&info, nil)
	return info
}

// CheckReadable refuses a format whose xattrs the kernel hides from the caller:
// opaque directories would silently pass for ordinary ones.
func CheckReadable(f layer.Format) error {
	if f != layer.Overlay {
		return nil
	}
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
