package whiteout

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"io/fs"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/pack"
	"github.com/unionkit/unionkit/internal/upper"
	"github.com/unionkit/unionkit/internal/view"
)

func diff(ctx context.Context, w io.Writer, dir string, opts DiffOptions) (DiffResult, error) {
	source, err := openDiffSource(ctx, dir, &opts, false)
	if err != nil {
		return DiffResult{}, err
	}
	defer source.close()
	return source.write(ctx, w, source.overLowers(ctx, source.lowers, source.walk))
}

func changes(ctx context.Context, dir string, opts DiffOptions) (ChangesResult, error) {
	source, err := openDiffSource(ctx, dir, &opts, true)
	if err != nil {
		return ChangesResult{}, err
	}
	defer source.close()
	return source.listChanges(ctx, source.lowers, source.overLowers(ctx, source.lowers, source.walk))
}

// diffSource gives what a directory changes in its lowers.
type diffSource struct {
	*pipeline
	walk   walkFunc
	lowers *view.Finder
	close  func()
}

// openDiffSource opens an upper directory, or a Flat one. With namesOnly the sink reads
// no contents, so a running container may go on writing.
func openDiffSource(ctx context.Context, dir string, opts *DiffOptions, namesOnly bool) (*diffSource, error) {
	if opts.Format == Flat {
		return openTrees(ctx, dir, opts, namesOnly)
	}
	p, err := newPipeline(opts)
	if err := cmp.Or(opts.Format.check(), err); err != nil {
		return nil, err
	}
	upperOptions := p.upperOptions()
	upperOptions.AllowWrites = namesOnly
	source, err := upper.Open(ctx, dir, upperOptions)
	if err != nil {
		return nil, err
	}
	return &diffSource{pipeline: p, walk: source.Walk, lowers: source.Lowers(), close: source.Close}, nil
}

// openTrees opens a Flat directory and the older one, if any, to compare it with.
func openTrees(ctx context.Context, dir string, opts *DiffOptions, namesOnly bool) (*diffSource, error) {
	if len(opts.Lowers) > 1 || len(opts.DataLowers) > 0 {
		return nil, fmt.Errorf("%w: a Flat directory is compared with one whole tree; give at most one in Lowers, and no DataLowers", fs.ErrInvalid)
	}
	opts.SkipUnchanged = false // the comparison leaves nothing for it to do
	p, stack, err := openSource(ctx, []string{dir}, opts)
	if err != nil {
		return nil, err
	}
	stack.NamesOnly = namesOnly
	walk := func(sink layer.Sink) error { return stack.Compare(ctx, p.idsToLowers(), sink) }
	return &diffSource{pipeline: p, walk: walk, lowers: view.NewFinder(stack.View, 1), close: stack.View.Close}, nil
}

func (p *pipeline) upperOptions() upper.Options {
	opts := p.opts
	return upper.Options{Format: opts.Format.onDisk(), FUSE: opts.FUSE, Lowers: opts.Lowers, DataLowers: opts.DataLowers, Limits: p.limits}
}

// overLowers adds to a source the stages that compare it with its lowers.
func (p *pipeline) overLowers(ctx context.Context, lowers *view.Finder, walk walkFunc) walkFunc {
	return func(sink layer.Sink) error {
		root, err := lowers.Find("")
		if err != nil {
			return err
		}
		var lowerRoot *layer.Attrs
		if root != nil {
			lowerRoot = &root.Attrs
		}
		if p.opts.SkipUnchanged {
			sink = pack.SkipUnchanged(ctx, sink, lowers, p.idsToLowers(), p.ownLayers)
		}
		return walk(p.skipUnchangedRoot(sink, lowerRoot))
	}
}
