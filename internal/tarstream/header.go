package tarstream

// This file reads and writes tar headers.
//
// It stands in for archive/tar, which hides where the holes of a sparse file
// are, refuses an archive whose last padding is missing, and spends several
// times as long on a header.

import (
	"bytes"
	"math"
	"time"

	"github.com/unionkit/unionkit/internal/layer"
)

// BlockSize is the size of a header and the unit to which data is padded.
const BlockSize = layer.BlockSize

// The entry types that package layer lacks. Reader turns the older ones into those.
const (
	TypeVolume = 'V' // a label, which Reader skips

	typeV7File     = 0
	typeContiguous = '7'
	typePAX        = 'x'
	typeSolarisPAX = 'X'
	typeLongName   = 'L'
	typeLongLink   = 'K'
	typeSparse     = 'S'
	typeDumpDir    = 'D'
)

// Header describes one entry.
type Header struct {
	Type               byte
	Name, Link         string
	Size               int64 // of the file, holes included
	Mode, UID, GID     int64
	DevMajor, DevMinor int64
	ModTime            time.Time
	AccessTime         time.Time // zero if the archive has none

	// Records are the PAX records that no other field stands for.
	Records []PAXRecord
	// User and Group are read only beside Records, whose ACLs may use them.
	User, Group string
	// GNUKeys says that GNU tar wrote Records, escaping % and = in their keys.
	GNUKeys bool

	// A Sparse file's data is its Extents, one after another.
	Sparse  bool
	Extents []layer.Extent
}

// PAXRecord is a PAX record.
type PAXRecord struct{ Key, Value string }

type block [BlockSize]byte

func (b *block) name() []byte       { return b[0:100] }
func (b *block) mode() []byte       { return b[100:108] }
func (b *block) uid() []byte        { return b[108:116] }
func (b *block) gid() []byte        { return b[116:124] }
func (b *block) size() []byte       { return b[124:136] }
func (b *block) modTime() []byte    { return b[136:148] }
func (b *block) checksum() []byte   { return b[148:156] }
func (b *block) kind() *byte        { return &b[156] }
func (b *block) link() []byte       { return b[157:257] }
func (b *block) magic() []byte      { return b[257:265] }
func (b *block) user() []byte       { return b[265:297] }
func (b *block) group() []byte      { return b[297:329] }
func (b *block) devMajor() []byte   { return b[329:337] }
func (b *block) devMinor() []byte   { return b[337:345] }
func (b *block) prefix() []byte     { return b[345:500] }
func (b *block) gnuATime() []byte   { return b[345:357] }
func (b *block) gnuCTime() []byte   { return b[357:369] }
func (b *block) gnuExtents() []byte { return b[386:483] }
func (b *block) gnuSize() []byte    { return b[483:495] }
func (b *block) starPrefix() []byte { return b[345:476] }

const (
	magicUSTAR = "ustar\x0000"
	magicGNU   = "ustar  \x00"
)

func (b *block) isUSTAR() bool { return string(b.magic()[:6]) == magicUSTAR[:6] }
func (b *block) isSTAR() bool  { return b.isUSTAR() && string(b[508:]) == "tar\x00" }
func (b *block) isGNU() bool   { return string(b.magic()) == magicGNU }
func (b *block) isZero() bool  { return *b == block{} }

func cString(field []byte) []byte {
	end := bytes.IndexByte(field, 0)
	if end < 0 {
		return field
	}
	return field[:end]
}

// parseNumber reads octal, or GNU's big-endian two's complement, which is
// flagged by the top bit.
func parseNumber(field []byte) (n int64, ok bool) {
	if field[0]&0x80 == 0 {
		return layer.ParseOctal(field)
	}
	n = int64(int8(field[0]<<1) >> 1)
	for _, c := range field[1:] {
		if n > math.MaxInt64>>8 || n < math.MinInt64>>8 {
			return 0, false
		}
		n = n<<8 | int64(c)
	}
	return n, true
}

// Padding returns the number of bytes that fill the last block of size bytes.
func Padding(size int64) int64 { return -size & (BlockSize - 1) }
