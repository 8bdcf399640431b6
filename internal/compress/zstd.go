package compress

import (
	"errors"
	"fmt"
	"io"
	"math"
	"math/bits"

	"github.com/klauspost/compress/zstd"

	"github.com/unionkit/unionkit/internal/layer"
)

// The parts of a frame, from RFC 8878.
const (
	zstdMaxHeaderSize   = len(zstdMagic) + zstd.HeaderMaxSize
	zstdWindowOffset    = len(zstdMagic) + 1 // of the byte that gives the window's size
	zstdBlockHeaderSize = 3
	zstdMaxBlockSize    = 128 << 10
	zstdChecksumSize    = 4
)

func newZstdReader(in *input, maxWindow int64) (io.Reader, error) {
	// zstdFrames enforces the caller's limit. This is the largest that the decoder
	// can double.
	const decoderLimit = min(zstd.MaxWindowSize<<12, math.MaxInt/2)
	// With a concurrency of one the decoder has no goroutine to close.
	return zstd.NewReader(&zstdFrames{input: in, maxWindow: maxWindow},
		zstd.WithDecoderConcurrency(1),
		zstd.WithDecoderLowmem(false), // or it moves the whole window every megabyte
		zstd.WithDecoderMaxWindow(decoderLimit),
		zstd.WithDecoderMaxMemory(decoderLimit))
}

// zstdFrames passes frames to the decoder, and keeps from it whatever follows the
// last one. It follows the lengths of headers and blocks, and leaves their contents
// for the decoder to check.
type zstdFrames struct {
	input     *input
	maxWindow int64
	left      int64 // bytes of the current header or block
	started   bool  // a frame has begun
	inFrame   bool  // a block comes next
	checksum  bool  // the frame ends with one
}

func (z *zstdFrames) Read(p []byte) (int, error) {
	if z.left == 0 {
		begin := z.beginFrame
		if z.inFrame {
			begin = z.beginBlock
		}
		if err := begin(); err != nil {
			return 0, err
		}
	}
	n, err := z.input.Read(p[:min(int64(len(p)), z.left)])
	z.left -= int64(n)
	return n, err
}

func (z *zstdFrames) beginFrame() error {
	start, err := z.input.Peek(zstdMaxHeaderSize)
	if len(start) == 0 {
		return err
	}
	var header zstd.Header
	if err := header.Decode(start); err != nil {
		hasMagic := mayBeginWith(start, zstdMagic) || mayBeSkippableFrame(start)
		cut := hasMagic && errors.Is(err, io.ErrUnexpectedEOF)
		if z.started && !cut {
			return z.input.finish(nil)
		}
		// The decoder would take a bare io.ErrUnexpectedEOF for the end.
		return fmt.Errorf("invalid frame header: %w", err)
	}
	window := header.WindowSize
	if header.SingleSegment {
		window = header.FrameContentSize
	}
	if window > uint64(max(z.maxWindow, zstd.MinWindowSize)) {
		return layer.OverLimit("ZstdWindow", z.maxWindow)
	}
	if !header.Skippable && !header.SingleSegment {
		shrinkWindow(start, &header)
	}
	z.left = int64(header.HeaderSize) + int64(header.SkippableSize)
	z.started, z.inFrame, z.checksum = true, !header.Skippable, header.HasCheckSum
	return nil
}

func (z *zstdFrames) beginBlock() error {
	data, err := z.input.Peek(zstdBlockHeaderSize)
	if err != nil {
		return err
	}
	size, last := measureBlock(data)
	z.left, z.inFrame = int64(size), !last
	if last && z.checksum {
		z.left += zstdChecksumSize
	}
	return nil
}

// measureBlock returns the stored size of the block that data begins with.
func measureBlock(data []byte) (size int, last bool) {
	const runLengthBlock = 1
	header := int(data[0]) | int(data[1])<<8 | int(data[2])<<16
	last, kind, size := header&1 == 1, header>>1&3, header>>3
	if kind == runLengthBlock {
		size = 1
	}
	return zstdBlockHeaderSize + size, last
}

// shrinkWindow edits the header at the start of frame to ask for no larger a window
// than its contents can fill. The decoder allocates twice the window at once, and
// a compressor that reads from a pipe asks for megabytes even for a tiny layer.
func shrinkWindow(frame []byte, header *zstd.Header) {
	content, known := header.FrameContentSize, header.HasFCS
	if !known {
		content, known = maxContent(frame[header.HeaderSize:])
	}
	if !known || content >= header.WindowSize {
		return
	}
	// The window also bounds the size of a block.
	exponent := bits.Len64(max(content, zstdMaxBlockSize) - 1)
	if 1<<exponent < header.WindowSize {
		const smallestExponent, mantissaBits = 10, 3
		frame[zstdWindowOffset] = byte(exponent-smallestExponent) << mantissaBits
	}
}

// maxContent bounds what a frame's blocks hold, if the last of them begins in data.
func maxContent(data []byte) (content uint64, known bool) {
	for len(data) >= zstdBlockHeaderSize {
		size, last := measureBlock(data)
		content += zstdMaxBlockSize
		if last {
			return content, true
		}
		data = data[min(size, len(data)):]
	}
	return 0, false
}
