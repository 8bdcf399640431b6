package unionmount

import (
	"io/fs"
	"os"
	"strings"
	"testing"

	"gotest.tools/v3/assert"
)

func TestDataFillsThePageToTheLastByte(t *testing.T) {
	const want = `context="u:r:t:s0:c1,c2",dirs=/a:/b,ro`
	for pageSize, last := range map[int]error{len(want) + 1: nil, len(want): ErrDataTooLong} {
		d, err := NewData(DataOptions{PageSize: pageSize, Label: "u:r:t:s0:c1,c2"})
		assert.NilError(t, err)
		assert.NilError(t, d.Add("dirs=/a"))
		assert.NilError(t, d.Extend(":", "/b"))
		assert.ErrorIs(t, d.Add("ro"), last)
		if last == nil {
			assert.Equal(t, d.String(), want)
		} else {
			assert.Equal(t, d.String()+",ro", want)
		}
	}
}

func TestDataCountsEntriesButNotTheLabel(t *testing.T) {
	d, err := NewData(DataOptions{MaxEntries: 2, Label: "l"})
	assert.NilError(t, err)
	assert.NilError(t, d.Add("a"))
	assert.NilError(t, d.Extend(":", "b"))
	assert.ErrorIs(t, d.Add("c"), ErrDataTooLong)
	assert.ErrorIs(t, d.Extend(":", "c"), ErrDataTooLong)
	assert.Equal(t, d.String(), `context="l",a:b`)
}

func TestZeroDataUsesThisMachinesPage(t *testing.T) {
	var d Data
	assert.ErrorIs(t, d.Add(strings.Repeat("x", os.Getpagesize())), ErrDataTooLong)
	assert.NilError(t, d.Add(strings.Repeat("x", os.Getpagesize()-1)))
}

func TestDataRefusesBadInput(t *testing.T) {
	for _, opts := range []DataOptions{{PageSize: -1}, {MaxEntries: -1}, {Label: `l",suid,"`}, {Label: "l\x00"}} {
		_, err := NewData(opts)
		assert.ErrorIs(t, err, fs.ErrInvalid)
	}
	_, err := NewData(DataOptions{PageSize: 11, Label: "l"})
	assert.ErrorIs(t, err, ErrDataTooLong)

	d, err := NewData(DataOptions{Label: "l"})
	assert.NilError(t, err)
	assert.ErrorIs(t, d.Extend(":", "into the label"), fs.ErrInvalid)
	assert.ErrorIs(t, d.Add(""), fs.ErrInvalid)
	assert.ErrorIs(t, d.Add("a\x00b"), fs.ErrInvalid)
	assert.Equal(t, d.String(), `context="l"`)
}

func TestErrorText(t *testing.T) {
	err := &Error{Op: "mount", Path: "/l", Err: fs.ErrInvalid, Message: "overlay: no"}
	assert.Error(t, err, "mount /l: invalid argument (overlay: no)")
}
