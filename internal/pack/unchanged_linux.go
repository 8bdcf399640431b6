package pack

import (
	"context"
	"errors"
	"io/fs"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/view"
)

// SkipUnchanged drops the entries of a walk that would change nothing in the lowers.
// An unchanged directory may yet be the parent of a change, so it only gets
// Disk.Unchanged. For an entry whose layer has an index below layers, ids translates
// its owners to those that the lowers hold.
//
// When in doubt it keeps an entry, which is always right. So it keeps what it may
// not read in the lowers, and a file with several names on either side: copying
// one name up separates it from the others.
func SkipUnchanged(ctx context.Context, next layer.Sink, lowers *view.Finder, ids layer.IDMapping, layers int) layer.Sink {
	return &unchanged{ctx: ctx, next: next, lowers: lowers, ids: ids, layers: layers}
}

type unchanged struct {
	ctx    context.Context
	next   layer.Sink
	lowers *view.Finder
	ids    layer.IDMapping
	layers int
	opaque string // the latest directory whose marker was kept
}

func (u *unchanged) Add(e *layer.Entry) error {
	if u.opaque != "" && isWithin(directoryOf(e), u.opaque) {
		if e.Kind != layer.Ordinary {
			return nil // there is nothing left to hide
		}
		return u.next.Add(e)
	}
	same, err := u.changesNothing(e)
	switch {
	case err != nil && !errors.Is(err, fs.ErrPermission):
		return err
	case e.Kind == layer.Opaque && !same:
		u.opaque = e.Path
	case e.Type == layer.TypeDir && same:
		e.Disk.Unchanged = true
	case same:
		return nil
	}
	return u.next.Add(e)
}

func (u *unchanged) changesNothing(e *layer.Entry) (bool, error) {
	lower, err := u.lowers.Find(e.Path)
	switch {
	case err != nil:
		return false, err
	case e.Kind == layer.Opaque:
		hides, err := u.lowers.View.HasEntries(lower)
		return !hides && err == nil, err
	case e.Kind == layer.Whiteout:
		return lower == nil, nil
	case lower == nil || e.Path == "" || !u.sameMetadata(e, lower): // the root has a rule of its own
		return false, nil
	case e.Type != layer.TypeFile:
		return true, nil
	case e.Disk.FD < 0: // it is being written
		return false, nil
	}
	data, err := u.lowers.View.OpenData(lower)
	if err != nil {
		return false, err
	}
	defer unix.Close(data)
	return view.SameContents(u.ctx, e.Disk.FD, data, e.Size)
}

// sameMetadata compares all but the contents.
func (u *unchanged) sameMetadata(e *layer.Entry, lower *view.File) bool {
	mapped, err := *e, e.Disk.Err
	if err == nil && e.Disk.Inode.Layer < u.layers {
		mapped.Attrs, err = u.ids.Attrs(e.Attrs)
	}
	isLinked := e.Type != layer.TypeDir && max(e.Disk.Links, lower.Links) > 1
	return err == nil && !isLinked && e.Type != layer.TypeSocket && SameMetadata(&mapped, lower)
}

// SameMetadata reports whether an entry is known to equal a lower file in all but its
// contents and its other names.
func SameMetadata(e *layer.Entry, lower *view.File) bool {
	return lower.OwnerErr == nil && e.Type == lower.Type && e.Size == lower.Size && e.Link == lower.Link &&
		e.DevMajor == lower.DevMajor && e.DevMinor == lower.DevMinor &&
		e.ModTime.Equal(lower.ModTime) && SameAttrs(&e.Attrs, &lower.Attrs)
}
