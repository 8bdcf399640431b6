package unpack

import (
	"slices"
	"strings"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tree"
	"github.com/unionkit/unionkit/internal/view"
)

// lowerFile shows the tree a file of the merged lowers.
type lowerFile struct {
	planner *planner
	file    *view.File
	// A directory is listed once many names have been looked up in it, since a name
	// that no lower has would otherwise cost a system call in each of them.
	lookups int
	listing []view.Name
}

const (
	lookupsBeforeListing = 64
	lowersWorthListing   = 8
	listedNameBytes      = 96
	lowerFileBytes       = 48
)

func (p *planner) asLower(file *view.File) tree.Lower {
	if file == nil {
		return nil
	}
	return &lowerFile{planner: p, file: file}
}

// fileOf is the reverse of asLower.
func fileOf(lower tree.Lower) *view.File {
	if lower == nil {
		return nil
	}
	return lower.(*lowerFile).file
}

func (l *lowerFile) Entry() *layer.Entry { return &l.file.Entry }

func (l *lowerFile) Footprint() int { return lowerFileBytes + l.file.Footprint() }

func (l *lowerFile) Lookup(name string) (tree.Lower, error) {
	p := l.planner
	l.lookups++
	if l.lookups == lookupsBeforeListing && len(p.opts.Lowers) >= lowersWorthListing {
		l.list()
	}
	if l.listing == nil {
		file, err := p.lowers.Lookup(l.file, name)
		return p.asLower(file), err
	}
	i, found := slices.BinarySearchFunc(l.listing, name, func(n view.Name, name string) int { return strings.Compare(n.Name, name) })
	if !found {
		return nil, nil
	}
	file, err := p.lowers.LookupListed(l.file, l.listing[i])
	return p.asLower(file), err
}

// list only saves time, so a directory that cannot be listed, or not within the
// limits, is left to single lookups.
func (l *lowerFile) list() {
	lowers := l.planner.lowers
	_ = lowers.List(l.file, len(l.planner.opts.Lowers), func(names []view.Name) error {
		size := 0
		for _, name := range names {
			size += listedNameBytes + len(name.Name)
		}
		if err := lowers.Reserve(size); err != nil {
			return err
		}
		l.listing = append([]view.Name{}, names...) // not nil, even if empty
		return nil
	})
}

func (l *lowerFile) Names() ([]string, error) {
	var names []string
	err := l.planner.lowers.Each(l.file, func(name string, _ *view.File) error {
		names = append(names, name)
		return nil
	})
	return names, err
}

func (l *lowerFile) LinkedPaths() ([]string, error) {
	p := l.planner
	if p.isFlat() || !l.file.IsLinked() { // Flat links to the file itself
		return nil, nil
	}
	if p.lowerLinks == nil {
		links, err := p.lowers.FindHardLinks(p.lowerRoot)
		if err != nil {
			return nil, err
		}
		p.lowerLinks = links
	}
	return p.lowerLinks.Of(&l.file.Info)
}
