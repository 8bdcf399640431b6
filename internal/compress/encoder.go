package compress

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"io/fs"
	"slices"

	"github.com/klauspost/compress/flate"
	"github.com/klauspost/compress/zstd"
)

// The block sizes and default levels decide the compressed bytes, and so the
// digests of blobs.
const (
	gzipBlockSize    = 1 << 20
	gzipHistorySize  = 32 << 10
	gzipDefaultLevel = 5
	gzipMaxLevel     = 9

	zstdFrameSize    = 4 << 20
	zstdDefaultLevel = 3
	zstdMaxLevel     = 22
)

// gzipPlainHeader has no flags, no time and an unknown operating system.
const gzipPlainHeader = gzipStart + "\x00" + "\x00\x00\x00\x00" + "\x00\xff"

// A block is a part of the tar that is compressed on its own.
type block struct {
	history []byte // the bytes before data, which a gzip block may refer to
	data    []byte
	last    bool

	// A worker sets these, and then closes done.
	compressed bytes.Buffer
	err        error
	done       chan struct{}
}

// An encoder compresses one block at a time. Its output does not depend on the
// blocks that it compressed before.
type encoder interface {
	encode(ctx context.Context, b *block) error
}

func checkLevel(format Format, level int) error {
	var highest int
	switch format {
	case None:
		if level != 0 {
			return fmt.Errorf("%w: compression level %d is set without a compression", fs.ErrInvalid, level)
		}
	case Gzip:
		highest = gzipMaxLevel
	case Zstd:
		highest = zstdMaxLevel
	default:
		return fmt.Errorf("%w: cannot compress with %q; use gzip or zstd", fs.ErrInvalid, format)
	}
	if level < 0 || level > highest {
		return fmt.Errorf("%w: %s has no level %d; use 1 to %d, or 0 for the default", fs.ErrInvalid, format, level, highest)
	}
	return nil
}

func newEncoder(format Format, level int) (encoder, error) {
	if format == Gzip {
		w, err := flate.NewWriter(nil, cmp.Or(level, gzipDefaultLevel))
		return deflateEncoder{w}, err
	}
	speed := zstd.EncoderLevelFromZstd(cmp.Or(level, zstdDefaultLevel))
	w, err := zstd.NewWriter(nil,
		zstd.WithEncoderLevel(speed),
		zstd.WithEncoderConcurrency(1),
		zstd.WithWindowSize(zstdFrameSize),
		zstd.WithLowerEncoderMem(true),
		zstd.WithZeroFrames(true))
	return zstdEncoder{w, speed > zstd.SpeedDefault}, err
}

// deflateEncoder ends each block on a byte boundary, so that the blocks join into
// one DEFLATE stream.
type deflateEncoder struct{ *flate.Writer }

func (e deflateEncoder) encode(ctx context.Context, b *block) error {
	e.ResetDict(&b.compressed, b.history)
	if err := writeInSteps(ctx, e, b.data); err != nil {
		return err
	}
	if b.last {
		return e.Close()
	}
	return e.Flush()
}

// zstdEncoder makes a frame of each block.
type zstdEncoder struct {
	*zstd.Encoder
	slow bool // too slow to ignore the context for a whole block
}

func (e zstdEncoder) encode(ctx context.Context, b *block) error {
	if !e.slow { // this saves a copy
		_, err := b.compressed.Write(e.EncodeAll(b.data, b.compressed.AvailableBuffer()))
		return err
	}
	e.ResetContentSize(&b.compressed, int64(len(b.data)))
	if err := writeInSteps(ctx, e, b.data); err != nil {
		return err
	}
	return e.Close()
}

// writeInSteps notices an ended context even at the slowest levels, where a whole
// block takes a second.
func writeInSteps(ctx context.Context, w io.Writer, data []byte) error {
	const step = 64 << 10
	for part := range slices.Chunk(data, step) {
		if err := ctx.Err(); err != nil {
			return err
		}
		if _, err := w.Write(part); err != nil {
			return err
		}
	}
	return nil
}
