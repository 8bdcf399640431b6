package pack

import (
	"cmp"
	"context"
	"errors"
	"math"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/view"
)

// mapEntrySize is the memory that remembering an inode or a path takes, text aside.
const mapEntrySize = 128

// Stack is what the sources read.
type Stack struct {
	// View has at least one layer. It should be guarded.
	View   *view.View
	Limits *layer.Limits
	// NamesOnly is for a sink that reads no contents. Files are then sent without a
	// descriptor, and may be written to meanwhile.
	NamesOnly bool
}

// output sends files to a sink.
type output struct {
	Stack
	ctx  context.Context
	sink layer.Sink
}

// add sends a file. If it is a directory and the sink wants its contents, add calls
// addContents. With unchanged, the file is sent only for the sake of other entries.
func (o *output) add(path string, file *view.File, unchanged bool, addContents func() error) error {
	if err := o.checkPath(path); err != nil {
		return err
	}
	entry := file.EntryAt(path)
	entry.Disk.Unchanged = unchanged
	if file.Type == layer.TypeFile && !o.NamesOnly {
		return o.View.ReadData(file, func(fd int) error {
			entry.Disk.FD = fd
			return layer.EntryError(path, o.sink.Add(entry))
		})
	}
	err := o.sink.Add(entry)
	if errors.Is(err, layer.ErrSkipDir) {
		return nil
	}
	if err != nil || !file.IsDir() {
		return layer.EntryError(path, err)
	}
	if err := addContents(); err != nil || o.NamesOnly {
		return err
	}
	// A file that was renamed meanwhile may have been missed.
	return o.View.CheckUnmodified(file)
}

// addDeletion sends a whiteout or an opaque marker.
func (o *output) addDeletion(kind layer.Kind, path string) error {
	if err := o.checkPath(path); err != nil {
		return err
	}
	return layer.EntryError(path, o.sink.Add(&layer.Entry{Kind: kind, Path: path}))
}

func (o *output) checkPath(path string) error {
	_, name := layer.Split(path)
	return layer.EntryError(path, cmp.Or(layer.CheckUnreserved(name), layer.CheckPath(path, o.Limits)))
}

// Flatten sends all that the stack shows.
func (s Stack) Flatten(ctx context.Context, sink layer.Sink) error {
	root, err := s.View.Root(0)
	if err != nil {
		return err
	}
	out := &output{s, ctx, sink}
	if err := out.addTree("", root); err != nil {
		return err
	}
	return s.View.CheckLayers(0)
}

func (o *output) addTree(path string, file *view.File) error {
	return o.add(path, file, false, func() error {
		return o.View.List(file, math.MaxInt, func(names []view.Name) error {
			for _, name := range names {
				err := o.View.Visit(file, name, func(child *view.File) error { return o.addTree(layer.Join(path, name.Name), child) })
				if err != nil {
					return err
				}
			}
			return nil
		})
	})
}
