package tarstream

import (
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/unionkit/unionkit/internal/layer"
)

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
