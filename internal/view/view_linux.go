package view

import (
	"context"
	"errors"
	"math"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/record"
)

// AllLayers is more layers than any stack has.
const AllLayers = math.MaxInt32

// View reads a stack of layer directories. They are numbered from the top: Layers,
// then Lowers, then DataLayers.
type View struct {
	ctx  context.Context
	opts Options // completed from the records

	layers []stackLayer
	roots  []part
	top    int // how many Layers there are
	merged int // the same with Lowers

	// workDir is what relative paths start from, even after the process has moved.
	workDir      int
	openDirs     openDirs
	lacksOpenat2 bool

	namespace          func() *namespace
	checkTrustedXattrs func() error

	redirects sync.Map // from a layerPath to the *directory there
	indexed   indexedDirs
	copiedUp  map[layer.Inode]*File   // see findCopiedLinks
	numbered  map[layer.Inode][]*File // see tellApart
}

// File is what the stack shows at one path.
type File struct {
	layer.Info
	// Err says that something is mounted on the name. Nothing else is known then,
	// except whether it is a directory.
	Err error

	location location
	dir      *directory // of a directory
	rest     search     // of a metacopy file: where to look for its data
	belowTop bool       // it was reached from a root that leaves the topmost layer out
	masked   bool       // its owner and mode come from an xattr
	// fd is a regular file's descriptor, from OpenListed until Close.
	fd     int
	isOpen bool
}

// IsDir reports whether there is a file and it is a directory.
func (f *File) IsDir() bool { return f != nil && f.Info.IsDir() }

// StoredPath is the file's path in its own layer, which differs from the one at which the
// stack shows it if a layer above has renamed its directory.
func (f *File) StoredPath() string { return f.location.path() }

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

// Close releases the descriptors. It must not overlap another call.
func (v *View) Close() {
	v.openDirs.closeAll()
	if v.workDir >= 0 {
		unix.Close(v.workDir)
	}
}

// Format returns the stack's format, as it was given or recorded.
func (v *View) Format() layer.Format { return v.opts.Format }

// Budget returns that of the call.
func (v *View) Budget() *layer.Budget { return v.opts.Budget }

// Top returns the number of Layers, which is the index of the first of the Lowers.
func (v *View) Top() int { return v.top }

// HasLowers reports whether any Lowers were given.
func (v *View) HasLowers() bool { return v.merged > v.top }

// LacksLowers reports whether the lowest layer is recorded as lying on others.
func (v *View) LacksLowers() bool { return v.layers[v.merged-1].record.OnLowers }

// Record returns a layer's record, which may not exist, with the id maps that hold for it.
func (v *View) Record(index int) record.Record {
	l := &v.layers[index]
	r := l.record
	r.UIDMap, r.GIDMap = l.ids.uids, l.ids.gids
	return r
}

func (v *View) isFlat() bool { return v.opts.Format == layer.Flat }

func (v *View) rootOf(index int) location { return location{dir: v.roots[index]} }

// Root returns the root of the layers from top downwards, or nil for none.
func (v *View) Root(top int) (*File, error) {
	root, err := v.RootAsWritten(top)
	if root != nil {
		root.dir.asAUFS = v.opts.Format == layer.AUFS && !v.opts.FUSE
	}
	return root, err
}

// RootAsWritten is Root without the faults of aufs, which can show what a layer has
// deleted. A layer that is made from the result must not bring that back.
func (v *View) RootAsWritten(top int) (*File, error) {
	if top >= v.merged {
		return nil, nil
	}
	if err := v.reach(top); err != nil {
		return nil, err
	}
	root, err := v.describe(v.rootOf(top))
	if err != nil {
		return nil, err
	}
	if root == nil {
		return nil, v.errorAt(v.rootOf(top), unix.ENOENT)
	}
	root.belowTop = top > 0
	root.dir, err = v.rootFrom(top)
	return root, err
}

// rootFrom merges the roots of the layers from top downwards. Kernels ignore a
// marker there, but fuse-overlayfs obeys it.
func (v *View) rootFrom(top int) (*directory, error) {
	if v.isFlat() {
		return newDirectory(v.roots[top : top+1]), nil
	}
	for index := top; v.opts.FUSE && index < v.merged; index++ {
		if err := v.reach(index); err != nil {
			return nil, err
		}
		root, err := v.describe(v.rootOf(index))
		if err != nil {
			return nil, err
		}
		hasMarker, err := v.hasMarker(v.roots[index])
		if err != nil {
			return nil, err
		}
		if hasMarker || root != nil && root.Private.Opaque {
			d := newDirectory(v.roots[top : index+1])
			d.sealedBy = index
			return d, nil
		}
	}
	return newDirectory(v.roots[top:v.merged]), nil
}

// Lookup returns what is visible as name in dir, or nil.
func (v *View) Lookup(dir *File, name string) (*File, error) {
	file, err := v.LookupListed(dir, Name{Name: name})
	switch {
	case v.HasVanished(err):
		return nil, nil
	case file != nil && file.Err != nil:
		return nil, file.Err
	}
	return file, err
}

// HasVanished reports whether the error of a lookup only says that a Live View's file is
// no longer what was listed.
func (v *View) HasVanished(err error) bool { return v.opts.Live && errors.Is(err, layer.ErrChanged) }

// LookupListed is Lookup for a name from dir's listing. It passes over the layers
// that are known not to have the name. For a mount point it returns a File with Err,
// so that a caller who does not want that name can go on.
func (v *View) LookupListed(dir *File, name Name) (*File, error) {
	if !dir.IsDir() {
		return nil, nil
	}
	if dir.Err != nil {
		return nil, dir.Err
	}
	file, err := v.lookup(search{in: dir.dir, name: name})
	switch {
	case errors.Is(err, dirfd.ErrOtherMount):
		return mountPoint(name, err), nil
	case file == nil || err != nil:
		return nil, err
	}
	file.belowTop = dir.belowTop
	return v.settleLinks(file)
}

func mountPoint(name Name, err error) *File {
	file := &File{Err: err}
	file.Type = layer.TypeFile
	if name.listedAs == unix.DT_DIR {
		file.Type = layer.TypeDir
	}
	return file
}

func (v *View) lookup(s search) (*File, error) {
	switch {
	case !isComponent(s.name.Name):
		return nil, nil
	case s.in.asAUFS:
		return v.lookupAUFS(s, false)
	}
	return v.lookupOverlay(s)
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

// Finder looks up paths in some of a view's layers, following no symlink. It keeps
// the directories on the last path, so the lookups of a walk cost one step each.
type Finder struct {
	View  *View
	top   int
	names []string // the components of the last path
	files []*File  // the root, and what each component names
}

// NewFinder returns a Finder for the layers from top downwards, of which there may
// be none.
func NewFinder(view *View, top int) *Finder { return &Finder{View: view, top: top} }

// Find returns what the layers show at a clean path, or nil.
func (f *Finder) Find(path string) (*File, error) {
	if f.files == nil {
		root, err := f.View.Root(f.top)
		if err != nil {
			return nil, err
		}
		f.files = []*File{root}
	}
	if path == "" {
		return f.files[0], nil
	}
	depth := 0
	for name := range strings.SplitSeq(path, "/") {
		if !f.files[depth].IsDir() {
			return nil, nil
		}
		if depth == len(f.names) || f.names[depth] != name {
			file, err := f.View.Lookup(f.files[depth], name)
			if err != nil {
				return nil, err
			}
			f.names = append(f.names[:depth], strings.Clone(name))
			f.files = append(f.files[:depth+1], file)
		}
		depth++
	}
	return f.files[depth], nil
}
