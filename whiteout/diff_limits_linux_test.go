package whiteout_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"runtime"
	"sort"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

// readers are the operations that read a layer directory.
func readers(t *testing.T, upper string, opts whiteout.DiffOptions) map[string]error {
	_, diffErr := whiteout.Diff(t.Context(), io.Discard, upper, opts)
	_, changesErr := whiteout.Changes(t.Context(), upper, opts)
	copied := upper + ".converted"
	convertErr := whiteout.Convert(t.Context(), copied, upper, whiteout.ConvertOptions{From: opts.Format, To: whiteout.AUFS, Limits: opts.Limits})
	assert.NilError(t, os.RemoveAll(copied))
	return map[string]error{"Diff": diffErr, "Changes": changesErr, "Convert": convertErr}
}

// At the smallest value of each limit that Diff accepts, so do Changes and Apply.
func TestDiffWritesNothingThatApplyRefuses(t *testing.T) {
	testenv.NeedMount(t)
	long := strings.Repeat("n", 120)
	for _, entries := range []string{
		"d/ x:user.k=" + long + ", d/f size=700 x:user.a=1, d/g hard=d/f, l link=" + long,
		"a/, a/b/, a/b/.wh..wh..opq, a/.wh." + long + ", .wh.x",
		"./ mode=750 x:user.k=v, a/b/c/" + long,
	} {
		s := newStack(t, whiteout.AUFS)
		s.blind = true
		s.push(entries)
		layer := s.diff(s.lowers[0], whiteout.DiffOptions{})
		var limits whiteout.Limits
		for name, limit := range map[string]*int64{
			"PathBytes": &limits.PathBytes, "PathDepth": &limits.PathDepth, "Entries": &limits.Entries, "HeaderBytes": &limits.HeaderBytes,
			"XattrBytes": &limits.XattrBytes, "TotalBytes": &limits.TotalBytes, "IndexBytes": &limits.IndexBytes,
		} {
			options := func() whiteout.DiffOptions { return whiteout.DiffOptions{Format: s.format, Limits: limits} }
			*limit = 1 + int64(sort.Search(1<<14, func(n int) bool {
				*limit = int64(n) + 1
				_, err := whiteout.Diff(t.Context(), io.Discard, s.lowers[0], options())
				if err != nil {
					assert.ErrorIs(t, err, whiteout.ErrLimit)
					assert.ErrorContains(t, err, name)
				}
				return err == nil
			}))
			for _, format := range usable(layeredFormats) {
				other := s.sibling(format)
				other.blind, other.opts.Limits = true, limits
				_, err := other.apply(layer)
				assert.NilError(t, err, "%s %s %s", entries, name, format)
			}
			if name == "TotalBytes" {
				assert.Equal(t, *limit, int64(len(layer)))
			}
			if name != "IndexBytes" { // Changes keeps whole paths
				assert.NilError(t, readers(t, s.lowers[0], options())["Changes"], name)
			}
			if *limit > 1 {
				*limit--
				assert.ErrorIs(t, readers(t, s.lowers[0], options())["Changes"], whiteout.ErrLimit, name)
			}
			*limit = 0
		}
	}
}

func TestHugeFilesAreOverTheLimit(t *testing.T) {
	dir := testenv.TempDir(t)
	testenv.Tmpfs(t, dir, "mode=755")
	size := int64(math.MaxInt64)
	shell(t, dir, "mkdir upper; touch upper/a upper/b")
	for errors.Join(os.Truncate(dir+"/upper/a", size), os.Truncate(dir+"/upper/b", size)) != nil {
		size /= 2 // a 32-bit kernel
	}
	for name, err := range readers(t, dir+"/upper", whiteout.DiffOptions{Format: whiteout.AUFS}) {
		assert.ErrorIs(t, err, whiteout.ErrLimit, name)
	}
	for name, err := range readers(t, dir+"/upper", whiteout.DiffOptions{Format: whiteout.AUFS, Limits: whiteout.Limits{TotalBytes: size}}) {
		assert.ErrorIs(t, err, whiteout.ErrLimit, name)
	}
}

func TestHugeXattrsAreNotRead(t *testing.T) {
	testenv.NeedKernel(t, testenv.TmpfsUserXattrs)
	dir := testenv.TempDir(t)
	testenv.Tmpfs(t, dir, "mode=755")
	shell(t, dir, "mkdir upper; touch upper/f")
	value := make([]byte, 64<<10)
	for i := range 512 {
		assert.NilError(t, unix.Setxattr(dir+"/upper/f", fmt.Sprint("user.", i), value, 0))
	}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for name, err := range readers(t, dir+"/upper", whiteout.DiffOptions{Format: whiteout.OverlayUser}) {
		assert.ErrorIs(t, err, whiteout.ErrLimit, name)
	}
	runtime.ReadMemStats(&after)
	assert.Assert(t, after.TotalAlloc-before.TotalAlloc < 16<<20, "allocated %d bytes", after.TotalAlloc-before.TotalAlloc)
}

func TestMountOnAParentDuringDiffIsRefused(t *testing.T) {
	testenv.NeedMount(t)
	upper, deep := testenv.TempDir(t), "top/"+strings.Repeat("d/", 12)
	shell(t, upper, "mkdir -p "+deep)
	filter := func(h *tar.Header) (bool, error) {
		if h.Name != deep {
			return true, nil
		}
		return true, unix.Mount(upper+"/top", upper+"/top", "", unix.MS_BIND, "")
	}
	_, err := whiteout.Diff(t.Context(), io.Discard, upper, whiteout.DiffOptions{Format: whiteout.AUFS, Filter: filter})
	unmount(t, upper+"/top")
	assert.ErrorIs(t, err, unix.EBUSY)
}

func TestAWriterThatCountsTooManyBytesIsTolerated(t *testing.T) {
	upper := t.TempDir()
	shell(t, upper, "echo 1 >f")
	w := writerFunc(func(p []byte) (int, error) { return len(p) + 1, nil })
	for _, compression := range []whiteout.Compression{whiteout.Uncompressed, whiteout.Gzip} {
		_, err := whiteout.Diff(t.Context(), w, upper, whiteout.DiffOptions{Format: whiteout.AUFS, Compression: compression})
		assert.NilError(t, err)
	}
}

// The filter runs in the middle of the walk, so it can change the directory there.
func TestChangesDuringDiff(t *testing.T) {
	deep := strings.Repeat("d/", 12)
	for _, test := range []struct{ at, script string }{
		{"a", "rm f"},
		{"a", "rm -r d"},
		{"a", "rm l"},
		{"a", "mv f old; ln -s old f"},
		{"a", "mv f old; mkfifo f"},
		{"a", "mv l old; echo 1 >l"},
		{"a", "mv d old; touch d"},
		{"a", "touch new"},
		{"f", "echo 2 >>f"},
		{"f", ": >f"},
		{"d/", "rm -r d"},
		{deep + "x", "mv d/d/d/d/d/d .."},
		{deep + "x", "mv d/d/d/d/d .."},
	} {
		upper := t.TempDir() + "/upper"
		shell(t, "/", fmt.Sprintf("mkdir -p %s/%s; cd %[1]s; touch a %[2]sx; echo 1 >f; ln -s f l; touch -d @1 f .", upper, deep))
		descriptors := openDescriptors(t)
		filter := func(h *tar.Header) (bool, error) {
			if h.Name == test.at {
				shell(t, upper, test.script)
			}
			return true, nil
		}
		_, err := whiteout.Diff(t.Context(), io.Discard, upper, whiteout.DiffOptions{Format: whiteout.AUFS, Filter: filter})
		assert.ErrorIs(t, err, whiteout.ErrChanged, test.script)
		assert.Equal(t, openDescriptors(t), descriptors)
	}
}

func TestChangesOfARunningContainer(t *testing.T) {
	upper := testenv.TempDir(t)
	shell(t, upper, "mkdir g i; echo 1 >f; touch g/x h i/x j; touch -d @1 .")
	filter := func(h *tar.Header) (bool, error) {
		shell(t, upper, map[string]string{"f": "echo 2 >>f; touch new; rm -r g h", "i/": "rm -r i"}[h.Name]+"\n")
		return true, nil
	}
	result, err := whiteout.Changes(t.Context(), upper, whiteout.DiffOptions{Format: whiteout.AUFS, Filter: filter})
	assert.NilError(t, err)
	assert.Equal(t, fmt.Sprint(result), "{[{A f} {A i} {A j}] 2}")
}

func TestRenamedDirectoryGainsAName(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	s.push("old/f")
	upper, _ := s.change(renaming, "mv old new; touch -d @1 new")
	opts := whiteout.DiffOptions{Format: s.format, Lowers: s.lowers, Filter: func(h *tar.Header) (bool, error) {
		if h.Name == "new/f" {
			shell(t, upper, "mktemp new/XXXXXX")
		}
		return true, nil
	}}
	_, err := whiteout.Diff(t.Context(), io.Discard, upper, opts)
	assert.ErrorIs(t, err, whiteout.ErrChanged)
	_, err = whiteout.Changes(t.Context(), upper, opts)
	assert.NilError(t, err)
}

// What needs the lowers is looked up again by its path.
func TestDiffDoesNotResolveInAnotherDirectory(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	s.push("f")
	upper, _ := s.change(renaming, "touch a; chmod 600 f")
	other, _ := s.change(renaming, "echo 1 >f")
	filter := func(h *tar.Header) (bool, error) {
		if h.Name == "a" {
			shell(t, s.dir, fmt.Sprintf("mv %s moved; mv %s %[1]s", upper, other))
		}
		return true, nil
	}
	_, err := whiteout.Diff(t.Context(), io.Discard, upper, whiteout.DiffOptions{Format: s.format, Lowers: s.lowers, Filter: filter})
	assert.ErrorIs(t, err, whiteout.ErrChanged)
}

func TestChangesAllowsWritesInARenamedDirectory(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	s.push("old/log")
	upper, _ := s.change(renaming, "mv old new; echo 1 >>new/log")
	ctx, stop := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		for size := int64(0); ctx.Err() == nil; size++ {
			assert.Check(t, os.Truncate(upper+"/new/log", size))
		}
	}()
	defer func() { stop(); <-done }()
	for range seeds(200) {
		result, err := whiteout.Changes(ctx, upper, whiteout.DiffOptions{Format: s.format, Lowers: s.lowers, SkipUnchanged: true})
		assert.NilError(t, err)
		assert.Equal(t, fmt.Sprint(result.Changes), "[{A new} {A new/log} {D old}]")
	}
}

func TestBusyUpperGivesOnlyErrChanged(t *testing.T) {
	upper := t.TempDir()
	ctx, stop := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		name := upper + "/x"
		makers := []func() error{
			func() error { return os.WriteFile(name, nil, 0o600) },
			func() error { return os.Symlink("y", name) },
			func() error { return os.MkdirAll(name+"/y", 0o700) },
			func() error { return unix.Mknod(name, unix.S_IFSOCK|0o600, 0) },
			func() error { return os.WriteFile(name, []byte("data"), 0o600) },
			func() error { return unix.Mkfifo(name, 0o600) },
		}
		for i := 0; ctx.Err() == nil; i++ {
			assert.Check(t, errors.Join(makers[i%len(makers)](), os.RemoveAll(name)))
		}
	}()
	defer func() { stop(); <-done }()
	for range seeds(2000) {
		_, err := whiteout.Diff(t.Context(), io.Discard, upper, whiteout.DiffOptions{Format: whiteout.OverlayUser})
		if err != nil {
			assert.ErrorIs(t, err, whiteout.ErrChanged)
		}
		_, err = whiteout.Changes(t.Context(), upper, whiteout.DiffOptions{Format: whiteout.OverlayUser})
		assert.NilError(t, err)
	}
}

func TestReadersStopAtTheNextEntry(t *testing.T) {
	upper := t.TempDir()
	shell(t, upper, "touch .wh.a .wh.b c d")
	for _, last := range []string{".wh.a", "c"} {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		filter := func(h *tar.Header) (bool, error) {
			assert.Check(t, ctx.Err(), h.Name)
			if h.Name == last {
				cancel()
			}
			return false, nil
		}
		_, err := whiteout.Changes(ctx, upper, whiteout.DiffOptions{Format: whiteout.AUFS, Filter: filter})
		assert.ErrorIs(t, err, context.Canceled)
	}
}

// FuzzApplyThenDiff checks that what Diff makes of any layer applies under the same
// limits, and then gives the same layer again.
func FuzzApplyThenDiff(f *testing.F) {
	for _, entries := range []string{
		"d/ x:user.k=v, d/f data=1, d/g hard=d/f, l link=d, l/h, p fifo",
		"./ mode=750, a/b/.wh..wh..opq, a/.wh.c, .wh.e, e/f mtime=-1 x:user.overlay.opaque=y",
	} {
		f.Add(tarOf(f, entries), true)
		f.Add(tarOf(f, entries), false)
	}
	f.Fuzz(func(t *testing.T, layer []byte, overlay bool) {
		s := newStack(t, whiteout.AUFS)
		if overlay {
			s.format = whiteout.OverlayUser
		}
		limits := whiteout.Limits{PathBytes: 300, PathDepth: 12, Entries: 20, HeaderBytes: 600, XattrBytes: 200, TotalBytes: 32 << 10, IndexBytes: 8 << 10}
		s.blind, s.opts = true, whiteout.ApplyOptions{AllowLoss: anyLoss, Limits: limits}
		if _, err := s.apply(withChecksums(layer)); err != nil {
			return
		}
		var first bytes.Buffer
		_, err := whiteout.Diff(t.Context(), &first, s.lowers[0], whiteout.DiffOptions{Format: s.format, Limits: limits})
		if errors.Is(err, whiteout.ErrLimit) {
			return
		}
		assert.NilError(t, err)
		_, err = s.apply(first.Bytes())
		assert.NilError(t, err)
		assert.Assert(t, bytes.Equal(s.diff(s.lowers[0], whiteout.DiffOptions{}), first.Bytes()))
	})
}

// withChecksums mends the blocks that look like headers, so that mutations get past
// the tar reader.
func withChecksums(layer []byte) []byte {
	layer = bytes.Clone(layer)
	for rest := layer; len(rest) >= 512; rest = rest[512:] {
		if string(rest[257:262]) != "ustar" {
			continue
		}
		copy(rest[148:156], "        ")
		sum := 0
		for _, c := range rest[:512] {
			sum += int(c)
		}
		copy(rest[148:], fmt.Sprintf("%06o\x00", sum))
	}
	return layer
}
