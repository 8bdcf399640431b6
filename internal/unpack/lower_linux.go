package unpack

import (
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tree"
	"github.com/unionkit/unionkit/internal/view"
)

// lowerFile shows the tree a file of the merged lowers.
type lowerFile struct {
	planner *planner
	file    *view.File
}

const lowerFileBytes = 48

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
	file, err := l.planner.lowers.Lookup(l.file, name)
	return l.planner.asLower(file), err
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
