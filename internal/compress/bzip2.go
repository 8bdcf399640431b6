package compress

import (
	"compress/bzip2"
	"encoding/binary"
	"io"
	"slices"
)

const (
	bzip2HeaderSize = len(bzip2Magic) + 1 // a digit gives the block size
	// A stream ends with a marker of 48 bits, a checksum of 32, and up to 7 bits
	// that fill the last byte.
	bzip2EndMarker   = 0x177245385090
	bzip2TrailerSize = 11
)

// bzip2Reader lets the standard library read one stream after another. That takes
// padding or other data after a stream for a bad header, and does not say where it
// failed. So after an error bzip2Reader looks for the end of a stream in the last
// few bytes that the library took.
type bzip2Reader struct {
	decoder io.Reader
	source  recentBytes
}

func newBzip2Reader(in *input) *bzip2Reader {
	b := &bzip2Reader{source: recentBytes{input: in}}
	b.decoder = bzip2.NewReader(&b.source)
	return b
}

func (b *bzip2Reader) Read(p []byte) (int, error) {
	n, err := b.decoder.Read(p)
	if err == nil || err == io.EOF {
		return n, err
	}
	recent := b.source.inOrder()
	// The library reads past a trailer only once it has verified the checksum there.
	for taken := 1; taken <= bzip2HeaderSize; taken++ {
		before, after := recent[:len(recent)-taken], recent[len(recent)-taken:]
		if endsBzip2Stream(before) && !mayBeBzip2Header(after) {
			return n, b.source.finish(after)
		}
	}
	return n, err
}

func endsBzip2Stream(data []byte) bool {
	const markerMask = 1<<48 - 1
	trailer := data[len(data)-bzip2TrailerSize:]
	firstSevenBytes := binary.BigEndian.Uint64(trailer) >> 8
	for padding := range 8 {
		if firstSevenBytes>>padding&markerMask == bzip2EndMarker {
			return true
		}
	}
	return false
}

func mayBeBzip2Header(data []byte) bool {
	if len(data) == bzip2HeaderSize {
		digit := data[len(bzip2Magic)]
		if digit < '1' || digit > '9' {
			return false
		}
	}
	return mayBeginWith(data, bzip2Magic)
}

// recentBytes is an io.ByteReader that remembers the last bytes that it returned.
type recentBytes struct {
	*input
	ring [bzip2TrailerSize + bzip2HeaderSize]byte
	next int // in ring
}

func (r *recentBytes) ReadByte() (byte, error) {
	data, err := r.Peek(1)
	if err != nil {
		return 0, err
	}
	r.Discard(1)
	r.ring[r.next] = data[0]
	r.next = (r.next + 1) % len(r.ring)
	return data[0], nil
}

func (r *recentBytes) inOrder() []byte {
	return slices.Concat(r.ring[r.next:], r.ring[:r.next])
}
