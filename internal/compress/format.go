// Package compress turns a layer into the bytes of its tar, and back.
//
// A Reader recognises the compression by content, and tells apart three things
// that decompressors confuse: an input that fails, damaged data, and other data
// after the compressed data. A Writer compresses blocks of a fixed size in
// parallel, so its output does not depend on the number of workers.
package compress

import (
	"bytes"

	"github.com/unionkit/unionkit/internal/layer"
)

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
