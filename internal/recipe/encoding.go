// Package recipe records what it takes, besides a layer's directory, to write the
// layer's tar again byte for byte, and writes it.
//
// A recipe knows nothing of the tar format. It lists the tar's bytes in order, each
// run either in full or as a range of a file in the directory. So whatever Apply
// skips, drops or overwrites is simply held in full. docs/formats.md specifies the
// encoding.
package recipe

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math"
	"slices"
	"strings"

	"github.com/klauspost/compress/zstd"

	"github.com/unionkit/unionkit/internal/layer"
)

const (
	magicPrefix = "unionkit recipe "
	magic       = magicPrefix + "1\n"

	// maxRun bounds the bytes of the tar that one record stands for.
	maxRun = 256 << 10
	// A block ends with the record that takes it past fullBlock. A path can make
	// that one long, hence the room up to maxBlock.
	fullBlock = 256 << 10
	maxBlock  = 4 << 20
)

// The kinds of record.
const (
	kindTar     = 'T' // the tar's size and digest
	kindLiteral = 'L' // bytes of the tar
	kindFile    = 'F' // the path and size of the file that the next ranges are of
	kindRange   = 'R' // bytes of the tar that lie in that file
)

// record is one step of a recipe. Each kind leaves the other fields zero.
type record struct {
	kind   byte
	text   []byte // the digest, the literal bytes or the path
	size   int64  // of the tar, the file or the range
	offset int64
	crc    uint32
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func damaged(reason string) error { return fmt.Errorf("%w: the recipe %s", layer.ErrDamaged, reason) }

func (r *record) appendTo(out []byte) []byte {
	out = append(out, r.kind)
	if r.kind != kindLiteral {
		out = binary.AppendUvarint(out, uint64(r.size))
	}
	if r.kind == kindRange {
		out = binary.AppendUvarint(out, uint64(r.offset))
		return binary.LittleEndian.AppendUint32(out, r.crc)
	}
	out = binary.AppendUvarint(out, uint64(len(r.text)))
	return append(out, r.text...)
}

// fields takes a record's fields off the front of a block. After the first that
// does not fit, all are zero.
type fields struct {
	rest    []byte
	invalid bool
}

func (f *fields) number() int64 {
	n, length := binary.Uvarint(f.rest)
	if length <= 0 || n > math.MaxInt64 {
		f.rest, f.invalid = nil, true
		return 0
	}
	f.rest = f.rest[length:]
	return int64(n)
}

func (f *fields) bytes(n int64) []byte {
	if n > int64(len(f.rest)) {
		f.rest, f.invalid = nil, true
		return nil
	}
	taken := f.rest[:n]
	f.rest = f.rest[n:]
	return taken
}

// cutRecord decodes the first record of a block that is not empty.
func cutRecord(block []byte) (r record, rest []byte, err error) {
	f := fields{rest: block[1:]}
	r.kind = block[0]
	if r.kind != kindLiteral {
		r.size = f.number()
	}
	if r.kind == kindRange {
		r.offset = f.number()
		var crc [4]byte
		copy(crc[:], f.bytes(int64(len(crc))))
		r.crc = binary.LittleEndian.Uint32(crc[:])
	} else {
		r.text = f.bytes(f.number())
	}
	if f.invalid || !r.isValid() {
		return r, nil, damaged("has an invalid record")
	}
	return r, f.rest, nil
}

func (r *record) isValid() bool {
	switch r.kind {
	case kindTar:
		return len(r.text) == sha256.Size
	case kindLiteral:
		return len(r.text) > 0 && len(r.text) <= maxRun
	case kindRange:
		return r.size > 0 && r.size <= maxRun && r.offset <= math.MaxInt64-r.size
	case kindFile:
		clean, err := layer.Clean(string(r.text))
		return err == nil && clean != "" && clean == string(r.text)
	}
	return false
}

// blockWriter packs records into blocks.
type blockWriter struct {
	w            io.Writer
	encoder      *zstd.Encoder
	block, frame []byte
}

func newBlockWriter(w io.Writer) (*blockWriter, error) {
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1),
		zstd.WithWindowSize(fullBlock), zstd.WithLowerEncoderMem(true))
	return &blockWriter{w: w, encoder: encoder}, err
}

func (b *blockWriter) add(r *record) error {
	b.block = r.appendTo(b.block)
	if len(b.block) < fullBlock {
		return nil
	}
	return b.flush()
}

func (b *blockWriter) flush() error {
	if len(b.block) == 0 {
		return nil
	}
	if len(b.block) > maxBlock {
		return fmt.Errorf("%w: a recipe cannot hold a path of over 3 MiB", layer.ErrLimit)
	}
	const lengthBytes = 4
	b.frame = b.encoder.EncodeAll(b.block, append(b.frame[:0], make([]byte, lengthBytes)...))
	binary.LittleEndian.PutUint32(b.frame, uint32(len(b.frame)-lengthBytes))
	b.block = b.block[:0]
	return layer.Write(b.w, b.frame)
}

// blockReader yields the records of a sequence of blocks.
type blockReader struct {
	r            io.Reader
	decoder      *zstd.Decoder
	frame, block []byte
	rest         []byte // of block
}

func newBlockReader(r io.Reader) (*blockReader, error) {
	// With no stream to decode, the decoder has no goroutine to close.
	decoder, err := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(maxBlock))
	return &blockReader{r: r, decoder: decoder}, err
}

// next returns a record that is valid until the next call, or io.EOF.
func (b *blockReader) next() (r record, err error) {
	if len(b.rest) == 0 {
		if err := b.readBlock(); err != nil {
			return r, err
		}
	}
	r, b.rest, err = cutRecord(b.rest)
	return r, err
}

var errCut = damaged("is cut short")

func (b *blockReader) readBlock() error {
	var prefix [4]byte
	if _, err := io.ReadFull(b.r, prefix[:]); err != nil {
		if err == io.EOF {
			return err
		}
		return asCut(err)
	}
	length := binary.LittleEndian.Uint32(prefix[:])
	if length > 2*maxBlock {
		return damaged("has a block that is too long")
	}
	b.frame = slices.Grow(b.frame[:0], int(length))[:length]
	if _, err := io.ReadFull(b.r, b.frame); err != nil {
		return asCut(err)
	}
	block, err := b.decoder.DecodeAll(b.frame, b.block[:0])
	switch {
	case err != nil:
		return damaged("has a block that does not decode: " + err.Error())
	case len(block) == 0:
		return damaged("has an empty block")
	}
	b.block, b.rest = block, block
	return nil
}

func asCut(err error) error {
	if err == io.EOF || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w: %w", errCut, io.ErrUnexpectedEOF)
	}
	return err
}

func readMagic(r io.Reader) error {
	var start [len(magic)]byte
	if _, err := io.ReadFull(r, start[:]); err != nil {
		return asCut(err)
	}
	version, isRecipe := strings.CutPrefix(string(start[:]), magicPrefix)
	switch {
	case !isRecipe:
		return damaged("does not start as a recipe does")
	case string(start[:]) != magic:
		return fmt.Errorf("%w: %w", damaged(fmt.Sprintf("has the version %q, which a later release may read", strings.TrimSpace(version))), errors.ErrUnsupported)
	}
	return nil
}
