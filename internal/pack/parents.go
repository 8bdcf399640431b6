package pack

import (
	"strings"

	"github.com/unionkit/unionkit/internal/layer"
)

// HoldUnchangedDirs sends a directory with Disk.Unchanged only if something in it
// follows. It comes after the filter, which may drop all that has changed there.
func HoldUnchangedDirs(next layer.Sink, limits *layer.Limits) layer.Sink {
	return &heldDirs{next: next, limit: limits.IndexBytes}
}

type heldDirs struct {
	next         layer.Sink
	held         []*layer.Entry // each inside the one before
	bytes, limit int64
}

func (h *heldDirs) Add(e *layer.Entry) error {
	for len(h.held) > 0 && !isWithin(directoryOf(e), h.held[len(h.held)-1].Path) {
		h.bytes -= heldBytes(h.held[len(h.held)-1])
		h.held = h.held[:len(h.held)-1]
	}
	if e.Kind == layer.Ordinary && e.Type == layer.TypeDir && e.Disk.Unchanged {
		return h.hold(*e)
	}
	for _, dir := range h.held {
		dir.Disk.Withheld = false
		if err := h.next.Add(dir); err != nil {
			return layer.EntryError(dir.Path, err)
		}
	}
	h.held, h.bytes = nil, 0
	return h.next.Add(e)
}

// hold shares dir.Disk with the source, which can so tell what became of it.
func (h *heldDirs) hold(dir layer.Entry) error {
	dir.Disk.Withheld = true
	h.held = append(h.held, &dir)
	h.bytes += heldBytes(&dir)
	if h.bytes > h.limit {
		return layer.OverLimit("IndexBytes", h.limit)
	}
	return nil
}

func heldBytes(dir *layer.Entry) int64 { return int64(len(dir.Path) + layer.XattrBytes(dir.Xattrs)) }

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
