package view

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// layerPath is a path in one layer.
type layerPath struct {
	layer int
	path  string
}

// part is a directory of one layer.
type part struct {
	layerPath
	id dirfd.ID
}

const partSize = int(unsafe.Sizeof(part{}))

// location is a name in a part. A layer's root has no name.
type location struct {
	dir  part
	name string
}

func (l location) path() string { return layer.Join(l.dir.path, l.name) }

// asPart returns the directory that was found at the location.
func (l location) asPart(id dirfd.ID) part { return part{layerPath{l.dir.layer, l.path()}, id} }

// directory is a merged directory: the parts found so far, and the search for the
// others.
type directory struct {
	asAUFS      bool // its names are looked up with the faults of aufs
	guessedFUSE bool // see guessFUSE

	// mu is taken before that of the parent, or of a directory that lies wholly in
	// lower layers, and never the other way round.
	mu    sync.Mutex
	parts []part
	rest  search // rest.in is nil once all parts are known
	// sealedBy is the layer that hides whatever those below have at its path, and
	// renamedBy the first in which it continues under another path. Either is
	// AllLayers until such a layer has been found.
	sealedBy, renamedBy int

	deepProbes atomic.Int64
	index      atomic.Pointer[[]Name] // all its names, if it is much searched
}

func newDirectory(parts []part) *directory {
	return &directory{parts: parts, sealedBy: AllLayers, renamedBy: AllLayers}
}

// search goes through the parts of a directory, looking for one name.
type search struct {
	in   *directory
	name Name
	next int // index of the first part that has not been tried
}

// errFurtherDown says that going on would mean looking at more layers than were asked for.
var errFurtherDown = errors.New("the directory may continue in lower layers")

// advance returns the next location in the topmost so many layers that may hold the
// name, and whether a listing has shown that it does. After the last, ok is false.
func (v *View) advance(s *search, layers int) (at location, listed, ok bool, err error) {
	if err := v.ctx.Err(); err != nil {
		return location{}, false, false, err
	}
	index, listed := s.name.nextHolder(s.next)
	names := s.in.index.Load()
	if !listed && names != nil {
		s.name = Find(*names, s.name.Name)
		s.name.partsListed = AllLayers
		index, listed = s.name.nextHolder(s.next)
	}
	dir, ok, err := v.part(s.in, index, layers)
	if !ok {
		return location{}, false, false, err
	}
	if !listed {
		v.countProbe(s.in, index)
	}
	s.next = index + 1
	return location{dir, s.name.Name}, listed, true, nil
}

// part returns a directory's part with the given index, if it has so many. It looks
// only at the topmost so many layers.
func (v *View) part(d *directory, index, layers int) (_ part, ok bool, _ error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for index >= len(d.parts) && d.rest.in != nil {
		if err := v.findNextPart(d, layers); err != nil {
			return part{}, false, err
		}
	}
	switch {
	case index >= len(d.parts):
		return part{}, false, nil
	case d.parts[index].layer >= layers:
		return part{}, false, errFurtherDown
	}
	err := v.reach(d.parts[index].layer)
	return d.parts[index], err == nil, err
}

// addPart appends a part below the topmost.
func (v *View) addPart(d *directory, p part) error {
	size := 2 * partSize // a slice grows by doubling
	above := d.parts[len(d.parts)-1]
	if above.path == p.path {
		p.path = above.path
	} else {
		size += len(p.path)
	}
	// The caller of a Lazy View keeps its directories. The others walk or keep a fixed
	// number, so a running total would mean nothing.
	if v.opts.Lazy {
		if err := v.opts.Budget.AddBytes(size); err != nil {
			return err
		}
	}
	d.parts = append(d.parts, p)
	return nil
}

// History says what the Layers have done to a directory of the Lowers.
type History struct {
	// Emptied says that they hide all that lies below them at its path.
	Emptied bool
	// Renamed says that some of its contents come from another path.
	Renamed bool
}

// History looks at the Lowers only to follow a rename.
func (v *View) History(dir *File) (History, error) {
	if dir.Err != nil {
		return History{}, dir.Err
	}
	d := dir.dir
	_, _, err := v.part(d, AllLayers, v.top)
	if err != nil && !errors.Is(err, errFurtherDown) {
		return History{}, err
	}
	return History{Emptied: d.sealedBy < v.top, Renamed: d.renamedBy < v.top}, nil
}

// A name that no layer has costs a system call in each part, so looking up every name
// of a directory would take time quadratic in the layers. Once that has cost about as
// much as a listing, the directory is listed.
const (
	shallowParts      = 3
	probesBeforeIndex = 512
	maxIndexedDirs    = 64
)

// indexedDirs are the directories that have an index, oldest first.
type indexedDirs struct {
	mu   sync.Mutex
	dirs []indexedDir
}

type indexedDir struct {
	dir  *directory
	size int
}

func (v *View) countProbe(d *directory, part int) {
	if part < shallowParts || d.deepProbes.Add(1) != probesBeforeIndex {
		return
	}
	// An index only saves time, so a directory that cannot be listed, or not within
	// the limits, is left to single lookups.
	names, size, err := v.list(d, AllLayers)
	if err != nil {
		return
	}
	d.index.Store(&names)

	v.indexed.mu.Lock()
	defer v.indexed.mu.Unlock()
	v.indexed.dirs = append(v.indexed.dirs, indexedDir{d, size})
	if len(v.indexed.dirs) > maxIndexedDirs {
		oldest := v.indexed.dirs[0]
		v.indexed.dirs = slices.Delete(v.indexed.dirs, 0, 1)
		oldest.dir.index.Store(nil)
		oldest.dir.deepProbes.Store(0)
		v.opts.Budget.Release(oldest.size)
	}
}
