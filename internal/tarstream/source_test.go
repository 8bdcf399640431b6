package tarstream

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"runtime"
	"strings"
	"testing"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/layertest"
)

func newDecoder(t *testing.T) Decoder {
	limits, err := layer.WithDefaults(layer.Limits{})
	assert.NilError(t, err)
	return Decoder{Limits: limits, Irregular: &layer.Irregularities{Strict: true}}
}

func TestEntriesKnowWhereTheirDataLay(t *testing.T) {
	archive := layertest.Tar(t, "d/", "d/a data=first", strings.Repeat("long/", 60)+"b size=70000 x:user.k=v", "c data=last")
	var recorded bytes.Buffer
	source := Open(t.Context(), bytes.NewReader(archive), newDecoder(t), SourceOptions{Record: &recorded})
	defer source.Close()
	assert.NilError(t, source.Walk(layer.SinkFunc(func(e *layer.Entry) error {
		var data bytes.Buffer
		_, err := io.Copy(&data, e.Data)
		assert.Assert(t, bytes.Equal(data.Bytes(), archive[e.DataOffset:][:e.Size]), e.Path)
		return err
	})))
	assert.Equal(t, source.Entries(), int64(4))
	assert.Assert(t, bytes.Equal(recorded.Bytes(), archive))
}

// withRecords returns a tar of one file whose PAX header has exactly this text.
func withRecords(t *testing.T, records string) []byte {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	// archive/tar writes no PAX header on request, but it does not know Solaris's.
	assert.NilError(t, w.WriteHeader(&tar.Header{Typeflag: 'X', Name: "pax", Size: int64(len(records))}))
	_, err := io.WriteString(w, records)
	assert.NilError(t, err)
	assert.NilError(t, w.WriteHeader(&tar.Header{Name: "f"}))
	assert.NilError(t, w.Close())
	return archive.Bytes()
}

func TestParsingAHeaderTakesBoundedMemory(t *testing.T) {
	const size, documentedFactor = 1 << 20, 40
	var xattrs strings.Builder
	for i := 0; xattrs.Len() < size; i++ {
		fmt.Fprintf(&xattrs, "22 SCHILY.xattr.%04x=\n", i)
	}
	sparseMap := "GNU.sparse.map=" + strings.Repeat("0,", size/2-1) + "0\n"
	for name, records := range map[string]string{
		"tiny records": strings.Repeat("5 k=\n", size/5),
		"xattrs":       xattrs.String(),
		"sparse map":   fmt.Sprint("31 GNU.sparse.numblocks=262144\n", len(sparseMap)+8, " ", sparseMap),
	} {
		input := bytes.NewReader(withRecords(t, records))
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		source, err := OpenHeaders(t.Context(), input, newDecoder(t))
		assert.NilError(t, err)
		assert.NilError(t, source.Walk(layer.SinkFunc(func(*layer.Entry) error { return nil })), name)
		source.Close()
		runtime.ReadMemStats(&after)
		allocated := after.TotalAlloc - before.TotalAlloc
		assert.Assert(t, allocated < documentedFactor*size, "%s: %d bytes", name, allocated)
	}
}
