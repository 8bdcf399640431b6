package unionmount

import (
	"strings"
	"sync/atomic"
	"time"

	"github.com/unionkit/unionkit/procmounts"
)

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
