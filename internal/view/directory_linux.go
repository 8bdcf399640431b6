package view

import (
	"slices"
	"sync"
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
	// mu is taken before that of the parent, or of a directory that lies wholly in
	// lower layers, and never the other way round.
	mu    sync.Mutex
	parts []part
	rest  search // rest.in is nil once all parts are known
	// The next two are final only then.
	sealed  bool // it hides whatever further layers might have at its path
	renamed bool // it continues under another path
}

// search goes through the parts of a directory, looking for one name.
type search struct {
	in   *directory
	name Name
	next int // index of the first part that has not been tried
}

// advance returns the next location that may hold the name, and whether a listing
// has shown that it does. After the last, ok is false.
func (v *View) advance(s *search) (at location, listed, ok bool, err error) {
	if err := v.ctx.Err(); err != nil {
		return location{}, false, false, err
	}
	index := max(s.next, s.name.partsListed)
	position, _ := slices.BinarySearch(s.name.holders, s.next)
	listed = position < len(s.name.holders)
	if listed {
		index = s.name.holders[position]
	}
	dir, ok, err := v.part(s.in, index)
	if ok {
		s.next = index + 1
	}
	return location{dir, s.name.Name}, listed, ok, err
}

// part returns a directory's part with the given index, if it has so many.
func (v *View) part(d *directory, index int) (_ part, ok bool, _ error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for index >= len(d.parts) && d.rest.in != nil {
		if err := v.findNextPart(d); err != nil {
			return part{}, false, err
		}
	}
	if index >= len(d.parts) {
		return part{}, false, nil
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
	// The callers of a plain View keep its directories. Those of a guarded one walk
	// or keep a fixed number, so a running total would mean nothing.
	if v.guard == nil {
		if err := v.Reserve(size); err != nil {
			return err
		}
	}
	d.parts = append(d.parts, p)
	return nil
}

// Backdrop says how a merged directory relates to the layers below a given one.
type Backdrop struct {
	// Sealed says that it would show nothing of layers added beneath the stack.
	Sealed bool
	// Renamed says that some of its contents come from another path.
	Renamed bool
	parts   []layerPath
}

// Equal reports whether two directories show the same parts of those layers.
func (b Backdrop) Equal(other Backdrop) bool { return slices.Equal(b.parts, other.parts) }

// Backdrop returns what dir shows of the layers from top downwards. Anything but a
// directory shows nothing.
func (v *View) Backdrop(dir *File, top int) (Backdrop, error) {
	var backdrop Backdrop
	if !dir.IsDir() {
		return backdrop, nil
	}
	for index := 0; ; index++ {
		p, ok, err := v.part(dir.dir, index)
		if err != nil {
			return Backdrop{}, err
		}
		if !ok {
			backdrop.Sealed, backdrop.Renamed = dir.dir.sealed, dir.dir.renamed
			return backdrop, nil
		}
		if p.layer >= top {
			backdrop.parts = append(backdrop.parts, p.layerPath)
		}
	}
}
