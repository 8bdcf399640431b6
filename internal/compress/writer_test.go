package compress

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"gotest.tools/v3/assert"
)

// mixture has stretches of text, noise, zeros and repeats of what came long before.
func mixture(size int) []byte {
	source := rand.NewChaCha8([32]byte{})
	random := rand.New(source)
	data := make([]byte, 0, size)
	for len(data) < size {
		stretch := make([]byte, 1+random.IntN(50000))
		switch random.IntN(5) {
		case 0:
			_, _ = source.Read(stretch) // never fails
		case 1:
			for text := stretch[:0]; len(text) < len(stretch)-20; {
				text = fmt.Appendf(text, "line %d\n", random.IntN(3000))
			}
		case 2, 3:
			copy(stretch, data[random.IntN(len(data)+1):])
		}
		data = append(data, stretch...)
	}
	return data[:size]
}

// recorder keeps the size of each write.
type recorder struct {
	bytes.Buffer
	sizes []int
}

func (r *recorder) Write(p []byte) (int, error) {
	r.sizes = append(r.sizes, len(p))
	return r.Buffer.Write(p)
}

func write(t *testing.T, opts Options, data []byte, step int) *recorder {
	out := new(recorder)
	w, err := NewWriter(t.Context(), out, opts)
	assert.NilError(t, err)
	for part := range slices.Chunk(data, step) {
		n, err := w.Write(part)
		assert.NilError(t, err)
		assert.Equal(t, n, len(part))
	}
	assert.NilError(t, w.Close())
	return out
}

func TestSameBytesForAnyWorkers(t *testing.T) {
	cases := []Options{{Format: Gzip}, {Format: Zstd}}
	if !testing.Short() {
		cases = append(cases, Options{Format: Gzip, Level: 1}, Options{Format: Gzip, Level: 7}, Options{Format: Zstd, Level: 1}, Options{Format: Zstd, Level: 7})
	}
	all := mixture(4*zstdFrameSize + 12345)
	for _, opts := range cases {
		data := all
		if opts.Format == Gzip {
			data = all[:5*gzipBlockSize+12345]
		}
		opts.Workers = 1
		want := write(t, opts, data, len(data)).Bytes()
		for _, opts.Workers = range []int{2, 64} {
			got := write(t, opts, data, 1000*opts.Workers+1).Bytes()
			assert.Assert(t, bytes.Equal(got, want), "%+v", opts)
		}
		assert.Assert(t, bytes.Equal(filter(t, want, string(opts.Format), "-d"), data), "%+v", opts)
	}
}

func TestSizesAroundABlock(t *testing.T) {
	data := mixture(zstdFrameSize + 1)
	for format, blockSize := range map[Format]int{Gzip: gzipBlockSize, Zstd: zstdFrameSize} {
		for _, size := range []int{0, 1, blockSize - 1, blockSize, blockSize + 1} {
			r, err := NewReader(write(t, Options{Format: format}, data[:size], 1<<20), zstdFrameSize)
			assert.NilError(t, err)
			assert.Equal(t, r.format, format)
			got, err := io.ReadAll(r)
			assert.NilError(t, err)
			assert.Assert(t, bytes.Equal(got, data[:size]), "%s, %d", format, size)
		}
	}
}

func TestGzipIsOneMemberInLargeWrites(t *testing.T) {
	data := slices.Concat(mixture(2<<20), make([]byte, 5<<20), mixture(1<<20), make([]byte, 2<<20))
	out := write(t, Options{Format: Gzip}, data, 512)
	assert.Assert(t, slices.Min(out.sizes[:len(out.sizes)-1]) >= 64<<10, out.sizes)
	r, err := gzip.NewReader(out)
	assert.NilError(t, err)
	r.Multistream(false)
	got, err := io.ReadAll(r)
	assert.NilError(t, err)
	assert.Assert(t, bytes.Equal(got, data))
	assert.Equal(t, out.Len(), 0)
}

func TestLevels(t *testing.T) {
	data := mixture(300000)
	size := func(format Format, level int) int {
		return write(t, Options{Format: format, Level: level}, data, len(data)).Len()
	}
	assert.Equal(t, size(None, 0), len(data))
	assert.Assert(t, size(Gzip, 9) < size(Gzip, 1))
	assert.Assert(t, size(Zstd, 22) < size(Zstd, 1))
	for _, opts := range []Options{
		{Level: 1}, {Format: Gzip, Level: -1}, {Format: Gzip, Level: 10}, {Format: Zstd, Level: 23}, {Format: Bzip2}, {Format: Gzip, Workers: -1},
	} {
		_, err := NewWriter(t.Context(), io.Discard, opts)
		assert.ErrorIs(t, err, fs.ErrInvalid, "%+v", opts)
	}
}

func TestMemoryPerWorker(t *testing.T) {
	const workers = 2
	noise := make([]byte, zstdFrameSize) // which gives the largest output
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	liveHeap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	for opts, perWorker := range map[Options]int64{
		{Format: Gzip}: 4 << 20, {Format: Gzip, Level: 9}: 4 << 20, {Format: Zstd}: 16 << 20, {Format: Zstd, Level: 22}: 56 << 20,
	} {
		if opts.Level != 0 && testing.Short() {
			continue
		}
		opts.Workers = workers
		before := liveHeap()
		w, err := NewWriter(t.Context(), io.Discard, opts)
		assert.NilError(t, err)
		for range 2 * (workers + spareBlocks) {
			_, err := w.Write(noise[:w.blockSize])
			assert.NilError(t, err)
		}
		used := liveHeap() - before
		w.Abandon()
		assert.Assert(t, used <= (workers+2)*perWorker, "%+v: %d KiB", opts, used>>10)
	}
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func TestEndingEarly(t *testing.T) {
	data := mixture(6 << 20)
	before := runtime.NumGoroutine()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	for _, c := range []struct {
		destination writerFunc
		want        error
	}{
		{func([]byte) (int, error) { return 0, io.ErrClosedPipe }, io.ErrClosedPipe},
		{func([]byte) (int, error) { return 1, nil }, io.ErrShortWrite},
		{func(p []byte) (int, error) { cancel(); return len(p), nil }, context.Canceled},
	} {
		w, err := NewWriter(ctx, c.destination, Options{Format: Gzip, Workers: 1})
		assert.NilError(t, err)
		_, err = w.Write(data)
		assert.ErrorIs(t, err, c.want)
		assert.ErrorIs(t, w.Close(), c.want)
	}

	var out bytes.Buffer
	w, err := NewWriter(t.Context(), &out, Options{Format: Gzip, Workers: 8})
	assert.NilError(t, err)
	_, err = w.Write(data)
	assert.NilError(t, err)
	w.Abandon()
	assert.ErrorIs(t, w.Close(), fs.ErrClosed)
	assert.Equal(t, out.Len(), 0)
	for start := time.Now(); runtime.NumGoroutine() > before; runtime.Gosched() {
		assert.Assert(t, time.Since(start) < time.Minute, "a goroutine is left")
	}
}
