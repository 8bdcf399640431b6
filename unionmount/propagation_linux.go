package unionmount

// This file sets where mounts propagate, and keeps unmounts from reaching the host.
//
// An unmount is repeated in every peer of the parent mount. That is wanted where the
// peer is a copy that the kernel made of our tree, in this namespace or another: the
// copy would keep an upper in use. But a bind of the host's /dev is a peer of /dev
// itself, and unmounting its pts would take the host's. Such a bind is made a slave first.

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	mobymount "github.com/moby/sys/mount"
	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/procmounts"
)

// peerGroup returns "" for a mount that is not shared.
func peerGroup(m *procmounts.Info) string {
	for field := range strings.FieldsSeq(m.Optional) {
		if strings.HasPrefix(field, "shared:") {
			return field
		}
	}
	return ""
}

// cutOffPeers prepares for all of mounts to be unmounted. It reads the table only if
// one of them has a shared parent among them.
func cutOffPeers(mounts []*procmounts.Info) error {
	if len(sharedParents(mounts)) == 0 {
		return nil
	}
	table, err := readTable()
	if err != nil {
		return err
	}
	return table.cutOffPeers(mounts)
}

// sharedParents returns those of mounts that are shared and have another within them.
func sharedParents(mounts []*procmounts.Info) (parents []*procmounts.Info) {
	unseen := indexByID(mounts)
	for _, child := range mounts {
		parent := unseen[child.Parent]
		if parent != nil && parent.Mountpoint != child.Mountpoint && peerGroup(parent) != "" {
			parents = append(parents, parent)
			delete(unseen, parent.ID)
		}
	}
	return parents
}

func indexByID(mounts []*procmounts.Info) map[int]*procmounts.Info {
	index := make(map[int]*procmounts.Info, len(mounts))
	for _, m := range mounts {
		index[m.ID] = m
	}
	return index
}

func (t *tableSnapshot) cutOffPeers(mounts []*procmounts.Info) error {
	doomed := indexByID(mounts)
	for _, m := range sharedParents(mounts) {
		peers := t.peers[peerGroup(m)]
		isForeign := func(peer *procmounts.Info) bool { return doomed[peer.ID] == nil && !t.isCopy(m, peer) }
		foreign := slices.IndexFunc(peers, isForeign)
		if foreign < 0 {
			continue
		}
		// A hidden mount has no path, but is changed along with an ancestor.
		ancestor := m
		for steps := 0; !isReachable(ancestor); steps++ {
			ancestor = doomed[ancestor.Parent]
			if ancestor == nil || steps == len(mounts) {
				return fmt.Errorf("the unmounts within %s would reach %s; first unmount what hides the former: %w",
					m.Mountpoint, peers[foreign].Mountpoint, unix.EBUSY)
			}
		}
		if err := unix.Mount("", ancestor.Mountpoint, "", unix.MS_SLAVE|unix.MS_REC, ""); err != nil {
			return fmt.Errorf("keep the unmounts within %s from reaching %s: %w", m.Mountpoint, peers[foreign].Mountpoint, err)
		}
	}
	return nil
}

// isCopy reports whether two peers came from one call: they are at the same place in
// two parents that are peers too.
func (t *tableSnapshot) isCopy(a, b *procmounts.Info) bool {
	parentA, parentB := t.byID[a.Parent], t.byID[b.Parent]
	if parentA == nil || parentB == nil || peerGroup(parentA) == "" || peerGroup(parentA) != peerGroup(parentB) {
		return false
	}
	place := func(m, parent *procmounts.Info) string {
		return path.Join(parent.Root, strings.TrimPrefix(m.Mountpoint, parent.Mountpoint))
	}
	return place(a, parentA) == place(b, parentB)
}

// isReachable reports whether m is the mount that its path leads to.
func isReachable(m *procmounts.Info) bool {
	point, err := mountsys.StatForTable(m.Mountpoint)
	return err == nil && point.IsRoot && int(point.TableID) == m.ID && mayHaveDevice(m, point.Dev)
}

// tableCache keeps the mount table that a Manager read last. Reading it again for
// each of n targets would cost n squared.
type tableCache struct{ atomic.Pointer[tableSnapshot] }

func (c *tableCache) refresh() (*tableSnapshot, error) {
	table, err := readTable()
	if err == nil {
		c.Store(table)
	}
	return table, err
}

type tableSnapshot struct {
	readAt   time.Time // when the read began
	byID     map[int]*procmounts.Info
	children map[int][]*procmounts.Info
	peers    map[string][]*procmounts.Info // by peerGroup
}

func readTable() (*tableSnapshot, error) {
	table := &tableSnapshot{
		readAt:   time.Now(),
		byID:     make(map[int]*procmounts.Info),
		children: make(map[int][]*procmounts.Info),
		peers:    make(map[string][]*procmounts.Info),
	}
	mounts, err := procmounts.All()
	if err != nil {
		return nil, err
	}
	for _, m := range mounts {
		// Copies, so that the long lines of deep overlays can be freed.
		kept := &procmounts.Info{
			ID: m.ID, Parent: m.Parent, Major: m.Major, Minor: m.Minor, FSType: strings.Clone(m.FSType),
			Root: strings.Clone(m.Root), Mountpoint: strings.Clone(m.Mountpoint), Optional: strings.Clone(m.Optional),
		}
		table.byID[m.ID] = kept
		table.children[m.Parent] = append(table.children[m.Parent], kept)
		if group := peerGroup(kept); group != "" {
			table.peers[group] = append(table.peers[group], kept)
		}
	}
	return table, nil
}

// tree returns a mount, first, and all that descend from it. A nil table has none.
func (t *tableSnapshot) tree(id int) []*procmounts.Info {
	if t == nil || t.byID[id] == nil {
		return nil
	}
	tree := []*procmounts.Info{t.byID[id]}
	for i := 0; i < len(tree); i++ {
		for _, child := range t.children[tree[i].ID] {
			if child.ID != id { // reused ids can make a cycle
				tree = append(tree, child)
			}
		}
	}
	return tree
}

func isolateDir(dir string, propagation Propagation) error {
	setPropagation, ok := map[Propagation]func(string) error{
		Private: mobymount.MakePrivate,
		Slave:   mobymount.MakeSlave,
		Shared:  mobymount.MakeShared,
	}[propagation]
	if !ok {
		return fmt.Errorf("unknown propagation %d: %w", propagation, fs.ErrInvalid)
	}
	dir, err := mountsys.Resolve(dir)
	if err != nil {
		return err
	}
	mounts, err := procmounts.Under(dir)
	if err != nil {
		return err
	}
	if len(mounts) > 0 {
		if !slices.ContainsFunc(mounts, func(m *procmounts.Info) bool { return m.Mountpoint == dir }) {
			return fmt.Errorf("it would hide the mount at %s; unmount that first: %w", mounts[0].Mountpoint, unix.EBUSY)
		}
		return setPropagation(dir)
	}
	if err := mobymount.Mount(dir, dir, "none", "bind"); err != nil {
		return err
	}
	// A bind mount starts as a peer of a shared parent, to which every mount
	// under it would be copied.
	err = mobymount.MakeSlave(dir)
	if err == nil {
		err = setPropagation(dir)
	}
	if err != nil {
		return errors.Join(err, umount2(dir, true))
	}
	return nil
}
