package whiteout

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"strings"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tarstream"
	"github.com/unionkit/unionkit/internal/view"
)

// listChanges says what the layer that write would make does to the lowers.
func (p *pipeline) listChanges(ctx context.Context, lowers *view.Finder, walk walkFunc) (ChangesResult, error) {
	list := &changeList{
		lowers: lowers, lowersKnown: len(p.opts.Lowers) > 0, budget: layer.Budget{Limits: p.limits},
		kinds: map[string]ChangeKind{}, emptied: map[string]bool{},
	}
	meter := &tarstream.Meter{Limits: p.limits}
	measured := layer.SinkFunc(func(e *layer.Entry) error {
		if err := meter.Add(e); err != nil {
			return err
		}
		return list.Add(e)
	})
	p.ownersUnused = true
	written, err := p.run(walk, measured, list)
	if err := cmp.Or(err, meter.Finish()); err != nil {
		return ChangesResult{}, err
	}
	result := ChangesResult{Size: written.Size}
	for path, kind := range list.kinds {
		if err := ctx.Err(); err != nil {
			return ChangesResult{}, err
		}
		result.Changes = append(result.Changes, Change{kind, cmp.Or(path, ".")})
	}
	return result, layer.Sort(ctx, result.Changes, func(a, b Change) int { return strings.Compare(a.Path, b.Path) })
}

// changeList is the sink of Changes.
type changeList struct {
	lowers      *view.Finder
	lowersKnown bool
	budget      layer.Budget
	kinds       map[string]ChangeKind
	// In an emptied directory, a lower name is deleted until it turns up again.
	emptied map[string]bool
}

func (c *changeList) Add(e *layer.Entry) error {
	switch {
	case e.Kind == layer.Opaque:
		return c.empty(e.Path)
	case e.Kind == layer.Whiteout:
		return c.addWhiteout(e.Path)
	case e.Disk.Unchanged:
		return nil
	}
	if err := c.addExisting(e.Path); err != nil {
		return err
	}
	parent, _ := layer.Split(e.Path)
	if e.Type == layer.TypeDir && c.emptied[parent] {
		return c.empty(e.Path)
	}
	return nil
}

func (c *changeList) addWhiteout(path string) error {
	lower, err := c.lowers.Find(path)
	switch {
	case errors.Is(err, fs.ErrPermission): // it may well hide something
	case err != nil:
		return err
	case lower == nil && c.lowersKnown:
		return nil
	}
	return c.record(path, Deleted)
}

func (c *changeList) addExisting(path string) error {
	lower, err := c.lowers.Find(path)
	switch {
	case err != nil:
		return err
	case lower == nil && path != "":
		return c.record(path, Added)
	}
	return c.record(path, Modified)
}

func (c *changeList) empty(dir string) error {
	c.emptied[dir] = true
	lower, err := c.lowers.Find(dir)
	if err != nil {
		return err
	}
	return c.lowers.View.Each(lower, func(name string, _ *view.File) error { return c.record(layer.Join(dir, name), Deleted) })
}

// record notes a change, and that its parents have changed too.
func (c *changeList) record(path string, kind ChangeKind) error {
	const overhead = 160 // a place in the map, and one in the result
	_, known := c.kinds[path]
	c.kinds[path] = kind
	if known {
		return nil
	}
	if err := c.budget.AddBytes(overhead + len(path)); err != nil {
		return err
	}
	parent, _ := layer.Split(path)
	_, known = c.kinds[parent]
	if known || parent == "" {
		return nil
	}
	return c.addExisting(parent)
}
