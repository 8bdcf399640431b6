package view

import "strings"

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
