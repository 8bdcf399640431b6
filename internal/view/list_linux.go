package view

import (
	"errors"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// Name is a name that a directory's layers hold, as a file or as a whiteout.
type Name struct {
	Name string
	// Among the directory's first partsListed parts, only those with these indexes
	// have the name. Trying them all would take time quadratic in the layers.
	holders     []int
	partsListed int
	// startsRegular says that the first of them listed a regular file.
	startsRegular bool
}

// Each calls visit for what is visible in dir, in order of name.
func (v *View) Each(dir *File, visit func(name string, file *File) error) error {
	return v.List(dir, v.layers, func(names []Name) error {
		for _, name := range names {
			file, err := v.LookupListed(dir, name)
			if err == nil && file != nil {
				err = visit(name.Name, file)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// HasEntries reports whether anything is visible in dir.
func (v *View) HasEntries(dir *File) (bool, error) {
	errFound := errors.New("found an entry")
	err := v.Each(dir, func(string, *File) error { return errFound })
	if errors.Is(err, errFound) {
		return true, nil
	}
	return false, err
}

// List calls use with the sorted names that dir has in the topmost so many layers.
// They count against the View's memory until it returns. Anything but a directory
// has no names.
func (v *View) List(dir *File, layers int, use func([]Name) error) error {
	if !dir.IsDir() {
		return use(nil)
	}
	l := listing{view: v}
	defer func() { v.release(l.reserved) }()
	if err := l.reserve(dir.Footprint()); err != nil {
		return err
	}
	index := 0
	for ; ; index++ {
		p, ok, err := v.part(dir.dir, index)
		if err != nil {
			return err
		}
		if !ok || p.layer >= layers {
			break
		}
		if err := l.read(p, index); err != nil {
			return v.errorAt(location{dir: p}, err)
		}
	}
	names, err := l.sorted(index)
	if err != nil {
		return err
	}
	return use(names)
}

// listing gathers the names in a directory's parts.
type listing struct {
	view     *View
	found    []foundName
	reserved int
}

type foundName struct {
	name      string
	part      int
	isRegular bool
}

func (l *listing) reserve(size int) error {
	err := l.view.Reserve(size)
	if err == nil {
		l.reserved += size
	}
	return err
}

// read adds the names in the part with the given index.
func (l *listing) read(p part, index int) error {
	fd, err := l.view.openListing(p)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	var buffer [8 << 10]byte
	for more := true; more; {
		const overhead = 160 // a foundName in a growing slice, and a Name
		size := 0
		more, err = dirfd.ReadEntries(fd, buffer[:], func(entry dirfd.Entry) {
			name := entry.Name
			if l.view.hasWhiteoutFiles() {
				name = layer.DeletedBy(name)
			}
			if !l.view.mayShow(name) || l.view.fuse && entry.Name == layer.FUSEMarkerDevice {
				return // a marker or bookkeeping
			}
			l.found = append(l.found, foundName{name, index, entry.Type == unix.DT_REG})
			size += overhead + len(name)
		})
		if err != nil {
			return err
		}
		if err := l.reserve(size); err != nil {
			return err
		}
		if err := l.view.ctx.Err(); err != nil {
			return err
		}
	}
	return nil
}

// sorted returns each name once, with the parts that have it.
func (l *listing) sorted(partsListed int) ([]Name, error) {
	err := layer.Sort(l.view.ctx, l.found, func(a, b foundName) int {
		order := strings.Compare(a.name, b.name)
		if order != 0 {
			return order
		}
		return a.part - b.part
	})
	if err != nil {
		return nil, err
	}
	names := make([]Name, 0, len(l.found))
	holders := make([]int, len(l.found))
	first := 0
	for i, found := range l.found {
		holders[i] = found.part
		if i+1 == len(l.found) || l.found[i+1].name != found.name {
			names = append(names, Name{found.name, holders[first : i+1], partsListed, l.found[first].isRegular})
			first = i + 1
		}
	}
	l.found = nil
	return names, nil
}
