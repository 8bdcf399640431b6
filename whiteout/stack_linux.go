package whiteout

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"io/fs"
	"slices"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/pack"
	"github.com/unionkit/unionkit/internal/upper"
	"github.com/unionkit/unionkit/internal/view"
)

func openStack(layers []string, opts StackOptions) (openedStack, error) {
	limits, err := layer.WithDefaults(opts.Limits)
	if err := cmp.Or(checkStack(opts.Format, layers, opts.DataLowers), err); err != nil {
		return nil, err
	}
	return view.NewFS(view.Options{
		Format: opts.Format.onDisk(), FUSE: opts.FUSE, Layers: layers, DataLayers: opts.DataLowers, Limits: limits, Guarded: true,
	})
}

func checkStack(f Format, layers, beneath []string) error {
	switch {
	case len(layers) == 0:
		return fmt.Errorf("%w: no layers were given", fs.ErrInvalid)
	case f == Flat && len(layers)+len(beneath) > 1:
		return fmt.Errorf("%w: a Flat directory is a whole tree; give one, with nothing beneath it", fs.ErrInvalid)
	}
	return f.check()
}

func export(ctx context.Context, w io.Writer, layers []string, opts DiffOptions) (DiffResult, error) {
	p, stack, err := openLayers(ctx, layers, &opts)
	if err != nil {
		return DiffResult{}, err
	}
	defer stack.View.Close()
	return p.write(ctx, w, func(sink layer.Sink) error { return stack.Flatten(ctx, p.skipUnchangedRoot(sink, nil)) })
}

func squash(ctx context.Context, w io.Writer, layers []string, opts DiffOptions) (DiffResult, error) {
	if err := opts.Format.checkLayered(); err != nil {
		return DiffResult{}, err
	}
	if opts.SkipUnchanged && len(opts.Lowers) == 0 { // which makes it a base layer
		return export(ctx, w, layers, opts)
	}
	p, stack, err := openLayers(ctx, layers, &opts)
	if err != nil {
		return DiffResult{}, err
	}
	defer stack.View.Close()
	walk := func(sink layer.Sink) error { return stack.Squash(ctx, len(layers), sink) }
	return p.write(ctx, w, p.overLowers(ctx, view.NewFinder(stack.View, len(layers)), walk))
}

// openLayers opens layers over opts.Lowers. The caller must close the View.
func openLayers(ctx context.Context, layers []string, opts *DiffOptions) (*pipeline, *pack.Stack, error) {
	if err := checkStack(opts.Format, layers, slices.Concat(opts.Lowers, opts.DataLowers)); err != nil {
		return nil, nil, err
	}
	p, stack, err := openSource(ctx, layers, opts)
	if err != nil || opts.Format == Flat {
		return p, stack, err
	}
	// The topmost layer may be a container's upper directory.
	beneath := p.upperOptions()
	beneath.Lowers = slices.Concat(layers[1:], opts.Lowers)
	if err := upper.Check(ctx, layers[0], beneath); err != nil {
		stack.View.Close()
		return nil, nil, err
	}
	return p, stack, nil
}

func openSource(ctx context.Context, layers []string, opts *DiffOptions) (*pipeline, *pack.Stack, error) {
	p, err := newPipeline(opts)
	if err != nil {
		return nil, nil, err
	}
	p.ownLayers = len(layers)
	stack, err := view.New(ctx, view.Options{
		Format: opts.Format.onDisk(), FUSE: opts.FUSE, Layers: slices.Concat(layers, opts.Lowers), DataLayers: opts.DataLowers,
		Limits: p.limits, Guarded: true,
	})
	if err != nil {
		return nil, nil, err
	}
	return p, &pack.Stack{View: stack, Limits: p.limits}, nil
}
