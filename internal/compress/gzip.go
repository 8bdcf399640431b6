package compress

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"io"

	"github.com/klauspost/compress/gzip"
)

// The parts of a member, from RFC 1952.
const (
	gzipStart       = gzipMagic + "\x08" // the method is DEFLATE
	gzipHeaderSize  = 10
	gzipTrailerSize = 8

	gzipHasChecksum = 1 << 1
	gzipHasExtra    = 1 << 2
	gzipHasName     = 1 << 3
	gzipHasComment  = 1 << 4
)

// gzipTrailer describes the uncompressed data of a member.
type gzipTrailer struct{ checksum, size uint32 }

func (t *gzipTrailer) add(data []byte) {
	t.checksum = crc32.Update(t.checksum, crc32.IEEETable, data)
	t.size += uint32(len(data))
}

func (t *gzipTrailer) encode() (encoded [gzipTrailerSize]byte) {
	binary.LittleEndian.PutUint32(encoded[:], t.checksum)
	binary.LittleEndian.PutUint32(encoded[4:], t.size)
	return encoded
}

// gzipReader reads one member after another, and checks each against its trailer.
type gzipReader struct {
	input    *input
	inflater inflater
	seen     gzipTrailer
	inMember bool
	started  bool // a member has begun
}

// Read returns 0, nil for an empty member.
func (g *gzipReader) Read(p []byte) (int, error) {
	if !g.inMember {
		if err := g.beginMember(); err != nil {
			return 0, err
		}
	}
	n, err := g.inflater.Read(p)
	g.seen.add(p[:n])
	if err == io.EOF {
		err = g.endMember()
	}
	return n, err
}

func (g *gzipReader) beginMember() error {
	start, err := g.input.Peek(len(gzipStart))
	if len(start) == 0 {
		return err
	}
	if !mayBeginWith(start, gzipStart) {
		if g.started {
			return g.input.finish(nil)
		}
		return gzip.ErrHeader
	}
	g.started, g.inMember, g.seen = true, true, gzipTrailer{}
	g.inflater.Reset(g.input)
	header := gzipHeader{input: g.input}
	return unexpectedEOF(header.skip())
}

func (g *gzipReader) endMember() error {
	g.inMember = false
	trailer, err := g.input.Peek(gzipTrailerSize)
	if err != nil {
		return unexpectedEOF(err)
	}
	if [gzipTrailerSize]byte(trailer) != g.seen.encode() {
		return gzip.ErrChecksum
	}
	g.input.Discard(gzipTrailerSize)
	return nil
}

// gzipHeader skips a member's header. The gzip packages cannot do that for us:
// they refuse a name or comment of 512 bytes, which the format allows.
type gzipHeader struct {
	input    *input
	checksum uint32 // of what has been skipped
}

func (h *gzipHeader) skip() error {
	fixed, err := h.input.Peek(gzipHeaderSize)
	if err != nil {
		return err
	}
	flags := fixed[len(gzipStart)]
	h.discard(fixed[:gzipHeaderSize])
	if flags&gzipHasExtra != 0 {
		if err := h.skipExtra(); err != nil {
			return err
		}
	}
	for _, flag := range []byte{gzipHasName, gzipHasComment} {
		if flags&flag == 0 {
			continue
		}
		if err := h.skipString(); err != nil {
			return err
		}
	}
	if flags&gzipHasChecksum == 0 {
		return nil
	}
	computed := uint16(h.checksum)
	stored, err := h.readUint16()
	if err == nil && stored != computed {
		return gzip.ErrHeader
	}
	return err
}

func (h *gzipHeader) discard(buffered []byte) {
	h.checksum = crc32.Update(h.checksum, crc32.IEEETable, buffered)
	h.input.Discard(len(buffered))
}

func (h *gzipHeader) readUint16() (uint16, error) {
	data, err := h.input.Peek(2)
	if err != nil {
		return 0, err
	}
	h.discard(data[:2])
	return binary.LittleEndian.Uint16(data), nil
}

func (h *gzipHeader) skipExtra() error {
	length, err := h.readUint16()
	for left := int(length); left > 0 && err == nil; {
		var data []byte
		data, err = h.input.Peek(1)
		data = data[:min(left, len(data))]
		h.discard(data)
		left -= len(data)
	}
	return err
}

func (h *gzipHeader) skipString() error {
	for {
		data, err := h.input.Peek(1)
		if err != nil {
			return err
		}
		end := bytes.IndexByte(data, 0)
		if end >= 0 {
			h.discard(data[:end+1])
			return nil
		}
		h.discard(data)
	}
}
