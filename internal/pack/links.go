package pack

import "github.com/unionkit/unionkit/internal/layer"

// HardLinks turns the later names of an inode into hard links to the first. It comes
// after every stage that can drop or rename an entry, so a link's target is always
// in the layer. This is also where Disk.Err is reported.
func HardLinks(next layer.Sink, limits *layer.Limits) layer.Sink {
	return &hardLinks{next: next, budget: layer.Budget{Limits: limits}, targets: map[storedInode]string{}, inodes: map[string]storedInode{}}
}

// storedInode is an inode of the layer that is being written.
type storedInode struct {
	source  layer.Inode
	variant string
}

type hardLinks struct {
	next    layer.Sink
	budget  layer.Budget
	targets map[storedInode]string
	inodes  map[string]storedInode // the reverse
}

func (h *hardLinks) Add(e *layer.Entry) error {
	const overhead = 256 // places in both maps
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
	if err := h.budget.AddBytes(overhead + len(e.Path) + len(inode.variant)); err != nil {
		return err
	}
	return h.next.Add(e)
}
