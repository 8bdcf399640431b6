package whiteout_test

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"testing"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

func (s *stack) convert(source string, from whiteout.Format) error {
	dir, opts := s.newPath(), whiteout.ConvertOptions{SharedStore: true, From: from, To: s.format}
	if !s.blind {
		opts.Lowers, opts.Base = s.lowers, len(s.lowers) == 0
	}
	err := whiteout.Convert(s.t.Context(), dir, source, opts)
	if err == nil {
		s.lowers = append([]string{dir}, s.lowers...)
	}
	return err
}

func TestConvertLayerCases(t *testing.T) {
	testenv.NeedRoot(t)
	for _, c := range layertest.Cases(t) {
		if c.Error != nil {
			continue
		}
		t.Run(c.Name, func(t *testing.T) {
			for i, from := range layeredFormats {
				if isRefusedBy(c, from) {
					continue
				}
				source := newStack(t, from)
				for _, layer := range c.Layers {
					_, err := source.apply(layer)
					assert.NilError(t, err)
				}
				before := contentsOf(t, source.lowers)
				for step := 1; step <= 2; step++ {
					s := source.sibling(layeredFormats[(i+step)%3])
					s.blind = step == 2
					checkConversion(t, c, source, s)
				}
				assert.DeepEqual(t, contentsOf(t, source.lowers), before)
			}
		})
	}
}

// contentsOf leaves out the records, which say whether a directory shares its files.
func contentsOf(t *testing.T, dirs []string) []layertest.Tree {
	trees := snapshotAll(t, dirs)
	for _, tree := range trees {
		delete(tree, record.File)
		maps.DeleteFunc(tree["."].Xattrs, func(name, _ string) bool { return record.IsXattr(name) })
	}
	return trees
}

func checkConversion(t *testing.T, c layertest.Case, source, s *stack) {
	for _, dir := range slices.Backward(source.lowers) {
		if err := s.convert(dir, source.format); err != nil {
			assert.Assert(t, isRefusedBy(c, s.format), err)
			assert.ErrorIs(t, err, whiteout.ErrUnrepresentable)
			assert.Equal(t, len(layertest.List(t, s.dir)), len(s.lowers))
			return
		}
	}
	s.tree().Check(t, expectedAfter(t, c, s.format, nil))
}

func TestConvertSharesWhatItCan(t *testing.T) {
	testenv.NeedMount(t)
	testenv.NeedKernel(t, testenv.TmpfsUserXattrs)
	source := newStackInMemory(t, whiteout.AUFS) // where there are no reflinks
	source.push("plain data=1, respelled data=2 x:user.overlay.k=v, twin hard=respelled")
	for _, otherFilesystem := range []bool{false, true} {
		s := source.sibling(whiteout.OverlayUser)
		if otherFilesystem { // another mount is enough to refuse links
			s.dir = testenv.TempDir(t)
		}
		assert.NilError(t, s.convert(source.lowers[0], source.format))
		assert.Equal(t, layertest.Snapshot(t, s.lowers[0]).String(), "plain data=1, respelled data=2 x:user.overlay.overlay.k=v, twin hard=respelled")
		var shared []bool
		for _, name := range []string{"/plain", "/respelled"} {
			_, before := layertest.ReadFile(t, source.lowers[0]+name)
			_, after := layertest.ReadFile(t, s.lowers[0]+name)
			shared = append(shared, before == after)
		}
		assert.Equal(t, fmt.Sprint(shared), fmt.Sprint([]bool{!otherFilesystem, false}))
	}
}

func TestConvertRefusesWhatItCannotCarry(t *testing.T) {
	testenv.NeedRoot(t)
	source := newStack(t, whiteout.Overlay)
	source.push("d/f data=1")
	s := source.sibling(whiteout.AUFS)
	for _, test := range []struct {
		options, script string
		want            error
	}{
		{renaming, "chmod 600 d/f", whiteout.ErrNeedsLowers},
		{renaming, "mv d e", whiteout.ErrNeedsLowers},
		{",index=on", "touch g", whiteout.ErrHiddenLinks},
	} {
		upper, _ := source.change(test.options, test.script)
		assert.ErrorIs(t, s.convert(upper, whiteout.Overlay), test.want, test.script)
	}
	branch := source.newDir()
	assert.NilError(t, os.MkdirAll(branch+"/.wh..wh.plnk/1.2", 0o700))
	assert.ErrorIs(t, s.convert(branch, whiteout.AUFS), whiteout.ErrHiddenLinks)
	assert.ErrorIs(t, s.convert(source.dir, whiteout.AUFS), fs.ErrInvalid)
	assert.Equal(t, len(layertest.List(t, s.dir)), 0)
}
