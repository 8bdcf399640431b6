package tarstream

import (
	"cmp"
	"errors"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/unionkit/unionkit/internal/layer"
)

// ByteSource is an uncompressed archive. Only a bare io.EOF is its clean end.
type ByteSource interface {
	io.Reader
	// Skip discards n bytes, or returns io.EOF if there are fewer.
	Skip(n int64) error
}

// Reader reads V7, ustar, star, GNU and PAX archives.
type Reader struct {
	source      ByteSource
	headerLimit int64
	header      Header
	block       block
	extension   []byte
	unread      int64 // of the current entry's data
	padding     int64
	started     bool
	irregular   *layer.Irregularities
}

// NewReader returns a reader that refuses extended headers and sparse maps of
// more than headerLimit bytes. It tells irregular of what follows the end marker.
func NewReader(source ByteSource, headerLimit int64, irregular *layer.Irregularities) *Reader {
	return &Reader{source: source, headerLimit: headerLimit, irregular: irregular}
}

var (
	errDataCut   = layer.Damaged("the archive ends inside the entry's data")
	errHeaderCut = layer.Damaged("the archive ends inside a header")
	errNotTar    = layer.Damaged("not a tar archive")
)

// extensions is what the headers before an entry have said about it.
type extensions struct {
	name, link string
	records    []PAXRecord
	gnuKeys    bool
	pending    bool
}

// SkipData discards what is left of the current entry's data.
func (r *Reader) SkipData() error {
	err := r.source.Skip(r.unread)
	r.unread = 0
	if err == io.EOF {
		return errDataCut
	}
	return err
}

// Next returns the next header, which is valid until the next call. It returns
// io.EOF only after reading the source to its end.
func (r *Reader) Next() (*Header, error) {
	var ext extensions
	for {
		err := r.readHeaderBlock()
		if err == io.EOF && ext.pending {
			err = errHeaderCut
		}
		if err != nil {
			return nil, err
		}
		size, ok := parseNumber(r.block.size())
		if !ok || size < 0 {
			return nil, layer.Damaged("a header has an invalid size")
		}
		switch *r.block.kind() {
		case typePAX, typeSolarisPAX:
			ext.pending, ext.gnuKeys = true, r.block.isGNUExtendedHeader()
			ext.records, err = r.readRecords(size)
		case typeLongName:
			ext.pending = true
			ext.name, err = r.readLongName(size)
		case typeLongLink:
			ext.pending = true
			ext.link, err = r.readLongName(size)
		case TypeVolume:
			r.expect(size)
		case layer.TypeGlobal:
			if ext.pending {
				return nil, layer.Damaged("a global header parts an entry from its extended header")
			}
			r.header = Header{Type: layer.TypeGlobal, Name: string(cString(r.block.name()))}
			r.header.Records, err = r.readRecords(size)
			return &r.header, err
		default:
			if err := r.parseEntry(size, &ext); err != nil {
				return nil, layer.EntryError(r.header.Name, err)
			}
			return &r.header, nil
		}
		if err != nil {
			return nil, err
		}
	}
}

// Read reads the current entry's data as it is stored, so without holes.
func (r *Reader) Read(p []byte) (int, error) {
	if r.unread == 0 {
		return 0, io.EOF
	}
	n, err := r.source.Read(p[:min(int64(len(p)), r.unread)])
	r.unread -= int64(n)
	if err == io.EOF && r.unread > 0 {
		err = errDataCut
	}
	return n, err
}

// Unread returns how many bytes of data Read has yet to return.
func (r *Reader) Unread() int64 { return r.unread }

func (r *Reader) expect(size int64) { r.unread, r.padding = size, Padding(size) }

// fill differs from io.ReadFull in keeping the source's own io.EOF apart from
// the io.ErrUnexpectedEOF of a broken download.
func (r *Reader) fill(p []byte) (n int, err error) {
	for n < len(p) && err == nil {
		var read int
		read, err = r.source.Read(p[n:])
		n += read
	}
	if n == len(p) && err == io.EOF {
		err = nil
	}
	return n, err
}

// readBlock pads a final short block with zeros.
func (r *Reader) readBlock() error {
	n, err := r.fill(r.block[:])
	clear(r.block[n:])
	return err
}

func (r *Reader) readHeaderBlock() error {
	if err := r.SkipData(); err != nil {
		return err
	}
	if err := r.source.Skip(r.padding); err != nil {
		return err // io.EOF too: some writers leave out the last padding
	}
	r.padding = 0
	err := r.readBlock()
	switch {
	case err != nil && err != io.EOF:
		return err
	case r.block.isZero() && err == nil:
		return r.readTrailer()
	case r.block.isZero():
		return io.EOF
	case err == nil && layer.IsTarHeader(r.block[:]):
		r.started = true
		return nil
	case !r.started:
		return errNotTar
	case err == io.EOF:
		return errHeaderCut
	}
	return layer.Damaged("a header's checksum is wrong")
}

// readTrailer reads what follows the first zero block, to the end of the source.
// Runtimes stop at the end marker, which is two such blocks, so nothing after it
// is an entry. It is reported if it looks like one.
func (r *Reader) readTrailer() error {
	reported := false
	for blocks := 2; ; blocks++ {
		readErr := r.readBlock()
		isTrailingData := errors.Is(readErr, layer.ErrTrailingData)
		if readErr != nil && readErr != io.EOF && !isTrailingData {
			return readErr
		}
		if !reported && !r.block.isZero() {
			name, cause := r.judgeTrailerBlock()
			if blocks == 2 {
				return cmp.Or(cause, layer.Damaged("a block of zeros stands in place of a header"))
			}
			if cause != nil {
				reported = true
				if err := r.irregular.Tolerate(name, cause); err != nil {
					return err
				}
			}
		}
		if isTrailingData {
			return cmp.Or(r.irregular.Tolerate("", readErr), io.EOF)
		}
		if readErr != nil {
			return readErr
		}
	}
}

// judgeTrailerBlock says what is irregular about a block after the end marker
// that is not all zeros, if anything is.
func (r *Reader) judgeTrailerBlock() (name string, cause error) {
	switch {
	case layer.IsTarHeader(r.block[:]):
		name, _ = layer.Clean(r.block.fullName()) // which is only reported
		return name, layer.Damaged("entries follow the end of the archive")
	case !r.started:
		return "", errNotTar // a disk image, for one, starts with zeros
	}
	return "", nil
}

func (r *Reader) readExtension(size int64) ([]byte, error) {
	if size > r.headerLimit {
		return nil, layer.OverLimit("HeaderBytes", r.headerLimit)
	}
	r.extension = slices.Grow(r.extension[:0], int(size))[:size]
	r.padding = Padding(size)
	_, err := r.fill(r.extension)
	if err == io.EOF {
		err = errHeaderCut
	}
	return r.extension, err
}

func (r *Reader) readLongName(size int64) (string, error) {
	name, err := r.readExtension(size)
	return string(cString(name)), err
}

func (r *Reader) readRecords(size int64) ([]PAXRecord, error) {
	text, err := r.readExtension(size)
	if err != nil {
		return nil, err
	}
	return parseRecords(string(text))
}

func (r *Reader) parseEntry(size int64, ext *extensions) error {
	h := &r.header
	*h = Header{Type: *r.block.kind(), Size: size, GNUKeys: ext.gnuKeys}
	if err := r.block.parse(h, len(ext.records) > 0); err != nil {
		return err
	}
	sparse, err := h.takeRecords(ext.records)
	if err != nil {
		return err
	}
	if ext.name != "" {
		h.Name = ext.name
	}
	if ext.link != "" {
		h.Link = ext.link
	}
	switch h.Type {
	case layer.TypeHardLink, layer.TypeSymlink, layer.TypeChar, layer.TypeBlock, layer.TypeDir, layer.TypeFIFO:
		h.Size = 0 // these never have data, whatever their size says
	case typeV7File:
		if strings.HasSuffix(h.Name, "/") {
			h.Size = 0
		}
	}
	r.expect(h.Size)
	if h.Type == typeSparse {
		err = r.readGNUSparseMap()
	} else if len(sparse) > 0 {
		err = r.readPAXSparseMap(sparse)
	}
	h.Type = ModernType(h.Type, h.Name, h.Size)
	return err
}

// ModernType maps the older types of files and directories to today's.
func ModernType(kind byte, name string, size int64) byte {
	switch kind {
	case layer.TypeFile, typeV7File, typeContiguous, typeSparse:
		if size == 0 && strings.HasSuffix(name, "/") {
			return layer.TypeDir
		}
		return layer.TypeFile
	case typeDumpDir:
		return layer.TypeDir
	}
	return kind
}

func (b *block) parse(h *Header, withNames bool) error {
	valid := true
	number := func(field []byte) int64 {
		n, ok := parseNumber(field)
		valid = valid && ok
		return n
	}
	h.Name, h.Link = b.fullName(), string(cString(b.link()))
	h.Mode, h.UID, h.GID = number(b.mode()), number(b.uid()), number(b.gid())
	h.ModTime = time.Unix(number(b.modTime()), 0)
	if b.isUSTAR() || b.isGNU() {
		if h.Type == layer.TypeChar || h.Type == layer.TypeBlock {
			h.DevMajor, h.DevMinor = number(b.devMajor()), number(b.devMinor())
		}
		if withNames {
			h.User, h.Group = string(cString(b.user())), string(cString(b.group()))
		}
	}
	if !valid {
		return layer.Damaged("the header has an invalid number")
	}
	return nil
}

func (b *block) fullName() string {
	var prefix []byte
	switch {
	case b.isSTAR():
		prefix = cString(b.starPrefix())
	case b.isUSTAR():
		prefix = cString(b.prefix())
	case b.isGNU() && (!isTime(b.gnuATime()) || !isTime(b.gnuCTime())):
		// Go before 1.8, and so early Docker, wrote a prefix over these times.
		prefix = cString(b.prefix())
		if !isASCII(prefix) {
			prefix = nil
		}
	}
	if len(prefix) == 0 {
		return string(cString(b.name()))
	}
	return string(prefix) + "/" + string(cString(b.name()))
}

func isTime(field []byte) bool {
	if field[0] == 0 {
		return true
	}
	_, ok := parseNumber(field)
	return ok
}

func isASCII(text []byte) bool {
	return !slices.ContainsFunc(text, func(c byte) bool { return c >= 0x80 })
}

// isGNUExtendedHeader tells GNU tar by the mode that it gives an extended header. Go
// and Python give 0, and bsdtar ends the number with a space. The header's name is
// no guide, since a long directory fills it.
func (b *block) isGNUExtendedHeader() bool { return string(b.mode()) == "0000644\x00" }
