package view

// A user namespace shows an id that it does not map as the overflow id, 65534 by
// default, and in an ACL as -1. Copying either would give a file to someone else.
//
// The overflow id can also be mapped, as it is in most rootless containers, and is
// then the real owner of nobody's files. The kernel tells the two apart only
// indirectly: a capability overrides a file's mode only if both its ids are mapped.

import (
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

const defaultOverflowID = 65534

// namespace is what the caller's user namespace does to owners.
type namespace struct {
	users, groups overflowID
	overridesMode bool  // the caller has CAP_DAC_OVERRIDE
	unknown       error // why the maps could not be read
}

type overflowID struct {
	id     uint32
	inUse  bool // some ids are not mapped
	mapped bool // a file can really have this id
}

func readNamespace() *namespace {
	users, userErr := readOverflowID("uid")
	groups, groupErr := readOverflowID("gid")
	err := errors.Join(userErr, groupErr)
	if err != nil && (checkHostAdmin() == nil || lacksUserNamespaces(err)) {
		return &namespace{}
	}
	return &namespace{users: users, groups: groups, overridesMode: dirfd.HasCapability(unix.CAP_DAC_OVERRIDE), unknown: err}
}

// lacksUserNamespaces reports whether the maps are missing although /proc is there.
func lacksUserNamespaces(mapErr error) bool {
	return errors.Is(mapErr, unix.ENOENT) && unix.Access("/proc/self/status", unix.F_OK) == nil
}

// readOverflowID takes "uid" or "gid".
func readOverflowID(kind string) (overflowID, error) {
	overflow := overflowID{id: defaultOverflowID, inUse: true}
	idMap, err := os.ReadFile("/proc/self/" + kind + "_map")
	if err != nil {
		return overflow, err
	}
	// Some containers hide /proc/sys, and hardly any host changes the default.
	setting, _ := os.ReadFile("/proc/sys/kernel/overflow" + kind)
	id, err := strconv.ParseUint(strings.TrimSpace(string(setting)), 10, 32)
	if err == nil {
		overflow.id = uint32(id)
	}
	var total uint64
	for line := range strings.Lines(string(idMap)) {
		var inside, outside, size uint32
		if _, err := fmt.Sscan(line, &inside, &outside, &size); err != nil {
			return overflow, fmt.Errorf("reading /proc/self/%s_map: %w", kind, err)
		}
		total += uint64(size)
		if overflow.id >= inside && overflow.id-inside < size {
			overflow.mapped = true
		}
	}
	overflow.inUse = total < math.MaxUint32
	return overflow, nil
}

func (in *Inspector) checkOwner(inode dirfd.Inode, info *layer.Info) error {
	if info.UID == 0 && info.GID == 0 {
		return nil // most files, which spares small layers the reading of /proc
	}
	ns := in.namespace()
	user := ns.users.inUse && info.UID == ns.users.id
	group := ns.groups.inUse && info.GID == ns.groups.id
	switch {
	case !user && !group:
		return nil
	case ns.unknown != nil:
		return fmt.Errorf("%w: cannot tell whether the owner %d:%d is real or a user namespace's overflow id; mount /proc: %w",
			layer.ErrUnrepresentable, info.UID, info.GID, ns.unknown)
	case user && !ns.users.mapped, group && !ns.groups.mapped, ns.overridesMode && deniesAccess(inode):
		return fmt.Errorf("%w: the owner shows as %d:%d because this user namespace does not map it; run in one that does",
			layer.ErrUnrepresentable, info.UID, info.GID)
	}
	return nil
}

// deniesAccess reports whether the caller may not both read and write the inode.
func deniesAccess(inode dirfd.Inode) bool {
	flags := unix.AT_EACCESS | unix.AT_SYMLINK_NOFOLLOW | unix.AT_EMPTY_PATH
	return errors.Is(unix.Faccessat2(inode.FD, inode.Name, unix.R_OK|unix.W_OK, flags), unix.EACCES)
}

func checkACLs(xattrs []layer.Xattr) (unmapped error) {
	check := func(id uint32) (uint32, error) {
		if id == math.MaxUint32 {
			unmapped = layer.Unrepresentable("an ACL names an id that this user namespace does not map; run in one that does")
		}
		return id, nil
	}
	for _, x := range xattrs {
		if layer.IsACL(x.Name) && x.Err == nil {
			_, _ = layer.MapACLIDs(x.Value, check, check) // the kernel's ACLs are well formed
		}
	}
	return unmapped
}
