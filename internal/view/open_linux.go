package view

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/record"
)

// Options say which layers to read, and how. The layers' records fill in Format, FUSE
// and the id maps.
type Options struct {
	// Format is that of the layers without a record. Flat layers are whole trees, so
	// they are not merged: each is read from its own Root.
	Format layer.Format
	// FUSE merges the layers as fuse-overlayfs does, unless they are Flat.
	FUSE bool
	// Layers are what an operation is about, and Lowers what they lie on, both topmost
	// first. DataLayers only hold the data of metacopy files.
	Layers, Lowers, DataLayers []string

	// UIDMap and GIDMap say that the layers hold host ids, and IDMappedLowers that
	// Lowers do not.
	UIDMap, GIDMap []record.IDMap
	IDMappedLowers bool

	// Budget is that of the whole call. Nil means the default limits.
	Budget *layer.Budget

	// Live is for a caller who only lists what a running container has done, and
	// passes over a file that vanishes or is replaced while it is looked up.
	Live bool
	// LongLived is for a caller who trusts each answer at once, and so cannot wait for
	// CheckLayers. Only such a View is safe for concurrent use. It does not tell which
	// files are hard links to each other.
	LongLived bool
	// Lazy is for a writer who looks up a few names in its lowers. A layer is left
	// alone until a lookup gets down to it. A Flat one is read as it is, mounts included.
	Lazy bool
	// ContentsOnly is for a caller who opens the files of one Flat directory, whatever
	// its record calls it. Files then have no time, xattrs or symlink text.
	ContentsOnly bool
}

// stackLayer is one directory of the stack. All but path are set by reach.
type stackLayer struct {
	path string // with a final slash, so that the kernel follows a symlink

	once    sync.Once
	err     error
	reached atomic.Bool

	id         dirfd.ID
	changeTime unix.Timespec
	mount      dirfd.Mount
	record     record.Record
	format     layer.Format

	// The rest are not set in a Lazy View.
	ids          idMaps
	onFUSE       bool
	uniqueInodes bool   // its filesystem never gives two files one number
	statXattr    string // which holds its files' true owners and modes, if any
	mayBeFUSE    bool   // see guessFUSE
}

func (l *stackLayer) name() string { return l.path[:len(l.path)-1] }

// Open checks that the layers can be read rightly. Once ctx has ended, the View's
// methods return its error. The caller must call Close.
func Open(ctx context.Context, opts Options) (*View, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if opts.Budget == nil {
		opts.Budget = &layer.Budget{Limits: layer.DefaultLimits()}
	}
	v := &View{
		ctx: ctx, opts: opts, top: len(opts.Layers), merged: len(opts.Layers) + len(opts.Lowers), workDir: unix.AT_FDCWD,
		namespace: sync.OnceValue(readNamespace), checkTrustedXattrs: sync.OnceValue(CheckTrustedXattrs),
	}
	if err := v.open(); err != nil {
		v.Close()
		return nil, err
	}
	return v, nil
}

func (v *View) open() error {
	if err := v.addLayers(slices.Concat(v.opts.Layers, v.opts.Lowers, v.opts.DataLayers)); err != nil {
		return err
	}
	if v.opts.Lazy || v.opts.ContentsOnly {
		return v.openTopmost()
	}
	for index := range v.layers {
		if err := v.reach(index); err != nil {
			return err
		}
	}
	if err := v.settleFormats(); err != nil {
		return err
	}
	if err := v.settleIDs(); err != nil {
		return err
	}
	for index := range v.layers {
		if err := v.examine(&v.layers[index]); err != nil {
			return v.errorAt(v.rootOf(index), err)
		}
	}
	if v.isFlat() {
		return nil
	}
	return v.checkUpper()
}

func (v *View) addLayers(paths []string) error {
	v.layers, v.roots = make([]stackLayer, len(paths)), make([]part, len(paths))
	for index, path := range paths {
		if path == "" {
			return &os.PathError{Op: "open", Err: unix.ENOENT}
		}
		if path[0] != '/' && v.workDir == unix.AT_FDCWD {
			workDir, err := dirfd.OpenRoot(".", unix.O_PATH)
			if err != nil {
				return err
			}
			v.workDir = workDir
		}
		v.layers[index].path = path + "/"
		v.roots[index].layer = index
	}
	return nil
}

// openTopmost lets the topmost record speak for the whole stack.
func (v *View) openTopmost() error {
	if len(v.layers) == 0 {
		return nil
	}
	if err := v.reach(0); err != nil {
		return err
	}
	top := &v.layers[0]
	v.opts.Format = top.format
	v.opts.FUSE = !v.isFlat() && (v.opts.FUSE || top.record.Traits()&record.FUSE != 0)
	return nil
}

// reach must precede any lookup in a layer, since to a lookup a missing layer merely
// lacks every name.
func (v *View) reach(index int) error {
	l := &v.layers[index]
	l.once.Do(func() {
		if err := v.identify(l); err != nil {
			l.err = &os.PathError{Op: "open", Path: l.name(), Err: err}
			return
		}
		if !v.opts.Lazy { // whose callers share roots between directories
			v.roots[index].id = l.id
		}
		l.reached.Store(true)
	})
	return l.err
}

func (v *View) identify(l *stackLayer) error {
	root := v.inodeAt(l.path)
	st, err := root.Stat()
	if err != nil {
		return errors.Unwrap(err) // the errno, without the name of the call
	}
	l.id, l.changeTime, l.format = dirfd.IDOf(&st), st.Ctim, v.opts.Format
	if v.entersMounts() {
		return nil
	}
	l.mount, err = dirfd.MountOf(root)
	if err != nil || v.opts.ContentsOnly {
		return err
	}
	l.record, err = v.readRecord(l)
	if l.record.Exists() {
		l.format = formats[l.record.Format]
	}
	return err
}

func (v *View) entersMounts() bool { return v.opts.Lazy && v.isFlat() }

func (v *View) readRecord(l *stackLayer) (record.Record, error) {
	r, err := record.Read(v.inodeAt(l.path + "."))
	if errors.Is(err, unix.EACCES) && v.opts.Lazy { // which a lookup reports, if it matters
		return record.Record{}, nil
	}
	return r, WithRemedy(err)
}

var formats = map[record.Format]layer.Format{record.Overlay: layer.Overlay, record.OverlayUser: layer.OverlayUser, record.AUFS: layer.AUFS}

// settleFormats gives every layer a format, and holds the caller's against the records.
func (v *View) settleFormats() error {
	if v.isFlat() {
		return v.checkWholeTrees()
	}
	var recorded *stackLayer
	for index := range v.merged {
		l := &v.layers[index]
		v.opts.FUSE = v.opts.FUSE || l.record.Own&record.FUSE != 0
		if recorded == nil && l.record.Exists() {
			recorded = l
		}
	}
	switch {
	case v.opts.Format == 0 && recorded == nil:
		return fmt.Errorf("%w: %s has no record of its format that this user can see; set Format", fs.ErrInvalid, v.layers[0].name())
	case v.opts.Format == 0:
		v.opts.Format = recorded.format
	case recorded != nil && recorded.format != v.opts.Format && !v.opts.FUSE: // fuse-overlayfs reads any mixture
		return fmt.Errorf("%w: %s has the format %s; leave Format at zero", fs.ErrInvalid, recorded.name(), recorded.record.Format)
	}
	for index := range v.layers {
		v.layers[index].format = cmp.Or(v.layers[index].format, v.opts.Format)
	}
	return nil
}

func (v *View) checkWholeTrees() error {
	v.opts.FUSE = false
	for index := range v.layers {
		l := &v.layers[index]
		if l.record.OnLowers {
			return fmt.Errorf("%w: %s is no whole tree, but a layer of the format %s; leave Format at zero", fs.ErrInvalid, l.name(), l.record.Format)
		}
	}
	return nil
}

// examine learns what a layer's filesystem and the xattrs of its root say about it.
func (v *View) examine(l *stackLayer) error {
	if l.record.PromotedTo != 0 && l.record.Traits()&(record.Redirects|record.Metacopy) != 0 {
		return record.ErrPromoted // and it may refer to what the tree held before
	}
	if l.format == layer.Overlay {
		if err := v.checkTrustedXattrs(); err != nil {
			return err
		}
	}
	root := v.inodeAt(l.path)
	fd, err := dirfd.OpenPath(root.FD, root.Name)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	var filesystem unix.Statfs_t
	if err := dirfd.RetryEINTR(func() error { return unix.Fstatfs(fd, &filesystem) }); err != nil {
		return os.NewSyscallError("statfs", err)
	}
	magic := uint32(filesystem.Type)
	l.onFUSE, l.uniqueInodes = magic == unix.FUSE_SUPER_MAGIC, hasUniqueInodes(magic)

	if v.isFlat() || l.record.Exists() && !v.opts.FUSE {
		return nil
	}
	names, err := root.XattrNames()
	l.statXattr = layer.StatXattr(names)
	return err
}

// checkUpper reads the traces that mounting leaves in the topmost layer, which may
// have been a container's upper directory.
func (v *View) checkUpper() error {
	root, err := v.Root(0)
	if err != nil {
		return err
	}
	top := &v.layers[0]
	if !top.record.Exists() {
		if err := top.format.CheckRoot(&root.Info); err != nil {
			return err
		}
		top.mayBeFUSE = !v.opts.FUSE && !root.Private.Kernel && !root.Private.Origin
	}
	switch {
	case root.Private.Origin:
		return v.checkIndex(root)
	case v.opts.FUSE && (!top.record.Exists() || top.record.Own&record.FUSE != 0):
		return v.findCopiedLinks(root)
	case top.format == layer.AUFS:
		return v.checkFlushed()
	}
	return nil
}

// CheckLayers returns ErrChanged if a layer that was reached has gone. A caller must
// check after its last lookup, before it trusts what it did not find.
func (v *View) CheckLayers() error {
	for index := range v.layers {
		if err := v.checkLayer(index); err != nil {
			return err
		}
	}
	return nil
}

func (v *View) checkLayer(index int) error {
	l := &v.layers[index]
	if !l.reached.Load() {
		return nil
	}
	st, err := v.inodeAt(l.path).Stat()
	gone := errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)
	switch {
	case errors.Is(err, unix.EACCES): // which lookups report, if it matters
		return nil
	case err != nil && !gone:
		return v.errorAt(v.rootOf(index), err)
	case gone || dirfd.IDOf(&st) != l.id || st.Ctim != l.changeTime && v.isBeingRemoved(l):
		// Not ENOENT, which would pass for a file that the stack lacks.
		return fmt.Errorf("%w: the layer %s has been moved or removed", layer.ErrChanged, l.name())
	}
	return nil
}

// isBeingRemoved notices a layer that Remove could not rename, and so deletes in place.
func (v *View) isBeingRemoved(l *stackLayer) bool {
	if v.entersMounts() || v.opts.ContentsOnly {
		return false
	}
	_, err := v.readRecord(l)
	return errors.Is(err, record.ErrUnfinished)
}
