package pack

import (
	"archive/tar"
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tarstream"
	"github.com/unionkit/unionkit/internal/view"
)

// Options say which entries to make of a view. whiteout.DiffOptions documents them.
type Options struct {
	// Flatten asks for all that the stack shows, and not for what its Layers change.
	Flatten       bool
	SkipUnchanged bool
	MaxModTime    time.Time
	Filter        func(*tar.Header) (bool, error)
}

// output is the visitor that makes a layer's entries, as a container saw them.
type output struct {
	ctx  context.Context
	view *view.View
	opts Options
	// sockets takes the paths of what no tar can hold. If it is nil, the sink gets
	// sockets too, and needs neither contents nor owners.
	sockets func(path string) error
	next    layer.Sink

	entry layer.Entry
	disk  layer.Disk
}

// run sends the entries to sink, and returns the stage that has counted them.
func (o *output) run(sink layer.Sink) (*limiter, error) {
	budget := o.view.Budget()
	counted := newLimiter(sink, budget.Limits)
	o.next = tarstream.Filter(newHeldDirs(newHardLinks(counted, budget), budget), o.opts.Filter, budget.Limits)

	v, dropsSockets := o.view, o.sockets != nil
	switch {
	case o.opts.Flatten || v.Format() == layer.Flat && !v.HasLowers():
		return counted, (&squasher{view: v, visitor: o}).flatten()
	case v.Format() == layer.Flat:
		return counted, (&comparison{view: v, visitor: o, dropsSockets: dropsSockets}).compare()
	}
	// SkipUnchanged without Lowers means a base layer, unless the record knows better.
	moreBelow := v.LacksLowers() || !v.HasLowers() && !o.opts.SkipUnchanged
	return counted, (&squasher{view: v, visitor: o, moreBelow: moreBelow, skipUnchanged: o.opts.SkipUnchanged, dropsSockets: dropsSockets}).squash()
}

// List sends the entries that Write would, and the sockets, to a sink that reads
// neither contents nor owners. It returns the size of the regular files.
func List(ctx context.Context, v *view.View, opts Options, sink layer.Sink) (size int64, err error) {
	meter := &tarstream.Meter{Limits: v.Budget().Limits}
	counted, err := (&output{ctx: ctx, view: v, opts: opts}).run(layer.SinkFunc(func(e *layer.Entry) error {
		if err := meter.Add(e); err != nil {
			return err
		}
		return sink.Add(e)
	}))
	if err != nil {
		return 0, err
	}
	return counted.size, meter.Finish()
}

func (o *output) Deletion(kind layer.Kind, path string) error {
	if err := o.check(path); err != nil {
		return err
	}
	o.entry = layer.Entry{Kind: kind, Path: path}
	return o.next.Add(&o.entry)
}

func (o *output) check(path string) error {
	if err := o.ctx.Err(); err != nil {
		return err
	}
	return layer.CheckPath(path, o.view.Budget().Limits)
}

func (o *output) File(path string, file *view.File, unchanged bool) error {
	if err := o.check(path); err != nil {
		return err
	}
	if file.Type == layer.TypeSocket && o.sockets != nil {
		return o.sockets(path)
	}
	if path == "" {
		same, err := o.isRootUnchanged(file)
		if same || err != nil {
			return err
		}
	}
	e := &o.entry
	setEntry(e, &o.disk, path, file)
	e.Disk.Unchanged = unchanged
	var idErr error
	e.Attrs, idErr = o.view.ContainerAttrs(file)
	if !o.opts.MaxModTime.IsZero() && e.ModTime.After(o.opts.MaxModTime) {
		e.ModTime = o.opts.MaxModTime
	}
	if o.sockets != nil {
		// The filter can still drop the entry: a runtime's mount points, for one, often
		// belong to the host's root.
		e.Disk.Err = cmp.Or(e.Disk.Err, file.XattrErr(), file.OwnerErr, idErr, openData(o.view, file, e.Disk))
	}
	return o.next.Add(e)
}

func setEntry(e *layer.Entry, disk *layer.Disk, path string, file *view.File) {
	*disk = layer.Disk{Inode: file.Identity, Links: file.Links, FD: -1, Err: file.Err}
	if file.IsLinked() { // in a live directory, a number may pass to another file
		disk.Variant = fmt.Sprint(file.Size, file.ModTime.UnixNano())
	}
	*e = file.Entry
	e.Path, e.Disk = path, disk
}

func openData(v *view.View, file *view.File, disk *layer.Disk) (err error) {
	if file.Type == layer.TypeFile {
		disk.FD, err = v.Data(file)
	}
	return err
}

// isRootUnchanged reports whether the root has the mode, owner and xattrs of the lower
// root, or with none, of a plain directory. It then needs no entry.
func (o *output) isRootUnchanged(root *view.File) (bool, error) {
	if o.view.HasLowers() && !o.opts.Flatten {
		lower, err := o.view.Root(o.view.Top())
		return err == nil && o.view.SameAttrs(root, lower), err
	}
	mapped, err := o.view.ContainerAttrs(root)
	isRoots := err == nil && mapped.UID == 0 && mapped.GID == 0
	isCallers := root.UID == uint32(os.Geteuid()) && root.GID == uint32(os.Getegid())
	return root.Mode == 0o755 && len(root.Xattrs) == 0 && root.OwnerErr == nil && (isRoots || isCallers), nil
}

// Share sends the Layers as one to a sink that writes a directory of the given format,
// with the ids that the topmost stores. Where the sink may link to a file in place of
// copying it, its entry has Disk.Name. With base, nothing lies below the view.
func Share(ctx context.Context, v *view.View, to layer.Format, base bool, sink layer.Sink) error {
	if v.Format() == layer.Flat {
		return fmt.Errorf("%w: a Flat directory is a whole tree, not a layer", fs.ErrInvalid)
	}
	budget := v.Budget()
	shared := &sharing{output: output{ctx: ctx, view: v}, to: to}
	if to.IsOverlay() && !v.Record(0).Begun.IsZero() { // Promote will ask which files were the host's
		var err error
		shared.origins, err = v.FindOrigins(nil)
		if err != nil {
			return err
		}
	}
	shared.next = newHeldDirs(newHardLinks(newLimiter(sink, budget.Limits), budget), budget)
	return (&squasher{view: v, visitor: shared, moreBelow: !base && (!v.HasLowers() || v.LacksLowers())}).squash()
}

// sharing is the output of Share.
type sharing struct {
	output
	to      layer.Format
	origins *view.Origins // nil unless the layers were uppers
}

func (s *sharing) File(path string, file *view.File, unchanged bool) error {
	if err := s.check(path); err != nil {
		return err
	}
	copiedUp, err := s.isCopyUp(path, file)
	if err != nil {
		return err
	}
	e := &s.entry
	if err := entryIn(s.view, 0, file, e, &s.disk); err != nil {
		return err
	}
	e.Path, e.Disk.Unchanged, e.CopiedUp = path, unchanged, copiedUp
	e.Disk.StaleOrigin = s.origins != nil && file.Private.Origin && !copiedUp
	if !s.view.MayLink(file, s.to) {
		return s.next.Add(e)
	}
	return s.view.WithName(file, func(inode dirfd.Inode) error {
		e.Disk.Dir, e.Disk.Name = inode.FD, inode.Name
		return s.next.Add(e)
	})
}

// isCopyUp is false for the root, where an origin would stand for an index.
func (s *sharing) isCopyUp(path string, file *view.File) (bool, error) {
	if s.origins == nil || path == "" || file.StoredPath() != path {
		return false, nil
	}
	return s.origins.IsCopyUp(file)
}

// entryIn sets e and disk to a file as the given layer would store it, but for its path.
// The contents stay open until the file's Close.
func entryIn(v *view.View, index int, file *view.File, e *layer.Entry, disk *layer.Disk) (err error) {
	if err := cmp.Or(file.Err, file.XattrErr(), file.OwnerErr); err != nil {
		return err
	}
	setEntry(e, disk, "", file)
	e.Attrs, err = v.AttrsIn(file, index)
	if err != nil {
		return err
	}
	return openData(v, file, disk)
}

// A Copier sends files that its caller has picked to a sink that writes a directory.
type Copier struct {
	view  *view.View
	index int
	next  layer.Sink
}

// NewCopier returns a Copier whose entries have the ids that the given layer would store.
func NewCopier(v *view.View, index int, sink layer.Sink) *Copier {
	return &Copier{view: v, index: index, next: newHardLinks(sink, v.Budget())}
}

// Copy sends a file under the given path, as a hard link if it has sent its inode before.
func (c *Copier) Copy(path string, file *view.File) error {
	defer file.Close()
	var e layer.Entry
	if err := entryIn(c.view, c.index, file, &e, new(layer.Disk)); err != nil {
		return err
	}
	e.Path = path
	return c.next.Add(&e)
}
