package compress

import (
	"bufio"
	"bytes"
	"compress/flate"
	"errors"
	"io"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/iotest"

	klauspost "github.com/klauspost/compress/flate"
	"gotest.tools/v3/assert"
)

const trailer = "trailer!"

// buffered makes a Source of a bufio.Reader.
type buffered struct{ reader *bufio.Reader }

func (b buffered) Peek(n int) ([]byte, error) {
	_, err := b.reader.Peek(n)
	data, _ := b.reader.Peek(b.reader.Buffered())
	return data, err
}

func (b buffered) Discard(n int) { _, _ = b.reader.Discard(n) }

// sample has matches of every length and distance, and a few rare literals, which
// get the longest codes.
func sample(size int) []byte {
	random := rand.New(rand.NewPCG(1, uint64(size)))
	data := make([]byte, 0, size)
	for len(data) < size {
		if len(data) == 0 || random.IntN(20) > 0 {
			data = append(data, byte(8*bits.TrailingZeros32(random.Uint32())+random.IntN(8)))
			continue
		}
		distance := 1 + random.IntN(min(len(data), historySize>>random.IntN(16)))
		for range random.IntN(2 * longestMatch >> random.IntN(8)) {
			data = append(data, data[len(data)-distance])
		}
	}
	return data[:size]
}

func deflate(t testing.TB, data []byte, level int) []byte {
	var out bytes.Buffer
	w, err := flate.NewWriter(&out, level)
	assert.NilError(t, err)
	for part := range slices.Chunk(data, 1+len(data)/3) {
		_, err := w.Write(part)
		assert.NilError(t, errors.Join(err, w.Flush()))
	}
	assert.NilError(t, w.Close())
	return out.Bytes()
}

func TestRoundTrip(t *testing.T) {
	noise := make([]byte, historySize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise) // never fails
	r := new(inflater)
	for i, data := range [][]byte{nil, sample(20), sample(3 * windowSize), make([]byte, 2*windowSize), bytes.Repeat(noise, 20)} {
		for _, level := range []int{flate.NoCompression, flate.HuffmanOnly, flate.BestSpeed, flate.BestCompression} {
			member := append(deflate(t, data, level), trailer...)
			for _, source := range []io.Reader{bytes.NewReader(member), iotest.OneByteReader(bytes.NewReader(member))} {
				input := bufio.NewReader(source)
				r.Reset(buffered{input})
				got, err := io.ReadAll(r)
				assert.NilError(t, err, "sample %d, level %d", i, level)
				assert.Assert(t, bytes.Equal(got, data), "sample %d, level %d", i, level)
				assert.NilError(t, iotest.TestReader(input, []byte(trailer)))
			}
		}
	}
}

// expectAsStandard compares with compress/flate: the data, the verdict and the end.
func expectAsStandard(t *testing.T, r *inflater, data []byte) {
	const limit = 4 * windowSize
	member := slices.Concat(data, []byte(trailer))
	standard, input := bytes.NewReader(member), bufio.NewReaderSize(bytes.NewReader(member), 16+len(data)%100)
	want, wantErr := io.ReadAll(io.LimitReader(flate.NewReader(standard), limit))
	r.Reset(buffered{input})
	got, err := io.ReadAll(io.LimitReader(r, limit))
	if standard.Len() < len(trailer) { // it ran into the trailer, where we may stop sooner
		assert.Assert(t, bytes.HasPrefix(want, got) || wantErr != nil && bytes.HasPrefix(got, want))
		return
	}
	assert.Assert(t, bytes.Equal(got, want), "%x", data)
	if len(want) == limit {
		return
	}
	assert.Equal(t, err == nil, wantErr == nil, "%x: %v; standard: %v", data, err, wantErr)
	if rest, _ := io.ReadAll(input); err == nil {
		assert.Equal(t, len(rest), standard.Len())
	}
}

func smallStreams(t testing.TB) [][]byte {
	return [][]byte{
		deflate(t, sample(30), flate.NoCompression),
		deflate(t, sample(60), flate.BestCompression),
		deflate(t, sample(3000), flate.BestCompression),
		deflate(t, make([]byte, 9000), flate.BestSpeed),
	}
}

func TestEveryFlippedBit(t *testing.T) {
	r := new(inflater)
	for _, data := range smallStreams(t) {
		for bit := range 8 * len(data) {
			data[bit/8] ^= 1 << (bit % 8)
			expectAsStandard(t, r, data)
			data[bit/8] ^= 1 << (bit % 8)
		}
	}
}

// Blocks of fixed codes share their tables, which a dynamic block replaces.
func TestFixedAndDynamicBlocksAlternate(t *testing.T) {
	const fixed, dynamic = 1, 2
	var data []byte
	for _, kind := range []byte{fixed, fixed, dynamic, fixed, dynamic} {
		part := []byte("abcabcabc")
		if kind == dynamic {
			part = sample(3000)
		}
		var out bytes.Buffer
		w, err := flate.NewWriter(&out, flate.BestCompression)
		assert.NilError(t, err)
		_, err = w.Write(part)
		assert.NilError(t, errors.Join(err, w.Flush()))
		assert.Equal(t, out.Bytes()[0]>>1&3, kind)
		data = append(data, out.Bytes()...)
	}
	expectAsStandard(t, new(inflater), append(data, deflate(t, nil, flate.NoCompression)...))
}

func FuzzAgreesWithTheStandardLibrary(f *testing.F) {
	for _, data := range smallStreams(f) {
		f.Add(data)
	}
	f.Add(deflate(f, make([]byte, 2*windowSize), flate.BestCompression))
	r := new(inflater)
	f.Fuzz(func(t *testing.T, data []byte) { expectAsStandard(t, r, data) })
}

// BenchmarkInflate shows whether this package still earns its place.
func BenchmarkInflate(b *testing.B) {
	const size = 16 << 20
	member := append(deflate(b, sample(size), flate.DefaultCompression), trailer...)
	for name, open := range map[string]func(*bufio.Reader) io.Reader{
		"ours":      func(input *bufio.Reader) io.Reader { r := new(inflater); r.Reset(buffered{input}); return r },
		"klauspost": func(input *bufio.Reader) io.Reader { return klauspost.NewReader(input) },
	} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(size)
			for b.Loop() {
				_, err := io.Copy(io.Discard, open(bufio.NewReaderSize(bytes.NewReader(member), 64<<10)))
				assert.NilError(b, err)
			}
		})
	}
}
