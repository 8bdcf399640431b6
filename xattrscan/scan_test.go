package xattrscan_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/xattrscan"
)

type unseekable struct{ io.Reader }

// scan checks that seeking in memory, seeking in a file and streaming agree.
func scan(t *testing.T, layer []byte, opts xattrscan.Options) (xattrscan.Report, error) {
	t.Helper()
	file, err := os.CreateTemp("", "layer")
	assert.NilError(t, err)
	defer os.Remove(file.Name())
	defer file.Close()
	const offset = 100 // so that blocks are not aligned
	_, writeErr := file.WriteAt(layer, offset)
	_, seekErr := file.Seek(offset, io.SeekStart)
	assert.NilError(t, errors.Join(writeErr, seekErr))

	report, err := xattrscan.Scan(t.Context(), bytes.NewReader(layer), opts)
	for _, input := range []io.Reader{file, unseekable{bytes.NewReader(layer)}} {
		other, otherErr := xattrscan.Scan(t.Context(), input, opts)
		assert.Equal(t, fmt.Sprint(other), fmt.Sprint(report))
		assert.Equal(t, fmt.Sprint(otherErr), fmt.Sprint(err))
	}
	if err != nil {
		assert.DeepEqual(t, report, xattrscan.Report{})
	}
	return report, err
}

func feed(t *testing.T, layer []byte) (xattrscan.Report, error) {
	var scanner xattrscan.Scanner
	for _, h := range layertest.Headers(t, layer) {
		_ = scanner.Add(h) // Finish repeats it
	}
	return scanner.Finish()
}

func TestLayerCases(t *testing.T) {
	for _, c := range layertest.Cases(t) {
		t.Run(c.Name, func(t *testing.T) {
			for i, want := range c.Scan {
				report, err := scan(t, c.Layers[i], xattrscan.Options{})
				assert.NilError(t, err)
				assert.Equal(t, [3]bool{report.Xattrs, report.Opaque, report.Whiteouts}, [3]bool{want.Xattrs, want.Opaque, want.Whiteouts}, "layer %d", i)
				assert.Equal(t, report.CanDisableXattrs(), !want.Xattrs && !want.Opaque)
			}
			// Whether a hard link's target exists depends on the other layers.
			if c.Error != nil && !strings.Contains(c.Name, "hardlink") {
				_, err := scan(t, c.Layers[c.Error.Layer], xattrscan.Options{})
				assert.ErrorIs(t, err, xattrscan.ErrDamaged)
			}
		})
	}
}

func TestFindings(t *testing.T) {
	for entries, want := range map[string]xattrscan.Report{
		"a, d/, d/b":                             {},
		"a, b x:user.empty=, c x:user.k=v":       {Xattrs: true, XattrsPath: "b"},
		"./ x:user.k=v":                          {Xattrs: true, XattrsPath: "."},
		"d/.wh.a, .wh.b":                         {Whiteouts: true, WhiteoutsPath: "d/a"},
		".wh..wh..opq, d/.wh..wh..opq":           {Opaque: true, OpaquePath: "."},
		"d/e/f, d/.wh.e":                         {Opaque: true, OpaquePath: "d/e", Whiteouts: true, WhiteoutsPath: "d/e"},
		".wh.d, ./d//f":                          {Opaque: true, OpaquePath: "d", Whiteouts: true, WhiteoutsPath: "d"},
		"d data=1, d/":                           {Opaque: true, OpaquePath: "d"},
		"l link=d, m hard=l, m/s/f, d/.wh.s":     {Opaque: true, OpaquePath: "d/s", Whiteouts: true, WhiteoutsPath: "d/s"},
		"l link=d, l/f":                          {},
		".wh..wh.aufs, .wh..wh.plnk/1.2, a/b.wh": {},
	} {
		want.Complete = true
		layer := layertest.Tar(t, strings.Split(entries, ", ")...)
		report, err := scan(t, layer, xattrscan.Options{})
		assert.NilError(t, err)
		assert.DeepEqual(t, report, want)
	}
}

func TestEveryFileIsRemembered(t *testing.T) {
	var files []string
	for i := range 3000 {
		files = append(files, fmt.Sprintf("d%d/f%d", i%50, i/50))
	}
	layer := layertest.Tar(t, files...)
	layer = layer[:len(layer)-1024]
	for dir, opaque := range map[string]bool{"d0/f0/": true, "d25/f30/": true, "d49/f59/": true, "d49/f60/": false, "d50/f0/": false} {
		report, err := scan(t, slices.Concat(layer, layertest.Tar(t, dir)), xattrscan.Options{})
		assert.NilError(t, err)
		assert.Equal(t, report.Opaque, opaque, dir)
	}
}

// A directory with a size has no data, which leads reading ahead astray.
func TestSizeWithoutData(t *testing.T) {
	var layer bytes.Buffer
	w := tar.NewWriter(&layer)
	for i := range 2000 {
		header := &tar.Header{Name: fmt.Sprintf("d%d/", i), Typeflag: tar.TypeDir, Size: int64(i % 7 * 700)}
		if i == 1500 {
			header.PAXRecords = map[string]string{"SCHILY.xattr.user.k": "v"}
		}
		assert.NilError(t, w.WriteHeader(header))
	}
	assert.NilError(t, w.Close())
	for _, stopEarly := range []bool{false, true} {
		report, err := scan(t, layer.Bytes(), xattrscan.Options{StopEarly: stopEarly})
		assert.NilError(t, err)
		assert.Equal(t, report.XattrsPath, "d1500")
	}
}

func TestHeadersGiveTheSameReport(t *testing.T) {
	for seed := range uint64(500) {
		layer := layertest.Tar(t, layertest.RandomEntries(rand.New(rand.NewPCG(seed, 0)), true)...)
		want, wantErr := scan(t, layer, xattrscan.Options{})
		report, err := feed(t, layer)
		assert.DeepEqual(t, report, want)
		assert.Equal(t, fmt.Sprint(err), fmt.Sprint(wantErr))
	}
}

func TestScannerReadsBuiltHeaders(t *testing.T) {
	scanner := xattrscan.NewScanner(xattrscan.Options{})
	assert.NilError(t, scanner.Add(&tar.Header{Name: "f", Xattrs: map[string]string{"user.k": "v"}})) //nolint:staticcheck // callers still fill it
	report, err := scanner.Finish()
	assert.NilError(t, err)
	assert.Assert(t, report.Xattrs)

	assert.ErrorIs(t, scanner.Add(&tar.Header{Name: ".wh."}), xattrscan.ErrDamaged)
	assert.ErrorIs(t, scanner.Add(&tar.Header{Name: "g"}), xattrscan.ErrDamaged)
	report, err = scanner.Finish()
	assert.ErrorIs(t, err, xattrscan.ErrDamaged)
	assert.DeepEqual(t, report, xattrscan.Report{})
	assert.Assert(t, !report.CanDisableXattrs())
}

type countingFile struct {
	io.ReadSeeker
	read int
}

func (c *countingFile) Read(p []byte) (int, error) {
	n, err := c.ReadSeeker.Read(p)
	c.read += n
	return n, err
}

func TestSeeksPastData(t *testing.T) {
	layer := layertest.Tar(t, "a size=4000000", "b size=4000000", "c x:user.k=v")
	file := &countingFile{ReadSeeker: bytes.NewReader(append([]byte("prefix"), layer...))}
	_, err := file.Seek(6, io.SeekStart)
	assert.NilError(t, err)
	report, err := xattrscan.Scan(t.Context(), file, xattrscan.Options{})
	assert.NilError(t, err)
	assert.Equal(t, report.XattrsPath, "c")
	assert.Assert(t, file.read < 64<<10, "read %d bytes", file.read)

	_, err = scan(t, layer[:6000000], xattrscan.Options{})
	assert.ErrorIs(t, err, xattrscan.ErrDamaged)
	assert.ErrorContains(t, err, `entry "b"`)
}

func TestStopEarly(t *testing.T) {
	layer := layertest.Tar(t, ".wh.a", "b x:user.k=v", "c size=9000")
	report, err := scan(t, layer[:len(layer)-5000], xattrscan.Options{StopEarly: true})
	assert.NilError(t, err)
	assert.DeepEqual(t, report, xattrscan.Report{Xattrs: true, XattrsPath: "b", Whiteouts: true, WhiteoutsPath: "a"})

	report, err = scan(t, layertest.Tar(t, ".wh.a", "b"), xattrscan.Options{StopEarly: true})
	assert.NilError(t, err)
	assert.Assert(t, report.CanDisableXattrs())
}

func TestFailingReaderIsNoVerdict(t *testing.T) {
	layer := layertest.Tar(t, "a data=1", "b")
	for cut := 0; cut <= len(layer); cut += 256 {
		failing := io.MultiReader(bytes.NewReader(layer[:cut]), iotest.ErrReader(io.ErrUnexpectedEOF))
		report, err := xattrscan.Scan(t.Context(), failing, xattrscan.Options{})
		assert.ErrorIs(t, err, io.ErrUnexpectedEOF, cut)
		assert.Assert(t, !errors.Is(err, xattrscan.ErrDamaged) && !report.CanDisableXattrs())
	}
}

func TestCancelEndsABlockedScan(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	r, w := io.Pipe()
	defer w.Close()
	layer := layertest.Tar(t, "a")
	go func() {
		_, _ = w.Write(layer[:512])
		cancel()
	}()
	_, err := xattrscan.Scan(ctx, r, xattrscan.Options{})
	assert.ErrorIs(t, err, context.Canceled)
}

func TestLimits(t *testing.T) {
	_, err := scan(t, layertest.Tar(t, "a/b/c/d"), xattrscan.Options{Limits: xattrscan.Limits{Entries: 3}})
	assert.ErrorIs(t, err, xattrscan.ErrLimit)
	_, err = scan(t, layertest.Tar(t, "a"), xattrscan.Options{Limits: xattrscan.Limits{TotalBytes: 1000}})
	assert.ErrorContains(t, err, "Limits.TotalBytes is 1000")
}
