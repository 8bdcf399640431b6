package layer

import (
	"cmp"
	"fmt"
	"io/fs"
	"strings"
	"sync/atomic"
)

// Limits bound what a layer may ask for. It has no methods, since the public packages
// export it by an alias, where its fields are documented.
type Limits struct {
	PathBytes   int64
	PathDepth   int64
	Entries     int64
	HeaderBytes int64
	XattrBytes  int64
	TotalBytes  int64
	IndexBytes  int64
	ZstdWindow  int64
}

// WithDefaults fills in the limits that are zero.
func WithDefaults(l Limits) (*Limits, error) {
	if min(l.PathBytes, l.PathDepth, l.Entries, l.HeaderBytes, l.XattrBytes, l.TotalBytes, l.IndexBytes, l.ZstdWindow) < 0 {
		return nil, fmt.Errorf("%w: a limit is negative", fs.ErrInvalid)
	}
	return &Limits{
		PathBytes:   cmp.Or(l.PathBytes, 16<<10),
		PathDepth:   cmp.Or(l.PathDepth, 2048),
		Entries:     cmp.Or(l.Entries, 4<<20),
		HeaderBytes: cmp.Or(l.HeaderBytes, 4<<20),
		XattrBytes:  cmp.Or(l.XattrBytes, 1<<20),
		TotalBytes:  cmp.Or(l.TotalBytes, 1<<40),
		IndexBytes:  cmp.Or(l.IndexBytes, 1<<30),
		ZstdWindow:  cmp.Or(l.ZstdWindow, 512<<20),
	}, nil
}

// DefaultLimits is for a caller who has no limits of its own.
func DefaultLimits() *Limits {
	limits, _ := WithDefaults(Limits{}) // which refuses only negative ones
	return limits
}

// CheckPath refuses a clean path that is too long or too deep.
func CheckPath(path string, l *Limits) error {
	if int64(len(path)) > l.PathBytes {
		return OverLimit("PathBytes", l.PathBytes)
	}
	if int64(len(path)) >= l.PathDepth && int64(strings.Count(path, "/")) >= l.PathDepth {
		return OverLimit("PathDepth", l.PathDepth)
	}
	return nil
}

// Budget accounts for the memory of one call. AddName is for one goroutine; the other
// methods are safe for concurrent use.
type Budget struct {
	Limits *Limits
	names  int64
	bytes  atomic.Int64
}

// These estimate the memory of Apply's bookkeeping, beyond the text that it holds.
const (
	nameBytes    = 160 // a node and its place in a map
	symlinkBytes = 32
	dirBytes     = 256 // a listed directory's attributes
	xattrBytes   = 64
)

// AddName accounts for a name in the tree. Implied directories count as entries,
// since one header can imply thousands.
func (b *Budget) AddName(name string, depth int) error {
	b.names++
	if b.names > b.Limits.Entries {
		return OverLimit("Entries", b.Limits.Entries)
	}
	if int64(depth) > b.Limits.PathDepth {
		return OverLimit("PathDepth", b.Limits.PathDepth)
	}
	return b.AddBytes(nameBytes + len(name))
}

// AddSymlink accounts for a symlink's text.
func (b *Budget) AddSymlink(text string) error { return b.AddBytes(symlinkBytes + len(text)) }

// AddDir accounts for a listed directory's attributes.
func (b *Budget) AddDir(xattrs []Xattr) error { return b.AddBytes(dirBytes + XattrFootprint(xattrs)) }

// XattrFootprint estimates the memory that the xattrs take.
func XattrFootprint(xattrs []Xattr) int { return xattrBytes*len(xattrs) + XattrBytes(xattrs) }

// Remember accounts for a path that is kept in a map or a list, with a small value.
func (b *Budget) Remember(path string) error { return b.AddBytes(nameBytes + len(path)) }

// AddBytes accounts for n more bytes, unless it returns an error.
func (b *Budget) AddBytes(n int) error {
	if b.bytes.Add(int64(n)) > b.Limits.IndexBytes {
		b.Release(n)
		return OverLimit("IndexBytes", b.Limits.IndexBytes)
	}
	return nil
}

// Release gives back n bytes that AddBytes has accounted for.
func (b *Budget) Release(n int) { b.bytes.Add(-int64(n)) }
