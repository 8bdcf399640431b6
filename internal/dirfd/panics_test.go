package dirfd

import (
	"io"
	"testing"

	"gotest.tools/v3/assert"
)

func TestAsError(t *testing.T) {
	assert.NilError(t, PanicAsError(func() error { return nil }))
	assert.Equal(t, PanicAsError(func() error { return io.EOF }), io.EOF)
	assert.ErrorIs(t, PanicAsError(func() error { panic(io.EOF) }), io.EOF)
	err := PanicAsError(func() error { panic("out of luck") })
	assert.ErrorContains(t, err, "panicked: out of luck")
	assert.ErrorContains(t, err, "panics_test.go")
}
