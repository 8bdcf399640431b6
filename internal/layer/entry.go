// Package layer is the one reader of OCI layers: it turns a stream into entries
// with clean names, whiteout kinds and xattrs, within limits. Both whiteout and
// xattrscan use it, so they cannot disagree.
package layer

import (
	"archive/tar"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/unionkit/unionkit/internal/layer/fault"
	"github.com/unionkit/unionkit/internal/layer/tarfile"
)

// TypeSocket extends the tar types for entries that come from a directory.
const TypeSocket = 's'

// Attrs is what an inode has besides its type and contents.
type Attrs struct {
	Mode       uint32 // permissions with the setuid, setgid and sticky bits
	UID, GID   uint32
	ModTime    time.Time
	AccessTime time.Time // zero if unknown
	Xattrs     []Xattr
}

// Entry is one entry of a layer. A global header is Bookkeeping of
// tarfile.TypeGlobal.
type Entry struct {
	Kind Kind
	Path string // the subject, as Classify returns it
	Type byte
	Link string // a symlink's text, or the clean path of a hard link's target
	Size int64
	Attrs
	DevMajor, DevMinor uint32
	Sparse             bool
	Extents            []tarfile.Extent
}

// Stored reports whether the entry becomes an inode, if only until the layer's end.
func (e *Entry) Stored() bool {
	return e.Kind == Ordinary || e.Type != tarfile.TypeDir && IsPseudoLink(e.Path)
}

func (e *Entry) decode(h *tarfile.Header, limits *Limits) (err error) {
	*e = Entry{Type: h.Type, Size: h.Size, Sparse: h.Sparse, Extents: h.Extents}
	if e.Xattrs, err = decodeXattrs(h); err != nil {
		return err
	}
	if int64(XattrBytes(e.Xattrs)) > limits.XattrBytes {
		return fault.Limit("XattrBytes", limits.XattrBytes)
	}
	if h.Type == tarfile.TypeGlobal {
		e.Kind = Bookkeeping
		return nil
	}
	var plain bool
	if e.Path, plain = trimPlain(h.Name); plain {
		err = limits.CheckPath(e.Path)
	} else if e.Path, err = cleanWithin(h.Name, limits); err == nil {
		e.Kind, e.Path, err = Classify(e.Path)
	}
	if err != nil || !e.Stored() {
		return err
	}
	if e.Path == "" && e.Type != tarfile.TypeDir {
		return fault.Damaged("the root is not a directory")
	}
	if e.Type == tarfile.TypeHardLink { // whose own attributes mean nothing
		e.Link, err = cleanWithin(h.Link, limits)
		return err
	}
	return e.decodeInode(h, limits)
}

func cleanWithin(name string, limits *Limits) (string, error) {
	name, err := Clean(name)
	if err != nil {
		return "", err
	}
	return name, limits.CheckPath(name)
}

func (e *Entry) decodeInode(h *tarfile.Header, limits *Limits) error {
	// The last id means "leave as it is" to chown.
	if min(h.UID, h.GID) < 0 || max(h.UID, h.GID) >= math.MaxUint32 {
		return fault.Unrepresentable(fmt.Sprintf("the owner %d:%d is out of range", h.UID, h.GID))
	}
	e.Mode, e.UID, e.GID = uint32(h.Mode&0o7777), uint32(h.UID), uint32(h.GID)
	e.ModTime, e.AccessTime = h.ModTime, h.AccessTime
	switch h.Type {
	case tarfile.TypeFile, tarfile.TypeDir, tarfile.TypeFIFO:
	case tarfile.TypeSymlink:
		if e.Link = h.Link; e.Link == "" || strings.IndexByte(e.Link, 0) >= 0 {
			return fault.Damaged("the symlink's target is empty or holds a NUL byte")
		}
		if int64(len(e.Link)) > limits.PathBytes {
			return fault.Limit("PathBytes", limits.PathBytes)
		}
	case tarfile.TypeChar, tarfile.TypeBlock:
		// mknod would silently cut larger numbers, naming another device.
		if min(h.DevMajor, h.DevMinor) < 0 || h.DevMajor >= 1<<12 || h.DevMinor >= 1<<20 {
			return fault.Unrepresentable(fmt.Sprintf("the device %d:%d is out of range", h.DevMajor, h.DevMinor))
		}
		e.DevMajor, e.DevMinor = uint32(h.DevMajor), uint32(h.DevMinor)
	default:
		return fault.Damaged(fmt.Sprintf("unknown entry type %q", h.Type))
	}
	return nil
}

// FromTar decodes a header that archive/tar has read.
func FromTar(h *tar.Header, limits *Limits) (*Entry, error) {
	if h == nil {
		return nil, fault.Damaged("no header")
	}
	own := tarfile.Header{
		Type: tarfile.ModernType(h.Typeflag, h.Name, h.Size),
		Name: h.Name, Link: h.Linkname, Size: h.Size,
		Mode: h.Mode, UID: int64(h.Uid), GID: int64(h.Gid), User: h.Uname, Group: h.Gname,
		DevMajor: h.Devmajor, DevMinor: h.Devminor,
		ModTime: h.ModTime, AccessTime: h.AccessTime,
	}
	for name, value := range h.Xattrs { //nolint:staticcheck // callers who build headers still fill it
		own.Records = append(own.Records, tarfile.Record{Key: schilyPrefix + name, Value: value})
	}
	for key, value := range h.PAXRecords {
		own.Records = append(own.Records, tarfile.Record{Key: key, Value: value})
	}
	if h.Typeflag == tarfile.TypeVolume {
		own.Type = tarfile.TypeGlobal // like it, a label is no file
	}
	e := new(Entry)
	if err := e.decode(&own, limits); err != nil {
		return nil, fault.Entry(h.Name, err)
	}
	return e, nil
}
