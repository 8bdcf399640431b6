package whiteout_test

import (
	"io/fs"
	"os"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/whiteout"
)

// mergeTop puts one directory in the place of the topmost layers, and removes those.
func (s *stack) mergeTop(count int) {
	s.t.Helper()
	dir, layers, lowers := s.newPath(), s.lowers[:count], s.lowers[count:]
	opts := whiteout.ConvertOptions{SharedStore: true}
	if !s.blind {
		opts.Lowers, opts.Base = lowers, len(lowers) == 0
	}
	assert.NilError(s.t, whiteout.Merge(s.t.Context(), dir, layers, opts))
	for _, source := range layers {
		assert.NilError(s.t, whiteout.Remove(s.t.Context(), source))
	}
	s.lowers = append([]string{dir}, lowers...)
}

// run is a container's life: it adds to the stack an upper in which the script has run.
func (s *stack) run(mount overlay.Stack, script string) {
	s.t.Helper()
	opts := whiteout.ApplyOptions{Lowers: s.lowers, SharedStore: true}
	mount.Lowers, mount.Upper, mount.Work = s.lowers, s.newPath(), s.newDir()
	assert.NilError(s.t, whiteout.NewUpper(s.t.Context(), mount.Upper, opts))
	root := s.newDir()
	assert.NilError(s.t, mount.Mount(s.t.Context(), root))
	shell(s.t, root, script)
	unmount(s.t, root)
	s.lowers = append([]string{mount.Upper}, s.lowers...)
}

func TestMergeLayerCases(t *testing.T) {
	for _, c := range layertest.Cases(t) {
		if c.Error != nil || c.RefusedBy != nil {
			continue
		}
		t.Run(c.Name, func(t *testing.T) {
			eachFormat(t, layeredFormats, func(t *testing.T, s *stack) {
				s = newStackInMemory(t, s.format)
				s.opts.AllowLoss = anyLoss
				for _, layer := range c.Layers {
					must(s.apply(layer))
				}
				want := s.tree()
				for _, blind := range []bool{true, false} {
					s.blind = blind
					s.mergeTop(min(2, len(s.lowers)))
					assertEqualTrees(t, s.tree(), want)
				}
			})
		})
	}
}

func TestMergeKeepsWhatNoTarHolds(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	s.push("d/f data=1, meta data=2")
	s.run(overlay.Stack{}, "mkdir .wh.d .wh..wh.plnk; echo 1 >.wh.d/.wh..wh..opq; touch .wh.gone; truncate -s 1G sparse; echo end >>sparse")
	assert.NilError(t, unix.Mknod(s.lowers[0]+"/socket", unix.S_IFSOCK|0o600, 0))
	s.run(overlay.Stack{RedirectDir: overlay.RedirectOn, Metacopy: true}, "mv d renamed; chmod 600 meta; rm .wh.gone; chmod 600 sparse")

	err := whiteout.Merge(t.Context(), s.newPath(), s.lowers[:2], whiteout.ConvertOptions{})
	assert.ErrorIs(t, err, whiteout.ErrNeedsLowers)
	err = whiteout.Convert(t.Context(), s.newPath(), s.lowers[1], whiteout.ConvertOptions{To: whiteout.AUFS})
	assert.ErrorIs(t, err, whiteout.ErrUnrepresentable)

	s.mergeTop(2)
	assert.Assert(t, must(whiteout.Usage(t.Context(), s.lowers[0])).Bytes < 1<<20)
	root := s.mount("", ",metacopy=off,redirect_dir=nofollow")
	assert.DeepEqual(t, layertest.List(t, root), []string{".wh..wh.plnk", ".wh.d", "meta", "renamed", "socket", "sparse"})
	shell(t, root, `[ "$(cat meta renamed/f .wh.d/.wh..wh..opq)$(tail -c 4 sparse)" = "$(printf '211end')" ] && [ -S socket ]`)
}

func TestMergeCopiesNoData(t *testing.T) {
	eachDisk(t, journaledDisks, func(t *testing.T, store string) {
		s := &stack{t: t, format: whiteout.Overlay, dir: store}
		s.push("a size=8000000")
		s.push("b size=8000000")
		free := func() uint64 {
			syncfs(t, store)
			var disk unix.Statfs_t
			assert.NilError(t, unix.Statfs(store, &disk))
			return disk.Bfree * uint64(disk.Bsize)
		}
		before, want := free(), s.tree()
		merged := s.newPath()
		assert.NilError(t, whiteout.Merge(t.Context(), merged, s.lowers, whiteout.ConvertOptions{Base: true}))
		assert.Assert(t, free()+1<<20 > before)
		s.lowers = []string{merged}
		assertEqualTrees(t, s.tree(), want)
	})
}

func TestSharedFilesAreNeverWrittenThrough(t *testing.T) {
	eachDisk(t, journaledDisks, func(t *testing.T, store string) {
		s := &stack{t: t, format: whiteout.Overlay, dir: store}
		s.push("base")
		// write reports whether the directory could be mounted as an upper.
		write := func(upper string) bool {
			root := s.newDir()
			if err := (overlay.Stack{Lowers: s.lowers, Upper: upper, Work: s.newDir()}).Mount(t.Context(), root); err != nil {
				assert.ErrorContains(t, err, "shares its files")
				return false
			}
			shell(t, root, "echo new >f")
			unmount(t, root)
			return true
		}
		for _, writesSource := range []bool{false, true} {
			source, merged := s.newDir(), s.newPath() // as a peer makes it
			shell(t, source, "printf old >f")
			assert.NilError(t, whiteout.Convert(t.Context(), merged, source, whiteout.ConvertOptions{From: s.format, Lowers: s.lowers}))
			written, other := merged, source
			if writesSource {
				written, other = source, merged
			}
			write(written)
			assert.Equal(t, string(must(os.ReadFile(other+"/f"))), "old")
			assert.NilError(t, whiteout.Remove(t.Context(), other))
			assert.Assert(t, write(written))
		}

		live, merged := s.newDir(), s.newPath()
		root := s.mount(live, "")
		shell(t, root, "printf old >f")
		assert.NilError(t, whiteout.Convert(t.Context(), merged, live, whiteout.ConvertOptions{From: s.format, Lowers: s.lowers}))
		shell(t, root, "echo new >f")
		assert.Equal(t, string(must(os.ReadFile(merged+"/f"))), "old")
	})
}

func TestMergeTakesOverTheRecords(t *testing.T) {
	testenv.NeedRoot(t)
	ids := []whiteout.IDMap{{HostID: 1000, Size: 100}}
	s := newStack(t, whiteout.Overlay)
	s.opts.UIDMap, s.opts.GIDMap = ids, ids
	s.push("gone, d/ uid=5")
	s.run(overlay.Stack{}, "rm gone")
	first := must(record.ReadPath(s.lowers[0]))
	s.run(overlay.Stack{}, "echo 1 >d/f; chown 1007:1000 d/f")

	err := whiteout.Merge(t.Context(), s.newPath(), s.lowers[:2], whiteout.ConvertOptions{Base: true})
	assert.ErrorIs(t, err, fs.ErrInvalid)
	assert.ErrorIs(t, whiteout.Merge(t.Context(), s.newPath(), nil, whiteout.ConvertOptions{}), fs.ErrInvalid)
	assert.ErrorContains(t, whiteout.Convert(t.Context(), s.newPath(), s.newDir(), whiteout.ConvertOptions{Lowers: s.lowers}), "set From")

	for _, blind := range []bool{false, true} {
		s.blind = blind
		s.mergeTop(len(s.lowers) - 1)
		merged := must(record.ReadPath(s.lowers[0]))
		assert.Assert(t, merged.OnLowers && !merged.Mounted && merged.Begun.Equal(first.Begun), merged)
		assert.Equal(t, describeTar(t, s.diff(s.lowers[0], whiteout.DiffOptions{Lowers: s.lowers[1:]})), ".wh.gone, d/ uid=5 gid=0, d/f uid=7 gid=0")
	}
}
