package procmounts

// This file builds, from statmount's answer, the same entry that the mount table
// has. Any failure here sends the caller to the table.

import (
	"errors"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/mountsys"
)

const (
	neverEmpty = mountsys.Superblock | mountsys.Basics | mountsys.PropagateFrom |
		mountsys.Root | mountsys.Mountpoint | mountsys.Type
	allFields = neverEmpty | mountsys.Options | mountsys.Subtype | mountsys.Source | mountsys.Supported
)

var errIncomplete = errors.New("statmount cannot describe the mount")

// isComplete reports whether every string that m lacks is really empty. statmount
// leaves out, without an error, what it does not know.
func isComplete(m *mountsys.MountStat, selinuxIsOn func() bool) bool {
	switch {
	case m.Filled&neverEmpty != neverEmpty:
		return false
	case m.Filled&mountsys.Supported != 0:
		return m.Supported&mountsys.Source != 0
	case m.Filled&mountsys.Source == 0: // it came last, in Linux 6.13
		return false
	}
	// Early 6.13 omits the label of a filesystem that has no options of its own.
	return m.Options != "" || !selinuxIsOn()
}

// infoByStatmount returns the entry for a unique mount id.
func infoByStatmount(id uint64) (*Info, error) {
	m, err := mountsys.Statmount(id, allFields)
	if err != nil {
		return nil, err
	}
	if !isComplete(&m, mountsys.SELinuxIsOn) {
		return nil, errIncomplete
	}
	return &Info{
		ID:         int(m.TableID),
		Parent:     int(m.TableParent),
		Major:      int(m.Major),
		Minor:      int(m.Minor),
		Root:       m.Root,
		Mountpoint: m.Mountpoint,
		Options:    mountOptions(m.Attr),
		Optional:   optionalFields(&m),
		FSType:     joinNonEmpty(m.Type, ".", m.Subtype),
		Source:     m.Source,
		VFSOptions: joinNonEmpty(superOptions(m.SuperFlags), ",", m.Options),
	}, nil
}

func joinNonEmpty(first, separator, second string) string {
	if second == "" {
		return first
	}
	return first + separator + second
}

type flagWord struct {
	set  bool
	word string
}

func renderFlags(readOnly bool, flags []flagWord) string {
	text := "rw"
	if readOnly {
		text = "ro"
	}
	for _, flag := range flags {
		if flag.set {
			text += "," + flag.word
		}
	}
	return text
}

// mountOptions and superOptions keep the order of fs/proc_namespace.c.
func mountOptions(attr uint64) string {
	atime := attr & unix.MOUNT_ATTR__ATIME
	return renderFlags(attr&unix.MOUNT_ATTR_RDONLY != 0, []flagWord{
		{attr&unix.MOUNT_ATTR_NOSUID != 0, "nosuid"},
		{attr&unix.MOUNT_ATTR_NODEV != 0, "nodev"},
		{attr&unix.MOUNT_ATTR_NOEXEC != 0, "noexec"},
		{atime == unix.MOUNT_ATTR_NOATIME, "noatime"},
		{attr&unix.MOUNT_ATTR_NODIRATIME != 0, "nodiratime"},
		{atime == unix.MOUNT_ATTR_RELATIME, "relatime"},
		{attr&unix.MOUNT_ATTR_NOSYMFOLLOW != 0, "nosymfollow"},
		{attr&unix.MOUNT_ATTR_IDMAP != 0, "idmapped"},
	})
}

func superOptions(flags uint32) string {
	return renderFlags(flags&unix.MS_RDONLY != 0, []flagWord{
		{flags&unix.MS_SYNCHRONOUS != 0, "sync"},
		{flags&unix.MS_DIRSYNC != 0, "dirsync"},
		{flags&unix.MS_LAZYTIME != 0, "lazytime"},
	})
}

func optionalFields(m *mountsys.MountStat) string {
	var fields []string
	if m.Propagation&unix.MS_SHARED != 0 {
		fields = append(fields, "shared:"+strconv.FormatUint(m.PeerGroup, 10))
	}
	if m.Propagation&unix.MS_SLAVE != 0 {
		fields = append(fields, "master:"+strconv.FormatUint(m.Master, 10))
		if m.PropagateFrom != 0 && m.PropagateFrom != m.Master {
			fields = append(fields, "propagate_from:"+strconv.FormatUint(m.PropagateFrom, 10))
		}
	}
	if m.Propagation&unix.MS_UNBINDABLE != 0 {
		fields = append(fields, "unbindable")
	}
	return strings.Join(fields, " ")
}

// underByListmount spares the kernel from formatting the options of mounts
// outside dir, which is most of the cost of the table.
func underByListmount(dir string) ([]*Info, error) {
	holder, err := mountsys.StatPoint(filepath.Dir(dir))
	if err != nil {
		return nil, err
	}
	if !holder.Unique || dir == "/" {
		return nil, errIncomplete
	}
	holderEntry, err := infoByStatmount(holder.ID)
	if err != nil {
		return nil, err
	}
	submounts, err := mountsys.Submounts(holder.ID)
	if err != nil {
		return nil, err
	}
	var table []*Info
	for _, submount := range submounts {
		if !mountsys.PathWithin(submount.Mountpoint, dir) {
			continue
		}
		info, err := infoByStatmount(submount.ID)
		if errors.Is(err, unix.ENOENT) { // unmounted since
			continue
		}
		if err != nil {
			return nil, err
		}
		table = append(table, info)
	}
	return unmountOrder(withoutRepeats(table), dir, holderEntry.ID), nil
}
