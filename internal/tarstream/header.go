package tarstream

// This file reads and writes tar headers.
//
// It stands in for archive/tar, which hides where the holes of a sparse file
// are, refuses an archive whose last padding is missing, and spends several
// times as long on a header.

import (
	"bytes"
	"cmp"
	"math"
	"strconv"
	"strings"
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

const sparsePrefix = "GNU.sparse."

// parseRecords splits "LENGTH KEY=VALUE\n" records, LENGTH counting itself.
func parseRecords(text string) ([]PAXRecord, error) {
	// Growing the slice would take several times its final size.
	const shortestRecord = len("5 k=\n")
	records := make([]PAXRecord, 0, min(strings.Count(text, "\n"), len(text)/shortestRecord))
	for text != "" {
		digits, _, _ := strings.Cut(text, " ")
		length, err := strconv.Atoi(digits)
		if err != nil || length < len(digits)+2 || length > len(text) || text[length-1] != '\n' {
			return nil, layer.Damaged("a PAX record has the wrong length")
		}
		key, value, ok := strings.Cut(text[len(digits)+1:length-1], "=")
		if !ok || key == "" || strings.Contains(key, "\x00") {
			return nil, layer.Damaged("a PAX record has no valid key")
		}
		records = append(records, PAXRecord{key, value})
		text = text[length:]
	}
	return records, nil
}

// takeRecords moves records into the header and returns those about holes. It
// reuses the slice. An empty value leaves a field as the plain header has it.
func (h *Header) takeRecords(records []PAXRecord) (sparse []PAXRecord, err error) {
	plain := *h
	h.Records = records[:0]
	for _, record := range records {
		value := record.Value
		switch record.Key {
		case "path":
			h.Name = cmp.Or(value, plain.Name)
		case "linkpath":
			h.Link = cmp.Or(value, plain.Link)
		case "uname":
			h.User = cmp.Or(value, plain.User)
		case "gname":
			h.Group = cmp.Or(value, plain.Group)
		case "uid":
			h.UID, err = numberOr(value, plain.UID)
		case "gid":
			h.GID, err = numberOr(value, plain.GID)
		case "size":
			h.Size, err = numberOr(value, plain.Size)
		case "mtime":
			h.ModTime, err = timeOr(value, plain.ModTime)
		case "atime":
			h.AccessTime, err = timeOr(value, plain.AccessTime)
		case "ctime": // cannot be set
		default:
			if strings.HasPrefix(record.Key, sparsePrefix) {
				sparse = append(sparse, record)
			} else {
				h.Records = append(h.Records, record)
			}
		}
		if err != nil {
			return nil, layer.Damaged("the PAX record " + record.Key + " is invalid")
		}
	}
	if h.Size < 0 {
		return nil, layer.Damaged("the size is negative")
	}
	return sparse, nil
}

func numberOr(value string, plain int64) (int64, error) {
	if value == "" {
		return plain, nil
	}
	return strconv.ParseInt(value, 10, 64)
}

func timeOr(value string, plain time.Time) (time.Time, error) {
	if value == "" {
		return plain, nil
	}
	whole, fraction, _ := strings.Cut(value, ".")
	seconds, err := strconv.ParseInt(whole, 10, 64)
	if err != nil || strings.Trim(fraction, "0123456789") != "" {
		return time.Time{}, strconv.ErrSyntax
	}
	var nanos int64
	for i := range 9 {
		nanos *= 10
		if i < len(fraction) {
			nanos += int64(fraction[i] - '0')
		}
	}
	if whole[0] == '-' {
		nanos = -nanos
	}
	return time.Unix(seconds, nanos), nil
}

func formatTime(t time.Time) string {
	sign, seconds, nanos := "", t.Unix(), t.Nanosecond()
	if nanos == 0 {
		return strconv.FormatInt(seconds, 10)
	}
	if seconds < 0 {
		sign, seconds, nanos = "-", -(seconds + 1), 1e9-nanos
	}
	text := strconv.AppendInt(append(make([]byte, 0, 32), sign...), seconds, 10)
	point := len(text)
	text = strconv.AppendInt(text, 1e9+int64(nanos), 10) // nine digits after a 1
	text[point] = '.'
	return strings.TrimRight(string(text), "0")
}

func appendRecord(out []byte, key, value string) []byte {
	rest := len(key) + len(value) + len(" =\n")
	length := rest + len(strconv.Itoa(rest))
	length = rest + len(strconv.Itoa(length))
	out = strconv.AppendInt(out, int64(length), 10)
	out = append(append(out, ' '), key...)
	out = append(append(out, '='), value...)
	return append(out, '\n')
}
