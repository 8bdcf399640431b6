package layer

// This file translates the ids in a file's attributes between a container
// and its host: the owner and group, the users and groups that an ACL names, and
// the root user for whom a file capability holds.

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
)

// IDRange maps Size ids from From onwards to as many from To onwards.
type IDRange struct{ From, To, Size uint32 }

// IDRanges with no element map every id to itself.
type IDRanges []IDRange

// IDMapping translates in one direction.
type IDMapping struct{ UIDs, GIDs IDRanges }

// Lookup translates one id.
func (rs IDRanges) Lookup(id uint32) (uint32, error) {
	if len(rs) == 0 {
		return id, nil
	}
	for _, r := range rs {
		if id >= r.From && id-r.From < r.Size {
			return r.To + (id - r.From), nil
		}
	}
	return 0, fmt.Errorf("id %d is not in the id map", id)
}

// IsIdentity reports whether the map has no ranges.
func (m IDMapping) IsIdentity() bool { return len(m.UIDs)+len(m.GIDs) == 0 }

// Attrs translates the owner, the group and the ids in xattrs. It leaves the
// elements of attrs.Xattrs as they are. After an error it returns attrs.
func (m IDMapping) Attrs(attrs Attrs) (Attrs, error) {
	if m.IsIdentity() {
		return attrs, nil
	}
	uid, uidErr := m.UIDs.Lookup(attrs.UID)
	gid, gidErr := m.GIDs.Lookup(attrs.GID)
	err := cmp.Or(uidErr, gidErr)
	xattrs := slices.Clone(attrs.Xattrs)
	for i, x := range xattrs {
		xattrs[i] = m.Xattr(x)
		err = cmp.Or(err, xattrs[i].Err)
	}
	if err != nil {
		return attrs, Unrepresentable(err.Error())
	}
	attrs.UID, attrs.GID, attrs.Xattrs = uid, gid, xattrs
	return attrs, nil
}

// Xattr translates the ids inside an ACL or a capability. If it cannot, the
// result has Err set.
func (m IDMapping) Xattr(x Xattr) Xattr {
	switch {
	case x.Err != nil || x.Value == "" || m.IsIdentity():
	case IsACL(x.Name):
		x.Value, x.Err = MapACLIDs(x.Value, m.UIDs.Lookup, m.GIDs.Lookup)
	case x.Name == CapabilityXattr:
		x.Value, x.Err = m.capability(x.Value)
	}
	return x
}

// capability translates the root user for whom a file capability holds. Revision
// 3 names that user; revision 2 means user 0.
func (m IDMapping) capability(value string) (string, error) {
	const revisionAt, size2, size3 = 3, 20, 24
	raw := []byte(value)
	var root uint32
	switch {
	case len(raw) == size2 && raw[revisionAt] == 2:
		if _, err := m.UIDs.Lookup(0); err != nil && m.mapsToRoot() {
			return value, nil // the host's root set it, so it holds in the container too
		}
	case len(raw) == size3 && raw[revisionAt] == 3:
		root = binary.LittleEndian.Uint32(raw[size2:])
	default:
		return value, nil // for the kernel to refuse
	}
	root, err := m.UIDs.Lookup(root)
	if err != nil || root == 0 {
		raw[revisionAt] = 2
		return string(raw[:size2]), err
	}
	raw[revisionAt] = 3
	return string(binary.LittleEndian.AppendUint32(raw[:size2], root)), nil
}

func (m IDMapping) mapsToRoot() bool {
	return slices.ContainsFunc(m.UIDs, func(r IDRange) bool { return r.To == 0 })
}
