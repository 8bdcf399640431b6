package layer

import "strings"

// The xattrs that hold POSIX ACLs.
const (
	AccessACL  = "system.posix_acl_access"
	DefaultACL = "system.posix_acl_default"
)

// CapabilityXattr holds a program's capabilities.
const CapabilityXattr = "security.capability"

// IsACL reports whether the xattr holds a POSIX ACL.
func IsACL(name string) bool { return name == AccessACL || name == DefaultACL }

// Xattr is an extended attribute.
type Xattr struct {
	Name, Value string
	// Err says why the value is not known.
	Err error
}

// CompareXattrs orders xattrs by name.
func CompareXattrs(a, b Xattr) int { return strings.Compare(a.Name, b.Name) }

// StorableOn reports whether an entry of the given type can have the xattr on any
// Linux filesystem and host.
func (x Xattr) StorableOn(entryType byte) bool {
	namespace, rest, _ := strings.Cut(x.Name, ".")
	switch {
	case rest == "" || strings.Contains(rest, "\x00") || BelongsToFilesystem(x.Name) || IsHostLabel(x.Name):
		return false
	case IsACL(x.Name) && x.Value == "":
		return false
	case x.Name == AccessACL:
		return entryType != TypeSymlink
	case x.Name == DefaultACL:
		return entryType == TypeDir
	case namespace == "user":
		return entryType == TypeFile || entryType == TypeDir
	}
	return namespace == "trusted" || namespace == "security"
}

// BelongsToFilesystem reports whether one kind of filesystem uses the xattr for
// its own settings, so that it must neither enter nor leave a layer. XFS, for
// one, shows each ACL a second time under a name of its own, and obeys that name.
func BelongsToFilesystem(name string) bool {
	namespace, rest, _ := strings.Cut(name, ".")
	switch namespace {
	case "user", "security":
		return false
	case "trusted":
		return strings.HasPrefix(rest, "SGI_ACL_")
	}
	// The others are system.nfs4_acl, btrfs.compression, bcachefs.* and the like.
	return !IsACL(name)
}

// IsHostLabel reports whether the xattr is for the host's security module to give, so
// that it must neither enter nor leave a layer.
func IsHostLabel(name string) bool {
	return name == "security.selinux" || name == "security.evm" || strings.HasPrefix(name, "security.SMACK64")
}

// CanonicalValue returns the same text for all values that the kernel stores alike.
func CanonicalValue(x Xattr) string {
	switch {
	case IsACL(x.Name):
		return canonicalACL(x.Value)
	case x.Name == CapabilityXattr:
		value, _ := IDMapping{}.capability(x.Value) // which maps every id
		return value
	}
	return x.Value
}

// XattrBytes returns the total size of names and values.
func XattrBytes(xattrs []Xattr) (n int) {
	for _, x := range xattrs {
		n += len(x.Name) + len(x.Value)
	}
	return n
}
