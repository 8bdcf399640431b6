package tarstream

// This file gives the tar reader the bytes of a layer, in one of two ways.
//
// A Stream reads everything. It is a pipeline: one goroutine reads and
// decompresses into chunks, a second hashes them if a digest is wanted, and the
// caller's takes them and hands them back for reuse. A Window is for a caller that
// skips the data of a plain tar: it seeks, and reads little but the headers.

import (
	"context"
	"io"
)

// maxEmptyReads is the bound that bufio uses.
const maxEmptyReads = 100

// WithContext returns a reader that begins no Read once ctx has ended, and that
// never returns 0, nil.
func WithContext(ctx context.Context, r io.Reader) io.Reader { return contextReader{ctx, r} }

type contextReader struct {
	ctx    context.Context
	reader io.Reader
}

func (r contextReader) Read(p []byte) (int, error) {
	for range maxEmptyReads {
		if err := r.ctx.Err(); err != nil {
			return 0, err
		}
		n, err := r.reader.Read(p)
		if n != 0 || err != nil {
			return n, err
		}
	}
	return 0, io.ErrNoProgress
}
