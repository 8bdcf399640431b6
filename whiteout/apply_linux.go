package whiteout

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"strings"
	"time"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/recipe"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/tarstream"
	"github.com/unionkit/unionkit/internal/unpack"
)

// application is one call of Apply or Verify: a tar source, the filter and a sink.
type application struct {
	ctx       context.Context
	opts      ApplyOptions
	sinkOpts  unpack.Options
	irregular layer.Irregularities
	digest    hash.Hash // nil unless needed
	result    ApplyResult
}

func newApplication(ctx context.Context, dir string, opts ApplyOptions) (*application, error) {
	if err := opts.check(); err != nil {
		return nil, err
	}
	limits, err := layer.WithDefaults(opts.Limits)
	if err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	var own record.Record
	if opts.Format == Flat {
		opts.Lowers, opts.Base = []string{dir}, false
	} else if own, err = opts.complete(dir); err != nil {
		return nil, err
	}
	ids, err := newIDMap(opts.UIDMap, opts.GIDMap, toHost)
	if err != nil {
		return nil, err
	}
	a := &application{ctx: ctx, opts: opts, irregular: layer.Irregularities{Strict: opts.Strict}}
	a.sinkOpts = unpack.Options{
		Format: opts.Format.onDisk(), Lowers: opts.Lowers, FUSE: opts.FUSE, Base: opts.Base, GuessParents: opts.GuessParents, ApplyRoot: opts.ApplyRoot,
		IDs: ids, IDMappedLowers: opts.IDMappedLowers, AllowLoss: opts.AllowLoss, SharedStore: opts.SharedStore,
		NoSync: opts.NoSync, Workers: opts.Workers, Record: own,
		Budget: &layer.Budget{Limits: limits}, Irregular: &a.irregular,
	}
	if opts.wantsDigest() || opts.Recipe != nil {
		a.digest = sha256.New()
	}
	return a, nil
}

func (opts *ApplyOptions) wantsDigest() bool { return opts.Digest || opts.WantDigest != "" }

var errFlatRecipe = fmt.Errorf("%w: a Flat directory has no recipe, since later layers change it", fs.ErrInvalid)

func (opts *ApplyOptions) check() error {
	switch {
	case opts.Format == Flat && opts.Recipe != nil:
		return errFlatRecipe
	case opts.Workers < 0:
		return fmt.Errorf("%w: Workers is negative", fs.ErrInvalid)
	case opts.Format != Flat && opts.Base && len(opts.Lowers) > 0:
		return fmt.Errorf("%w: a base layer cannot have Lowers", fs.ErrInvalid)
	}
	return checkDigest(opts.WantDigest)
}

// complete fills in what the topmost lower's record knows, and returns the record for dir.
func (opts *ApplyOptions) complete(dir string) (record.Record, error) {
	var below record.Record
	if len(opts.Lowers) > 0 {
		var err error
		below, err = record.ReadPath(opts.Lowers[0])
		if err != nil {
			return record.Record{}, err
		}
		if err := opts.agreeWith(below); err != nil {
			return record.Record{}, fmt.Errorf("%w: the lower %s %w", fs.ErrInvalid, opts.Lowers[0], err)
		}
	}
	if opts.Format == 0 {
		own, _ := record.ReadPath(dir) // NewUpper may have made it
		opts.Format, _ = ParseFormat(string(own.Format))
	}
	if err := opts.Format.check(); err != nil {
		return record.Record{}, err
	}
	return record.Record{
		Format: record.Format(opts.Format.String()), OnLowers: len(opts.Lowers) > 0, Base: opts.Base, Below: below.Traits(),
		UIDMap: opts.UIDMap, GIDMap: opts.GIDMap, IDMappedLowers: opts.IDMappedLowers || below.IDMappedLowers,
	}, nil
}

// agreeWith takes the options that are zero from a lower's record. Its error says what
// that lower is.
func (opts *ApplyOptions) agreeWith(below record.Record) error {
	if !below.Exists() {
		return nil
	}
	recorded, err := ParseFormat(string(below.Format))
	if err != nil {
		return err
	}
	opts.Format = cmp.Or(opts.Format, recorded)
	if opts.Format != recorded && !opts.FUSE && below.Own&record.FUSE == 0 { // fuse-overlayfs mixes the formats
		return fmt.Errorf("has the format %v, not %v", recorded, opts.Format)
	}
	isShifted := len(below.UIDMap)+len(below.GIDMap) > 0
	shifts := len(opts.UIDMap)+len(opts.GIDMap) > 0
	switch {
	case !isShifted:
		opts.IDMappedLowers = shifts
	case !shifts:
		opts.UIDMap, opts.GIDMap, opts.IDMappedLowers = below.UIDMap, below.GIDMap, false
	case opts.IDMappedLowers || !record.SameIDMap(opts.UIDMap, below.UIDMap) || !record.SameIDMap(opts.GIDMap, below.GIDMap):
		return fmt.Errorf("holds host ids, by the maps %v and %v", below.UIDMap, below.GIDMap)
	}
	return nil
}

func apply(ctx context.Context, dir string, input io.Reader, opts ApplyOptions) (ApplyResult, error) {
	a, err := newApplication(ctx, dir, opts)
	if err != nil {
		return ApplyResult{}, err
	}
	built, err := unpack.Build(ctx, dir, a.sinkOpts, func(sink *unpack.Sink) error { return a.fill(sink, input) })
	a.result.Size, a.result.Losses, a.result.GuessedParents = built.Size, built.Losses, built.GuessedParents
	a.result.Irregularities, a.result.IrregularCount = a.irregular.List, a.irregular.Count
	return a.result, err
}

func (a *application) fill(sink *unpack.Sink, input io.Reader) error {
	if a.opts.Recipe == nil {
		return a.readTar(sink, input, nil)
	}
	recorder, err := sink.StartRecipe()
	if err != nil {
		return err
	}
	if err := a.readTar(sink, input, recorder); err != nil {
		return err
	}
	if err := sink.FinishRecipe(a.opts.Recipe, a.result.TarSize, a.digest.Sum(nil)); err != nil {
		return fmt.Errorf("writing the recipe: %w", err)
	}
	return nil
}

// readTar adds every entry to sink, and checks the digest. Unless recorder is nil, it
// gets the bytes of the tar.
func (a *application) readTar(sink layer.Sink, input io.Reader, recorder io.Writer) error {
	decoder := tarstream.Decoder{Limits: a.sinkOpts.Budget.Limits, Irregular: &a.irregular}
	source := tarstream.Open(a.ctx, input, decoder, tarstream.SourceOptions{
		Digest: a.digest, Record: recorder, Progress: a.reportProgress,
	})
	defer source.Close()
	if err := source.Walk(tarstream.FilterTar(sink, a.opts.Filter, decoder, a.sinkOpts.Budget)); err != nil {
		return err
	}
	a.result.Entries, a.result.TarSize = source.Entries(), source.TarSize()
	a.reportProgress(a.result.Entries, a.result.TarSize)
	if a.opts.wantsDigest() {
		a.result.Digest = formatDigest(a.digest.Sum(nil))
	}
	if a.opts.WantDigest != "" && a.result.Digest != a.opts.WantDigest {
		return layer.Damaged(fmt.Sprintf("its digest is %s, not %s", a.result.Digest, a.opts.WantDigest))
	}
	return nil
}

// newUpper builds a layer without entries, whose root is thus an implied directory.
func newUpper(ctx context.Context, dir string, opts ApplyOptions) error {
	if opts.Format == Flat {
		return opts.Format.checkLayered()
	}
	opts.ApplyRoot = true
	a, err := newApplication(ctx, dir, opts)
	if err != nil {
		return err
	}
	a.sinkOpts.Record.Begun = beginning(opts.Lowers)
	_, err = unpack.Build(ctx, dir, a.sinkOpts, func(*unpack.Sink) error { return nil })
	return err
}

// beginning takes a few milliseconds over a host's directory, so that Promote can tell
// exactly which of its files are older than the upper.
func beginning(lowers []string) time.Time {
	if len(lowers) > 0 {
		lowest, _ := record.ReadPath(lowers[len(lowers)-1])
		if !lowest.Exists() {
			return record.NextTick()
		}
	}
	return record.Now()
}

func (a *application) reportProgress(entries, tarSize int64) {
	if a.opts.Progress != nil {
		a.opts.Progress(Progress{Entries: entries, TarSize: tarSize})
	}
}

func formatDigest(sum []byte) string { return fmt.Sprintf("sha256:%x", sum) }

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

func verify(ctx context.Context, dir string, r io.Reader, opts ApplyOptions) ([]Damage, error) {
	if opts.Format == Flat {
		return nil, errFlatRecipe
	}
	own, err := record.ReadPath(dir)
	if err != nil {
		return nil, err
	}
	if err := opts.recall(own); err != nil {
		return nil, err
	}
	wantDigest := opts.WantDigest
	if err := checkDigest(wantDigest); err != nil {
		return nil, err
	}
	opts.Recipe, opts.Digest, opts.WantDigest, opts.GuessParents = nil, false, "", true
	a, err := newApplication(ctx, dir, opts)
	if err != nil {
		return nil, err
	}
	return unpack.Verify(ctx, dir, a.sinkOpts, func(sink layer.Sink) (map[string]string, error) {
		digest, wrongData, err := a.readRecipe(sink, dir, r)
		if err == nil && wantDigest != "" && formatDigest(digest) != wantDigest {
			err = layer.Damaged(fmt.Sprintf("the recipe is that of %s, not of %s", formatDigest(digest), wantDigest))
		}
		return wrongData, err
	})
}

// recall sets the options to what a directory's own record says that they were.
func (opts *ApplyOptions) recall(own record.Record) error {
	if !own.Exists() {
		return nil
	}
	format, err := ParseFormat(string(own.Format))
	if err != nil {
		return err
	}
	hasMaps := len(opts.UIDMap)+len(opts.GIDMap) > 0
	switch {
	case opts.Format != 0 && opts.Format != format:
		return fmt.Errorf("%w: it has the format %v, not %v", fs.ErrInvalid, format, opts.Format)
	case hasMaps && (!record.SameIDMap(opts.UIDMap, own.UIDMap) || !record.SameIDMap(opts.GIDMap, own.GIDMap)):
		return fmt.Errorf("%w: it was applied with the id maps %v and %v", fs.ErrInvalid, own.UIDMap, own.GIDMap)
	case own.OnLowers && len(opts.Lowers) == 0:
		return fmt.Errorf("%w: it was applied over Lowers", ErrNeedsLowers)
	case !own.OnLowers: // it may have been given some since
		opts.Lowers = nil
	}
	opts.Format, opts.Base, opts.UIDMap, opts.GIDMap, opts.IDMappedLowers = format, own.Base, own.UIDMap, own.GIDMap, own.IDMappedLowers
	return nil
}

// readRecipe is readTar for the tar that a recipe and its directory make up.
func (a *application) readRecipe(sink layer.Sink, dir string, r io.Reader) (digest []byte, wrongData map[string]string, _ error) {
	tar, pipe := io.Pipe()
	checked := make(chan error)
	go func() {
		err := dirfd.PanicAsError(func() (err error) {
			digest, wrongData, err = recipe.Check(a.ctx, pipe, dir, r, a.sinkOpts.Budget)
			return err
		})
		pipe.CloseWithError(err)
		checked <- err
	}()
	var checkErr error
	err := func() error {
		defer func() { // also when a caller's callback panics
			tar.Close()
			checkErr = <-checked
		}()
		return a.readTar(sink, tar, nil)
	}()
	if checkErr != nil && !errors.Is(checkErr, io.ErrClosedPipe) {
		err = checkErr // which does not name the entry that the other goroutine had reached
	}
	return digest, wrongData, err
}
