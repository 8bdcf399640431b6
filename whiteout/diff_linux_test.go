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
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

func (s *stack) diff(upper string, opts whiteout.DiffOptions) []byte {
	s.t.Helper()
	var layer bytes.Buffer
	opts.Format = s.format
	_, err := whiteout.Diff(s.t.Context(), &layer, upper, opts)
	assert.NilError(s.t, err)
	return layer.Bytes()
}

func (s *stack) diffError(upper string, lowers []string) error {
	_, err := whiteout.Diff(s.t.Context(), io.Discard, upper, whiteout.DiffOptions{Format: s.format, Lowers: lowers})
	return err
}

// change runs a script in a writable mount and returns the upper directory and
// what the mount showed at the end.
func (s *stack) change(options, script string) (upper string, seen layertest.Tree) {
	s.t.Helper()
	upper = s.newDir()
	target := s.mount(upper, options)
	defer unmount(s.t, target)
	shell(s.t, target, script)
	return upper, layertest.Snapshot(s.t, target)
}

func shell(t testing.TB, dir, script string) {
	t.Helper()
	cmd := exec.Command("sh", "-ec", "umask 022; "+script)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	assert.NilError(t, err, "%s", out)
}

// describeTar is Tree.String for a layer, without the data.
func describeTar(t testing.TB, layer []byte) string {
	var lines []string
	for _, h := range layertest.Headers(t, layer) {
		line := h.Name
		if usual := map[byte]int64{tar.TypeReg: 0o644, tar.TypeDir: 0o755}[h.Typeflag]; usual != 0 && h.Mode != usual {
			line += fmt.Sprintf(" mode=%o", h.Mode)
		}
		if h.Uid != 0 || h.Gid != 0 {
			line += fmt.Sprintf(" uid=%d gid=%d", h.Uid, h.Gid)
		}
		for _, key := range slices.Sorted(maps.Keys(h.PAXRecords)) {
			if name, ok := strings.CutPrefix(key, "SCHILY.xattr."); ok {
				line += " x:" + name + "=" + h.PAXRecords[key]
			}
		}
		switch h.Typeflag {
		case tar.TypeLink:
			line = h.Name + " hard=" + h.Linkname
		case tar.TypeSymlink:
			line += " link=" + h.Linkname
		}
		lines = append(lines, line)
	}
	return strings.Join(lines, ", ")
}

func eachWritableFormat(t *testing.T, test func(t *testing.T, s *stack)) {
	eachFormat(t, layeredFormats, func(t *testing.T, s *stack) {
		if s.format == whiteout.AUFS {
			needAUFS(t)
		}
		test(t, s)
	})
}

func TestDiffAndChanges(t *testing.T) {
	eachWritableFormat(t, func(t *testing.T, s *stack) {
		s.push("d/a, d/s/b, d/s/c, etc/-edit data=1, etc/gone, same")
		upper, seen := s.change("", "rm -r d etc/gone; mkdir -p d/s; touch d/s/b; echo 2 >>etc/-edit; echo new >n; ln n m; ln -s n l")
		opts := whiteout.DiffOptions{Format: s.format, Lowers: s.lowers}
		layer := s.diff(upper, opts)
		// Kernels may mark a new directory opaque although nothing lies below it.
		got := strings.Replace(describeTar(t, layer), " d/s/.wh..wh..opq,", "", 1)
		assert.Equal(t, got, "d/, d/.wh..wh..opq, d/s/, d/s/b, etc/, etc/.wh.gone, etc/-edit, l link=n, m, n hard=m")

		result, err := whiteout.Changes(t.Context(), upper, opts)
		assert.NilError(t, err)
		assert.Equal(t, fmt.Sprint(result), "{[{C d} {D d/a} {C d/s} {C d/s/b} {D d/s/c} {C etc} {C etc/-edit} {D etc/gone} {A l} {A m} {A n}] 7}")

		_, err = s.apply(layer)
		assert.NilError(t, err)
		assertSameTree(t, s.tree(), seen)
	})
}

// assertSameTree ignores the root's time, for which Diff writes no entry.
func assertSameTree(t *testing.T, got, want layertest.Tree) {
	t.Helper()
	root := got["."]
	root.MTime = want["."].MTime
	got["."] = root
	assertEqualTrees(t, got, want)
}

func TestDiffIsReproducible(t *testing.T) {
	eachFormat(t, layeredFormats, func(t *testing.T, s *stack) {
		s.blind = true
		s.push("d/ mtime=5, d/z mtime=2000 x:user.b=2 x:user.a=1, d/.wh.x, a size=700000")
		s.push("a size=700000, d/.wh.x, d/z mtime=3000 x:user.a=1 x:user.b=2, d/ mtime=5")
		opts := whiteout.DiffOptions{Format: s.format, MaxModTime: time.Unix(1000, 0), Digest: true}
		plain := s.diff(s.lowers[0], opts)
		var times []int64
		for _, h := range layertest.Headers(t, plain) {
			times = append(times, h.ModTime.Unix())
			assert.Assert(t, h.Uname == "" && h.AccessTime.IsZero())
		}
		assert.DeepEqual(t, times, []int64{1000, 5, 0, 1000})
		digest := fmt.Sprintf("sha256:%x", sha256.Sum256(plain))
		for opts.Compression = range whiteout.Zstd + 1 {
			var layer bytes.Buffer
			result, err := whiteout.Diff(t.Context(), &layer, s.lowers[1], opts)
			assert.NilError(t, err)
			assert.DeepEqual(t, result, whiteout.DiffResult{Entries: 4, TarSize: int64(len(plain)), Size: 700000, Digest: digest})
			assert.Assert(t, bytes.Equal(layer.Bytes(), s.diff(s.lowers[0], opts)))
			assert.Equal(t, layer.Len() < len(plain), opts.Compression != whiteout.Uncompressed)
			other := s.sibling(whiteout.Flat)
			other.opts.WantDigest = digest
			_, err = other.apply(layer.Bytes())
			assert.NilError(t, err)
		}
	})
}

func TestDiffReadsEverySpelling(t *testing.T) {
	testenv.NeedMount(t)
	s := newStack(t, whiteout.Flat) // which stores these xattrs as given
	s.push(strings.ReplaceAll("./ @opaque=y @uuid=1, d/ @opaque=x @impure=y, d/-a @origin= @overlay.k=v, d/full data=1 @whiteout=, d/w @whiteout=y", "@", "x:user.overlay."))
	assert.NilError(t, unix.Setxattr(s.lowers[0]+"/d/full", "user.a=b%20", []byte("v"), 0))
	s.format = whiteout.OverlayUser
	layer := s.diff(s.lowers[0], whiteout.DiffOptions{})
	assert.Equal(t, describeTar(t, layer), "d/, d/-a x:user.overlay.k=v, d/full, d/.wh.w")
	other := s.sibling(whiteout.Flat)
	_, err := other.apply(layer)
	assert.NilError(t, err)
	assert.DeepEqual(t, other.tree()["d/full"].Xattrs, map[string]string{"user.a=b%20": "v"})

	s.format = whiteout.AUFS
	branch := s.newDir()
	shell(t, branch, "mkdir .wh..wh.plnk .wh..wh.orph d e; touch .wh..wh.aufs f .wh.f .wh.e; for n in .wh..wh..opq .wh.x d/.wh..wh..opq; do ln .wh..wh.aufs $n; done")
	assert.Equal(t, describeTar(t, s.diff(branch, whiteout.DiffOptions{})), ".wh.x, d/, d/.wh..wh..opq, e/, e/.wh..wh..opq, f")
}

func TestDiffRefusesWhiteoutNames(t *testing.T) {
	testenv.NeedMount(t)
	s := newStack(t, whiteout.OverlayUser)
	for _, name := range []string{".wh.x", ".wh..wh..opq"} {
		upper := s.newDir()
		shell(t, upper, "mkdir d; touch d/"+name)
		err := s.diffError(upper, nil)
		assert.ErrorIs(t, err, whiteout.ErrUnrepresentable)
		assert.ErrorContains(t, err, `"d/`+name)
	}
	s.format = whiteout.Flat
	assert.ErrorIs(t, s.diffError(s.dir, nil), whiteout.ErrUnrepresentable)
}

func TestDiffRefusesXattrsThatItCannotSee(t *testing.T) {
	if !testenv.InUserNS(t) {
		return
	}
	s := newStack(t, whiteout.Overlay)
	assert.ErrorIs(t, s.diffError(s.dir, nil), unix.EPERM)
}

func TestDiffSkipsSockets(t *testing.T) {
	eachFormat(t, layeredFormats, func(t *testing.T, s *stack) {
		s.push("was")
		upper := s.newDir()
		for _, name := range []string{"new", "was"} {
			assert.NilError(t, unix.Mknod(upper+"/"+name, unix.S_IFSOCK|0o755, 0))
		}
		var layer bytes.Buffer
		result, err := whiteout.Diff(t.Context(), &layer, upper, whiteout.DiffOptions{Format: s.format, Lowers: s.lowers})
		assert.NilError(t, err)
		assert.DeepEqual(t, result.Sockets, []string{"new", "was"})
		assert.Equal(t, describeTar(t, layer.Bytes()), ".wh.was")
	})
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func TestDiffStops(t *testing.T) {
	upper, opts := t.TempDir(), whiteout.DiffOptions{Format: whiteout.AUFS}
	const size = 16 << 20 // more than Diff reads ahead
	broken := errors.New("broken pipe")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	for _, test := range []struct {
		during func() error
		want   error
	}{
		{func() error { return os.Truncate(upper+"/f", size+1) }, whiteout.ErrChanged},
		{func() error { return os.Truncate(upper+"/f", size-1) }, whiteout.ErrChanged},
		{func() error { return os.Chtimes(upper+"/f", time.Time{}, time.Unix(1, 0)) }, whiteout.ErrChanged}, // as a write does
		{func() error { return broken }, broken},
		{func() error { cancel(); return nil }, context.Canceled},
	} {
		assert.NilError(t, errors.Join(os.WriteFile(upper+"/f", nil, 0o644), os.Truncate(upper+"/f", size)))
		descriptors := openDescriptors(t)
		_, err := whiteout.Diff(ctx, writerFunc(func(p []byte) (int, error) { return len(p), test.during() }), upper, opts)
		assert.ErrorIs(t, err, test.want)
		assert.Equal(t, openDescriptors(t), descriptors)
	}
}

// A directory that changes before the walk reaches it is read as it is by then.
func TestDiffListsLate(t *testing.T) {
	upper, opts := t.TempDir(), whiteout.DiffOptions{Format: whiteout.AUFS}
	const depth, width = 100, 1100
	shell(t, upper, "truncate -s 16M a; mkdir -p b c y/"+strings.Repeat("d/", depth)+" z; touch b/gone z/last")
	for i := range width {
		assert.NilError(t, os.Mkdir(fmt.Sprint(upper, "/c/", i), 0o755))
	}
	descriptors := openDescriptors(t)
	_, err := whiteout.Diff(t.Context(), writerFunc(func([]byte) (int, error) { return 0, io.ErrClosedPipe }), upper, opts)
	assert.ErrorIs(t, err, io.ErrClosedPipe)
	assert.Equal(t, openDescriptors(t), descriptors)

	var layer bytes.Buffer
	_, err = whiteout.Diff(t.Context(), writerFunc(func(p []byte) (int, error) {
		if layer.Len() == 0 { // the walk waits in a
			time.Sleep(20 * time.Millisecond) // for a later ctime, on any kernel
			assert.NilError(t, os.Rename(upper+"/b/gone", upper+"/b/new"))
		}
		return layer.Write(p)
	}), upper, opts)
	assert.NilError(t, err)
	names := describeTar(t, layer.Bytes())
	assert.Assert(t, strings.HasPrefix(names, "a, b/, b/new, c/, c/0/, c/1/, "), names[:50])
	assert.Assert(t, strings.HasSuffix(names, "/d/, z/, z/last"))
	assert.Equal(t, len(layertest.Headers(t, layer.Bytes())), 7+depth+width)
}

const renaming = ",redirect_dir=on,metacopy=on"

func TestDiffResolvesFromLowers(t *testing.T) {
	testenv.NeedRoot(t)
	for _, script := range []string{"chmod 600 a/f", "mv a z", "mv a/s t; mv a t/a", "mv a/f g; ln g h", "mv a z; mv z a"} {
		s := newStack(t, whiteout.Overlay)
		s.push("a/f data=1, a/s/g data=2, a/s/h hard=a/s/g, other/name hard=a/s/g")
		upper, seen := s.change(renaming, script)
		assert.ErrorIs(t, s.diffError(upper, nil), whiteout.ErrNeedsLowers, script)
		assert.ErrorIs(t, s.diffError(upper, []string{s.newDir()}), whiteout.ErrNeedsLowers, script)
		_, err := s.apply(s.diff(upper, whiteout.DiffOptions{Lowers: s.lowers}))
		assert.NilError(t, err)
		assertSameTree(t, s.tree(), seen)
	}
}

func TestDiffResolvesFromDataLowers(t *testing.T) {
	testenv.NeedMount(t)
	data := newStack(t, whiteout.Flat)
	data.push("objects/1 data=abc")
	upper := data.sibling(whiteout.Flat)
	upper.push("f data=xxx x:user.overlay.metacopy= x:user.overlay.redirect=/objects/1")
	upper.format = whiteout.OverlayUser
	result := data.sibling(whiteout.Flat)
	_, err := result.apply(upper.diff(upper.lowers[0], whiteout.DiffOptions{DataLowers: data.lowers}))
	assert.NilError(t, err)
	assert.Equal(t, result.tree().String(), "f data=abc")

	upper.push(".wh.f") // which takes no data
	assert.Equal(t, describeTar(t, upper.diff(upper.lowers[0], whiteout.DiffOptions{})), ".wh.f")
}

func TestDiffShiftsWhatLowersHoldOnlyIfTheyAreShifted(t *testing.T) {
	testenv.NeedRoot(t)
	ids := []whiteout.IDMap{{ContainerID: 0, HostID: 1000, Size: 2000}}
	for _, idMapped := range []bool{false, true} {
		s := newStack(t, whiteout.Overlay)
		if !idMapped {
			s.opts.UIDMap = ids
		}
		s.push("old/f uid=1500")
		upper := s.sibling(whiteout.Flat)
		upper.opts.UIDMap = ids
		upper.push("new/ x:trusted.overlay.redirect=old")
		layer := s.diff(upper.lowers[0], whiteout.DiffOptions{Lowers: s.lowers, UIDMap: ids, IDMappedLowers: idMapped})
		assert.Equal(t, describeTar(t, layer), "new/, new/f uid=1500 gid=0")
	}
}

func TestDiffWithIndex(t *testing.T) {
	testenv.NeedRoot(t)
	for script, hidden := range map[string]bool{
		"echo 2 >>a; rm a":         true,
		"echo 2 >>a; touch b":      false,
		"echo 2 >>single; rm -r d": false,
	} {
		s := newStack(t, whiteout.Overlay)
		s.push("a data=1, b hard=a, single, d/x, d/y hard=d/x")
		upper, seen := s.change(",index=on,redirect_dir=on", script)
		assert.ErrorIs(t, s.diffError(upper, nil), whiteout.ErrHiddenLinks, script)
		if hidden {
			assert.ErrorIs(t, s.diffError(upper, s.lowers), whiteout.ErrHiddenLinks, script)
			continue
		}
		_, err := s.apply(s.diff(upper, whiteout.DiffOptions{Lowers: s.lowers}))
		assert.NilError(t, err)
		assertSameTree(t, s.tree(), seen)
	}
}

func TestDiffWithIndexAndLinksAcrossLowers(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	s.push("a data=1")
	s.push("other")
	assert.NilError(t, os.Link(s.lowers[1]+"/a", s.lowers[0]+"/b"))
	upper, _ := s.change(",index=on", "echo 2 >>a")
	assert.ErrorIs(t, s.diffError(upper, s.lowers), whiteout.ErrHiddenLinks)
}

func TestDiffNoticesTheOtherOverlayFormat(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.OverlayUser)
	s.push("f")
	upper, _ := s.change("", "echo 1 >>f")
	s.format = whiteout.Overlay
	assert.ErrorIs(t, s.diffError(upper, s.lowers), fs.ErrInvalid)
}

func TestDiffRefusesUnflushedPseudoLinks(t *testing.T) {
	needAUFS(t)
	s := newStack(t, whiteout.AUFS)
	s.push("a data=1, b hard=a")
	upper := s.newDir()
	target := s.mount(upper, "")
	shell(t, target, "echo 2 >>a")
	unmount(t, target)
	assert.ErrorIs(t, s.diffError(upper, s.lowers), whiteout.ErrHiddenLinks)
}

// The tar passes through buffers that grow with it. These files are smaller and
// larger than each of them.
func TestDiffKeepsDataWhateverTheSizes(t *testing.T) {
	upper, random := t.TempDir(), rand.NewChaCha8([32]byte{})
	want := map[string][]byte{}
	for i, kib := range []int{7, 23, 95, 127, 128, 700, 900, 1, 511, 512, 1500} {
		for extra := -1; extra <= 1; extra++ {
			name, data := fmt.Sprintf("%02d%+d", i, extra), make([]byte, kib<<10+extra)
			_, _ = random.Read(data) // which cannot fail
			assert.NilError(t, os.WriteFile(upper+"/"+name, data, 0o644))
			want[name] = data
		}
	}
	var layer bytes.Buffer
	_, err := whiteout.Diff(t.Context(), &layer, upper, whiteout.DiffOptions{Format: whiteout.AUFS, Filter: dropping("./")})
	assert.NilError(t, err)
	reader := tar.NewReader(&layer)
	for range want {
		h, err := reader.Next()
		assert.NilError(t, err)
		data, err := io.ReadAll(reader)
		assert.NilError(t, err)
		assert.Assert(t, bytes.Equal(data, want[h.Name]), h.Name)
	}
	_, err = reader.Next()
	assert.Equal(t, err, io.EOF)
}
