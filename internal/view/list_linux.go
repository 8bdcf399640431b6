package view

import (
	"errors"
	"io/fs"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// Name is a name that a directory's layers hold, as a file or as a whiteout.
type Name struct {
	Name string
	// Among the directory's first partsListed parts, only those with these indexes
	// have the name.
	holders     []int32
	partsListed int32
	// listedAs is the DT_* type that the first of them gave it: DT_WHT for a .wh. file.
	listedAs uint8
}

// nextHolder returns the first part, from the given one on, that may have the name.
func (n Name) nextHolder(from int) (index int, listed bool) {
	position, _ := slices.BinarySearch(n.holders, int32(from))
	if position < len(n.holders) {
		return int(n.holders[position]), true
	}
	return max(from, int(n.partsListed)), false
}

// MayBeAbsent reports whether the listing leaves it open that the name is a whiteout
// or a socket. It overlooks the rare whiteout that is an empty file with an xattr.
func (n Name) MayBeAbsent() bool {
	return n.listedAs != unix.DT_REG && n.listedAs != unix.DT_DIR && n.listedAs != unix.DT_LNK
}

// Listed reports whether the name comes from a listing that has it.
func (n Name) Listed() bool { return len(n.holders) > 0 }

// Find looks for a name in a listing.
func Find(listing []Name, name string) Name {
	index, found := slices.BinarySearchFunc(listing, name, func(n Name, name string) int { return strings.Compare(n.Name, name) })
	if !found {
		return Name{Name: name}
	}
	return listing[index]
}

// Each calls visit for what is visible in dir, in order of name, as LookupListed gives it.
func (v *View) Each(dir *File, visit func(name string, file *File) error) error {
	return v.each(dir, AllLayers, visit)
}

func (v *View) each(dir *File, layers int, visit func(name string, file *File) error) error {
	return v.List(dir, layers, func(names []Name) error {
		for _, name := range names {
			file, err := v.LookupListed(dir, name)
			if v.HasVanished(err) {
				continue
			}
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

// eachInLayer calls visit for all that one layer holds, whiteouts aside.
func (v *View) eachInLayer(index int, visit func(path string, file *File) error) error {
	root, err := v.RootAsWritten(index)
	if err != nil {
		return err
	}
	unread, err := v.walk(root, index+1, visit)
	return errors.Join(err, unread)
}

// walk visits what the topmost so many layers have below root. It passes over what it
// may not enter, and says why.
func (v *View) walk(root *File, layers int, visit func(path string, file *File) error) (unread, err error) {
	var walkDir func(dirPath string, dir *File) error
	walkDir = func(dirPath string, dir *File) error {
		err := v.each(dir, layers, func(name string, file *File) error {
			path := layer.Join(dirPath, name)
			if err := visit(path, file); err != nil || !file.IsDir() {
				return err
			}
			return walkDir(path, file)
		})
		if IsOutOfReach(err) {
			unread = err
			return nil
		}
		return err
	}
	err = walkDir("", root)
	return unread, err
}

// IsOutOfReach reports whether an error is that of a mount point, or of a mode that shuts
// the caller out.
func IsOutOfReach(err error) bool {
	return errors.Is(err, fs.ErrPermission) || errors.Is(err, dirfd.ErrOtherMount)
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
// They count against the budget until it returns. Anything but a directory has no names.
func (v *View) List(dir *File, layers int, use func([]Name) error) error {
	if !dir.IsDir() {
		return use(nil)
	}
	if dir.Err != nil {
		return dir.Err
	}
	if err := v.opts.Budget.AddBytes(dir.Footprint()); err != nil {
		return err
	}
	defer v.opts.Budget.Release(dir.Footprint())
	names, size, err := v.list(dir.dir, layers)
	if v.HasVanished(err) {
		return use(nil)
	}
	if err != nil {
		return err
	}
	defer v.opts.Budget.Release(size)
	return use(names)
}

// list returns the names, and how much of the budget the caller must release.
func (v *View) list(d *directory, layers int) (_ []Name, size int, _ error) {
	l := listing{view: v, dir: d}
	names, err := l.gather(layers)
	if err != nil {
		v.opts.Budget.Release(l.size)
		return nil, 0, err
	}
	return names, l.size, nil
}

// listing gathers the names in a directory's parts.
type listing struct {
	view  *View
	dir   *directory
	found []foundName
	size  int
}

type foundName struct {
	name     string
	part     int32
	listedAs uint8
}

func (l *listing) gather(layers int) ([]Name, error) {
	for index := int32(0); ; index++ {
		p, ok, err := l.view.part(l.dir, int(index), layers)
		if err != nil && !errors.Is(err, errFurtherDown) {
			return nil, err
		}
		if !ok {
			return l.sorted(index)
		}
		err = l.view.withListing(p, func(fd int) error { return l.read(fd, p.layer, index) })
		if err != nil {
			return nil, l.view.errorAt(location{dir: p}, err)
		}
		if err := l.view.confirmAbsence(p.layer); err != nil {
			return nil, err
		}
	}
}

// read adds the names in the open part with the given index.
func (l *listing) read(fd, layerIndex int, index int32) error {
	const perName = 128 // a foundName in a growing slice, and a Name
	hasWhiteoutFiles := l.view.hasWhiteoutFiles(layerIndex)
	hasFUSEMarkers := l.view.opts.FUSE || l.dir.guessedFUSE
	var buffer [8 << 10]byte
	for {
		size := 0
		more, err := dirfd.ReadEntries(fd, buffer[:], func(entry dirfd.Entry) {
			found := foundName{entry.Name, index, entry.Type}
			if hasFUSEMarkers && (entry.Name == layer.FUSEMarkerDevice || entry.Name == layer.OpaqueName) {
				return
			}
			if hasWhiteoutFiles && layer.IsReserved(entry.Name) {
				found.name, found.listedAs = layer.DeletedBy(entry.Name), unix.DT_WHT
				if layer.IsReserved(found.name) || !isComponent(found.name) {
					return // a marker or bookkeeping
				}
			}
			l.found = append(l.found, found)
			size += perName + len(found.name)
		})
		if !more {
			return err
		}
		if err := l.view.opts.Budget.AddBytes(size); err != nil {
			return err
		}
		l.size += size
		if err := l.view.ctx.Err(); err != nil {
			return err
		}
	}
}

// sorted returns each name once, with the parts that have it.
func (l *listing) sorted(partsListed int32) ([]Name, error) {
	err := layer.Sort(l.view.ctx, l.found, func(a, b foundName) int {
		order := strings.Compare(a.name, b.name)
		if order != 0 {
			return order
		}
		return int(a.part - b.part)
	})
	if err != nil {
		return nil, err
	}
	names := make([]Name, 0, len(l.found))
	holders := make([]int32, len(l.found))
	first := 0
	for i, found := range l.found {
		holders[i] = found.part
		if i+1 == len(l.found) || l.found[i+1].name != found.name {
			names = append(names, Name{found.name, holders[first : i+1], partsListed, l.found[first].listedAs})
			first = i + 1
		}
	}
	return names, nil
}
