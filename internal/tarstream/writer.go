package tarstream

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/unionkit/unionkit/internal/layer"
)

// AppendHeader appends h as a ustar header, after a PAX header if it needs one.
// It writes no user names, access time or holes.
func AppendHeader(out []byte, h *Header) []byte {
	var b block
	records := make([]byte, 0, 64) // most hold only a time, and stay on the stack
	number := func(field []byte, key string, n int64) {
		if !putOctal(field, n) {
			records = appendRecord(records, key, strconv.FormatInt(n, 10))
		}
	}
	if !b.putName(h.Name) {
		records = appendRecord(records, "path", h.Name)
	}
	if copy(b.link(), h.Link) < len(h.Link) {
		records = appendRecord(records, "linkpath", h.Link)
	}
	number(b.uid(), "uid", h.UID)
	number(b.gid(), "gid", h.GID)
	number(b.size(), "size", h.Size)
	if !putOctal(b.modTime(), h.ModTime.Unix()) || h.ModTime.Nanosecond() != 0 {
		records = appendRecord(records, "mtime", formatTime(h.ModTime))
	}
	for _, record := range h.Records {
		records = appendRecord(records, record.Key, record.Value)
	}
	// Linux's modes and device numbers always fit.
	putOctal(b.mode(), h.Mode)
	putOctal(b.devMajor(), h.DevMajor)
	putOctal(b.devMinor(), h.DevMinor)

	if len(records) > 0 {
		out = appendPAXHeader(out, records)
	}
	return b.appendSealed(out, h.Type)
}

// paxSize returns how many bytes of records a header from AppendHeader has.
func paxSize(header []byte) int64 {
	if len(header) == BlockSize {
		return 0
	}
	size, _ := layer.ParseOctal((*block)(header).size())
	return size
}

func appendPAXHeader(out, records []byte) []byte {
	var b block
	copy(b.name(), "././@PaxHeader")
	for _, field := range [][]byte{b.mode(), b.uid(), b.gid(), b.modTime()} {
		putOctal(field, 0)
	}
	putOctal(b.size(), int64(len(records)))
	out = append(b.appendSealed(out, typePAX), records...)
	return append(out, make([]byte, Padding(int64(len(records))))...)
}

func (b *block) appendSealed(out []byte, kind byte) []byte {
	*b.kind() = kind
	copy(b.magic(), magicUSTAR)
	putOctal(b.checksum()[:7], layer.TarChecksum((*[BlockSize]byte)(b)))
	b.checksum()[7] = ' '
	return append(out, b[:]...)
}

// putName reports whether name fits, split at a slash if need be.
func (b *block) putName(name string) bool {
	if len(name) <= len(b.name()) {
		copy(b.name(), name)
		return true
	}
	slash := strings.LastIndexByte(name[:min(len(name)-1, len(b.prefix())+1)], '/')
	if slash <= 0 || len(name)-slash-1 > len(b.name()) {
		// With a slash at its end, the cut name would pass for a directory.
		copy(b.name(), strings.TrimRight(name[:len(b.name())], "/"))
		return false
	}
	copy(b.prefix(), name[:slash])
	copy(b.name(), name[slash+1:])
	return true
}

// putOctal reports whether n fits, and writes zero if it does not.
func putOctal(field []byte, n int64) bool {
	digits := len(field) - 1
	fits := n >= 0 && n < 1<<(3*digits)
	if !fits {
		n = 0
	}
	for i := digits - 1; i >= 0; i-- {
		field[i] = '0' + byte(n&7)
		n >>= 3
	}
	return fits
}

const (
	endMarkerSize = 2 * BlockSize
	// maxPAXSize is what Go's archive/tar reads, and so containerd, moby and podman.
	maxPAXSize = 1 << 20
)

// Meter is a sink that only encodes the headers and adds up the tar's size. It
// refuses a tar that is over Limits.HeaderBytes or Limits.TotalBytes.
type Meter struct {
	Limits *layer.Limits
	size   int64  // without the end marker
	header []byte // of the latest entry
}

// Add accounts for an entry, before any of its data is read.
func (m *Meter) Add(e *layer.Entry) error {
	h := headerOf(e)
	m.header = AppendHeader(m.header[:0], &h)
	size := paxSize(m.header)
	if size > m.Limits.HeaderBytes {
		return layer.OverLimit("HeaderBytes", m.Limits.HeaderBytes)
	}
	if size > maxPAXSize {
		return fmt.Errorf("%w: its name and xattrs take %d bytes, and Go's tar reader accepts %d", layer.ErrLimit, size, maxPAXSize)
	}
	// One at a time, since a file's size can be close to the largest int64.
	for _, n := range [...]int64{int64(len(m.header)), h.Size, Padding(h.Size)} {
		if err := m.checkRoom(n); err != nil {
			return err
		}
		m.size += n
	}
	return nil
}

// Finish accounts for the end marker, for which Add has left room if it was called.
func (m *Meter) Finish() error { return m.checkRoom(0) }

func (m *Meter) checkRoom(n int64) error {
	if n > m.Limits.TotalBytes-endMarkerSize-m.size {
		return layer.OverLimit("TotalBytes", m.Limits.TotalBytes)
	}
	return nil
}

func headerOf(entry *layer.Entry) Header {
	e := entry.AsInTar()
	h := Header{
		Type: e.Type, Name: e.Path, Link: e.Link, Size: e.Size,
		Mode: int64(e.Mode), UID: int64(e.UID), GID: int64(e.GID), ModTime: e.ModTime,
		DevMajor: int64(e.DevMajor), DevMinor: int64(e.DevMinor),
	}
	// Also on a hard link: some extractors chown it, which clears capabilities.
	for _, x := range e.Xattrs {
		h.Records = append(h.Records, XattrRecord(x))
	}
	return h
}
