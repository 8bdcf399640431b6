package whiteout

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/pack"
	"github.com/unionkit/unionkit/internal/unpack"
	"github.com/unionkit/unionkit/internal/view"
)

func convert(ctx context.Context, dir, source string, opts ConvertOptions) error {
	limits, err := layer.WithDefaults(opts.Limits)
	if err := cmp.Or(opts.From.checkLayered(), opts.To.checkLayered(), checkBelow(opts.Lowers, opts.Base), checkOutside(dir, source), err); err != nil {
		return err
	}
	from, to := opts.From.onDisk(), opts.To.onDisk()
	stack, err := view.Open(ctx, view.Options{Format: from, FUSE: opts.FUSE, Layers: []string{source}, Budget: &layer.Budget{Limits: limits}})
	if err != nil {
		return err
	}
	defer stack.Close()
	a, err := newApplication(ctx, dir, ApplyOptions{
		Format: opts.To, Lowers: opts.Lowers, Base: opts.Base, GuessParents: true, ApplyRoot: true, Strict: true,
		NoSync: opts.NoSync, SharedStore: opts.SharedStore, Limits: opts.Limits,
	})
	if err != nil {
		return err
	}
	_, err = unpack.Build(ctx, dir, a.sinkOpts, func(sink *unpack.Sink) error {
		return pack.Share(ctx, stack, to, opts.Base, sink)
	})
	return err
}

// checkOutside keeps the walk from meeting its own output.
func checkOutside(dir, source string) error {
	sourceInfo, err := os.Stat(source)
	if err != nil {
		return err
	}
	path, err := filepath.Abs(dir)
	if err != nil {
		return err
	}
	if _, err := os.Stat(path); err != nil {
		path = filepath.Dir(path)
	}
	path, err = filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	for ; ; path = filepath.Dir(path) {
		info, err := os.Stat(path)
		if err == nil && os.SameFile(info, sourceInfo) {
			return fmt.Errorf("%w: the new directory lies in the source", fs.ErrInvalid)
		}
		if path == "/" {
			return nil
		}
	}
}
