package whiteout_test

import (
	"archive/tar"
	"bytes"
	"context"
	"os"
	"sync"
	"testing"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

// movingAway returns a filter that renames dir when it is first called, as Remove
// begins by doing. With replace, an empty directory takes its place.
func movingAway(t *testing.T, dir string, replace bool) whiteout.Filter {
	move := sync.OnceFunc(func() {
		assert.Check(t, os.Rename(dir, dir+"-moved"))
		if replace {
			assert.Check(t, os.Mkdir(dir, 0o755))
		}
	})
	return func(*tar.Header) (bool, error) {
		move()
		return true, nil
	}
}

// Without its lower, each whiteout here would seem to hide nothing.
func TestApplyNoticesThatALowerHasGone(t *testing.T) {
	eachFormat(t, allFormats, func(t *testing.T, first *stack) {
		for _, replace := range []bool{false, true} {
			s := first.sibling(first.format)
			s.push("secret")
			s.opts.Filter = movingAway(t, s.lowers[0], replace)
			_, err := s.apply(tarOf(t, ".wh.secret"))
			assert.ErrorIs(t, err, whiteout.ErrChanged)
		}
	})
}

func TestAMissingLowerIsAnErrorOnceItIsNeeded(t *testing.T) {
	eachFormat(t, layeredFormats, func(t *testing.T, s *stack) {
		s.push("top")
		missing := t.TempDir() + "/missing"
		apply := func(entries string, lowers ...string) error {
			opts := whiteout.ApplyOptions{Format: s.format, Lowers: lowers}
			_, err := whiteout.Apply(t.Context(), t.TempDir(), bytes.NewReader(tarOf(t, entries)), opts)
			return err
		}
		assert.NilError(t, apply("new", s.lowers[0], missing))
		assert.ErrorIs(t, apply("new", missing, s.lowers[0]), os.ErrNotExist)
		for _, entries := range []string{".wh.deep", "implied/file", "link hard=deep", ".wh..wh..opq"} {
			err := apply(entries, s.lowers[0], missing)
			assert.ErrorIs(t, err, os.ErrNotExist, entries)
			assert.ErrorContains(t, err, missing)
		}
	})
}

// contextWithHook calls a function whenever it is asked for its error.
type contextWithHook struct {
	context.Context
	hook func()
}

func (c contextWithHook) Err() error {
	c.hook()
	return c.Context.Err()
}

func TestConvertNoticesAFileThatShrinksWhileItIsCopied(t *testing.T) {
	testenv.NeedMount(t)
	source, elsewhere := testenv.TempDir(t), testenv.TempDir(t)
	testenv.Tmpfs(t, elsewhere, "mode=755") // so that no link can be made
	// Data and then a hole, which is all that is missing once the file has been cut.
	assert.NilError(t, os.WriteFile(source+"/f", bytes.Repeat([]byte{1}, 64<<10), 0o644))
	assert.NilError(t, os.Truncate(source+"/f", 1<<20))
	copied := elsewhere + "/new"
	assert.NilError(t, os.Mkdir(copied, 0o755))
	ctx := contextWithHook{t.Context(), func() {
		if _, err := os.Stat(copied + "/f"); err == nil {
			assert.Check(t, os.Truncate(source+"/f", 64<<10))
		}
	}}
	err := whiteout.Convert(ctx, copied, source, whiteout.ConvertOptions{From: whiteout.AUFS, To: whiteout.AUFS, Base: true})
	assert.ErrorIs(t, err, whiteout.ErrChanged)
}

// The file is cut at each point in turn where the call looks at its context.
func TestChangesAllowsAFileToShrinkWhileItIsCompared(t *testing.T) {
	for _, format := range []whiteout.Format{whiteout.AUFS, whiteout.Flat} {
		older := ownStack(t, format, "f size=100")
		for cutAt, calls := 1, 1; cutAt <= calls; cutAt++ {
			newer := ownStack(t, format, "f size=100").lowers[0]
			calls = 0
			ctx := contextWithHook{t.Context(), func() {
				calls++
				if calls == cutAt {
					assert.Check(t, os.Truncate(newer+"/f", 1))
				}
			}}
			_, err := whiteout.Changes(ctx, newer, whiteout.DiffOptions{Format: format, Lowers: older.lowers, SkipUnchanged: true})
			assert.NilError(t, err, "%v, call %d", format, cutAt)
		}
	}
}
