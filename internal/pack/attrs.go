package pack

import (
	"cmp"
	"slices"
	"time"

	"github.com/unionkit/unionkit/internal/layer"
)

// MapIDs translates the ids of entries that come from the topmost layers of a
// stack. One that is not in the map becomes Disk.Err, so that a filter can still
// drop the entry: a runtime's mount points often belong to the host's root.
func MapIDs(next layer.Sink, ids layer.IDMapping, layers int) layer.Sink {
	if ids.IsIdentity() {
		return next
	}
	return layer.SinkFunc(func(e *layer.Entry) error {
		if e.Kind == layer.Ordinary && e.Type != layer.TypeSocket && e.Disk.Inode.Layer < layers {
			attrs, err := ids.Attrs(e.Attrs)
			e.Attrs, e.Disk.Err = attrs, cmp.Or(e.Disk.Err, err)
		}
		return next.Add(e)
	})
}

// ClampTimes replaces modification times after latest, unless that is zero.
func ClampTimes(next layer.Sink, latest time.Time) layer.Sink {
	if latest.IsZero() {
		return next
	}
	return layer.SinkFunc(func(e *layer.Entry) error {
		if e.ModTime.After(latest) {
			e.ModTime = latest
		}
		return next.Add(e)
	})
}

// DivertSockets sends sockets, which a tar cannot hold, to another sink.
func DivertSockets(next, sockets layer.Sink) layer.Sink {
	return layer.SinkFunc(func(e *layer.Entry) error {
		if e.Type == layer.TypeSocket {
			return sockets.Add(e)
		}
		return next.Add(e)
	})
}

// SameAttrs reports whether two inodes have the same mode, owner and xattrs, all of
// which are known.
func SameAttrs(a, b *layer.Attrs) bool {
	sameXattr := func(x, y layer.Xattr) bool { return x.Err == nil && x == y }
	return a.Mode == b.Mode && a.UID == b.UID && a.GID == b.GID && slices.EqualFunc(a.Xattrs, b.Xattrs, sameXattr)
}
