package tarstream

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"hash"
	"io"
	"os"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/layertest"
)

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func gzipped(t *testing.T, data []byte) []byte {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, err := w.Write(data)
	assert.NilError(t, errors.Join(err, w.Close()))
	return out.Bytes()
}

func TestDigestAndObserverSeeEverything(t *testing.T) {
	tar := layertest.Tar(t, "f size=3000000")
	want := sha256.Sum256(tar)
	for _, c := range []struct {
		input []byte
		err   error
	}{{tar, io.EOF}, {gzipped(t, tar), io.EOF}, {append(gzipped(t, tar), "junk"...), layer.ErrTrailingData}} {
		digest, observed := sha256.New(), sha256.New()
		s := ReadAhead(t.Context(), bytes.NewReader(c.input), StreamOptions{Chunks: 3, Digest: digest, Observe: func(p []byte) { observed.Write(p) }})
		assert.ErrorIs(t, s.Skip(int64(len(tar))+1), c.err)
		assert.DeepEqual(t, digest.Sum(nil), want[:])
		assert.DeepEqual(t, observed.Sum(nil), want[:])
		s.Close()
	}
}

func TestSmallLayerAllocatesLittle(t *testing.T) {
	input := gzipped(t, layertest.Tar(t, "f size=20000"))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	s := ReadAhead(t.Context(), bytes.NewReader(input), StreamOptions{Chunks: 8})
	assert.Equal(t, s.Skip(1<<20), io.EOF)
	s.Close()
	runtime.ReadMemStats(&after)
	assert.Assert(t, after.TotalAlloc-before.TotalAlloc < 256<<10, after.TotalAlloc-before.TotalAlloc)
}

func TestReadsGrow(t *testing.T) {
	for _, start := range [][]byte{nil, gzipped(t, nil)} {
		source := bytes.NewReader(slices.Concat(start, make([]byte, 20<<20)))
		largest := 0
		s := ReadAhead(t.Context(), readerFunc(func(p []byte) (int, error) {
			largest = max(largest, len(p))
			return source.Read(p)
		}), StreamOptions{Chunks: 2})
		assert.Equal(t, s.Skip(1<<30), io.EOF)
		s.Close()
		assert.Equal(t, largest, 1<<20)
	}
}

// idle can seek, and its reads return nothing.
type idle struct {
	io.Seeker
	onRead func()
}

func (r idle) Read([]byte) (int, error) {
	r.onRead()
	return 0, nil
}

func TestEmptyReads(t *testing.T) {
	for name, read := range map[string]func(context.Context, io.Reader) error{
		"Stream": func(ctx context.Context, r io.Reader) error {
			s := ReadAhead(ctx, r, StreamOptions{Chunks: 2})
			defer s.Close()
			return s.Skip(1)
		},
		"Window": func(ctx context.Context, r io.Reader) error {
			_, err := NewWindow(ctx, r)
			return err
		},
	} {
		seeker := bytes.NewReader(make([]byte, 1024))
		assert.ErrorIs(t, read(t.Context(), idle{seeker, func() {}}), io.ErrNoProgress, name)

		seeker.Reset(make([]byte, 1024))
		ctx, cancel := context.WithCancel(t.Context())
		var reads atomic.Int32
		assert.ErrorIs(t, read(ctx, idle{seeker, func() { reads.Add(1); cancel() }}), context.Canceled, name)
		assert.Equal(t, reads.Load(), int32(1), name)
	}
}

func TestNoReadBeginsAfterClose(t *testing.T) {
	entered, release := make(chan bool, maxEmptyReads), make(chan bool)
	s := ReadAhead(t.Context(), idle{onRead: func() { entered <- true; <-release }}, StreamOptions{Chunks: 2, Digest: sha256.New()})
	<-entered
	s.Close()
	close(release)
	select {
	case <-s.produced:
	case <-time.After(time.Minute):
		t.Fatal("the goroutine outlived its Read")
	}
	assert.Equal(t, len(entered), 0)
}

type panickingHash struct{ hash.Hash }

func TestPanicsAreErrors(t *testing.T) {
	for _, s := range []*Stream{
		ReadAhead(t.Context(), readerFunc(func([]byte) (int, error) { panic("reader") }), StreamOptions{Chunks: 1, Digest: sha256.New()}),
		ReadAhead(t.Context(), readerFunc(func(p []byte) (int, error) { return len(p) + 1, nil }), StreamOptions{Chunks: 1}),
		ReadAhead(t.Context(), bytes.NewReader([]byte("data")), StreamOptions{Chunks: 1, Digest: panickingHash{}}),
	} {
		assert.ErrorContains(t, s.Skip(1), "panicked: ")
		s.Close()
	}
}

func TestWindowGivesTheFilesBytes(t *testing.T) {
	tar := layertest.Tar(t, "a size=700", "b size=2000000", "c data=1", "d size=512")
	name := t.TempDir() + "/tar"
	assert.NilError(t, os.WriteFile(name, tar, 0o600))
	for _, stride := range []int{0, 412, 1436, 2000000} { // on and off the headers
		file, err := os.Open(name)
		assert.NilError(t, err)
		w, err := NewWindow(t.Context(), file)
		assert.NilError(t, err)
		got := make([]byte, 100)
		for offset := 0; offset+len(got)+stride <= len(tar); offset += len(got) + stride {
			_, err := io.ReadFull(w, got)
			assert.NilError(t, errors.Join(err, w.Skip(int64(stride))))
			assert.Assert(t, bytes.Equal(got, tar[offset:][:len(got)]), "at %d", offset)
		}
		assert.Equal(t, w.Skip(int64(len(tar))), io.EOF)
		w.Close()
		assert.NilError(t, file.Close())
	}
}
