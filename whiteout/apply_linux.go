package whiteout

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"strings"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/recipe"
	"github.com/unionkit/unionkit/internal/tarstream"
	"github.com/unionkit/unionkit/internal/unpack"
)

// application is one call of Apply: a tar source, the filter and a directory sink.
type application struct {
	ctx       context.Context
	input     io.Reader
	opts      ApplyOptions
	sinkOpts  unpack.Options
	irregular layer.Irregularities
	digest    hash.Hash // nil unless needed
	result    ApplyResult
}

func apply(ctx context.Context, dir string, input io.Reader, opts ApplyOptions) (ApplyResult, error) {
	build := unpack.Build
	if opts.Format == Flat {
		build = unpack.InPlace
		opts.Lowers, opts.Base = []string{dir}, false
	}
	ids, idErr := newIDMap(opts.UIDMap, opts.GIDMap, toHost)
	limits, limitErr := layer.WithDefaults(opts.Limits)
	if err := cmp.Or(opts.check(), idErr, limitErr, ctx.Err()); err != nil {
		return ApplyResult{}, err
	}
	a := &application{ctx: ctx, input: input, opts: opts, irregular: layer.Irregularities{Strict: opts.Strict}}
	a.sinkOpts = unpack.Options{
		Format: opts.Format.onDisk(), Lowers: opts.Lowers, Base: opts.Base, IgnoreRoot: opts.IgnoreRoot,
		IDs: ids, IDMappedLowers: opts.IDMappedLowers, AllowLoss: unpack.LossKind(opts.AllowLoss),
		Workers: opts.Workers, StartWriteback: opts.Sync,
		Budget: &layer.Budget{Limits: limits}, Irregular: &a.irregular,
	}
	if opts.wantsDigest() || opts.Recipe != nil {
		a.digest = sha256.New()
	}
	err := build(ctx, dir, opts.Sync, a.fill)
	return a.result, err
}

func (opts *ApplyOptions) wantsDigest() bool { return opts.Digest || opts.WantDigest != "" }

func (opts *ApplyOptions) check() error {
	switch {
	case opts.Format == Flat && opts.Recipe != nil:
		return fmt.Errorf("%w: a Flat directory has no recipe, since later layers change it", fs.ErrInvalid)
	case opts.Workers < 0:
		return fmt.Errorf("%w: Workers is negative", fs.ErrInvalid)
	}
	return cmp.Or(opts.Format.check(), checkBelow(opts.Lowers, opts.Base), checkDigest(opts.WantDigest))
}

// fill writes the layer into the open directory root.
func (a *application) fill(root int, existed bool) error {
	sink, err := unpack.NewSink(a.ctx, root, existed, a.sinkOpts)
	if err != nil {
		return err
	}
	defer sink.Close()
	if a.opts.Recipe != nil {
		err = a.unpackWithRecipe(sink, root)
	} else {
		err = a.unpack(sink, nil)
	}
	if err != nil {
		return err
	}
	finished, err := sink.Finish()
	if err != nil {
		return err
	}
	result := &a.result
	result.Size, result.GuessedParents, result.IrregularCount = finished.Size, finished.GuessedParents, a.irregular.Count
	for _, loss := range finished.Losses {
		result.Losses = append(result.Losses, Loss{LossKind(loss.Kind), loss.Path, loss.Xattr, loss.Err})
	}
	result.Irregularities = a.irregular.List
	return nil
}

func (a *application) unpackWithRecipe(sink *unpack.Sink, root int) error {
	recorder, err := recipe.NewRecorder(a.ctx, root, a.sinkOpts.Budget)
	if err != nil {
		return err
	}
	defer recorder.Close()
	sink.Record(recorder)
	if err := a.unpack(sink, recorder); err != nil {
		return err
	}
	if err := recorder.Finish(a.opts.Recipe, a.result.TarSize, a.digest.Sum(nil)); err != nil {
		return fmt.Errorf("writing the recipe: %w", err)
	}
	return nil
}

// unpack puts every entry on disk, and checks the digest. Unless record is nil, it
// gets the bytes of the tar.
func (a *application) unpack(sink *unpack.Sink, record io.Writer) error {
	decoder := tarstream.Decoder{Limits: a.sinkOpts.Budget.Limits, Irregular: &a.irregular}
	source := tarstream.Open(a.ctx, a.input, decoder, tarstream.SourceOptions{
		Digest: a.digest, Record: record, Progress: a.reportProgress,
	})
	defer source.Close()
	if err := source.Walk(tarstream.FilterTar(sink, a.opts.Filter, decoder, a.sinkOpts.Budget)); err != nil {
		return cmp.Or(sink.Failure(), err)
	}
	a.result.Entries, a.result.TarSize = source.Entries(), source.TarSize()
	a.reportProgress(a.result.Entries, a.result.TarSize)
	if a.opts.wantsDigest() {
		a.result.Digest = formatDigest(a.digest)
	}
	if a.opts.WantDigest != "" && a.result.Digest != a.opts.WantDigest {
		return layer.Damaged(fmt.Sprintf("its digest is %s, not %s", a.result.Digest, a.opts.WantDigest))
	}
	return sink.Flush()
}

func (a *application) reportProgress(entries, tarSize int64) {
	if a.opts.Progress != nil {
		a.opts.Progress(Progress{Entries: entries, TarSize: tarSize})
	}
}

func formatDigest(digest hash.Hash) string { return fmt.Sprintf("sha256:%x", digest.Sum(nil)) }

func checkDigest(digest string) error {
	hex, ok := strings.CutPrefix(digest, "sha256:")
	if digest == "" || ok && len(hex) == 2*sha256.Size && strings.Trim(hex, "0123456789abcdef") == "" {
		return nil
	}
	return fmt.Errorf("%w: WantDigest %q is not sha256: and 64 lowercase hex digits", fs.ErrInvalid, digest)
}

func reassemble(ctx context.Context, w io.Writer, dir string, r io.Reader) error {
	return recipe.Reassemble(ctx, w, dir, r)
}
