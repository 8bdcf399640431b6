package pack

// This file has the steps between the caller's filter and a sink, in their order. Each
// is a layer.Sink that edits or drops entries and passes the rest to the next one.

import (
	"strings"

	"github.com/unionkit/unionkit/internal/layer"
)

// heldDirs sends a directory with Disk.Unchanged only if something in it follows, and
// only once. It comes after the filter, which may drop all that has changed there.
type heldDirs struct {
	next    layer.Sink
	budget  *layer.Budget
	held    []*heldDir // each inside the one before
	written map[string]bool
}

type heldDir struct {
	entry layer.Entry
	disk  layer.Disk
	size  int
}

func newHeldDirs(next layer.Sink, budget *layer.Budget) *heldDirs {
	return &heldDirs{next: next, budget: budget, written: map[string]bool{}}
}

func (h *heldDirs) Add(e *layer.Entry) error {
	for len(h.held) > 0 {
		last := h.held[len(h.held)-1]
		if isWithin(directoryOf(e), last.entry.Path) {
			break
		}
		h.budget.Release(last.size)
		h.held = h.held[:len(h.held)-1]
	}
	if e.Kind == layer.Ordinary && e.Type == layer.TypeDir && e.Disk.Unchanged {
		return h.hold(e)
	}
	for _, dir := range h.held {
		if err := h.write(dir); err != nil {
			return layer.EntryError(dir.entry.Path, err)
		}
	}
	h.held = nil
	return h.next.Add(e)
}

func (h *heldDirs) hold(e *layer.Entry) error {
	if h.written[e.Path] {
		return nil
	}
	dir := &heldDir{entry: *e, disk: *e.Disk, size: len(e.Path) + layer.XattrFootprint(e.Xattrs)}
	dir.entry.Disk = &dir.disk
	h.held = append(h.held, dir)
	return h.budget.AddBytes(dir.size)
}

func (h *heldDirs) write(dir *heldDir) error {
	h.budget.Release(dir.size)
	h.written[dir.entry.Path] = true
	if err := h.budget.Remember(dir.entry.Path); err != nil {
		return err
	}
	return h.next.Add(&dir.entry)
}

// directoryOf returns the directory in which a tar lists the entry.
func directoryOf(e *layer.Entry) string {
	if e.Kind == layer.Opaque {
		return e.Path
	}
	dir, _ := layer.Split(e.Path)
	return dir
}

// isWithin reports whether the clean path is dir or lies below it.
func isWithin(path, dir string) bool {
	rest, ok := strings.CutPrefix(path, dir)
	return ok && (dir == "" || rest == "" || rest[0] == '/')
}

// storedInode is an inode of the layer that is being written.
type storedInode struct {
	source  layer.Inode
	variant string
}

// hardLinks turns the later names of an inode into hard links to the first. It comes
// after every stage that can drop or rename an entry, so a link's target is always
// in the layer. This is also where Disk.Err is reported.
type hardLinks struct {
	next    layer.Sink
	budget  *layer.Budget
	targets map[storedInode]string
	inodes  map[string]storedInode // the reverse
}

func newHardLinks(next layer.Sink, budget *layer.Budget) *hardLinks {
	return &hardLinks{next: next, budget: budget, targets: map[storedInode]string{}, inodes: map[string]storedInode{}}
}

func (h *hardLinks) Add(e *layer.Entry) error {
	if e.Kind != layer.Ordinary {
		return h.next.Add(e)
	}
	if e.Disk.Err != nil {
		return e.Disk.Err
	}
	// A filter can give this entry a target's path, which then names another file.
	replaced, isTarget := h.inodes[e.Path]
	if isTarget {
		delete(h.targets, replaced)
		delete(h.inodes, e.Path)
	}
	if e.Disk.Links < 2 || e.Type == layer.TypeDir || e.Type == layer.TypeSocket {
		return h.next.Add(e)
	}
	inode := storedInode{e.Disk.Inode, e.Disk.Variant}
	target, seen := h.targets[inode]
	if seen {
		e.Type, e.Link, e.Size = layer.TypeHardLink, target, 0
		return h.next.Add(e)
	}
	h.targets[inode], h.inodes[e.Path] = e.Path, inode
	if err := h.budget.Remember(e.Path + inode.variant); err != nil {
		return err
	}
	return h.next.Add(e)
}

// limiter counts what is written, and refuses what Apply would refuse under the same
// limits. The limits on the tar's own bytes are left to the tar sink.
type limiter struct {
	next    layer.Sink
	entries int64
	size    int64 // of regular files
	// applyBudget adds up the memory that Apply would need. None is taken here.
	applyBudget layer.Budget
	dir         string // the latest directory, all of whose components have been counted
}

func newLimiter(next layer.Sink, limits *layer.Limits) *limiter {
	return &limiter{next: next, applyBudget: layer.Budget{Limits: limits}}
}

// Add checks an entry and passes it on.
func (l *limiter) Add(e *layer.Entry) error {
	limits := l.applyBudget.Limits
	switch {
	case l.entries >= limits.Entries:
		return layer.OverLimit("Entries", limits.Entries)
	case e.Size > limits.TotalBytes-l.size:
		return layer.OverLimit("TotalBytes", limits.TotalBytes)
	case int64(len(e.Link)) > limits.PathBytes:
		return layer.OverLimit("PathBytes", limits.PathBytes)
	case int64(layer.XattrBytes(e.Xattrs)) > limits.XattrBytes:
		return layer.OverLimit("XattrBytes", limits.XattrBytes)
	}
	if err := layer.CheckPath(layer.TarName(e.Kind, e.Path), limits); err != nil {
		return err
	}
	if err := l.addImplied(directoryOf(e)); err != nil {
		return err
	}
	if err := l.addEntry(e); err != nil {
		return err
	}
	l.entries++
	l.size += e.Size
	return l.next.Add(e)
}

// addImplied counts the components of dir that a walk has not just sent. A filter
// can move an entry to a directory that no entry names.
func (l *limiter) addImplied(dir string) error {
	for implied := dir; !isWithin(l.dir, implied); implied, _ = layer.Split(implied) {
		if err := l.addName(implied); err != nil {
			return err
		}
	}
	l.dir = dir
	return nil
}

func (l *limiter) addName(path string) error {
	_, name := layer.Split(path)
	if err := layer.Flat.CheckName(name); err != nil {
		return err
	}
	return l.applyBudget.AddName(name, strings.Count(path, "/")+1)
}

func (l *limiter) addEntry(e *layer.Entry) error {
	if e.Kind == layer.Opaque {
		return nil
	}
	if e.Path != "" {
		if err := l.addName(e.Path); err != nil {
			return err
		}
	}
	if e.Type == layer.TypeSymlink {
		if err := layer.CheckSymlink(e.Link); err != nil {
			return err
		}
		return l.applyBudget.AddSymlink(e.Link)
	}
	if e.Type != layer.TypeDir {
		return nil
	}
	l.dir = e.Path
	return l.applyBudget.AddDir(e.Xattrs)
}
