package recipe

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"hash/crc32"
	"os"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layer"
)

const (
	inside = "inside"
	secret = "SECRET"
)

// layerBesideASecret returns a directory with several ways out.
func layerBesideASecret(t testing.TB) string {
	top := t.TempDir()
	dir := top + "/layer"
	assert.NilError(t, errors.Join(
		os.MkdirAll(dir+"/d", 0o755), os.WriteFile(dir+"/d/f", []byte(inside), 0o644), os.WriteFile(top+"/s", []byte(secret), 0o644),
		os.Symlink("..", dir+"/up"), os.Symlink(top+"/s", dir+"/link"), unix.Mkfifo(dir+"/fifo", 0o644),
	))
	return dir
}

// recordsFor says that the tar is the file at path, and has the given contents.
func recordsFor(path, contents string) []byte {
	size, digest := int64(len(contents)), sha256.Sum256([]byte(contents))
	records := (&record{kind: kindTar, size: size, text: digest[:]}).appendTo(nil)
	records = (&record{kind: kindFile, size: size, text: []byte(path)}).appendTo(records)
	return (&record{kind: kindRange, size: size, crc: crc32.Checksum([]byte(contents), castagnoli)}).appendTo(records)
}

func reassembleRecords(t *testing.T, dir string, records []byte) (string, error) {
	recipe := bytes.NewBufferString(magic)
	blocks, err := newBlockWriter(recipe)
	assert.NilError(t, err)
	blocks.block = records
	assert.NilError(t, blocks.flush())
	var out bytes.Buffer
	err = Reassemble(t.Context(), &out, dir, recipe)
	return out.String(), err
}

var waysOut = []string{"../s", "d/../../s", "up/s", "link", "fifo", "d", ".", "", "/etc/passwd", "d//f"}

func TestRecipeReachesOnlyFilesInside(t *testing.T) {
	dir := layerBesideASecret(t)
	got, err := reassembleRecords(t, dir, recordsFor("d/f", inside))
	assert.NilError(t, err)
	assert.Equal(t, got, inside)
	for _, path := range append(waysOut, dir+"/../s") {
		got, err := reassembleRecords(t, dir, recordsFor(path, secret))
		assert.Assert(t, errors.Is(err, layer.ErrDamaged) || errors.Is(err, layer.ErrChanged), "%s: %v", path, err)
		assert.Equal(t, got, "")
	}
}

func TestDigestIsChecked(t *testing.T) {
	records := recordsFor("d/f", inside)
	records[5]++ // inside the digest
	got, err := reassembleRecords(t, layerBesideASecret(t), records)
	assert.ErrorIs(t, err, layer.ErrDamaged)
	assert.Equal(t, got, "")
}

// Opening a file takes system calls and yields no output, and such records compress to nothing.
func TestRecipeOpensNoMoreFilesThanTheTarHasHeaders(t *testing.T) {
	again := (&record{kind: kindFile, size: int64(len(inside)), text: []byte("d/f")}).appendTo(nil)
	records := append(recordsFor("d/f", inside), bytes.Repeat(again, 500_000)...)
	_, err := reassembleRecords(t, layerBesideASecret(t), records)
	assert.ErrorIs(t, err, layer.ErrDamaged)
}

// The records are fuzzed before compression, whose checksum would stop them all.
func FuzzRecords(f *testing.F) {
	dir := layerBesideASecret(f)
	f.Add((&record{kind: kindLiteral, text: []byte("x")}).appendTo(recordsFor("d/f", inside)))
	for _, path := range waysOut {
		f.Add(recordsFor(path, secret))
	}
	f.Fuzz(func(t *testing.T, records []byte) {
		got, err := reassembleRecords(t, dir, records)
		if !bytes.Contains(records, []byte(secret[:3])) {
			assert.Assert(t, got != secret)
		}
		if err == nil {
			digest := sha256.Sum256([]byte(got))
			assert.Assert(t, bytes.Contains(records, digest[:]))
		}
	})
}
