package whiteout

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/recipe"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/unpack"
)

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
