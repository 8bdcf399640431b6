package tarstream

import (
	"archive/tar"
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/url"
	"slices"
	"strings"

	"github.com/unionkit/unionkit/internal/layer"
)

// Decoder turns tar headers into entries. An entry that is to be skipped comes
// back as Bookkeeping.
type Decoder struct {
	Limits    *layer.Limits
	Irregular *layer.Irregularities
}

func (d Decoder) decode(e *layer.Entry, h *Header) error {
	*e = layer.Entry{Type: h.Type, Size: h.Size, Sparse: h.Sparse, Extents: h.Extents}
	if h.Type == layer.TypeGlobal {
		e.Kind = layer.Bookkeeping
		return d.decodeXattrs(e, h)
	}
	if err := d.decodeName(e, h.Name); err != nil {
		return err
	}
	e.Mode = uint32(h.Mode & 0o7777)
	if err := d.decodeXattrs(e, h); err != nil {
		return err
	}
	if !e.Stored() {
		return nil
	}
	if e.Path == "" && e.Type != layer.TypeDir {
		e.Kind = layer.Bookkeeping
		return d.Irregular.Tolerate("", layer.Damaged("the root is not a directory"))
	}
	e.UID, e.GID = uint32(h.UID), uint32(h.GID)
	e.ModTime, e.AccessTime = h.ModTime, h.AccessTime
	if e.Type == layer.TypeHardLink { // whose own attributes mean nothing
		return d.decodeLinkTarget(e, h.Link)
	}
	if err := d.checkOwner(e, h); err != nil {
		return err
	}
	return d.decodeContents(e, h)
}

func (d Decoder) decodeName(e *layer.Entry, name string) error {
	path, isPlain := layer.TrimPlain(name)
	if isPlain {
		e.Path = path
		return layer.CheckPath(path, d.Limits)
	}
	path, err := layer.Clean(name)
	if errors.Is(err, layer.ErrAboveRoot) {
		err = d.Irregular.Tolerate(path, err)
	}
	if err != nil {
		return err
	}
	if err := layer.CheckPath(path, d.Limits); err != nil {
		return err
	}
	e.Kind, e.Path, err = layer.Classify(path)
	if errors.Is(err, layer.ErrInsideWhiteout) {
		return d.Irregular.Tolerate(path, err)
	}
	return err
}

func (d Decoder) decodeLinkTarget(e *layer.Entry, name string) error {
	target, err := layer.Clean(name)
	if errors.Is(err, layer.ErrAboveRoot) {
		err = d.Irregular.Tolerate(e.Path, err)
	}
	if err != nil {
		return err
	}
	e.Link = target
	return layer.CheckPath(target, d.Limits)
}

func (d Decoder) decodeXattrs(e *layer.Entry, h *Header) error {
	xattrs, err := h.Xattrs()
	if err != nil {
		return err
	}
	if int64(layer.XattrBytes(xattrs)) > d.Limits.XattrBytes {
		return layer.OverLimit("XattrBytes", d.Limits.XattrBytes)
	}
	for i, x := range xattrs {
		if x.Err == nil {
			continue
		}
		if err := d.Irregular.Tolerate(e.Path, x.Err); err != nil {
			return err
		}
		if x.Name == layer.AccessACL {
			e.Mode = layer.ModeWithoutACL(e.Mode, x.Value)
		}
		// Without a value, an ACL is one more xattr that Linux does not store.
		xattrs[i] = layer.Xattr{Name: x.Name}
	}
	e.Xattrs = xattrs
	return nil
}

// checkOwner gives irregular ids the meaning that they have to chown, which is
// how the runtimes use them: 32 bits are kept, and all ones leaves the file to root.
func (d Decoder) checkOwner(e *layer.Entry, h *Header) error {
	const unchanged = math.MaxUint32
	if min(h.UID, h.GID) >= 0 && max(h.UID, h.GID) < unchanged {
		return nil
	}
	outOfRange := layer.Unrepresentable(fmt.Sprintf("the owner %d:%d is out of range", h.UID, h.GID))
	if max(h.UID, h.GID) > unchanged {
		return outOfRange // cut to 32 bits it would be somebody else
	}
	if e.UID == unchanged {
		e.UID = 0
	}
	if e.GID == unchanged {
		e.GID = 0
	}
	return d.Irregular.Tolerate(e.Path, outOfRange)
}

// decodeContents takes what the entry's type has in place of data.
func (d Decoder) decodeContents(e *layer.Entry, h *Header) error {
	switch h.Type {
	case layer.TypeFile, layer.TypeDir, layer.TypeFIFO:
	case layer.TypeSymlink:
		if h.Link == "" || strings.IndexByte(h.Link, 0) >= 0 {
			return layer.Damaged("the symlink's target is empty or holds a NUL byte")
		}
		if int64(len(h.Link)) > d.Limits.PathBytes {
			return layer.OverLimit("PathBytes", d.Limits.PathBytes)
		}
		e.Link = h.Link
	case layer.TypeChar, layer.TypeBlock:
		// mknod would silently cut larger numbers, naming another device.
		if min(h.DevMajor, h.DevMinor) < 0 || h.DevMajor >= 1<<12 || h.DevMinor >= 1<<20 {
			return layer.Unrepresentable(fmt.Sprintf("the device %d:%d is out of range", h.DevMajor, h.DevMinor))
		}
		e.DevMajor, e.DevMinor = uint32(h.DevMajor), uint32(h.DevMinor)
	default:
		return layer.Damaged(fmt.Sprintf("unknown entry type %q", h.Type))
	}
	return nil
}

// FromTar decodes a header of package archive/tar. The entry has no Data.
func (d Decoder) FromTar(h *tar.Header) (*layer.Entry, error) {
	if h == nil {
		return nil, layer.Damaged("no header")
	}
	own := Header{
		Type: ModernType(h.Typeflag, h.Name, h.Size),
		Name: h.Name, Link: h.Linkname, Size: h.Size,
		Mode: h.Mode, UID: int64(h.Uid), GID: int64(h.Gid), User: h.Uname, Group: h.Gname,
		DevMajor: h.Devmajor, DevMinor: h.Devminor,
		ModTime: h.ModTime, AccessTime: h.AccessTime,
	}
	for name, value := range h.Xattrs { //nolint:staticcheck // callers who build headers still fill it
		own.Records = append(own.Records, PAXRecord{Key: XattrPrefix + name, Value: value})
	}
	for key, value := range h.PAXRecords {
		own.Records = append(own.Records, PAXRecord{Key: key, Value: value})
	}
	if h.Typeflag == TypeVolume {
		own.Type = layer.TypeGlobal // like it, a label is no file
	}
	e := new(layer.Entry)
	if err := d.decode(e, &own); err != nil {
		return nil, layer.EntryError(h.Name, err)
	}
	return e, nil
}

// ToTar is the reverse of FromTar, for an entry that is a file, whiteout or marker.
func ToTar(entry *layer.Entry) *tar.Header {
	e := entry.AsInTar()
	h := &tar.Header{
		Typeflag: e.Type, Name: e.Path, Linkname: e.Link, Size: e.Size,
		Mode: int64(e.Mode), Uid: int(e.UID), Gid: int(e.GID), ModTime: e.ModTime, AccessTime: e.AccessTime,
		Devmajor: int64(e.DevMajor), Devminor: int64(e.DevMinor), PAXRecords: map[string]string{},
	}
	for _, x := range e.Xattrs {
		h.PAXRecords[XattrPrefix+x.Name] = x.Value
	}
	return h
}

// XattrPrefix starts the key of the PAX record that most writers use for an xattr.
const XattrPrefix = "SCHILY.xattr."

const (
	libarchivePrefix = "LIBARCHIVE.xattr."
	textACLPrefix    = "SCHILY.acl."
	labelPrefix      = "RHT.security." // GNU tar's --selinux
)

var gnuKeyEscapes = strings.NewReplacer("%25", "%", "%3D", "=")

// xattrPrefixes is in order of trust: of two records for one xattr, the first wins.
var xattrPrefixes = []string{libarchivePrefix, XattrPrefix, textACLPrefix, labelPrefix}

// Xattrs gathers the xattrs of every writer's records, sorted by name. They share
// no memory with the header. A text ACL that Linux cannot take has Err set.
func (h *Header) Xattrs() ([]layer.Xattr, error) {
	if len(h.Records) == 0 {
		return nil, nil
	}
	records := map[string]string{}
	for _, record := range h.Records {
		if slices.ContainsFunc(xattrPrefixes, record.hasPrefix) {
			records[record.Key] = record.Value
		}
	}
	xattrs := map[string]layer.Xattr{}
	keys := slices.Sorted(maps.Keys(records))
	for _, prefix := range xattrPrefixes {
		for _, key := range keys {
			name, ok := strings.CutPrefix(key, prefix)
			if !ok {
				continue
			}
			_, hasTwin := records[libarchivePrefix+name]
			if hasTwin && prefix == XattrPrefix {
				continue // bsdtar writes both, with the name encoded in both
			}
			xattr, err := h.decodeRecord(prefix, name, records[key])
			if err != nil {
				return nil, invalidRecord(key, err)
			}
			_, known := xattrs[xattr.Name]
			isEmptyACL := prefix == textACLPrefix && xattr.Value == "" && xattr.Err == nil
			if !known && !isEmptyACL {
				xattr.Name, xattr.Value = strings.Clone(xattr.Name), strings.Clone(xattr.Value)
				xattrs[xattr.Name] = xattr
			}
		}
	}
	return slices.SortedFunc(maps.Values(xattrs), layer.CompareXattrs), nil
}

func (r PAXRecord) hasPrefix(prefix string) bool { return strings.HasPrefix(r.Key, prefix) }

func invalidRecord(key string, cause error) error {
	return layer.Damaged(fmt.Sprintf("the PAX record %.80q is invalid: %v", key, cause))
}

func (h *Header) decodeRecord(prefix, name, value string) (layer.Xattr, error) {
	switch {
	case prefix == libarchivePrefix:
		name, err := url.PathUnescape(name)
		if err != nil {
			return layer.Xattr{}, err
		}
		raw, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(value, "="))
		return layer.Xattr{Name: name, Value: string(raw)}, err
	case prefix == XattrPrefix && h.GNUKeys:
		return layer.Xattr{Name: gnuKeyEscapes.Replace(name), Value: value}, nil
	case prefix == XattrPrefix:
		return layer.Xattr{Name: name, Value: value}, nil
	case prefix == textACLPrefix && name == "access":
		return h.decodeTextACL(layer.AccessACL, prefix+name, value), nil
	case prefix == textACLPrefix && name == "default":
		return h.decodeTextACL(layer.DefaultACL, prefix+name, value), nil
	}
	// Another host's label or an NFSv4 ACL. Under this name it counts as foreign.
	return layer.Xattr{Name: prefix + name, Value: value}, nil
}

func (h *Header) decodeTextACL(name, key, text string) layer.Xattr {
	value, err := layer.ACLFromText(text, layer.ACLOwner{User: h.User, Group: h.Group, UID: uint32(h.UID), GID: uint32(h.GID)})
	switch {
	case errors.Is(err, layer.ErrNamed) || errors.Is(err, layer.ErrIncomplete):
		err = fmt.Errorf("the xattr %q %w: %w", name, layer.ErrLoss, err)
	case err != nil:
		err = invalidRecord(key, err)
	}
	return layer.Xattr{Name: name, Value: value, Err: err}
}

// XattrRecord returns the PAX record that stores the xattr.
func XattrRecord(x layer.Xattr) PAXRecord {
	if !strings.Contains(x.Name, "=") {
		return PAXRecord{Key: XattrPrefix + x.Name, Value: x.Value}
	}
	// A key cannot hold "=", and only libarchive's escape for it is unambiguous.
	name := strings.ReplaceAll(url.PathEscape(x.Name), "=", "%3D")
	return PAXRecord{Key: libarchivePrefix + name, Value: base64.RawStdEncoding.EncodeToString([]byte(x.Value))}
}
