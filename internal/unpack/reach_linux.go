package unpack

// An image's setuid programs and devices are harmless in a container, and a way to root
// for any user of the host who can reach them in the store. This file refuses to put
// them there.

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// hazard is something that other users must not reach.
type hazard struct {
	what       string
	disarmedBy int64 // a mount flag, as statfs gives it
}

func hazardsOf(entryType byte, attrs *layer.Attrs) (hazards []hazard) {
	const setgidProgram = unix.S_ISGID | unix.S_IXGRP
	isFile := entryType == layer.TypeFile
	if isFile && (attrs.Mode&unix.S_ISUID != 0 || attrs.Mode&setgidProgram == setgidProgram) {
		hazards = append(hazards, hazard{"run this setuid or setgid program", unix.ST_NOSUID})
	}
	if isFile && slices.ContainsFunc(attrs.Xattrs, func(x layer.Xattr) bool { return x.Name == layer.CapabilityXattr }) {
		hazards = append(hazards, hazard{"run this program with its capabilities", unix.ST_NOSUID})
	}
	if entryType == layer.TypeChar || entryType == layer.TypeBlock {
		hazards = append(hazards, hazard{"open this device", unix.ST_NODEV})
	}
	// In a sticky directory, such as /tmp, programs expect strangers' files, and their own are safe.
	isOpenDir := entryType == layer.TypeDir && attrs.Mode&unix.S_ISVTX == 0
	if (isFile || isOpenDir) && attrs.Mode&unix.S_IWOTH != 0 {
		hazards = append(hazards, hazard{what: "write to this part of the layer"})
	}
	return hazards
}

// checkReach refuses an entry that would be a hazard where the layer is.
func (s *Sink) checkReach(entryType byte, attrs *layer.Attrs) error {
	if s.opts.SharedStore || s.isPrivate {
		return nil
	}
	for _, h := range hazardsOf(entryType, attrs) {
		var mount unix.Statfs_t
		if unix.Fstatfs(s.rootFD, &mount) == nil && int64(mount.Flags)&h.disarmedBy != 0 { //nolint:unconvert // 32 bits on 386
			continue
		}
		var err error
		s.isPrivate, err = s.findPrivateParent()
		if err != nil || s.isPrivate {
			return err
		}
		return fmt.Errorf("%w: every user of this host could %s; give the store's directory mode 0700, "+
			"or set SharedStore if it is shared on purpose", fs.ErrPermission, h.what)
	}
	return nil
}

// findPrivateParent reports whether a directory on the way to the layer's files keeps
// other users out. Its group is taken to be let in on purpose.
func (s *Sink) findPrivateParent() (bool, error) {
	trusted := []uint32{0, uint32(s.euid), fallbackID(s.opts.IDs.UIDs, s.euid)}
	isPrivate := func(mode, owner uint32) bool { return mode&unix.S_IXOTH == 0 && slices.Contains(trusted, owner) }
	if s.rootBefore != nil && !s.opts.ApplyRoot && isPrivate(s.rootBefore.Mode, s.rootBefore.UID) {
		return true, nil
	}
	found := false
	err := eachParent(dirfd.Inode{FD: s.rootFD, Name: ".."}, func(st *unix.Stat_t) bool {
		found = isPrivate(st.Mode, st.Uid)
		return !found
	})
	if errors.Is(err, unix.EACCES) { // even to the caller
		return true, nil
	}
	return found, err
}

// eachParent visits a directory and those above it, until visit returns false.
func eachParent(dir dirfd.Inode, visit func(*unix.Stat_t) bool) error {
	for previous := (dirfd.ID{}); ; dir.Name += "/.." {
		st, err := dir.Stat()
		if err != nil {
			return err
		}
		id := dirfd.IDOf(&st)
		if id == previous || !visit(&st) { // the root is its own parent
			return nil
		}
		previous = id
	}
}
