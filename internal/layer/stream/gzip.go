package stream

import (
	"bufio"
	"encoding/binary"
	"hash/crc32"
	"io"

	"github.com/klauspost/compress/gzip"

	"github.com/unionkit/unionkit/internal/layer/inflate"
)

// gzipMembers reads one member after another, and checks each against its trailer.
type gzipMembers struct {
	input  *bufio.Reader
	header gzip.Reader // which is given no more than that to read
	data   inflate.Reader
	seen   gzipTrailer
}

type gzipTrailer struct{ checksum, size uint32 }

func newGzipMembers(input *bufio.Reader) (*gzipMembers, error) {
	g := &gzipMembers{input: input}
	return g, g.nextMember()
}

func (g *gzipMembers) nextMember() error {
	next, err := g.input.Peek(1)
	if err != nil {
		return err
	}
	if next[0] == 0 {
		return skipZeros(g.input)
	}
	g.data.Reset(g.input)
	g.seen = gzipTrailer{}
	return cutShort(g.header.Reset(g.input))
}

func (g *gzipMembers) Read(p []byte) (int, error) {
	n, err := g.data.Read(p)
	g.seen = gzipTrailer{crc32.Update(g.seen.checksum, crc32.IEEETable, p[:n]), g.seen.size + uint32(n)}
	if err != io.EOF {
		return n, err
	}
	var trailer [8]byte
	if _, err := io.ReadFull(g.input, trailer[:]); err != nil {
		return n, cutShort(err)
	}
	if g.seen != (gzipTrailer{binary.LittleEndian.Uint32(trailer[:]), binary.LittleEndian.Uint32(trailer[4:])}) {
		return n, gzip.ErrChecksum
	}
	return n, g.nextMember()
}

func cutShort(err error) error {
	if err == io.EOF {
		return io.ErrUnexpectedEOF
	}
	return err
}
