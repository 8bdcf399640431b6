package tarstream

import (
	"bytes"
	"cmp"
	"io"
	"strconv"
	"strings"

	"github.com/unionkit/unionkit/internal/layer"
)

var errSparseMap = layer.Damaged("the sparse map is invalid")

// readGNUSparseMap reads the old GNU form: offsets and lengths in the header,
// continued in further blocks for as long as a flag after them says so.
func (r *Reader) readGNUSparseMap() error {
	size, ok := parseNumber(r.block.gnuSize())
	if !ok || !r.block.isGNU() {
		return errSparseMap
	}
	const fieldSize = 12
	var numbers []int64
	table := r.block.gnuExtents()
	for read := int64(0); ; read += BlockSize {
		more := table[len(table)-1] != 0
		for ; len(table) > 2*fieldSize && table[0] != 0; table = table[2*fieldSize:] {
			offset, offsetOK := parseNumber(table[:fieldSize])
			length, lengthOK := parseNumber(table[fieldSize : 2*fieldSize])
			if !offsetOK || !lengthOK {
				return errSparseMap
			}
			numbers = append(numbers, offset, length)
		}
		if !more {
			return r.setExtents(size, numbers)
		}
		if err := r.readMapBlock(read); err != nil {
			return err
		}
		table = r.block[:21*2*fieldSize+1]
	}
}

func (r *Reader) readMapBlock(alreadyRead int64) error {
	if alreadyRead >= r.headerLimit {
		return layer.OverLimit("HeaderBytes", r.headerLimit)
	}
	err := r.readBlock()
	if err == io.EOF {
		return errHeaderCut
	}
	return err
}

// readPAXSparseMap reads the three PAX forms: a record per number (0.0), one
// record for all (0.1), and lines at the start of the data (1.0).
func (r *Reader) readPAXSparseMap(records []PAXRecord) error {
	last := map[string]string{}
	var fields []string
	for _, record := range records {
		key := strings.TrimPrefix(record.Key, sparsePrefix)
		last[key] = record.Value
		if key == "offset" || key == "numbytes" {
			if (key == "offset") != (len(fields)%2 == 0) {
				return errSparseMap
			}
			fields = append(fields, record.Value)
		}
	}
	if fields == nil && last["map"] != "" {
		fields = strings.Split(last["map"], ",")
	}
	switch last["major"] + "." + last["minor"] {
	case "1.0":
		var err error
		fields, err = r.readMapLines()
		if err != nil {
			return err
		}
	case ".", "0.0", "0.1":
		count, err := strconv.Atoi(last["numblocks"])
		if err != nil || count != len(fields)/2 || len(fields) == 0 {
			return errSparseMap
		}
	default:
		return layer.Damaged("the sparse map has an unknown version")
	}
	r.header.Name = cmp.Or(last["name"], r.header.Name)
	size, err := numberOr(cmp.Or(last["size"], last["realsize"]), r.header.Size)
	numbers := make([]int64, len(fields))
	for i := 0; i < len(fields) && err == nil; i++ {
		numbers[i], err = strconv.ParseInt(fields[i], 10, 64)
	}
	if err != nil || len(numbers)%2 != 0 {
		return errSparseMap
	}
	return r.setExtents(size, numbers)
}

func (r *Reader) readMapLines() ([]string, error) {
	var text []byte
	for lines := 0; ; {
		if r.unread < BlockSize {
			return nil, errSparseMap
		}
		if err := r.readMapBlock(int64(len(text))); err != nil {
			return nil, err
		}
		r.unread -= BlockSize
		text = append(text, r.block[:]...)
		lines += bytes.Count(r.block[:], []byte("\n"))
		if lines == 0 {
			return nil, errSparseMap
		}
		first, _, _ := bytes.Cut(text, []byte("\n"))
		count, err := strconv.ParseUint(string(first), 10, 29)
		if err != nil {
			return nil, errSparseMap
		}
		wanted := 1 + 2*int(count)
		if lines >= wanted {
			return strings.SplitN(string(text), "\n", wanted+1)[1:wanted], nil
		}
	}
}

// setExtents checks that offsets and lengths are in order, lie inside the file
// and account for exactly the stored data.
func (r *Reader) setExtents(size int64, numbers []int64) error {
	h := &r.header
	h.Sparse, h.Size = true, size
	var end, stored int64
	for i := 0; i < len(numbers); i += 2 {
		offset, length := numbers[i], numbers[i+1]
		if offset < end || offset > size || length < 0 || length > size-offset {
			return errSparseMap
		}
		end, stored = offset+length, stored+length
		if length > 0 {
			h.Extents = append(h.Extents, layer.Extent{Offset: offset, Length: length})
		}
	}
	if size < 0 || stored != r.unread {
		return errSparseMap
	}
	return nil
}
