package compress

import (
	"bytes"
	"io"
	"slices"

	"github.com/unionkit/unionkit/internal/layer"
)

// BufferSize returns the size for a buffer through which total bytes have passed.
// A small layer then allocates little, and a large one is read in few calls, each
// of which may be a message to another process. Steps are few because each leaves
// garbage.
func BufferSize(total int64) int {
	switch {
	case total < 64<<10:
		return 32 << 10
	case total < 16<<20:
		return 256 << 10
	}
	return 1 << 20
}

// input is like a bufio.Reader, but its buffer grows, and it keeps the source's
// error, which decompressors may reword.
type input struct {
	source io.Reader // never returns 0, nil
	buffer []byte
	unread []byte // part of buffer
	total  int64
	err    error // comes after unread
}

// Peek returns all the buffered bytes. It first reads until there are at least n,
// which must be small, or returns the source's error with fewer.
func (in *input) Peek(n int) ([]byte, error) {
	for len(in.unread) < n {
		if in.err != nil {
			return in.unread, in.err
		}
		size := BufferSize(in.total)
		if len(in.buffer) < size {
			in.buffer = make([]byte, size)
		}
		kept := copy(in.buffer, in.unread)
		added := in.readSource(in.buffer[kept:])
		in.unread = in.buffer[:kept+added]
	}
	return in.unread, nil
}

// Discard drops n of the buffered bytes.
func (in *input) Discard(n int) { in.unread = in.unread[n:] }

func (in *input) readSource(p []byte) (n int) {
	n, in.err = in.source.Read(p)
	in.total += int64(n)
	return n
}

func (in *input) Read(p []byte) (int, error) {
	data, err := in.Peek(1)
	n := copy(p, data)
	in.Discard(n)
	return n, err
}

// unbuffered reads the rest of an input without copying it through the buffer.
type unbuffered struct{ *input }

func (in unbuffered) Read(p []byte) (int, error) {
	if len(in.unread) > 0 || in.err != nil {
		return in.input.Read(p)
	}
	n := in.readSource(p)
	return n, in.err
}

// finish reads what follows the compressed data, of which taken has been read
// already. It returns io.EOF if that is only zeros, which bsdtar adds when it
// compresses to a pipe, and otherwise layer.ErrTrailingData.
func (in *input) finish(taken []byte) error {
	junk := slices.ContainsFunc(taken, func(c byte) bool { return c != 0 })
	for {
		data, err := in.Peek(1)
		if err == io.EOF && junk {
			return layer.ErrTrailingData
		}
		if err != nil {
			return err
		}
		junk = junk || bytes.Count(data, []byte{0}) < len(data)
		in.Discard(len(data))
	}
}

// unexpectedEOF is for a place where the input must not end.
func unexpectedEOF(err error) error {
	if err == io.EOF {
		return io.ErrUnexpectedEOF
	}
	return err
}
