package layer

// What makes a block a tar header. Decompression asks too: a plain tar's first
// name may look like a magic number.

import (
	"bytes"
	"encoding/binary"
	"io"
)

// BlockSize is the size of a tar header and the unit to which data is padded.
const BlockSize = 512

const checksumStart, checksumEnd = 148, 156

// IsTarHeader reports whether p starts with a header whose checksum is right.
func IsTarHeader(p []byte) bool {
	if len(p) < BlockSize {
		return false
	}
	b := (*[BlockSize]byte)(p)
	stored, ok := ParseOctal(b[checksumStart:checksumEnd])
	if !ok {
		return false
	}
	sum := TarChecksum(b)
	if stored == sum {
		return true
	}
	for _, c := range b { // old writers summed signed bytes
		sum -= int64(c&0x80) << 1
	}
	return stored == sum
}

// TarChecksum adds up the bytes of a header, with spaces in place of the checksum.
func TarChecksum(b *[BlockSize]byte) int64 {
	const evenBytes = 0x00ff00ff00ff00ff
	var lanes uint64 // four sums of 128 bytes each, so none overflows 16 bits
	for rest := b[:]; len(rest) >= 16; rest = rest[16:] {
		first, second := binary.LittleEndian.Uint64(rest), binary.LittleEndian.Uint64(rest[8:])
		lanes += first&evenBytes + first>>8&evenBytes + second&evenBytes + second>>8&evenBytes
	}
	sum := int64(lanes&0xffff + lanes>>16&0xffff + lanes>>32&0xffff + lanes>>48)
	for _, c := range b[checksumStart:checksumEnd] {
		sum += ' ' - int64(c)
	}
	return sum
}

// ParseOctal reads a numeric field of a tar header.
func ParseOctal(field []byte) (n int64, ok bool) {
	for len(field) > 0 && (field[0] == ' ' || field[0] == 0) {
		field = field[1:]
	}
	for i, c := range field {
		if c == 0 {
			break
		}
		if c < '0' || c > '7' {
			rest := bytes.TrimLeft(field[i:], " ")
			return n, len(rest) == 0 || rest[0] == 0
		}
		n = n<<3 | int64(c-'0')
	}
	return n, true
}

// Write gives data, unless it is empty, to a caller's writer. It returns an error for
// a short write even if the writer does not.
func Write(w io.Writer, data []byte) error {
	if len(data) == 0 {
		return nil
	}
	n, err := w.Write(data)
	if err == nil && n < len(data) {
		return io.ErrShortWrite
	}
	return err
}
