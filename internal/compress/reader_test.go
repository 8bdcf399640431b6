package compress

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
)

const testWindow = 1 << 20

func readLayer(source io.Reader) ([]byte, error) {
	r, err := NewReader(source, testWindow)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(r, 16<<20))
}

// filter runs a command on data.
func filter(t testing.TB, data []byte, name string, args ...string) []byte {
	if _, err := exec.LookPath(name); err != nil {
		testenv.Skip(t, name, "not installed")
	}
	cmd := exec.Command(name, args...)
	cmd.Stdin = bytes.NewReader(data)
	out, err := cmd.Output()
	assert.NilError(t, err, "%s %v", name, args)
	return out
}

func compressed(t testing.TB, format Format, data []byte) []byte {
	switch format {
	case Bzip2:
		return filter(t, data, "bzip2")
	case Zstd:
		encoder, err := zstd.NewWriter(nil, zstd.WithWindowSize(testWindow))
		assert.NilError(t, err)
		return encoder.EncodeAll(data, nil)
	}
	var gzipped bytes.Buffer
	w := gzip.NewWriter(&gzipped)
	_, err := w.Write(data)
	assert.NilError(t, errors.Join(err, w.Close()))
	return gzipped.Bytes()
}

func forEachFormat(t *testing.T, test func(t *testing.T, format Format)) {
	for _, format := range []Format{Gzip, Zstd, Bzip2} {
		t.Run(string(format), func(t *testing.T) { test(t, format) })
	}
}

func assertPlainDamage(t *testing.T, err error, where int) {
	t.Helper()
	assert.ErrorIs(t, err, layer.ErrDamaged, "at %d", where)
	assert.Assert(t, !errors.Is(err, layer.ErrTrailingData), "at %d: %v", where, err)
}

func TestMembersAndPadding(t *testing.T) {
	data := slices.Concat(layertest.Tar(t, "f size=300000"), make([]byte, 300000))
	forEachFormat(t, func(t *testing.T, format Format) {
		member := compressed(t, format, data)
		for _, padding := range []int{0, 1, 2, 3, 4, 10240} {
			got, err := readLayer(iotest.HalfReader(bytes.NewReader(slices.Concat(member, member, make([]byte, padding)))))
			assert.NilError(t, err, padding)
			assert.Assert(t, bytes.Equal(got, slices.Concat(data, data)))
		}
	})
}

func TestTrailingData(t *testing.T) {
	junk := []string{
		"x", "\n", "\x00x", "\x00\x00x", "x\x00\x00\x00", strings.Repeat("signature", 20000), strings.Repeat("\x00", 99999) + "x",
		"\x1f\x8bx", "BZx", "BZh0", zstdMagic + "\x08 reserved bit",
	}
	forEachFormat(t, func(t *testing.T, format Format) {
		for size := range 12 { // so that bzip2 ends on different bits
			data := layertest.Tar(t, "f data=1"+strings.Repeat("xyz", size))
			member := compressed(t, format, data)
			for i, rest := range append(junk, "\x00"+string(member)) {
				source := bytes.NewReader(slices.Concat(member, []byte(rest)))
				got, err := readLayer(source)
				assert.ErrorIs(t, err, layer.ErrTrailingData, i)
				assert.ErrorIs(t, err, layer.ErrDamaged)
				assert.Assert(t, bytes.Equal(got, data))
				assert.Equal(t, source.Len(), 0)
			}
			_, err := readLayer(io.MultiReader(bytes.NewReader(member), strings.NewReader("junk"), iotest.ErrReader(io.ErrClosedPipe)))
			assert.Equal(t, err, io.ErrClosedPipe)
		}
	})
}

func TestBadChecksumBeforeTrailingData(t *testing.T) {
	forEachFormat(t, func(t *testing.T, format Format) {
		member := compressed(t, format, layertest.Tar(t, "f data=1"))
		for fromEnd := 2; fromEnd <= 4; fromEnd++ {
			damaged := slices.Concat(member, []byte("junk"))
			damaged[len(member)-fromEnd]++
			_, err := readLayer(bytes.NewReader(damaged))
			assertPlainDamage(t, err, fromEnd)
		}
	})
}

func TestEveryCutIsAnError(t *testing.T) {
	broken := errors.New("connection lost")
	forEachFormat(t, func(t *testing.T, format Format) {
		member := compressed(t, format, layertest.Tar(t, "f data=1"))
		two := slices.Concat(member, member)
		for cut := 4; cut < len(two); cut++ {
			if cut != len(member) {
				_, err := readLayer(bytes.NewReader(two[:cut]))
				assertPlainDamage(t, err, cut)
			}
			for _, cause := range []error{broken, io.ErrUnexpectedEOF} {
				_, err := readLayer(io.MultiReader(bytes.NewReader(two[:cut]), iotest.ErrReader(cause)))
				assert.Equal(t, err, cause, "failing at %d", cut)
			}
		}
	})
}

func TestLongGzipHeader(t *testing.T) {
	data := layertest.Tar(t, "f data=1")
	long := strings.Repeat("x", 100000)
	header := []byte(gzipStart + "\x1e" + "time" + "\x00\x03" + "\xff\xff" + long[:0xffff] + long + "\x00" + long + "\x00")
	header = binary.LittleEndian.AppendUint16(header, uint16(crc32.ChecksumIEEE(header)))
	member := slices.Concat(header, compressed(t, Gzip, data)[gzipHeaderSize:])
	assert.DeepEqual(t, filter(t, member, "gzip", "-d"), data)
	got, err := readLayer(bytes.NewReader(member))
	assert.NilError(t, err)
	assert.DeepEqual(t, got, data)
	for _, at := range []int{11, 5000, 70000, 200000, len(header) - 1} {
		_, err := readLayer(bytes.NewReader(member[:at]))
		assertPlainDamage(t, err, at)
	}
	member[200000]++
	_, err = readLayer(bytes.NewReader(member))
	assert.ErrorIs(t, err, gzip.ErrHeader)
}

// allocatedBy returns the bytes that work allocates.
func allocatedBy(work func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	work()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func TestLargeZstdWindowOfASmallLayer(t *testing.T) {
	data := layertest.Tar(t, "f size=300000")
	frame := filter(t, data, "zstd", "--long=29")
	_, err := readLayer(bytes.NewReader(frame))
	assert.ErrorIs(t, err, layer.ErrLimit)

	limits, err := layer.WithDefaults(layer.Limits{})
	assert.NilError(t, err)
	allocated := allocatedBy(func() {
		r, err := NewReader(bytes.NewReader(frame), limits.ZstdWindow)
		assert.NilError(t, err)
		got, err := io.ReadAll(r)
		assert.NilError(t, err)
		assert.Assert(t, bytes.Equal(got, data))
	})
	assert.Assert(t, allocated < 8<<20, allocated)
}

func TestGzipHeaderAndTrailer(t *testing.T) {
	data := layertest.Tar(t, "f data=1")
	var input bytes.Buffer
	w := gzip.NewWriter(&input)
	w.Name, w.Comment, w.Extra = "layer.tar", "comment", []byte("extra")
	_, err := w.Write(data)
	assert.NilError(t, errors.Join(err, w.Close()))
	got, err := readLayer(bytes.NewReader(input.Bytes()))
	assert.NilError(t, err)
	assert.DeepEqual(t, got, data)
	for fromEnd := 1; fromEnd <= 8; fromEnd++ {
		damaged := slices.Clone(input.Bytes())
		damaged[len(damaged)-fromEnd]++
		_, err := readLayer(bytes.NewReader(damaged))
		assert.ErrorIs(t, err, layer.ErrDamaged)
		assert.ErrorIs(t, err, gzip.ErrChecksum)
	}
}

func TestCompressionIsToldByContent(t *testing.T) {
	for _, known := range magics {
		if known.format != Gzip && known.format != Zstd && known.format != Bzip2 {
			_, err := readLayer(bytes.NewReader([]byte(known.magic + "rest")))
			assert.ErrorIs(t, err, layer.ErrCompression)
			assert.ErrorContains(t, err, string(known.format))
		}
	}
	layer := layertest.Tar(t, "BZh91AY")
	got, err := readLayer(bytes.NewReader(layer))
	assert.NilError(t, err)
	assert.DeepEqual(t, got, layer)
}

func FuzzZstdFramesAgreeWithTheDecoder(f *testing.F) {
	frame := compressed(f, Zstd, layertest.Tar(f, "f size=3000"))
	f.Add(slices.Concat(frame, []byte("\x50\x2a\x4d\x18\x02\x00\x00\x00hi"), compressed(f, Zstd, make([]byte, 99)), frame))
	f.Fuzz(func(t *testing.T, layer []byte) {
		if detect(layer) != Zstd {
			return
		}
		decoder, err := zstd.NewReader(bytes.NewReader(layer), zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(testWindow))
		assert.NilError(t, err)
		want, wantErr := io.ReadAll(io.LimitReader(decoder, 16<<20))
		got, err := readLayer(bytes.NewReader(layer))
		assert.Assert(t, bytes.Equal(got, want))
		padded := layer[len(layer)-1] == 0
		if wantErr == nil || !padded {
			assert.Equal(t, err == nil, wantErr == nil, "%v; alone: %v", err, wantErr)
		}
	})
}
