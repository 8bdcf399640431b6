package unpack

// This file makes a layer directory appear whole or not at all.
//
// An absent directory is built beside its place, under a name that is derived from
// its own, and renamed when it is finished. One that exists is filled where it is,
// under a record that calls it unfinished. Either way the builder holds a flock on it,
// so a later call can tell what a killed process left, which it clears, from the work
// of a live one.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/view"
)

// builder is one call of Build.
type builder struct {
	ctx    context.Context
	opts   Options
	fill   func(*Sink) error
	result Result
}

// Build makes the layer directory dir of the entries that fill adds to the Sink. Unless
// the format is Flat, dir must be absent, empty or unfinished, and an error leaves no
// part of the layer in it.
func Build(ctx context.Context, dir string, opts Options, fill func(*Sink) error) (Result, error) {
	b := &builder{ctx: ctx, opts: opts, fill: fill}
	var err error
	if opts.Format == layer.Flat {
		err = b.buildFlat(dir)
	} else {
		err = b.buildLayer(dir)
	}
	return b.result, err
}

func (b *builder) buildLayer(dir string) error {
	root, err := lockPath(b.ctx, dir)
	if errors.Is(err, unix.ENOENT) {
		return b.buildAbsent(dir)
	}
	if err != nil {
		return err
	}
	defer release(root)
	p, err := openPlace(dir)
	if err == nil {
		_ = p.clearStale(b.ctx) // it is not in this call's way
		unix.Close(p.parent)
	}
	return b.fillExisting(root)
}

// write adds the entries to the open directory root, which had the attributes before,
// or was made for the layer.
func (b *builder) write(root int, before *layer.Attrs, flush *flusher) error {
	sink, err := newSink(b.ctx, root, before, flush, b.opts)
	if err != nil {
		return err
	}
	defer sink.close()
	if err := b.fill(sink); err != nil {
		return cmp.Or(sink.workers.failure(), err) // which names its own entry, not a later one
	}
	b.result, err = sink.finish()
	return err
}

func (b *builder) buildAbsent(dir string) (err error) {
	p, err := openPlace(dir)
	if err != nil {
		return err
	}
	defer unix.Close(p.parent)
	root, err := p.makePartial(b.ctx)
	if err != nil {
		return err
	}
	defer release(root)
	published := false
	defer func() { // also when a caller's callback panics
		if !published {
			err = withCleanup(err, p.dropPartial(root))
		}
	}()
	flush, err := newFlusher(b.ctx, root, b.opts.NoSync)
	if err != nil {
		return err
	}
	defer flush.close()
	if err := b.fillNew(root, flush); err != nil {
		return err
	}
	if err := p.publish(); err != nil {
		return err
	}
	err = flush.commit()
	published = err == nil || unix.Renameat(p.parent, p.name, p.parent, p.partial) != nil
	return err
}

func (b *builder) fillNew(root int, flush *flusher) error {
	if err := clearInherited(root); err != nil {
		return err
	}
	if b.opts.Format == layer.AUFS { // making the record's file later would change the root's time
		if err := b.markUnfinished(root); err != nil {
			return err
		}
	}
	if err := b.write(root, nil, flush); err != nil {
		return err
	}
	if err := b.markFinished(root, flush); err != nil {
		return err
	}
	if err := flush.barrier(); err != nil {
		return err
	}
	return b.ctx.Err()
}

// clearInherited undoes what the umask and the parent did to a new directory.
func clearInherited(dir int) error {
	inode := dirfd.Inode{FD: dir}
	return errors.Join(inode.RemoveXattr(layer.DefaultACL), inode.RemoveXattr(layer.AccessACL), inode.Chmod(0o700))
}

func (b *builder) markUnfinished(root int) error {
	return record.Write(root, record.Record{Format: b.opts.Record.Format, Unfinished: true})
}

func (b *builder) markFinished(root int, flush *flusher) error {
	finished := b.opts.Record
	finished.Own |= b.result.traits
	finished.Shared = b.result.shared
	write := func() error {
		if err := record.Write(root, finished); err != nil || !finished.InFile() {
			return err
		}
		file, err := dirfd.Open(root, record.File, unix.O_RDONLY, 0)
		if err != nil {
			return err
		}
		return flush.closeFile(file)
	}
	err := write()
	if !errors.Is(err, unix.EACCES) {
		return err
	}
	// The root has its own mode by now, which shuts its owner out.
	inode := dirfd.Inode{FD: root}
	st, err := inode.Stat()
	if err != nil {
		return err
	}
	if _, err := inode.Grant(0o700); err != nil {
		return err
	}
	return errors.Join(write(), inode.Chmod(st.Mode&0o7777))
}

// fillExisting builds the layer in a directory that the caller made.
func (b *builder) fillExisting(root int) (err error) {
	previous, err := b.requireEmpty(root)
	if err != nil {
		return err
	}
	before, err := attrsOf(dirfd.Inode{FD: root})
	if err != nil {
		return err
	}
	flush, err := newFlusher(b.ctx, root, b.opts.NoSync)
	if err != nil {
		return err
	}
	defer flush.close()
	whole := false
	defer func() { // also when a caller's callback panics
		if !whole {
			err = withCleanup(err, restore(root, before, previous))
		}
	}()
	for _, step := range []func() error{
		func() error { return prepareExisting(root, previous, b.opts.Record.Format) },
		func() error { return b.markUnfinished(root) },
		flush.orderRoot,
		func() error { return b.write(root, before, flush) },
		flush.barrier,
		b.ctx.Err,
		func() error { return b.markFinished(root, flush) },
		flush.commit,
	} {
		if err := step(); err != nil {
			return err
		}
	}
	whole = true
	return nil
}

// requireEmpty clears what a killed call has left, and returns the directory's record.
func (b *builder) requireEmpty(root int) (record.Record, error) {
	previous, err := record.Read(dirfd.Inode{FD: root})
	if errors.Is(err, record.ErrUnfinished) {
		return previous, clearLayer(b.ctx, root)
	}
	if err != nil {
		return previous, err
	}
	names, err := dirfd.List(root)
	if err == nil && slices.ContainsFunc(names, func(name string) bool { return name != record.File || !previous.Exists() }) {
		err = layer.ErrNotEmpty
	}
	return previous, err
}

// prepareExisting opens an empty directory to its owner, and takes away a record that
// the new one would not replace.
func prepareExisting(root int, previous record.Record, format record.Format) error {
	if _, err := (dirfd.Inode{FD: root}).Grant(0o700); err != nil {
		return err
	}
	if previous.Format == format && previous.Own&record.FUSE == 0 || !previous.Exists() {
		return nil
	}
	return record.Remove(root)
}

// clearLayer deletes all that is in an open directory but its record.
func clearLayer(ctx context.Context, root int) error {
	if _, err := (dirfd.Inode{FD: root}).Grant(0o700); err != nil {
		return err
	}
	names, err := dirfd.List(root)
	if err != nil {
		return err
	}
	for _, name := range names {
		if name == record.File {
			continue
		}
		if err := dirfd.RemoveAll(ctx, root, root, name); err != nil {
			return err
		}
	}
	return nil
}

// attrsOf returns a directory's attributes, with its xattrs as they are stored.
func attrsOf(dir dirfd.Inode) (*layer.Attrs, error) {
	st, err := dir.Stat()
	if err != nil {
		return nil, err
	}
	xattrs, err := view.ReadXattrs(dir)
	xattrs = slices.DeleteFunc(xattrs, func(x layer.Xattr) bool { return record.IsXattr(x.Name) })
	return &layer.Attrs{Mode: st.Mode & 0o7777, UID: st.Uid, GID: st.Gid, ModTime: dir.ModTime(&st), Xattrs: xattrs}, err
}

// clearXattrs removes those that attrsOf lists.
func clearXattrs(dir dirfd.Inode) error {
	attrs, err := attrsOf(dir)
	if err != nil {
		return err
	}
	for _, x := range attrs.Xattrs {
		if err := dir.RemoveXattr(x.Name); err != nil {
			return err
		}
	}
	return nil
}

// restore undoes a failed fill. It goes on when the context has ended.
func restore(root int, before *layer.Attrs, previous record.Record) error {
	if err := clearLayer(context.Background(), root); err != nil {
		return err // and the record goes on saying so
	}
	var errs []error
	if !previous.Unfinished {
		errs = append(errs, record.Remove(root))
	}
	if previous.Exists() && !previous.Unfinished {
		errs = append(errs, record.Write(root, previous))
	}
	inode := dirfd.Inode{FD: root}
	now, err := attrsOf(inode)
	if err != nil {
		return err
	}
	if !slices.Equal(now.Xattrs, before.Xattrs) {
		errs = append(errs, clearXattrs(inode))
		for _, x := range before.Xattrs {
			errs = append(errs, inode.SetXattr(x.Name, x.Value))
		}
	}
	if now.UID != before.UID || now.GID != before.GID {
		errs = append(errs, inode.Chown(before.UID, before.GID))
	}
	if now.Mode != before.Mode {
		errs = append(errs, inode.Chmod(before.Mode))
	}
	_ = inode.SetTimes(before.ModTime, before.ModTime) // only its owner may
	return errors.Join(errs...)
}

func withCleanup(err, cleanup error) error {
	if cleanup == nil {
		return err
	}
	return errors.Join(err, fmt.Errorf("cleaning up: %w", cleanup))
}

// buildFlat changes dir, making it if it is absent. Nothing is undone.
func (b *builder) buildFlat(dir string) error {
	err := os.Mkdir(dir, 0o700)
	existed := errors.Is(err, os.ErrExist)
	if err == nil {
		_, err = dirfd.Inode{FD: unix.AT_FDCWD, Name: dir}.Grant(0o700) // whatever the umask
	}
	if err != nil && !existed {
		return err
	}
	root, err := lockPath(b.ctx, dir)
	if err != nil {
		return err
	}
	defer release(root)
	var before *layer.Attrs
	if existed {
		before, err = attrsOf(dirfd.Inode{FD: root})
	} else {
		err = clearInherited(root)
	}
	if err != nil {
		return err
	}
	flush, err := newFlusher(b.ctx, root, b.opts.NoSync)
	if err != nil {
		return err
	}
	defer flush.close()
	if err := b.write(root, before, flush); err != nil {
		return err
	}
	return flush.commit()
}
