package whiteout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"

	"github.com/unionkit/unionkit/internal/compress"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/pack"
	"github.com/unionkit/unionkit/internal/promote"
	"github.com/unionkit/unionkit/internal/view"
)

// viewOptions checks what every reader is given.
func (opts *DiffOptions) viewOptions(layers []string, flatten bool) (view.Options, error) {
	if len(layers) == 0 {
		return view.Options{}, fmt.Errorf("%w: no layers were given", fs.ErrInvalid)
	}
	if opts.Format != 0 {
		if err := opts.Format.check(); err != nil {
			return view.Options{}, err
		}
	}
	if opts.Format == Flat && (len(layers) > 1 || len(opts.DataLowers) > 0 || len(opts.Lowers) > 1 || flatten && len(opts.Lowers) > 0) {
		return view.Options{}, fmt.Errorf("%w: a Flat directory is a whole tree; give one, and to compare it, one in Lowers", fs.ErrInvalid)
	}
	limits, err := layer.WithDefaults(opts.Limits)
	return view.Options{
		Format: opts.Format.onDisk(), FUSE: opts.FUSE, Layers: layers, Lowers: opts.Lowers, DataLayers: opts.DataLowers,
		UIDMap: opts.UIDMap, GIDMap: opts.GIDMap, IDMappedLowers: opts.IDMappedLowers, Budget: &layer.Budget{Limits: limits},
	}, err
}

func (opts *DiffOptions) packOptions(flatten bool) pack.Options {
	return pack.Options{Flatten: flatten, SkipUnchanged: opts.SkipUnchanged, MaxModTime: opts.MaxModTime, Filter: opts.Filter}
}

var compressions = map[Compression]compress.Format{Uncompressed: compress.None, Gzip: compress.Gzip, Zstd: compress.Zstd}

// writeLayer writes what the layers change, or with flatten all that the stack shows.
func writeLayer(ctx context.Context, w io.Writer, layers []string, opts DiffOptions, flatten bool) (DiffResult, error) {
	compression, known := compressions[opts.Compression]
	if !known {
		return DiffResult{}, fmt.Errorf("%w: unknown compression %d", fs.ErrInvalid, opts.Compression)
	}
	viewOptions, err := opts.viewOptions(layers, flatten)
	if err != nil {
		return DiffResult{}, err
	}
	stack, err := view.Open(ctx, viewOptions)
	if err != nil {
		return DiffResult{}, err
	}
	defer stack.Close()
	written, err := pack.Write(ctx, w, stack, opts.packOptions(flatten), pack.Encoding{
		Compression: compress.Options{Format: compression, Level: opts.CompressionLevel, Workers: opts.Workers},
		Digest:      opts.Digest, BlobDigest: opts.BlobDigest,
	})
	return DiffResult(written), err
}

func openStack(layers []string, opts StackOptions) (openedStack, error) {
	same := DiffOptions{Format: opts.Format, FUSE: opts.FUSE, DataLowers: opts.DataLowers, Limits: opts.Limits}
	viewOptions, err := same.viewOptions(layers, true)
	if err != nil {
		return nil, err
	}
	return view.NewFS(viewOptions)
}

// listChanges says what the layer that writeLayer would make does to the lowers.
func listChanges(ctx context.Context, layers []string, opts DiffOptions) (ChangesResult, error) {
	viewOptions, err := opts.viewOptions(layers, false)
	if err != nil {
		return ChangesResult{}, err
	}
	viewOptions.Live = true
	stack, err := view.Open(ctx, viewOptions)
	if err != nil {
		return ChangesResult{}, err
	}
	defer stack.Close()
	list := &changeList{
		stack: stack, lowers: view.NewFinder(stack, len(layers)), kinds: map[string]ChangeKind{}, emptied: map[string]bool{},
	}
	size, err := pack.List(ctx, stack, opts.packOptions(false), list)
	if err != nil {
		return ChangesResult{}, err
	}
	changes, err := sortedChanges(ctx, list.kinds)
	return ChangesResult{Changes: changes, Size: size}, err
}

func promoteLayers(ctx context.Context, tree string, layers []string, opts PromoteOptions) (result ChangesResult, _ error) {
	limits, err := layer.WithDefaults(opts.Limits)
	if err != nil {
		return ChangesResult{}, err
	}
	changes, failure := promote.Run(ctx, tree, layers, promote.Options{Overwrite: opts.Overwrite, Budget: &layer.Budget{Limits: limits}})
	if failure != nil && !errors.Is(failure, ErrConflict) {
		return ChangesResult{}, failure
	}
	kinds := map[string]ChangeKind{}
	for _, c := range changes {
		switch {
		case !c.Remains:
			kinds[c.Path] = Deleted
		case c.Existed:
			kinds[c.Path] = Modified
		default:
			kinds[c.Path] = Added
		}
		result.Size += c.Size
		for dir, _ := layer.Split(c.Path); dir != "" && failure == nil; dir, _ = layer.Split(dir) {
			if _, listed := kinds[dir]; listed {
				break
			}
			kinds[dir] = Modified
		}
	}
	result.Changes, err = sortedChanges(context.WithoutCancel(ctx), kinds)
	return result, cmp.Or(failure, err)
}

func sortedChanges(ctx context.Context, kinds map[string]ChangeKind) (changes []Change, _ error) {
	for path, kind := range kinds {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		changes = append(changes, Change{kind, cmp.Or(path, ".")})
	}
	return changes, layer.Sort(ctx, changes, func(a, b Change) int { return strings.Compare(a.Path, b.Path) })
}

// changeList is the sink of listChanges.
type changeList struct {
	stack  *view.View
	lowers *view.Finder
	kinds  map[string]ChangeKind
	// In an emptied directory, a lower name is deleted until it turns up again.
	emptied map[string]bool
}

var errUnknownBefore = fmt.Errorf("%w: the lowest layer given lies on others, without which it is not known what was here before; set Lowers",
	ErrNeedsLowers)

func (c *changeList) Add(e *layer.Entry) error {
	switch {
	case e.Kind == layer.Opaque:
		return c.empty(e.Path)
	case e.Kind == layer.Whiteout:
		return c.record(e.Path, Deleted)
	case e.Disk.Unchanged:
		return nil
	}
	if err := c.addExisting(e.Path); err != nil {
		return err
	}
	parent, _ := layer.Split(e.Path)
	if e.Type == layer.TypeDir && e.Path != "" && c.emptied[parent] {
		return c.empty(e.Path)
	}
	return nil
}

func (c *changeList) addExisting(path string) error {
	lower, err := c.lowers.Find(path)
	switch {
	case err != nil:
		return err
	case lower != nil || path == "":
		return c.record(path, Modified)
	case c.stack.LacksLowers():
		return errUnknownBefore
	}
	return c.record(path, Added)
}

func (c *changeList) empty(dir string) error {
	if c.stack.LacksLowers() {
		return errUnknownBefore
	}
	c.emptied[dir] = true
	lower, err := c.lowers.Find(dir)
	if err != nil {
		return err
	}
	return c.stack.Each(lower, func(name string, _ *view.File) error { return c.record(layer.Join(dir, name), Deleted) })
}

// record notes a change, and that its parents have changed too.
func (c *changeList) record(path string, kind ChangeKind) error {
	_, known := c.kinds[path]
	c.kinds[path] = kind
	if known {
		return nil
	}
	if err := c.stack.Budget().Remember(path); err != nil {
		return err
	}
	parent, _ := layer.Split(path)
	_, known = c.kinds[parent]
	if known || parent == "" {
		return nil
	}
	return c.addExisting(parent)
}
