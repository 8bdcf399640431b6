package view

// This file says whose a file is: it translates the ids of layers that hold a host's,
// and recognises the owners that a user namespace hides.

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/record"
)

// idMaps are those by which a layer holds host ids.
type idMaps struct {
	uids, gids          []record.IDMap
	toContainer, toHost layer.IDMapping
}

func newIDMaps(uids, gids []record.IDMap) idMaps {
	m := idMaps{uids: uids, gids: gids}
	m.toContainer.UIDs, m.toHost.UIDs = bothWays(uids)
	m.toContainer.GIDs, m.toHost.GIDs = bothWays(gids)
	return m
}

func bothWays(maps []record.IDMap) (toContainer, toHost layer.IDRanges) {
	for _, m := range maps {
		toContainer = append(toContainer, layer.IDRange{From: m.HostID, To: m.ContainerID, Size: m.Size})
		toHost = append(toHost, layer.IDRange{From: m.ContainerID, To: m.HostID, Size: m.Size})
	}
	return toContainer, toHost
}

func (m *idMaps) isEmpty() bool { return len(m.uids)+len(m.gids) == 0 }

func (m *idMaps) equal(other *idMaps) bool {
	return slices.Equal(m.uids, other.uids) && slices.Equal(m.gids, other.gids)
}

// settleIDs gives each layer its id maps. A record that has maps is believed, since
// the layers of one stack can differ. One without says less: podman, for one, names a
// container's maps only when it mounts and commits it.
func (v *View) settleIDs() error {
	if err := v.checkIDMaps(); err != nil {
		return err
	}
	given := newIDMaps(v.opts.UIDMap, v.opts.GIDMap)
	above := given
	for index := range v.layers {
		l := &v.layers[index]
		if index == v.top && v.opts.IDMappedLowers {
			given, above = idMaps{}, idMaps{}
		}
		switch {
		case len(l.record.UIDMap)+len(l.record.GIDMap) > 0:
			l.ids = newIDMaps(l.record.UIDMap, l.record.GIDMap)
			above = l.ids
		case l.record.Exists():
			l.ids = given
		default:
			l.ids = above
		}
		if l.record.IDMappedLowers {
			given, above = idMaps{}, idMaps{}
		}
	}
	// A plain mount of host ids writes host ids, whether or not anyone told the upper.
	for index := v.merged - 2; index >= 0 && !v.isFlat(); index-- {
		l := &v.layers[index]
		mayBeUpper := !l.record.Exists() || !l.record.Begun.IsZero() && !l.record.Base
		if l.ids.isEmpty() && mayBeUpper {
			l.ids = v.layers[index+1].ids
		}
	}
	return nil
}

func (v *View) checkIDMaps() error {
	top := &v.layers[0]
	for _, m := range []struct {
		field           string
		given, recorded []record.IDMap
	}{{"UIDMap", v.opts.UIDMap, top.record.UIDMap}, {"GIDMap", v.opts.GIDMap, top.record.GIDMap}} {
		if err := record.CheckIDMap(m.given); err != nil {
			return fmt.Errorf("%w: %s: %w", fs.ErrInvalid, m.field, err)
		}
		if len(m.given) > 0 && len(m.recorded) > 0 && !record.SameIDMap(m.given, m.recorded) {
			return fmt.Errorf("%w: %s was written with the %s %v; leave that at zero", fs.ErrInvalid, top.name(), m.field, m.recorded)
		}
	}
	return nil
}

// ContainerAttrs returns a file's attributes with the ids that its container saw. After
// an error it returns them as they are stored.
func (v *View) ContainerAttrs(file *File) (layer.Attrs, error) {
	l := &v.layers[file.Identity.Layer]
	attrs, err := l.ids.toContainer.Attrs(file.Attrs)
	if err == nil || !l.record.IDMappedLowers && !v.opts.IDMappedLowers {
		return attrs, err
	}
	// On XFS, a copy-up from an idmapped lower leaves the container's ids in an ACL.
	attrs.Xattrs = slices.Clone(attrs.Xattrs)
	for i, x := range attrs.Xattrs {
		if layer.IsACL(x.Name) && x.Err == nil {
			attrs.Xattrs[i].Value, _ = layer.MapACLIDs(x.Value, onHost(l.ids.toHost.UIDs, l.ids.toContainer.UIDs), onHost(l.ids.toHost.GIDs, l.ids.toContainer.GIDs))
		}
	}
	return l.ids.toContainer.Attrs(attrs)
}

// onHost returns a function that shifts those ids which can only be the container's.
func onHost(toHost, toContainer layer.IDRanges) func(uint32) (uint32, error) {
	return func(id uint32) (uint32, error) {
		_, hostErr := toContainer.Lookup(id)
		shifted, containerErr := toHost.Lookup(id)
		if hostErr != nil && containerErr == nil {
			return shifted, nil
		}
		return id, nil
	}
}

// AttrsIn returns a file's attributes with the ids that the given layer would store.
func (v *View) AttrsIn(file *File, index int) (layer.Attrs, error) {
	ids := &v.layers[index].ids
	if ids.equal(&v.layers[file.Identity.Layer].ids) {
		return file.Attrs, nil
	}
	attrs, err := v.ContainerAttrs(file)
	if err != nil {
		return attrs, err
	}
	return ids.toHost.Attrs(attrs)
}

// SameAttrs reports whether two files are known to have the same mode, owner and xattrs.
func (v *View) SameAttrs(a, b *File) bool {
	attrs, err := v.AttrsIn(a, b.Identity.Layer)
	if errors.Join(err, a.Err, b.Err, a.OwnerErr, b.OwnerErr) != nil {
		return false
	}
	sameXattr := func(x, y layer.Xattr) bool { return x.Err == nil && x == y }
	return attrs.Mode == b.Mode && attrs.UID == b.UID && attrs.GID == b.GID && slices.EqualFunc(attrs.Xattrs, b.Xattrs, sameXattr)
}

// A user namespace shows an id that it does not map as the overflow id, 65534 by
// default, and in an ACL as -1. Copying either would give a file to someone else.
const defaultOverflowID = 65534

// namespace is what the caller's user namespace does to owners.
type namespace struct {
	users, groups    overflowID
	overridesMode    bool  // the caller has CAP_DAC_OVERRIDE
	setsCapabilities bool  // and CAP_SETFCAP
	unknown          error // why the maps could not be read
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
	return &namespace{
		users: users, groups: groups, unknown: err,
		overridesMode: dirfd.HasCapability(unix.CAP_DAC_OVERRIDE), setsCapabilities: dirfd.HasCapability(unix.CAP_SETFCAP),
	}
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

// checkIDs returns an error if a file's ids may be stand-ins.
func (v *View) checkIDs(file *File, inode dirfd.Inode) error {
	if err := checkACLs(file.Xattrs); err != nil {
		return err
	}
	if file.UID == 0 && file.GID == 0 {
		return nil // most files, which spares small layers the reading of /proc
	}
	ns := v.namespace()
	user := ns.users.inUse && file.UID == ns.users.id
	group := ns.groups.inUse && file.GID == ns.groups.id
	if !user && !group {
		return nil
	}
	verdict, remedy := unknownOwner, "read it on a writable mount, as root of that namespace"
	switch {
	case ns.unknown != nil:
		remedy = "mount /proc"
	case user && !ns.users.mapped, group && !ns.groups.mapped:
		verdict = hiddenOwner
	default:
		verdict = ns.judge(file, inode, v.layers[file.Identity.Layer].onFUSE)
	}
	switch verdict {
	case hiddenOwner:
		return fmt.Errorf("%w: the owner shows as %d:%d because this user namespace does not map it; run in one that does",
			layer.ErrUnrepresentable, file.UID, file.GID)
	case unknownOwner:
		return fmt.Errorf("%w: cannot tell whether the owner %d:%d is real or a user namespace's overflow id; %s",
			layer.ErrUnrepresentable, file.UID, file.GID, remedy)
	}
	return nil
}

type ownerVerdict int

const (
	unknownOwner ownerVerdict = iota
	realOwner
	hiddenOwner
)

// judge is for a namespace that also maps the overflow id, as most rootless containers
// do, so that it is the real owner of nobody's files. The kernel tells the two apart
// only indirectly: a capability applies to a file only if both its ids are mapped.
func (ns *namespace) judge(file *File, inode dirfd.Inode, onFUSE bool) ownerVerdict {
	if ns.overridesMode {
		flags := unix.AT_EACCESS | unix.AT_SYMLINK_NOFOLLOW | unix.AT_EMPTY_PATH
		err := unix.Faccessat2(inode.FD, inode.Name, unix.R_OK|unix.W_OK, flags)
		if errors.Is(err, unix.EACCES) {
			return hiddenOwner
		}
		if err == nil && !mayBeOpenToCaller(file) {
			return realOwner
		}
	}
	// Removing a file capability takes CAP_SETFCAP over the inode, which is checked
	// before it is found to have none (cap_inode_removexattr in security/commoncap.c).
	// fuse-overlayfs would copy the file up first.
	const capability = "security.capability"
	hasCapability := slices.ContainsFunc(file.Xattrs, func(x layer.Xattr) bool { return x.Name == capability })
	if ns.setsCapabilities && !hasCapability && !onFUSE {
		err := inode.RemoveXattr(capability)
		if errors.Is(err, unix.EPERM) {
			return hiddenOwner
		}
		if err == nil {
			return realOwner
		}
	}
	return ns.judgeByUser(file, inode)
}

func mayBeOpenToCaller(file *File) bool {
	const readWrite = 0o6
	isOwner := file.UID == uint32(os.Geteuid())
	return file.Mode&readWrite == readWrite || file.Mode>>3&readWrite == readWrite || isOwner
}

// judgeByUser goes by O_NOATIME, which takes the owner or a capability over the owner.
// That says nothing of the group, which is taken to be real if the user is.
func (ns *namespace) judgeByUser(file *File, inode dirfd.Inode) ownerVerdict {
	isCallers := file.UID == uint32(os.Geteuid())
	canOpen := file.Type == layer.TypeFile || file.IsDir()
	switch {
	case isCallers && file.GID == uint32(os.Getegid()) && !canOpen:
		return realOwner
	case file.UID != ns.users.id || !canOpen || !isCallers && !ns.overridesMode:
		return unknownOwner
	}
	fd := inode.FD
	if inode.Name != "" {
		var err error
		fd, err = dirfd.OpenQuietly(inode.FD, inode.Name, 0)
		if err != nil {
			return unknownOwner
		}
		defer unix.Close(fd)
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_SETFL, unix.O_NOATIME); err != nil {
		return hiddenOwner
	}
	return realOwner
}

func checkACLs(xattrs []layer.Xattr) error {
	if len(xattrs) == 0 {
		return nil
	}
	var unmapped error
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
