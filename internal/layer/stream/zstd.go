package stream

import (
	"bufio"
	"errors"
	"io"

	"github.com/klauspost/compress/zstd"
)

func newZstdReader(input *bufio.Reader, window int64) (io.Reader, error) {
	// With a concurrency of one the decoder has no goroutine to close.
	return zstd.NewReader(&zstdFrames{input: input},
		zstd.WithDecoderConcurrency(1),
		zstd.WithDecoderLowmem(false), // or it moves the whole window every megabyte
		zstd.WithDecoderMaxWindow(uint64(max(window, zstd.MinWindowSize))),
		zstd.WithDecoderMaxMemory(uint64(max(window, zstd.MinWindowSize))))
}

// zstdFrames passes frames through and drops the zeros that may pad them, which
// the decoder would refuse. It follows the frames' lengths and checks nothing.
type zstdFrames struct {
	input    *bufio.Reader
	part     int64 // bytes left of the current header or block
	inFrame  bool
	checksum bool
}

func (z *zstdFrames) Read(p []byte) (int, error) {
	if z.part == 0 {
		if err := z.measurePart(); err != nil {
			return 0, err
		}
	}
	n, err := z.input.Read(p[:min(int64(len(p)), z.part)])
	z.part -= int64(n)
	return n, err
}

func (z *zstdFrames) measurePart() error {
	if z.inFrame {
		return z.measureBlock()
	}
	start, err := z.input.Peek(zstd.HeaderMaxSize + 4) // the constant leaves out the magic number
	if len(start) == 0 {
		return err
	}
	if start[0] == 0 {
		return skipZeros(z.input)
	}
	var header zstd.Header
	if err := header.Decode(start); err != nil {
		return errors.New("invalid frame header: " + err.Error()) // not wrapped: the decoder takes any EOF for the end
	}
	z.part = int64(header.HeaderSize) + int64(header.SkippableSize)
	z.inFrame, z.checksum = !header.Skippable, header.HasCheckSum
	return nil
}

func (z *zstdFrames) measureBlock() error {
	const headerSize, runLengthBlock, checksumSize = 3, 1, 4
	b, err := z.input.Peek(headerSize)
	if err != nil {
		return err
	}
	header := int64(b[0]) | int64(b[1])<<8 | int64(b[2])<<16
	z.part = headerSize + header>>3
	if header>>1&3 == runLengthBlock {
		z.part = headerSize + 1
	}
	if z.inFrame = header&1 == 0; !z.inFrame && z.checksum {
		z.part += checksumSize
	}
	return nil
}
