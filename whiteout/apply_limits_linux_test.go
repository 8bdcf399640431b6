package whiteout_test

import (
	"archive/tar"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
	"github.com/unionkit/unionkit/xattrscan"
)

// sparseTar has files of the given sizes that are all hole but their first byte.
func sparseTar(t *testing.T, sizes ...int64) []byte {
	var entries []string
	for i, size := range sizes { // archive/tar refuses to write these records under their own names
		entries = append(entries, fmt.Sprintf("f%d data=x pax:XXX.sparse.numblocks=1 pax:XXX.sparse.map=0,1 pax:XXX.sparse.size=%d", i, size))
	}
	return bytes.ReplaceAll(layertest.Tar(t, entries...), []byte("XXX."), []byte("GNU."))
}

func TestHolesCountTowardTotalBytes(t *testing.T) {
	testenv.NeedMount(t)
	const limit = 1 << 20
	for _, test := range []struct {
		sizes []int64
		want  error
	}{
		{[]int64{limit / 3, limit / 3}, nil},
		{[]int64{limit / 2, limit / 2}, whiteout.ErrLimit},
		{[]int64{1000, 1<<63 - 1}, whiteout.ErrLimit},
	} {
		layer := sparseTar(t, test.sizes...)
		s := newStack(t, whiteout.AUFS)
		s.opts.Limits.TotalBytes = limit
		_, err := s.apply(layer)
		assert.ErrorIs(t, err, test.want)
		_, err = xattrscan.Scan(t.Context(), bytes.NewReader(layer), xattrscan.Options{Limits: xattrscan.Limits{TotalBytes: limit}})
		assert.ErrorIs(t, err, test.want)
	}
}

func TestFlatDeletesNothingInAVolume(t *testing.T) {
	testenv.NeedMount(t)
	for _, entries := range []string{
		".wh.d, d/volume/", "d/.wh..wh..opq, d/volume/new", "d/volume/.wh..wh..opq", ".wh..wh..opq, d/volume/sub/",
		"d data=1", "d/volume link=x", "d/volume/sub data=1", "d/volume/sub/.wh.kept", "f, d hard=f", "l/.wh..wh..opq",
	} {
		s := newStack(t, whiteout.Flat)
		s.push("d/volume/, l link=d/volume")
		source := s.newDir() // a bind from the same filesystem has the same device number
		assert.NilError(t, os.MkdirAll(source+"/sub/kept", 0o755))
		assert.NilError(t, unix.Mount(source, s.lowers[0]+"/d/volume", "", unix.MS_BIND, ""))
		_, err := s.apply(tarOf(t, entries))
		assert.ErrorIs(t, err, unix.EBUSY, entries)
		assert.DeepEqual(t, layertest.List(t, source+"/sub"), []string{"kept"})
	}
}

func TestFullDiskIsNoLoss(t *testing.T) {
	testenv.NeedMount(t)
	testenv.NeedKernel(t, testenv.TmpfsUserXattrs)
	for _, size := range []int{200, 6000} {
		s := newStack(t, whiteout.AUFS)
		testenv.Tmpfs(t, s.dir, "nr_inodes=13")
		s.opts.AllowLoss = anyLoss
		var entries []string
		for i := range 10 {
			entries = append(entries, fmt.Sprintf("%d/ x:user.a=%s", i, strings.Repeat("v", size)))
		}
		_, err := s.apply(layertest.Tar(t, entries...))
		assert.ErrorIs(t, err, unix.ENOSPC)
	}
}

func TestXattrTooLargeForExt4IsALoss(t *testing.T) {
	s := &stack{t: t, format: whiteout.AUFS, dir: testenv.LoopDir(t, "ext4")}
	layer := tarOf(t, "f x:user.a="+strings.Repeat("v", 6000))
	_, err := s.apply(layer)
	assert.ErrorIs(t, err, whiteout.ErrLoss)
	s.opts.AllowLoss = whiteout.LossXattrs
	result, err := s.apply(layer)
	assert.NilError(t, err)
	assert.Equal(t, result.Losses[0].Xattr, "user.a")
}

func TestDroppedSetgidIsALoss(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.AUFS)
	// Capabilities belong to a thread. This one ends with the test, and with one
	// worker Apply makes every call on it.
	runtime.LockOSThread()
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	assert.NilError(t, unix.Capget(&header, &sets[0]))
	sets[0].Effective &^= 1 << unix.CAP_FSETID
	assert.NilError(t, unix.Capset(&header, &sets[0]))
	s.opts.Workers = 1
	for _, entry := range []string{"f mode=2755 gid=42", "f/ mode=2775 gid=42", "f fifo mode=2755 gid=42"} {
		s.opts.AllowLoss = whiteout.LossXattrs
		_, err := s.apply(tarOf(t, entry))
		assert.ErrorIs(t, err, whiteout.ErrLoss, entry)
		s.opts.AllowLoss = whiteout.LossOwners
		losses := s.push(entry).Losses
		assert.Equal(t, len(losses), 1)
		assert.ErrorContains(t, losses[0].Err, "chmod")
	}
}

func TestOwnerThatANamespaceHidesIsNotCopied(t *testing.T) {
	if !testenv.InUserNS(t) {
		return
	}
	// The machine's root stands in for a read-only store that belongs to its root user.
	opts := whiteout.ApplyOptions{Format: whiteout.AUFS, Lowers: []string{"/"}}
	info, err := os.Stat("/")
	assert.NilError(t, err)
	if info.Sys().(*syscall.Stat_t).Uid == 0 {
		testenv.Skip(t, "root", "the machine's root directory is the caller's")
	}
	_, err = whiteout.Apply(t.Context(), t.TempDir()+"/l", bytes.NewReader(tarOf(t, "")), opts)
	assert.ErrorIs(t, err, whiteout.ErrLoss)
	opts.AllowLoss = whiteout.LossOwners
	result, err := whiteout.Apply(t.Context(), t.TempDir()+"/l", bytes.NewReader(tarOf(t, "")), opts)
	assert.NilError(t, err)
	assert.Equal(t, result.Losses[0].Kind, whiteout.LossOwners)
}

func TestConvertCopiesAFileWithManyNames(t *testing.T) {
	names := 33000 // ext4 allows 65,000
	if testing.Short() {
		names = 8001 // which are no longer shared
	}
	dir := testenv.LoopDir(t, "ext4")
	assert.NilError(t, os.Mkdir(dir+"/source", 0o755))
	assert.NilError(t, os.WriteFile(dir+"/source/f", []byte("x"), 0o644))
	for i := range names - 1 {
		assert.NilError(t, os.Link(dir+"/source/f", fmt.Sprint(dir, "/source/", i)))
	}
	opts := whiteout.ConvertOptions{From: whiteout.AUFS, To: whiteout.Overlay, Base: true}
	assert.NilError(t, whiteout.Convert(t.Context(), dir+"/new", dir+"/source", opts))
	var st unix.Stat_t
	assert.NilError(t, unix.Stat(dir+"/new/f", &st))
	assert.Equal(t, int(st.Nlink), names)
}

func TestApplyHoldsFewDescriptors(t *testing.T) {
	testenv.NeedMount(t)
	var entries []string
	for i := range 600 { // a directory for each file, and two deep ones in turn
		entries = append(entries, fmt.Sprintf("d%d/f", i))
		if i%100 == 0 {
			entries = append(entries, fmt.Sprintf("deep%d/%sf%d", i/100%2, strings.Repeat("n/", 300), i))
		}
	}
	s := newStackInMemory(t, whiteout.AUFS)
	s.opts.Workers = 2
	var limit unix.Rlimit
	assert.NilError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	documented := uint64(len(layertest.List(t, "/proc/self/fd")) + 40 + 17*s.opts.Workers)
	assert.NilError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: documented, Max: limit.Max}))
	defer func() { assert.NilError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)) }()
	_, err := s.apply(layertest.Tar(t, entries...))
	assert.NilError(t, err)
}

func TestQueuedFilesKeepNoHeaderAlive(t *testing.T) {
	testenv.NeedMount(t)
	const headerBytes, files = 900_000, 40
	long := strings.Repeat("t", 200)
	for _, kind := range []string{"x:user.a=b", "link=" + long} {
		var parts []io.Reader
		one := withoutEndMarker(tarOf(t, "NAME "+kind+" pax:path=00/"+long+" pax:comment="+strings.Repeat("x", headerBytes)))
		for range files {
			parts = append(parts, bytes.NewReader(one))
		}
		var first, most uint64
		count := 0
		opts := whiteout.ApplyOptions{Format: whiteout.AUFS, Base: true, Filter: func(h *tar.Header) (bool, error) {
			var stats runtime.MemStats
			runtime.GC()
			runtime.ReadMemStats(&stats)
			first, most = cmp.Or(first, stats.HeapAlloc), max(most, stats.HeapAlloc)
			count++
			h.Name = fmt.Sprint(count)
			return true, nil
		}}
		_, err := whiteout.Apply(t.Context(), testenv.TempDir(t)+"/l", io.MultiReader(parts...), opts)
		assert.NilError(t, err)
		assert.Assert(t, most-first < files*headerBytes/4, "%s: the heap grew by %d bytes", kind, most-first)
	}
}

func TestApplyIsTheSameWithAnyWorkers(t *testing.T) {
	testenv.NeedMount(t)
	var entries []string
	for i := range 400 {
		entries = append(entries, fmt.Sprintf("d%d/f%d size=%d", i/20, i%15, i*i%40000))
	}
	var trees []layertest.Tree
	for _, workers := range []int{1, 2, 64} {
		s := newStackInMemory(t, whiteout.AUFS)
		s.opts.Workers = workers
		s.push(strings.Join(entries, ","))
		trees = append(trees, s.tree())
		assertEqualTrees(t, trees[len(trees)-1], trees[0])
	}
}

// FuzzApplyReassembleAndScan checks that whatever applies comes back from its recipe, that
// the scanner accepts it, and that its diff applies and gives the same diff.
func FuzzApplyReassembleAndScan(f *testing.F) {
	for _, c := range layertest.Cases(f) {
		if len(c.Layers[len(c.Layers)-1]) < 8<<10 && !testing.Short() {
			f.Add(c.Layers[len(c.Layers)-1], false)
		}
	}
	f.Add([]byte("\x00\x01\x02\x13\x24\x35\x46\x57\x68\x79\x8a\x9b"), true)
	limits := whiteout.Limits{Entries: 2000, TotalBytes: 8 << 20, IndexBytes: 8 << 20, HeaderBytes: 64 << 10, ZstdWindow: 8 << 20}
	f.Fuzz(func(t *testing.T, layer []byte, generated bool) {
		testenv.NeedMount(t)
		if generated {
			layer = layertest.Tar(t, entriesFromBytes(layer)...)
		}
		s := newStackInMemory(t, whiteout.AUFS)
		s.opts.Limits, s.opts.AllowLoss = limits, anyLoss
		s.push("a/ mode=700, a/b data=1, a/c hard=a/b, b link=a, c/a link=../b, c/b/c")
		if _, err := s.applyAndReassemble(layer); err != nil {
			assert.Assert(t, !strings.Contains(err.Error(), "panic"), "%v", err)
			return
		}
		_, err := xattrscan.Scan(t.Context(), bytes.NewReader(layer), xattrscan.Options{})
		assert.Assert(t, err == nil || errors.Is(err, unix.ELOOP), "%v", err) // a lower's symlink can break a loop
		diff := s.diff(s.lowers[0], whiteout.DiffOptions{Lowers: s.lowers[1:]})
		s.lowers = s.lowers[1:]
		s.opts.Limits = whiteout.Limits{}
		_, err = s.apply(diff)
		assert.NilError(t, err)
		again := s.diff(s.lowers[0], whiteout.DiffOptions{Lowers: s.lowers[1:]})
		assert.Equal(t, describeTar(t, again), describeTar(t, diff))
	})
}

// entriesFromBytes makes an entry of each two bytes. A fuzzer that changes a tar
// directly seldom keeps its checksums right.
func entriesFromBytes(data []byte) (entries []string) {
	path := func(bits byte) string {
		names := []string{"a", "b", "c", ".."}
		return strings.Join([]string{names[bits&3], names[bits>>2&3%3], names[bits>>4&3%3]}[:1+bits>>6%3], "/")
	}
	for pair := range slices.Chunk(data[:min(len(data)&^1, 64)], 2) {
		name, other := path(pair[0]), path(pair[1]>>3|pair[1]<<3&0x40)
		dir, base := filepath.Split(name)
		entries = append(entries, [8]string{
			name + "/ mode=750", name + " data=" + other, name + " link=" + other, name + " link=/" + other,
			name + " hard=" + other, dir + ".wh." + base, name + "/.wh..wh..opq", name + " x:user.k=" + other,
		}[pair[1]&7])
	}
	return entries
}

// With this many lowers and whiteouts, Apply lists the directory to look them up.
func TestManyWhiteoutsOverManyLowers(t *testing.T) {
	eachFormat(t, layeredFormats, func(t *testing.T, s *stack) {
		for i := range 10 {
			s.push(fmt.Sprintf("z%d, .wh.z%d, kept", i, i-5))
		}
		var entries []string
		for i := range 100 {
			entries = append(entries, fmt.Sprint(".wh.absent", i), fmt.Sprint(".wh.z", i))
		}
		s.push(strings.Join(entries, ","))
		assert.Equal(t, s.tree().String(), "kept")
		assert.Equal(t, len(withoutRecord(layertest.List(t, s.lowers[0]))), 5)
	})
}
