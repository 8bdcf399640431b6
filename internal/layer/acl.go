package layer

// This file converts POSIX ACLs to the form that Linux stores in xattrs.

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// These are the errors for text that is well formed but that Linux cannot store.
var (
	ErrNamed      = errors.New("the ACL has no numeric id (GNU tar adds ids when given --xattrs)")
	ErrIncomplete = errors.New("the ACL lacks or repeats an entry for the owner, the group, the mask or others")
)

const (
	version    = 2
	headerSize = 4
	entrySize  = 8
	noID       = math.MaxUint32

	tagOwner      = 0x01
	tagUser       = 0x02
	tagOwnerGroup = 0x04
	tagGroup      = 0x08
	tagMask       = 0x10
	tagOther      = 0x20
)

type entry struct {
	tag, perm uint16
	id        uint32
}

// ACLOwner gives the only names whose ids a tar header tells.
type ACLOwner struct {
	User, Group string
	UID, GID    uint32
}

// ACLFromText encodes the text that GNU tar, bsdtar and star write: entries of
// TAG:QUALIFIER:PERMISSIONS[:ID], separated by newlines or commas. It returns ""
// for no entries. Beside an error it returns what it could read, for ModeWithoutACL.
func ACLFromText(text string, owner ACLOwner) (acl string, firstErr error) {
	var entries []entry
	for line := range strings.Lines(text) {
		line, _, _ = strings.Cut(line, "#")
		for item := range strings.SplitSeq(line, ",") {
			item = strings.Trim(item, " \t\r\n\x00")
			if item == "" {
				continue
			}
			parsed, err := parseEntry(item, owner)
			if err != nil && firstErr == nil {
				firstErr = fmt.Errorf("%.80q: %w", item, err)
			}
			if parsed.tag != 0 {
				entries = append(entries, parsed)
			}
		}
	}
	if len(entries) == 0 {
		return "", firstErr
	}
	if firstErr == nil && !isComplete(entries) {
		firstErr = ErrIncomplete
	}
	return encode(entries), firstErr
}

// ModeWithoutACL returns the mode for a file that cannot have its access ACL. With an
// ACL the mode's group bits are only a mask, which the group must not come to enjoy. And
// those whom the ACL names in order to give them less must not get what others have.
func ModeWithoutACL(mode uint32, acl string) uint32 {
	const groupShift = 3
	group, others := mode>>groupShift&7, mode&7
	entries, _ := decode(acl) // what is no ACL says nothing
	for _, e := range entries {
		allowed := uint32(e.perm) & (mode >> groupShift)
		onlyRestricts := allowed&^mode == 0 && allowed != mode&7 || e.perm == 0
		if e.tag == tagUser || e.tag == tagGroup {
			others &= allowed
		}
		if e.tag == tagOwnerGroup || e.tag == tagUser && onlyRestricts {
			group &= allowed
		}
	}
	return mode&^0o77 | group<<groupShift | others
}

// ModeOfACL returns the permission bits that setting an access ACL gives a file, and
// whether they say all that the ACL does.
func ModeOfACL(acl string) (permissions uint32, isAll bool) {
	entries, _ := decode(acl) // the kernel refuses what is no ACL
	perms := map[uint16]uint32{}
	for _, e := range entries {
		perms[e.tag] = uint32(e.perm) & 7
	}
	group, hasMask := perms[tagMask]
	if !hasMask {
		group = perms[tagOwnerGroup]
	}
	return perms[tagOwner]<<6 | group<<3 | perms[tagOther], len(entries) == 3 && !hasMask
}

// IsEmptyACL reports whether x is an ACL of no entries, which the kernel takes for none.
func IsEmptyACL(x Xattr) bool { return IsACL(x.Name) && len(x.Value) == headerSize }

// canonicalACL writes an ACL as the kernel does, whatever the unused ids are.
func canonicalACL(acl string) string {
	entries, err := decode(acl)
	if err != nil {
		return acl
	}
	for i, e := range entries {
		if e.tag != tagUser && e.tag != tagGroup {
			entries[i].id = noID
		}
	}
	return encode(entries)
}

// isComplete is the kernel's posix_acl_valid: one entry each for the owner, the
// owning group and others, and one mask, which is optional without named entries.
func isComplete(entries []entry) bool {
	count := map[uint16]int{}
	for _, e := range entries {
		count[e.tag]++
		isNamed := e.tag == tagUser || e.tag == tagGroup
		if isNamed && e.id == noID {
			return false
		}
	}
	if count[tagOwner] != 1 || count[tagOwnerGroup] != 1 || count[tagOther] != 1 {
		return false
	}
	return count[tagMask] == 1 || len(entries) == 3
}

var errSyntax = errors.New("not an ACL entry")

func parseEntry(item string, owner ACLOwner) (entry, error) {
	fields := strings.Split(item, ":")
	if fields[0] == "default" || fields[0] == "d" {
		fields = fields[1:]
	}
	if len(fields) == 2 { // Solaris writes mask:rwx and other:rwx
		fields = []string{fields[0], "", fields[1]}
	}
	if len(fields) < 3 || len(fields) > 4 || fields[2] == "" || strings.Trim(fields[2], "rwx-") != "" {
		return entry{}, errSyntax
	}
	e := entry{id: noID}
	for bit, letter := range "xwr" {
		if strings.ContainsRune(fields[2], letter) {
			e.perm |= 1 << bit
		}
	}
	qualifier := fields[1]
	if len(fields) == 4 && qualifier != "" {
		qualifier = fields[3]
	}
	var err error
	tag, named := fields[0], qualifier != ""
	switch {
	case (tag == "user" || tag == "u") && named:
		e.tag = tagUser
		e.id, err = parseID(qualifier, owner.User, owner.UID)
	case (tag == "group" || tag == "g") && named:
		e.tag = tagGroup
		e.id, err = parseID(qualifier, owner.Group, owner.GID)
	case named:
		err = errSyntax
	case tag == "user" || tag == "u":
		e.tag = tagOwner
	case tag == "group" || tag == "g":
		e.tag = tagOwnerGroup
	case tag == "mask" || tag == "m":
		e.tag = tagMask
	case tag == "other" || tag == "o":
		e.tag = tagOther
	default:
		err = errSyntax
	}
	return e, err
}

// parseID never asks the host, whose names mean nothing inside an image.
func parseID(qualifier, knownName string, knownID uint32) (uint32, error) {
	id, err := strconv.ParseUint(qualifier, 10, 32)
	if err == nil {
		return uint32(id), nil
	}
	switch qualifier {
	case knownName:
		return knownID, nil
	case "root":
		return 0, nil
	}
	return 0, ErrNamed
}

// encode sorts the entries, as the kernel demands.
func encode(entries []entry) string {
	slices.SortStableFunc(entries, func(a, b entry) int {
		return cmp.Or(cmp.Compare(a.tag, b.tag), cmp.Compare(a.id, b.id))
	})
	out := binary.LittleEndian.AppendUint32(nil, version)
	for _, e := range entries {
		out = binary.LittleEndian.AppendUint16(out, e.tag)
		out = binary.LittleEndian.AppendUint16(out, e.perm)
		out = binary.LittleEndian.AppendUint32(out, e.id)
	}
	return string(out)
}

func decode(acl string) (entries []entry, _ error) {
	raw := []byte(acl)
	if len(raw)%entrySize != headerSize || binary.LittleEndian.Uint32(raw) != version {
		return nil, errors.New("not a POSIX ACL")
	}
	for item := range slices.Chunk(raw[headerSize:], entrySize) {
		entries = append(entries, entry{binary.LittleEndian.Uint16(item), binary.LittleEndian.Uint16(item[2:]), binary.LittleEndian.Uint32(item[4:])})
	}
	return entries, nil
}

// MapACLIDs rewrites the users and groups that a stored ACL names.
func MapACLIDs(value string, mapUID, mapGID func(uint32) (uint32, error)) (string, error) {
	entries, err := decode(value)
	if err != nil {
		return "", err
	}
	for i, e := range entries {
		switch e.tag {
		case tagUser:
			entries[i].id, err = mapUID(e.id)
		case tagGroup:
			entries[i].id, err = mapGID(e.id)
		}
		if err != nil {
			return "", err
		}
	}
	return encode(entries), nil
}
