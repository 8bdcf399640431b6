// Package procmounts says what is mounted in the calling thread's mount
// namespace, correctly while other mounts come and go.
//
// It asks the kernel about single mounts where it can (statx from Linux 5.8,
// statmount and listmount from 6.13) and otherwise reads the mount table, with
// no limit on the length of a line. Both ways give the same entries. Bind
// mounts, stacked mounts, empty sources, deleted sources and dead FUSE mounts
// all work, and no call waits for the server of the mount that it is asked
// about. Paths may be relative, and symlinks in them are followed.
//
// An answer is true of some moment during the call; nothing keeps it true
// afterwards. Kernels before 5.8 can drop entries from the table while others
// mount. The table is read again when a mount that must exist is missing, but a
// listing cannot notice the loss of a mount that nothing else points to.
// If the reads run out, or an aufs on the path is in maintenance mode, the error
// matches EAGAIN. If /proc is needed and not mounted, it matches
// [errors.ErrUnsupported].
//
// All functions are safe for concurrent use. [Parse] works on every system; the
// rest return [errors.ErrUnsupported] except on Linux.
package procmounts

import (
	"cmp"
	"errors"
	"slices"

	"github.com/moby/sys/mountinfo"
	pkgerrors "github.com/pkg/errors"

	"github.com/unionkit/unionkit/internal/mountsys"
)

// Info is one entry of the mount table. Root, Mountpoint, FSType and Source are
// unescaped. VFSOptions keeps the kernel's octal escapes, without which its
// commas would be ambiguous. The Root of a bind mount whose source has been
// deleted ends in "//deleted".
type Info = mountinfo.Info

// ErrNotMounted says that a path is not a mount point.
var ErrNotMounted = errors.New("not a mount point")

// Mounted reports whether path is a mount point. For a path that does not exist
// it returns an error that matches [io/fs.ErrNotExist].
func Mounted(path string) (bool, error) { return withStack(mounted(path)) }

// Lookup returns the topmost mount at exactly path. If there is none the error
// matches [ErrNotMounted], and also [io/fs.ErrNotExist] if path does not exist.
func Lookup(path string) (*Info, error) { return withStack(lookup(path)) }

// Under returns the mounts at and below dir in an order fit for unmounting: each
// comes after all that are mounted on it or hide it. Mounts hidden by a mount
// above dir are not below it, and neither is anything if dir does not exist.
func Under(dir string) ([]*Info, error) { return withStack(under(dir)) }

// All returns every mount, in the order of the mount table.
func All() ([]*Info, error) { return withStack(all()) }

func withStack[T any](result T, err error) (T, error) { return result, pkgerrors.WithStack(err) }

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
