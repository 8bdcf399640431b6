package tarstream_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/tarstream"
)

type source struct{ *bytes.Reader }

func (s source) Skip(n int64) error {
	if n > int64(s.Len()) {
		s.Reset(nil)
		return io.EOF
	}
	_, err := s.Seek(n, io.SeekCurrent)
	return err
}

func newReader(archive []byte) *tarstream.Reader {
	return tarstream.NewReader(source{bytes.NewReader(archive)}, 1<<20, &layer.Irregularities{Strict: true})
}

// contents expands the current entry's holes.
func contents(r *tarstream.Reader, h *tarstream.Header) ([]byte, error) {
	if !h.Sparse {
		return io.ReadAll(r)
	}
	data := make([]byte, h.Size)
	for _, extent := range h.Extents {
		if _, err := io.ReadFull(r, data[extent.Offset:][:extent.Length]); err != nil {
			return nil, err
		}
	}
	return data, nil
}

// stricter lists what this reader refuses and archive/tar lets pass.
var stricter = []string{
	"sparse map",              // it must account for exactly the stored data
	"ends inside a header",    // an extended header with no entry
	"entries follow the end",  // they would be dropped unseen
	"not a tar archive",       // zeros and then something else
	"parts an entry from its", // archive/tar forgets the extended header
	"invalid size",            // a negative one, on an entry without data
	"size is negative",
	"the PAX record", // invalid, but overridden by a later one
}

// repairChecksums lets the fuzzer change headers.
func repairChecksums(archive []byte) []byte {
	archive = bytes.Clone(archive)
	for rest := archive; len(rest) >= tarstream.BlockSize; rest = rest[tarstream.BlockSize:] {
		if block := rest[:tarstream.BlockSize]; block[148] == '0' {
			copy(block[148:], "        ")
			sum := 0
			for _, c := range block {
				sum += int(c)
			}
			copy(block[148:], fmt.Sprintf("%06o\x00", sum))
		}
	}
	return archive
}

func FuzzReaderAgreesWithArchiveTar(f *testing.F) {
	for _, c := range layertest.Cases(f) {
		for _, layer := range c.Layers {
			if isHeader(layer) {
				f.Add(layer[:min(len(layer), 3072)])
			}
		}
	}
	for _, archive := range sparseArchives(f) {
		f.Add(archive)
	}
	f.Fuzz(func(t *testing.T, archive []byte) {
		archive = repairChecksums(archive)
		ours, theirs := newReader(archive), tar.NewReader(bytes.NewReader(archive))
		for compareNext(t, ours, theirs) {
			continue
		}
	})
}

func compareNext(t *testing.T, ours *tarstream.Reader, theirs *tar.Reader) (more bool) {
	got, err := ours.Next()
	want, wantErr := theirs.Next()
	if err != nil && !errors.Is(err, io.EOF) {
		assert.Assert(t, errors.Is(err, layer.ErrDamaged) || errors.Is(err, layer.ErrLimit), err)
	}
	switch {
	case wantErr != nil && !errors.Is(wantErr, io.EOF):
		return false // being more lenient is the point
	case want != nil && strings.ContainsRune("VX", rune(want.Typeflag)):
		return false // which archive/tar takes for files
	case err != nil && !errors.Is(err, io.EOF):
		assert.Assert(t, slices.ContainsFunc(stricter, func(reason string) bool { return strings.Contains(err.Error(), reason) }), err)
		return false
	case err != nil || wantErr != nil:
		assert.Equal(t, err, wantErr)
		return false
	case got.Type == layer.TypeGlobal:
		assert.Equal(t, want.Typeflag, byte(tar.TypeXGlobalHeader))
		return true
	}
	compareHeaders(t, got, want)
	if got.Size > 1<<20 {
		return false
	}
	data, err := contents(ours, got)
	wantData, wantErr := io.ReadAll(theirs)
	assert.Equal(t, err == nil, wantErr == nil, "%v; archive/tar: %v", err, wantErr)
	assert.Assert(t, err != nil || bytes.Equal(data, wantData))
	return err == nil
}

func compareHeaders(t *testing.T, got *tarstream.Header, want *tar.Header) {
	assert.Equal(t, got.Name, want.Name)
	assert.Equal(t, got.Link, want.Linkname)
	assert.Equal(t, got.Mode, want.Mode)
	assert.Equal(t, int(got.UID), want.Uid)
	assert.Equal(t, int(got.GID), want.Gid)
	assert.Assert(t, got.ModTime.Equal(want.ModTime))
	if got.Type == layer.TypeFile {
		assert.Equal(t, got.Size, want.Size)
	}
	if got.Type == layer.TypeChar || got.Type == layer.TypeBlock {
		assert.Equal(t, [2]int64{got.DevMajor, got.DevMinor}, [2]int64{want.Devmajor, want.Devminor})
	}
	records := map[string]string{}
	for _, record := range got.Records {
		records[record.Key] = record.Value
	}
	for key, value := range want.PAXRecords {
		if strings.Contains(key, ".xattr.") && !strings.HasPrefix(key, "GNU.sparse.") {
			assert.Equal(t, records[key], value, key)
		}
	}
}

// sparseArchives hold one file, "s", of 2000 bytes with "hello" at 1000.
func sparseArchives(t testing.TB) map[string][]byte {
	pax := func(records, data string) []byte {
		// archive/tar drops GNU.sparse records, so they pass under another name.
		h, _ := layertest.Header(t, "s "+strings.ReplaceAll(records, "@", "pax:XXX.sparse."))
		h.Size = int64(len(data))
		var out bytes.Buffer
		w := tar.NewWriter(&out)
		assert.NilError(t, w.WriteHeader(h))
		_, err := io.WriteString(w, data)
		assert.NilError(t, errors.Join(err, w.Close()))
		return bytes.ReplaceAll(out.Bytes(), []byte("XXX."), []byte("GNU."))
	}
	lines := "1\n1000\n5\n"
	old := layertest.Tar(t, "s data=hello")
	old[156] = 'S'
	copy(old[257:], "ustar  \x00")
	copy(old[386:], "00000001750\x0000000000005\x00")
	copy(old[483:], "00000003720\x00")
	return map[string][]byte{
		"GNU": repairChecksums(old),
		"0.0": bytes.Replace(pax("@numblocks=1 @offset=1000 @pumbytes=5 @size=2000", "hello"), []byte("pumb"), []byte("numb"), 1),
		"0.1": pax("@numblocks=1 @map=1000,5 @size=2000", "hello"),
		"1.0": pax("@major=1 @minor=0 @realsize=2000", lines+strings.Repeat("\x00", 512-len(lines))+"hello"),
	}
}

func TestSparseForms(t *testing.T) {
	for form, archive := range sparseArchives(t) {
		h, err := newReader(archive).Next()
		assert.NilError(t, err, form)
		assert.Equal(t, h.Size, int64(2000), form)
		assert.DeepEqual(t, h.Extents, []layer.Extent{{Offset: 1000, Length: 5}})
	}
	for _, bad := range []string{"map=1999,5", "map=1000,4", "map=-100,5", "map=1000,x"} {
		_, err := newReader(bytes.Replace(sparseArchives(t)["0.1"], []byte("map=1000,5"), []byte(bad), 1)).Next()
		assert.ErrorIs(t, err, layer.ErrDamaged, bad)
	}
}

func TestAFolderCalledPaxHeadersIsNoSignOfGNUTar(t *testing.T) {
	h, err := newReader(layertest.Tar(t, "PaxHeaders/f x:user.%3D=v")).Next()
	assert.NilError(t, err)
	xattrs, err := h.Xattrs()
	assert.NilError(t, err)
	assert.DeepEqual(t, xattrs, []layer.Xattr{{Name: "user.%3D", Value: "v"}})
}

func readAll(archive []byte) error {
	for r := newReader(archive); ; {
		if _, err := r.Next(); err != nil {
			return err
		}
	}
}

func TestEveryCutIsAnEndOrAnError(t *testing.T) {
	archive := layertest.Tar(t, "a data=12345", "b x:user.k=v")
	// a's header and data, then b's extended header, its records and b's header.
	isEnd := func(cut int) bool { return cut == 0 || cut >= 517 && cut <= 1024 || cut >= 2560 }
	for cut := range len(archive) + 1 {
		err := readAll(archive[:cut])
		if isEnd(cut) {
			assert.Equal(t, err, io.EOF, cut)
		} else {
			assert.ErrorIs(t, err, layer.ErrDamaged, cut)
		}
	}
}

func TestWhatFollowsTheEnd(t *testing.T) {
	archive := layertest.Tar(t, "a")
	garbage := bytes.Repeat([]byte("x"), 600)
	err := readAll(slices.Concat(archive, garbage))
	assert.Equal(t, err, io.EOF)
	err = readAll(slices.Concat(archive, archive))
	assert.ErrorContains(t, err, "entries follow the end")
	err = readAll(slices.Concat(archive[:1024], garbage))
	assert.ErrorContains(t, err, "a block of zeros")
	err = readAll(slices.Concat(make([]byte, 4096), garbage))
	assert.ErrorContains(t, err, "not a tar")
}

func TestArchiveTarReadsWrittenHeaders(t *testing.T) {
	long := strings.Repeat("n", 99)
	for _, h := range []tarstream.Header{
		{Type: layer.TypeFile, Name: long + "/" + long, ModTime: time.Unix(1, 0), Size: 9 << 30},
		{Type: layer.TypeFile, Name: long + "/" + long + "/" + long, ModTime: time.Unix(-2, 250)},
		{Type: layer.TypeDir, Name: long + "nn/", UID: 1 << 31, GID: 2097152, ModTime: time.Unix(1<<34, 0)},
		{Type: layer.TypeSymlink, Name: "caf\xe9", Link: long + long, ModTime: time.Unix(5, 999999999)},
		{Type: layer.TypeChar, Name: "c", DevMajor: 4095, DevMinor: 1<<20 - 1, Mode: 0o7777, ModTime: time.Unix(0, 0)},
	} {
		for size := range 120 { // across the lengths at which a record gains a digit
			h.Records = []tarstream.PAXRecord{{Key: "SCHILY.xattr.user.a", Value: strings.Repeat("\n", size)}}
			written := tarstream.AppendHeader(nil, &h)
			want, err := tar.NewReader(bytes.NewReader(written)).Next()
			assert.NilError(t, err)
			compareHeaders(t, &h, want)
			assert.Equal(t, want.PAXRecords[h.Records[0].Key], h.Records[0].Value)
		}
	}
}

var isHeader = layer.IsTarHeader
