package whiteout_test

import (
	"archive/tar"
	"io/fs"
	"os"
	"testing"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

// withPrefix moves what the filter keeps into x, and points hard links there.
func withPrefix(filter whiteout.Filter) whiteout.Filter {
	return func(h *tar.Header) (bool, error) {
		keep, err := filter(h)
		h.Name = "x/" + h.Name
		if h.Typeflag == tar.TypeLink {
			h.Linkname = "x/" + h.Linkname
		}
		return keep, err
	}
}

func TestFilterNeverLinksToTheLowerFileInPlaceOfATarget(t *testing.T) {
	eachFormat(t, allFormats, func(t *testing.T, first *stack) {
		for _, filter := range []whiteout.Filter{renamingTo("a", "moved"), withPrefix(dropping("a"))} {
			s := first.sibling(first.format)
			s.push("a data=lower, x/a data=lower")
			s.opts.Filter = filter
			_, err := s.apply(tarOf(t, "a data=new, b hard=a"))
			assert.ErrorIs(t, err, fs.ErrInvalid)
		}
	})
}

func TestFilterMayMoveHardLinksWithTheirTargets(t *testing.T) {
	eachFormat(t, allFormats, func(t *testing.T, s *stack) {
		s.opts.Filter = withPrefix(dropping("x/")) // the tar's own x, not the new one
		s.push("x/, x/a data=dropped, a data=new, b hard=a")
		data, err := os.ReadFile(s.lowers[0] + "/x/b")
		assert.NilError(t, err)
		assert.Equal(t, string(data), "new")
	})
}

func TestDroppedDirectoryTakesTheOtherNamesOfRenamedFiles(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	s.push("old/f data=1, old/sub/g hard=old/f, lower/deep/g hard=old/f, touched/g hard=old/f, kept/g hard=old/f")
	upper, _ := s.change(",redirect_dir=on,index=off", "mv old new; touch touched/x")
	opts := whiteout.DiffOptions{Format: s.format, Lowers: s.lowers, Filter: dropping("new/sub/", "lower/", "touched/")}
	assert.Equal(t, namesIn(t, s.diff(upper, opts)), ".wh.old new/ new/f kept/ kept/g")
}
