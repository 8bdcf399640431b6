// Package compress turns a layer into the bytes of its tar, and back.
//
// A Reader recognises the compression by content, and tells apart three things
// that decompressors confuse: an input that fails, damaged data, and other data
// after the compressed data. A Writer compresses blocks of a fixed size in
// parallel, so its output does not depend on the number of workers.
package compress

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"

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

// Format is the name of a compression.
type Format string

// A Writer takes all of these but Bzip2.
const (
	None  Format = ""
	Gzip  Format = "gzip"
	Zstd  Format = "zstd"
	Bzip2 Format = "bzip2"
)

const (
	gzipMagic  = "\x1f\x8b"
	zstdMagic  = "\x28\xb5\x2f\xfd"
	bzip2Magic = "BZh"
	// zstdSkippableMagic follows a first byte from 0x50 to 0x5f.
	zstdSkippableMagic = "\x2a\x4d\x18"
)

// magics includes formats that are only known so that an error can name them.
var magics = []struct {
	format Format
	magic  string
}{
	{Gzip, gzipMagic},
	{Zstd, zstdMagic},
	{Bzip2, bzip2Magic},
	{"xz", "\xfd7zXZ\x00"},
	{"lzma", "\x5d\x00\x00"},
	{"lz4", "\x04\x22\x4d\x18"},
	{"lz4", "\x02\x21\x4c\x18"},
	{"lzip", "LZIP"},
	{"lzop", "\x89LZO"},
	{"compress", "\x1f\x9d"},
	{"zip", "PK\x03\x04"},
}

// detect names the compression of a layer from its first block.
func detect(start []byte) Format {
	if layer.IsTarHeader(start) {
		return None // even if its first name looks like a magic number
	}
	if len(start) > len(zstdSkippableMagic) && mayBeSkippableFrame(start) {
		return Zstd
	}
	for _, known := range magics {
		if bytes.HasPrefix(start, []byte(known.magic)) {
			return known.format
		}
	}
	return None
}

// mayBeginWith reports whether data agrees with magic as far as both go.
func mayBeginWith(data []byte, magic string) bool {
	n := min(len(data), len(magic))
	return string(data[:n]) == magic[:n]
}

func mayBeSkippableFrame(data []byte) bool {
	return data[0]&0xf0 == 0x50 && mayBeginWith(data[1:], zstdSkippableMagic)
}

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
