package procmounts

import (
	"cmp"
	"slices"

	"github.com/unionkit/unionkit/internal/mountsys"
)

// unmountOrder returns the mounts within dir that descend from the mount with
// the id holder, each after whatever is mounted on it or hides it.
func unmountOrder(table []*Info, dir string, holder int) []*Info {
	children := make(map[int][]*Info)
	for _, m := range slices.Backward(table) {
		if mountsys.PathWithin(m.Mountpoint, dir) {
			children[parentOf(m)] = append(children[parentOf(m)], m)
		}
	}
	var (
		order []*Info
		visit func(parent int)
	)
	visit = func(parent int) {
		siblings := children[parent]
		delete(children, parent) // reused ids can make a cycle
		// Of two siblings, only the one with the shorter path can hide the other.
		slices.SortStableFunc(siblings, func(a, b *Info) int {
			return cmp.Compare(len(a.Mountpoint), len(b.Mountpoint))
		})
		for _, m := range siblings {
			visit(m.ID)
			order = append(order, m)
		}
	}
	visit(holder)
	return order
}

// parentOf allows for a namespace's first mount, which is its own parent.
func parentOf(m *Info) int {
	if m.Parent == m.ID {
		return -1
	}
	return m.Parent
}

// find returns the entry with the given id, or nil.
func find(table []*Info, id int) *Info {
	for _, m := range table {
		if m.ID == id {
			return m
		}
	}
	return nil
}

// missingParents counts the mounts that table names as parents but does not
// list. A whole table has at most one: the mount that holds the root directory.
func missingParents(table []*Info) int {
	missing := make(map[int]bool)
	for _, m := range table {
		missing[m.Parent] = true
	}
	for _, m := range table {
		delete(missing, m.ID)
	}
	return len(missing)
}

// withoutRepeats keeps the last entry for each id. An id shows twice when a
// torn read repeats a line, or when it is reused during the read.
func withoutRepeats(table []*Info) []*Info {
	last := make(map[int]*Info, len(table))
	for _, m := range table {
		last[m.ID] = m
	}
	return slices.DeleteFunc(table, func(m *Info) bool { return last[m.ID] != m })
}
