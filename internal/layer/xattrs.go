package layer

import (
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/unionkit/unionkit/internal/layer/acl"
	"github.com/unionkit/unionkit/internal/layer/fault"
	"github.com/unionkit/unionkit/internal/layer/tarfile"
)

const (
	schilyPrefix     = "SCHILY.xattr."
	libarchivePrefix = "LIBARCHIVE.xattr."
	textACLPrefix    = "SCHILY.acl."
	labelPrefix      = "RHT.security." // GNU tar's --selinux
)

// Xattr is an extended attribute.
type Xattr struct {
	Name, Value string
	// Err says why the layer's record cannot be turned into a value.
	Err error
}

var gnuKeyEscapes = strings.NewReplacer("%25", "%", "%3D", "=")

// decodeXattrs gathers the xattrs of every writer's records, sorted by name.
func decodeXattrs(h *tarfile.Header) ([]Xattr, error) {
	if len(h.Records) == 0 {
		return nil, nil
	}
	records := make(map[string]string, len(h.Records))
	for _, record := range h.Records {
		records[record.Key] = record.Value
	}
	xattrs := map[string]Xattr{}
	// In order of their keys, the first record of a name being the most exact.
	keys := slices.Sorted(maps.Keys(records))
	for _, prefix := range []string{libarchivePrefix, schilyPrefix, textACLPrefix, labelPrefix} {
		for _, key := range keys {
			name, ok := strings.CutPrefix(key, prefix)
			if !ok {
				continue
			}
			if _, twin := records[libarchivePrefix+name]; twin && prefix == schilyPrefix {
				continue // bsdtar writes both, with the name encoded in both
			}
			xattr, err := decodeRecord(h, prefix, name, records[key])
			if err != nil {
				return nil, fault.Damaged(fmt.Sprintf("the PAX record %.80q is invalid: %v", key, err))
			}
			noEntries := prefix == textACLPrefix && xattr.Value == "" && xattr.Err == nil
			if _, known := xattrs[xattr.Name]; !known && !noEntries {
				xattrs[xattr.Name] = xattr
			}
		}
	}
	return slices.SortedFunc(maps.Values(xattrs), CompareXattrs), nil
}

// CompareXattrs orders xattrs by name.
func CompareXattrs(a, b Xattr) int { return strings.Compare(a.Name, b.Name) }

func decodeRecord(h *tarfile.Header, prefix, name, value string) (Xattr, error) {
	switch {
	case prefix == libarchivePrefix:
		name, err := url.PathUnescape(name)
		if err != nil {
			return Xattr{}, err
		}
		raw, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(value, "="))
		return Xattr{Name: name, Value: string(raw)}, err
	case prefix == schilyPrefix && h.GNUKeys:
		return Xattr{Name: gnuKeyEscapes.Replace(name), Value: value}, nil
	case prefix == schilyPrefix:
		return Xattr{Name: name, Value: value}, nil
	case prefix == labelPrefix || name != "access" && name != "default":
		return Xattr{Name: prefix + name, Value: value}, nil // foreign: another host's label, or an NFSv4 ACL
	}
	xattr := Xattr{Name: acl.Access}
	if name == "default" {
		xattr.Name = acl.Default
	}
	var err error
	xattr.Value, err = acl.FromText(value, acl.Owner{User: h.User, Group: h.Group, UID: uint32(h.UID), GID: uint32(h.GID)})
	if errors.Is(err, acl.ErrNamed) {
		xattr.Err, err = err, nil
	}
	return xattr, err
}

// Record returns the PAX record that stores the xattr.
func (x Xattr) Record() tarfile.Record {
	if !strings.Contains(x.Name, "=") {
		return tarfile.Record{Key: schilyPrefix + x.Name, Value: x.Value}
	}
	// A key cannot hold "=", and only libarchive's escape for it is unambiguous.
	name := strings.ReplaceAll(url.PathEscape(x.Name), "=", "%3D")
	return tarfile.Record{Key: libarchivePrefix + name, Value: base64.RawStdEncoding.EncodeToString([]byte(x.Value))}
}

// StorableOn reports whether Linux can ever store the xattr on an entry of the
// given tar type.
func (x Xattr) StorableOn(entryType byte) bool {
	namespace, rest, _ := strings.Cut(x.Name, ".")
	switch {
	case rest == "" || strings.Contains(rest, "\x00"):
		return false
	case x.Name == acl.Access:
		return entryType != tarfile.TypeSymlink
	case x.Name == acl.Default:
		return entryType == tarfile.TypeDir
	case namespace == "user":
		return entryType == tarfile.TypeFile || entryType == tarfile.TypeDir
	}
	return namespace == "trusted" || namespace == "security" || namespace == "system"
}

// XattrBytes returns the total size of names and values.
func XattrBytes(xattrs []Xattr) (n int) {
	for _, x := range xattrs {
		n += len(x.Name) + len(x.Value)
	}
	return n
}
