package whiteout_test

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

// applyAndReassemble applies a layer and, if that works, checks that it comes back,
// and that Verify calls it sound.
func (s *stack) applyAndReassemble(layer []byte) (recipe []byte, _ error) {
	s.t.Helper()
	var recorded, back bytes.Buffer
	s.opts.Recipe, s.opts.Digest = &recorded, true
	opts := s.options()
	result, err := s.apply(layer)
	if err != nil {
		return nil, err
	}
	damage, err := whiteout.Verify(s.t.Context(), s.lowers[0], bytes.NewReader(recorded.Bytes()), opts)
	assert.NilError(s.t, err)
	assert.Assert(s.t, damage == nil, "%v", damage)
	assert.NilError(s.t, whiteout.Reassemble(s.t.Context(), &back, s.lowers[0], bytes.NewReader(recorded.Bytes())))
	assert.Equal(s.t, fmt.Sprintf("sha256:%x", sha256.Sum256(back.Bytes())), result.Digest)
	if int64(len(layer)) == result.TarSize { // so it is plain
		assert.Assert(s.t, bytes.Equal(back.Bytes(), layer))
	}
	return recorded.Bytes(), nil
}

func TestLayerCasesComeBack(t *testing.T) {
	for _, c := range layertest.Cases(t) {
		if c.Error != nil {
			continue
		}
		t.Run(c.Name, func(t *testing.T) {
			eachFormat(t, layeredFormats, func(t *testing.T, s *stack) {
				s.opts.AllowLoss = anyLoss
				for _, layer := range c.Layers {
					_, err := s.applyAndReassemble(layer)
					if isRefusedBy(c, s.format) && errors.Is(err, whiteout.ErrUnrepresentable) {
						return
					}
					assert.NilError(t, err)
				}
			})
		})
	}
}

func TestRandomLayersComeBack(t *testing.T) {
	testenv.NeedMount(t)
	parent, formats := newStackInMemory(t, whiteout.AUFS), usable(layeredFormats)
	for seed := range seeds(300) {
		r := rand.New(rand.NewPCG(seed, 3))
		format := formats[r.IntN(len(formats))]
		with, without := parent.sibling(format), parent.sibling(format)
		with.blind = seed%4 == 0
		without.blind = with.blind
		if seed%3 == 0 {
			with.opts.AllowLoss, without.opts.AllowLoss = anyLoss, anyLoss
		}
		for range 3 {
			entries := append(layertest.RandomEntries(r, testenv.IsRoot()), layertest.RandomEntries(r, false)...)
			layer := layertest.Tar(t, entries...)
			_, err := with.applyAndReassemble(layer)
			_, plainErr := without.apply(layer)
			assert.Equal(t, err == nil, plainErr == nil, "seed %d: %v", seed, err)
			if err != nil {
				break
			}
			assert.Equal(t, layertest.Snapshot(t, with.lowers[0]).String(), layertest.Snapshot(t, without.lowers[0]).String())
		}
	}
}

func TestWhatTheDirectoryLacksComesBack(t *testing.T) {
	testenv.NeedMount(t)
	s := newStack(t, whiteout.AUFS)
	s.opts.Filter = func(h *tar.Header) (bool, error) {
		h.Name = strings.Replace(h.Name, "renamed", "elsewhere", 1)
		return h.Name != "dropped", nil
	}
	for _, entries := range []string{
		"f size=700000, f data=2, f size=300000, f data=4",
		"d/s/f data=1, d/s data=2, d data=3, d/s/f data=4, d link=e",
		"a data=1, b hard=a, a data=2, c data=3, c hard=b",
		"usr/lib/, lib link=usr/lib, lib/x data=1, lib link=usr, lib/x data=2",
		".wh.gone size=1000, .wh.d/f data=1, . data=2, .wh..wh.plnk/1.2 data=3, p hard=.wh..wh.plnk/1.2",
		"dropped size=600000, renamed data=1",
	} {
		_, err := s.applyAndReassemble(append(tarOf(t, entries), "after the end"...))
		assert.NilError(t, err, entries)
		assert.Assert(t, !slices.Contains(layertest.List(t, s.lowers[0]), ".wh..wh.recipe"))
	}
}

func TestLargeRecipeIsDraftedOnDisk(t *testing.T) {
	testenv.NeedMount(t)
	noise := make([]byte, 3<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	for _, entries := range []string{"f data=1", "f data=1, f data=2"} {
		s := newStack(t, whiteout.AUFS)
		recipe, err := s.applyAndReassemble(append(tarOf(t, entries), noise...))
		assert.NilError(t, err)
		assert.Assert(t, len(recipe) > len(noise))
		assert.DeepEqual(t, layertest.List(t, s.lowers[0]), []string{record.File, "f"})
	}
}

func TestRecipeIsSmall(t *testing.T) {
	testenv.NeedMount(t)
	var entries []string
	for i := range 500 {
		entries = append(entries, fmt.Sprintf("usr/share/p%d/file%d size=%d mtime=%d", i/10, i, 1000+i*13, 1600000000+i*7919))
	}
	layer := layertest.Tar(t, entries...)
	recipe, err := newStack(t, whiteout.AUFS).applyAndReassemble(layer)
	assert.NilError(t, err)
	assert.Assert(t, len(recipe) < len(layer)/50, "%d of %d bytes", len(recipe), len(layer))
}

func TestReassembleWithNoPrivilege(t *testing.T) {
	if !testenv.Unprivileged(t) {
		return
	}
	s := newStack(t, whiteout.AUFS)
	s.opts.AllowLoss = anyLoss
	var recipe bytes.Buffer
	s.opts.Recipe = &recipe
	s.push("d/ mode=0, d/s/ mode=0, d/s/f mode=0 data=1, a mode=0 data=2, b hard=a, a data=3")
	err := whiteout.Reassemble(t.Context(), io.Discard, s.lowers[0], &recipe)
	assert.ErrorIs(t, err, fs.ErrPermission)
	assert.ErrorContains(t, err, "unshare -r")
	for _, name := range []string{"/d", "/b"} {
		info, err := os.Stat(s.lowers[0] + name)
		assert.NilError(t, err)
		assert.Equal(t, info.Mode().Perm(), fs.FileMode(0))
	}
}

func TestChangedDirectoryIsAnError(t *testing.T) {
	testenv.NeedMount(t)
	layer := tarOf(t, "first size=2000000, d/f data=abc")
	for name, change := range map[string]func(dir string) error{
		"rewritten": func(dir string) error { return os.WriteFile(dir+"/d/f", []byte("abd"), 0) },
		"grown":     func(dir string) error { return os.Truncate(dir+"/d/f", 4) },
		"removed":   func(dir string) error { return os.Remove(dir + "/d/f") },
		"a FIFO":    func(dir string) error { return errors.Join(os.Remove(dir+"/d/f"), unix.Mkfifo(dir+"/d/f", 0o644)) },
		"a symlink to the same": func(dir string) error {
			return errors.Join(os.Rename(dir+"/d/f", dir+".f"), os.Symlink(dir+".f", dir+"/d/f"))
		},
		"behind a symlink": func(dir string) error {
			return errors.Join(os.Rename(dir+"/d", dir+".d"), os.Symlink(dir+".d", dir+"/d"))
		},
	} {
		s := newStack(t, whiteout.AUFS)
		recipe, err := s.applyAndReassemble(layer)
		assert.NilError(t, err)
		assert.NilError(t, change(s.lowers[0]))
		var out bytes.Buffer
		err = whiteout.Reassemble(t.Context(), &out, s.lowers[0], bytes.NewReader(recipe))
		assert.ErrorIs(t, err, whiteout.ErrChanged, name)
		assert.ErrorContains(t, err, `"d/f"`)
		assert.Assert(t, out.Len() < len(layer) && bytes.HasPrefix(layer, out.Bytes()), name)
	}
}

func TestDamagedRecipeIsAnError(t *testing.T) {
	testenv.NeedMount(t)
	s, layer := newStack(t, whiteout.AUFS), tarOf(t, "a data=1, d/b data=2")
	recipe, err := s.applyAndReassemble(layer)
	assert.NilError(t, err)
	try := func(recipe []byte) error {
		var out bytes.Buffer
		err := whiteout.Reassemble(t.Context(), &out, s.lowers[0], bytes.NewReader(recipe))
		damage, verifyErr := whiteout.Verify(t.Context(), s.lowers[0], bytes.NewReader(recipe), whiteout.ApplyOptions{})
		assert.Assert(t, damage == nil && errors.Is(verifyErr, whiteout.ErrDamaged) == (err != nil), "%v, %v", damage, verifyErr)
		assert.Assert(t, err == nil && bytes.Equal(out.Bytes(), layer) || err != nil && out.Len() == 0)
		return err
	}
	for i := range recipe {
		assert.ErrorIs(t, try(recipe[:i]), whiteout.ErrDamaged, "cut at %d", i)
		flipped := slices.Clone(recipe)
		flipped[i] ^= 1 << (i % 8)
		if err := try(flipped); err != nil { // a few bits of a zstd frame mean nothing
			assert.ErrorIs(t, err, whiteout.ErrDamaged, "flipped at %d", i)
		}
	}
	assert.ErrorIs(t, try(append(slices.Clone(recipe), 0)), whiteout.ErrDamaged)
	assert.ErrorIs(t, try(bytes.Replace(recipe, []byte("recipe 1"), []byte("recipe 2"), 1)), errors.ErrUnsupported)
}

type failingWriter struct{}

func (failingWriter) Write([]byte) (int, error) { return 0, io.ErrClosedPipe }

func TestRecipeFailures(t *testing.T) {
	testenv.NeedMount(t)
	s, layer := newStack(t, whiteout.AUFS), tarOf(t, "f data=1, f data=2")
	s.opts.Recipe = failingWriter{}
	_, err := s.apply(layer)
	assert.ErrorIs(t, err, io.ErrClosedPipe)
	assert.Equal(t, len(layertest.List(t, s.dir)), 0)

	_, err = s.sibling(whiteout.Flat).applyAndReassemble(layer)
	assert.ErrorIs(t, err, fs.ErrInvalid)

	recipe, err := s.applyAndReassemble(layer)
	assert.NilError(t, err)
	assert.ErrorIs(t, whiteout.Reassemble(t.Context(), failingWriter{}, s.lowers[0], bytes.NewReader(recipe)), io.ErrClosedPipe)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	assert.ErrorIs(t, whiteout.Reassemble(ended, io.Discard, s.lowers[0], bytes.NewReader(recipe)), context.Canceled)
}

// The stored recipe was written by the first release that had recipes. Never
// write it again.
func TestStoredRecipe(t *testing.T) {
	const stored = "testdata/stored/recipe-v1/"
	recipe, err := os.ReadFile(stored + "recipe")
	assert.NilError(t, err)
	want, err := os.ReadFile(stored + "layer.tar")
	assert.NilError(t, err)
	var got bytes.Buffer
	assert.NilError(t, whiteout.Reassemble(t.Context(), &got, stored+"dir", bytes.NewReader(recipe)))
	assert.Assert(t, bytes.Equal(got.Bytes(), want))
}

// Linux cannot list over 64 KiB of xattr names, but some filesystems store them.
func TestFileWithUnlistableXattrsComesBack(t *testing.T) {
	testenv.NeedRoot(t) // tmpfs has always had trusted xattrs
	s := newStack(t, whiteout.Overlay)
	testenv.Tmpfs(t, s.dir, "mode=755")
	var xattrs strings.Builder
	for i := range 400 {
		fmt.Fprintf(&xattrs, " x:trusted.%0200d=v", i)
	}
	var recipe, back bytes.Buffer
	s.opts.Recipe = &recipe
	layer := tarOf(t, fmt.Sprintf("d/%[1]s, d/f data=1%[1]s, d/f data=2%[1]s", &xattrs))
	must(s.apply(layer))
	_, err := whiteout.Verify(t.Context(), s.lowers[0], bytes.NewReader(recipe.Bytes()), whiteout.ApplyOptions{})
	assert.ErrorIs(t, err, unix.E2BIG) // since it could not tell whether one has been added
	assert.NilError(t, whiteout.Reassemble(t.Context(), &back, s.lowers[0], &recipe))
	assert.Assert(t, bytes.Equal(back.Bytes(), layer))
}

// Through symlinks, a short name can stand for a path of half a megabyte.
func TestRecipeHoldsNoPathOverTheLimit(t *testing.T) {
	testenv.NeedMount(t)
	s := newStack(t, whiteout.OverlayUser)
	s.opts.Limits.PathBytes = 12
	_, err := s.applyAndReassemble(tarOf(t, "l link=0123456789, l/0123456789 data=1"))
	assert.ErrorIs(t, err, whiteout.ErrLimit)
}
