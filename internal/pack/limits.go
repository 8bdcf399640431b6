package pack

import (
	"cmp"
	"strings"

	"github.com/unionkit/unionkit/internal/layer"
)

// Limiter is the last stage. It counts what is written, and refuses what Apply
// would refuse under the same limits. The limits on the tar's own bytes are left to
// the tar sink.
type Limiter struct {
	Entries int64
	Size    int64 // of regular files

	next   layer.Sink
	limits *layer.Limits
	budget layer.Budget
	dir    string // the latest directory, all of whose components have been counted
}

// Limit returns a Limiter.
func Limit(next layer.Sink, limits *layer.Limits) *Limiter {
	return &Limiter{next: next, limits: limits, budget: layer.Budget{Limits: limits}}
}

// Add checks an entry and passes it on.
func (l *Limiter) Add(e *layer.Entry) error {
	limits := l.limits
	switch {
	case l.Entries >= limits.Entries:
		return layer.OverLimit("Entries", limits.Entries)
	case e.Size > limits.TotalBytes-l.Size:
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
	l.Entries++
	l.Size += e.Size
	return l.next.Add(e)
}

// addImplied counts the components of dir that a walk has not just sent. A filter
// can move an entry to a directory that no entry names.
func (l *Limiter) addImplied(dir string) error {
	for implied := dir; !isWithin(l.dir, implied); implied, _ = layer.Split(implied) {
		if err := l.addName(implied); err != nil {
			return err
		}
	}
	l.dir = dir
	return nil
}

func (l *Limiter) addName(path string) error {
	_, name := layer.Split(path)
	if err := layer.Flat.CheckName(name); err != nil {
		return err
	}
	return l.budget.AddName(name, strings.Count(path, "/")+1)
}

func (l *Limiter) addEntry(e *layer.Entry) error {
	if e.Kind == layer.Opaque {
		return nil
	}
	if e.Path != "" {
		if err := l.addName(e.Path); err != nil {
			return err
		}
	}
	if e.Type == layer.TypeSymlink {
		return cmp.Or(layer.CheckSymlink(e.Link), l.budget.AddSymlink(e.Link))
	}
	if e.Type != layer.TypeDir {
		return nil
	}
	l.dir = e.Path
	return l.budget.AddDir(e.Xattrs)
}
