package record

import (
	"errors"
	"io/fs"
	"testing"
	"time"

	"gotest.tools/v3/assert"
)

// These lines are version 2 as it was released. Every later release must read them.
var stored = map[string]Record{
	"2 Overlay base\n":    {Format: Overlay, Base: true},
	"2 AUFS unfinished\n": {Format: AUFS, Unfinished: true},
	"2 OverlayUser lowers shared mounted fuse below=redirects metacopy below=metacopy index foreign-marks\n": {
		Format: OverlayUser, OnLowers: true, Shared: true, Mounted: true, Own: FUSE | Metacopy | Index | ForeignMarks, Below: Redirects | Metacopy,
	},
	"2 Overlay idmapped-lowers uid=0:1000:1 uid=1:100000:65536 gid=0:7:1 begun=1798700000000000001 promoted=12\n": {
		Format: Overlay, IDMappedLowers: true, UIDMap: []IDMap{{0, 1000, 1}, {1, 100000, 65536}}, GIDMap: []IDMap{{0, 7, 1}},
		Begun: time.Unix(1798700000, 1), PromotedTo: 12,
	},
}

func TestEncoding(t *testing.T) {
	for text, want := range stored {
		assert.Equal(t, want.String(), text)
		got, err := Parse(text + "the rest of a longer record that was overwritten\n")
		assert.NilError(t, err)
		assert.DeepEqual(t, got, want)
	}
}

func TestDamagedAndLaterRecords(t *testing.T) {
	for _, text := range []string{
		"", "\n", "2\n", "2 Overlay", "1 Overlay\n", "2 Flat\n", "2 Overlay new-word\n", "2 Overlay  base\n", "2 Overlay below=\n",
		"2 Overlay uid=0:0\n", "2 Overlay uid=0:0:0\n", "2 Overlay gid=0:5:2 gid=1:9:1\n", "2 Overlay begun=soon\n", "\x00\x00\x00\x00",
	} {
		_, err := Parse(text)
		assert.ErrorIs(t, err, fs.ErrInvalid, "%q", text)
	}
	_, err := Parse("3 anything at all")
	assert.ErrorIs(t, err, errors.ErrUnsupported)
}

func TestSameIDMap(t *testing.T) {
	assert.Assert(t, SameIDMap([]IDMap{{5, 105, 5}, {0, 100, 5}}, []IDMap{{0, 100, 10}}))
	assert.Assert(t, !SameIDMap([]IDMap{{5, 106, 5}, {0, 100, 5}}, []IDMap{{0, 100, 10}}))
}

// What is accepted must be written in a form that means the same.
func FuzzParse(f *testing.F) {
	for text := range stored {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		parsed, err := Parse(text)
		if err != nil {
			assert.Assert(t, errors.Is(err, fs.ErrInvalid) || errors.Is(err, errors.ErrUnsupported), err)
			return
		}
		again, err := Parse(parsed.String())
		assert.NilError(t, err)
		assert.DeepEqual(t, again, parsed)
	})
}
