package view

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// Options say which layers to read, and how.
type Options struct {
	// Format is that of every layer. Flat layers are whole trees, so they are not
	// merged: each is read from its own Root.
	Format layer.Format
	// FUSE merges the layers as fuse-overlayfs does, unless they are Flat.
	FUSE bool
	// Layers are topmost first. DataLayers only hold the data of metacopy files.
	Layers, DataLayers []string
	// Limits bound the View's memory and a file's xattrs. Nil means the defaults.
	Limits *layer.Limits
	// Guarded is for layers that others may write to, or that are read in full.
	// See the package comment.
	Guarded bool
	// Lazy leaves a layer of a plain View unchecked until a lookup gets down to it.
	Lazy bool
	// ContentsOnly is for a caller who only opens the files of Flat layers. Files
	// then have no time, xattrs or symlink text.
	ContentsOnly bool
}

// View reads a stack of layer directories. It is safe for concurrent use.
type View struct {
	ctx       context.Context
	format    layer.Format
	fuse      bool
	limits    *layer.Limits
	inspector *Inspector // nil with Options.ContentsOnly

	paths  []string // of the layers and then the data-only layers, with a final slash
	roots  []part   // in the same order
	layers int      // how many of them are not data-only

	identities []identity // in the same order

	// workDir is what relative paths start from, even after the process has moved.
	workDir int
	guard   *guard // nil unless the View is guarded

	openDirs openDirs

	checkReadable func() error
	redirects     sync.Map // from a layerPath to the *directory there
	memory        atomic.Int64
}

// File is what the stack shows at one path.
type File struct {
	layer.Info
	location location
	dir      *directory // of a directory
	rest     search     // of a metacopy file: where to look for its data
	// fd is a regular file's descriptor while Visit keeps it open.
	fd     int
	isOpen bool
}

// IsDir reports whether there is a file and it is a directory.
func (f *File) IsDir() bool { return f != nil && f.Info.IsDir() }

// Footprint estimates the memory that the File takes. The View itself accounts for
// what it learns later about a directory's lower parts.
func (f *File) Footprint() int {
	if f == nil {
		return 0
	}
	size := int(unsafe.Sizeof(*f)) + len(f.location.name) + len(f.Link) + len(f.Private.Redirect) + layer.XattrBytes(f.Xattrs)
	if f.dir != nil {
		size += int(unsafe.Sizeof(*f.dir)) + partSize + len(f.location.dir.path) + len(f.location.name)
	}
	return size
}

// New checks that the layers are directories, unless it is Lazy, and reads nothing in
// them. Once ctx has ended, the View's methods return its error. The caller must call Close.
func New(ctx context.Context, opts Options) (*View, error) {
	v := &View{
		ctx: ctx, format: opts.Format, limits: cmp.Or(opts.Limits, layer.DefaultLimits()), layers: len(opts.Layers), workDir: unix.AT_FDCWD,
		fuse: opts.FUSE && opts.Format != layer.Flat, checkReadable: sync.OnceValue(func() error { return CheckReadable(opts.Format) }),
	}
	if !opts.ContentsOnly {
		v.inspector = NewInspector(opts.Format, v.limits)
	}
	v.openDirs.limit = openDirLimit(opts)
	if opts.Guarded {
		if err := v.checkReadable(); err != nil {
			return nil, err
		}
		v.guard = &guard{mounts: make([]dirfd.Mount, len(opts.Layers)+len(opts.DataLayers))}
	}
	if err := v.addLayers(slices.Concat(opts.Layers, opts.DataLayers), opts.Lazy); err != nil {
		v.Close()
		return nil, err
	}
	return v, nil
}

// Close releases the descriptors. It must not overlap another call.
func (v *View) Close() {
	v.openDirs.closeAll()
	if v.workDir >= 0 {
		unix.Close(v.workDir)
	}
}

// Reserve counts size bytes of memory against Limits.IndexBytes.
func (v *View) Reserve(size int) error {
	if v.memory.Add(int64(size)) > v.limits.IndexBytes {
		v.release(size)
		return layer.OverLimit("IndexBytes", v.limits.IndexBytes)
	}
	return nil
}

func (v *View) release(size int) { v.memory.Add(-int64(size)) }

// Root returns the root of the layers from top downwards, or nil for none. As in
// the kernel, a root is never opaque.
func (v *View) Root(top int) (*File, error) {
	if top >= v.layers {
		return nil, nil
	}
	if err := v.reach(top); err != nil {
		return nil, err
	}
	at := location{dir: v.roots[top]}
	root, err := v.describe(at)
	if err != nil {
		return nil, err
	}
	if root == nil {
		return nil, v.errorAt(at, unix.ENOENT)
	}
	root.dir = v.rootFrom(top)
	return root, nil
}

func (v *View) rootFrom(top int) *directory {
	if v.format == layer.Flat {
		return &directory{parts: v.roots[top : top+1]}
	}
	return &directory{parts: v.roots[top:v.layers]}
}

// Lookup returns what is visible as name in dir, or nil.
func (v *View) Lookup(dir *File, name string) (*File, error) {
	return v.LookupListed(dir, Name{Name: name})
}

// LookupListed is Lookup for a name from dir's listing. It passes over the layers
// that are known not to have the name.
func (v *View) LookupListed(dir *File, name Name) (*File, error) {
	if !dir.IsDir() {
		return nil, nil
	}
	return v.lookup(search{in: dir.dir, name: name})
}

func (v *View) lookup(s search) (*File, error) {
	switch {
	case !v.mayShow(s.name.Name):
		return nil, nil
	case v.format == layer.AUFS && !v.fuse:
		return v.lookupAUFS(s, false)
	}
	return v.lookupOverlay(s)
}

// hasWhiteoutFiles reports whether .wh. names are the format's own.
func (v *View) hasWhiteoutFiles() bool { return v.format == layer.AUFS || v.fuse }

// mayShow reports whether the merged tree can have a file of the name.
func (v *View) mayShow(name string) bool {
	return isComponent(name) && (!v.hasWhiteoutFiles() || !layer.IsReserved(name))
}

func isComponent(name string) bool {
	return name != "" && name != "." && name != ".." && !strings.ContainsAny(name, "/\x00")
}

// LookupPath is Lookup for several components. It follows no symlink.
func (v *View) LookupPath(file *File, path string) (*File, error) {
	for name := range strings.SplitSeq(path, "/") {
		var err error
		file, err = v.Lookup(file, name)
		if file == nil || err != nil {
			return nil, err
		}
	}
	return file, nil
}
