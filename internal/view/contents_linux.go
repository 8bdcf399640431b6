package view

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"sync"

	"github.com/unionkit/unionkit/internal/dirfd"
)

const compareSize = 128 << 10

var compareBuffers = sync.Pool{New: func() any { return new([2][compareSize]byte) }}

// SameContents reports whether two open files of the given size hold the same
// bytes. It skips what is a hole in both, and moves their offsets.
//
// If a no longer has that size, they differ. That is no error here: Changes allows
// writes, and a sink that reads the file notices for itself.
func SameContents(ctx context.Context, a, b int, size int64) (bool, error) {
	buffers := compareBuffers.Get().(*[2][compareSize]byte)
	defer compareBuffers.Put(buffers)
	for offset := int64(0); offset < size; {
		if err := ctx.Err(); err != nil {
			return false, err
		}
		length := min(size-offset, compareSize)
		first, second := buffers[0][:length], buffers[1][:length]
		err := cmp.Or(dirfd.ReadFull(a, first, offset), dirfd.ReadFull(b, second, offset))
		if errors.Is(err, io.ErrUnexpectedEOF) {
			return false, nil
		}
		if err != nil {
			return false, err
		}
		if !bytes.Equal(first, second) {
			return false, nil
		}
		offset += length
		if offset < size && first[length-1] == 0 { // perhaps in a hole
			offset = min(dirfd.NextData(a, offset, size), dirfd.NextData(b, offset, size))
		}
	}
	// To NextData, the part that was cut off a file looks like a hole.
	st, err := dirfd.Inode{FD: a}.Stat()
	return err == nil && st.Size == size, err
}
