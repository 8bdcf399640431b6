package compress

import (
	"errors"
	"fmt"
	"io"

	"github.com/unionkit/unionkit/internal/layer"
)

// Reader reads the tar inside a layer. It starts no goroutine.
//
// It ends with io.EOF, the source's own error, layer.ErrLimit or layer.ErrDamaged.
// The last also matches layer.ErrTrailingData if all the compressed data was sound
// and has been delivered, but other data followed, which has been read to its end.
type Reader struct {
	input  input
	format Format
	tar    io.Reader
	err    error
}

// NewReader reads the start of source to find its compression. The source must
// not return 0, nil. zstdWindow is the largest window that a frame may ask for.
func NewReader(source io.Reader, zstdWindow int64) (*Reader, error) {
	r := &Reader{input: input{source: source}}
	start, err := r.input.Peek(layer.BlockSize)
	if err != nil && err != io.EOF {
		return nil, err
	}
	r.format = detect(start)
	switch r.format {
	case None:
		r.tar = unbuffered{&r.input}
	case Gzip:
		r.tar = &gzipReader{input: &r.input}
	case Bzip2:
		r.tar = newBzip2Reader(&r.input)
	case Zstd:
		r.tar, err = newZstdReader(&r.input, zstdWindow)
		if err != nil {
			return nil, err
		}
	default:
		return nil, fmt.Errorf("%w: %s; decompress the layer first", layer.ErrCompression, r.format)
	}
	return r, nil
}

// Read goes on until p is full or the buffered input runs out.
func (r *Reader) Read(p []byte) (int, error) {
	filled := 0
	for r.err == nil && filled < len(p) && (filled == 0 || len(r.input.unread) > 0) {
		n, err := r.tar.Read(p[filled:])
		filled += n
		r.err = r.explain(err)
	}
	return filled, r.err
}

// explain tells a failing source from damaged data.
func (r *Reader) explain(err error) error {
	switch {
	case err == nil:
		return nil
	case r.input.err != nil && r.input.err != io.EOF:
		return r.input.err
	case err == io.EOF, errors.Is(err, layer.ErrLimit):
		return err
	}
	return fmt.Errorf("%w: %s: %w", layer.ErrDamaged, r.format, err)
}
