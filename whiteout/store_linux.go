package whiteout

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/pack"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/unpack"
	"github.com/unionkit/unionkit/internal/view"
)

func merge(ctx context.Context, dir string, layers []string, opts ConvertOptions) error {
	if err := opts.check(layers); err != nil {
		return err
	}
	if err := checkOutside(dir, layers); err != nil {
		return err
	}
	sources, err := opts.open(ctx, layers)
	if err != nil {
		return err
	}
	defer sources.Close()
	sinkOpts, err := opts.forSink(ctx, dir, layers, sources)
	if err != nil {
		return err
	}
	_, err = unpack.Build(ctx, dir, sinkOpts, func(sink *unpack.Sink) error {
		return pack.Share(ctx, sources, sinkOpts.Format, opts.Base, sink)
	})
	return err
}

func (opts *ConvertOptions) check(layers []string) error {
	if len(layers) == 0 {
		return fmt.Errorf("%w: there are no layers", fs.ErrInvalid)
	}
	for _, format := range []Format{opts.From, opts.To} {
		if err := format.checkLayered(); format != 0 && err != nil {
			return err
		}
	}
	return checkBelow(opts.Lowers, opts.Base)
}

// open reads the layers over the lowers, unless those have another format.
func (opts *ConvertOptions) open(ctx context.Context, layers []string) (*view.View, error) {
	limits, err := layer.WithDefaults(opts.Limits)
	if err != nil {
		return nil, err
	}
	top, err := record.ReadPath(layers[0])
	if err != nil {
		return nil, err
	}
	recorded, _ := ParseFormat(string(top.Format)) // zero without a record
	from := cmp.Or(opts.From, recorded)
	if from == 0 {
		return nil, fmt.Errorf("%w: %s has no record of its format; set From", fs.ErrInvalid, layers[0])
	}
	viewOpts := view.Options{Format: opts.From.onDisk(), FUSE: opts.FUSE, Layers: layers, Budget: &layer.Budget{Limits: limits}}
	if opts.To == 0 && len(opts.Lowers) > 0 {
		below, err := record.ReadPath(opts.Lowers[0])
		if err != nil {
			return nil, err
		}
		opts.To, _ = ParseFormat(string(below.Format))
	}
	opts.From, opts.To = from, cmp.Or(opts.To, from)
	if opts.To == opts.From || opts.FUSE || top.Own&record.FUSE != 0 { // fuse-overlayfs reads any mixture
		viewOpts.Lowers = opts.Lowers
	}
	return view.Open(ctx, viewOpts)
}

// forSink has the new directory take over what its sources' records say.
func (opts *ConvertOptions) forSink(ctx context.Context, dir string, layers []string, sources *view.View) (unpack.Options, error) {
	top, lowest := sources.Record(0), sources.Record(len(layers)-1)
	if opts.Base && lowest.OnLowers {
		return unpack.Options{}, fmt.Errorf("%w: %s lies on other layers, so Base would drop its deletions", fs.ErrInvalid, layers[len(layers)-1])
	}
	a, err := newApplication(ctx, dir, ApplyOptions{
		Format: opts.To, Lowers: opts.Lowers, Base: opts.Base, GuessParents: true, ApplyRoot: true, Strict: true,
		UIDMap: top.UIDMap, GIDMap: top.GIDMap, IDMappedLowers: top.IDMappedLowers,
		NoSync: opts.NoSync, SharedStore: opts.SharedStore, Limits: opts.Limits,
	})
	if err != nil {
		return unpack.Options{}, err
	}
	sinkOpts := a.sinkOpts
	sinkOpts.Budget, sinkOpts.IDs = sources.Budget(), layer.IDMapping{} // the entries have the host's ids already
	own := &sinkOpts.Record
	own.OnLowers = own.OnLowers || lowest.OnLowers
	own.Below |= lowest.Below
	for index, path := range layers {
		source := sources.Record(index)
		if source.PromotedTo != 0 {
			return unpack.Options{}, fmt.Errorf("%s: %w", path, record.ErrPromoted)
		}
		if own.Begun.IsZero() || !source.Begun.IsZero() && source.Begun.Before(own.Begun) {
			own.Begun = source.Begun
		}
		if !source.Exists() {
			source.Format = record.Format(opts.From.String())
			if opts.FUSE {
				source.Own = record.FUSE
			}
		}
		sinkOpts.Sources = append(sinkOpts.Sources, unpack.Source{Path: path, Record: source})
	}
	return sinkOpts, nil
}

// checkOutside keeps the walk from meeting its own output.
func checkOutside(dir string, layers []string) error {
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
	var parents []fs.FileInfo
	for ; path != "/"; path = filepath.Dir(path) {
		if info, err := os.Stat(path); err == nil {
			parents = append(parents, info)
		}
	}
	for _, source := range layers {
		info, err := os.Stat(source)
		if err != nil {
			return err
		}
		if slices.ContainsFunc(parents, func(parent fs.FileInfo) bool { return os.SameFile(parent, info) }) {
			return fmt.Errorf("%w: the new directory lies in %s", fs.ErrInvalid, source)
		}
	}
	return nil
}

func removeLayer(ctx context.Context, dir string) error { return unpack.Remove(ctx, dir) }

func sweep(ctx context.Context, parent string) error { return unpack.Sweep(ctx, parent) }

func usage(ctx context.Context, dir string) (UsageResult, error) {
	if err := ctx.Err(); err != nil {
		return UsageResult{}, err
	}
	fd, err := dirfd.Open(unix.AT_FDCWD, dir, unix.O_PATH, 0)
	if err != nil {
		return UsageResult{}, err
	}
	defer unix.Close(fd)
	bytes, inodes, err := dirfd.Usage(ctx, fd)
	return UsageResult{Bytes: bytes, Inodes: inodes}, view.WithRemedy(err)
}
