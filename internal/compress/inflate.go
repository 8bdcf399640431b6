package compress

// This file decompresses the DEFLATE data (RFC 1951) of a gzip member.
//
// It is faster than general decompressors for three reasons. It always loads 8
// bytes of input at once, and can count on those because a member ends in a trailer
// of that size. One lookup in a table decodes up to two symbols. And its buffers
// are arrays of constant size, so the compiler proves most bounds checks away.
//
// decodeSymbol can decode anything, one symbol at a time. decodeSteps is the fast
// loop, and leaves whatever is rare or invalid to decodeSymbol.

import (
	"encoding/binary"
	"errors"
	"io"
)

const (
	loadSize     = 8  // bytes of input that are loaded at once
	copySize     = 16 // bytes of a match that are copied at once
	longestMatch = 258
	historySize  = 32 << 10
	inputSize    = 4 << 10
	windowSize   = 1 << 16 // so that any uint16 is an index
	// windowFull leaves room for a literal and a match, with the excess of its last copy.
	windowFull = windowSize - longestMatch - 2*copySize
)

var (
	errBlock    = errors.New("invalid block header")
	errCode     = errors.New("invalid Huffman code")
	errSymbol   = errors.New("invalid symbol")
	errDistance = errors.New("a match begins before the data")
)

// inflateSource is buffered input.
type inflateSource interface {
	// Peek returns all the buffered bytes: at least n, or fewer and an error.
	Peek(n int) ([]byte, error)
	// Discard drops n of them.
	Discard(n int)
}

// inflater decompresses. Call Reset first.
type inflater struct {
	window [windowSize + copySize]byte // first, which saves an addition in every copy
	input  [inputSize + loadSize]byte  // a copy of the first bytes of source

	steps     stepTable
	distances distanceTable

	literalCode, distanceCode huffman
	codesAreFixed             bool // which makes a run of tiny fixed blocks cheap

	state
}

// state is the part of a Reader that Reset clears.
type state struct {
	source inflateSource
	filled int  // bytes of input
	used   uint // bits of input
	limit  uint // a load is possible while used is below this
	err    error

	read, written int // bytes of window

	last       bool // no block follows this one
	stored     int  // bytes left of a stored block
	compressed bool // a compressed block has begun and not ended
}

// Reset starts on the data at the front of source. When Read returns io.EOF,
// source is at the first byte after it.
func (r *inflater) Reset(source inflateSource) { r.state = state{source: source} }

func (r *inflater) Read(p []byte) (int, error) {
	for r.read == r.written && r.err == nil {
		if r.written >= windowFull {
			r.written = copy(r.window[:], r.window[r.written-historySize:r.written])
			r.read = r.written
		}
		r.advance()
	}
	if r.read == r.written {
		return 0, r.err
	}
	n := copy(p, r.window[r.read:r.written])
	r.read += n
	return n, nil
}

// advance goes on with the current block, or begins the next.
func (r *inflater) advance() {
	switch {
	case r.compressed:
		if r.refill() {
			r.err = r.decodeBlock()
		}
	case r.stored > 0:
		if r.refill() {
			r.copyStored()
		}
	case r.last:
		r.source.Discard(int(r.used+7) / 8)
		r.err = io.EOF
	default:
		if err := r.readHeader(); r.err == nil { // or err follows from missing input
			r.err = err
		}
	}
}

func (r *inflater) copyStored() {
	end := min(r.written+r.stored, windowFull)
	n := copy(r.window[r.written:end], r.input[r.used/8:r.filled])
	r.written += n
	r.stored -= n
	r.used += 8 * uint(n)
}

// refill reports whether a load is possible, and if not sets r.err.
func (r *inflater) refill() bool {
	if r.used < r.limit || r.err != nil {
		return r.err == nil
	}
	r.source.Discard(int(r.used / 8))
	r.used %= 8
	data, err := r.source.Peek(loadSize)
	if err == io.EOF {
		err = io.ErrUnexpectedEOF
	}
	if err != nil {
		r.err = err
		return false
	}
	r.filled = copy(r.input[:inputSize], data)
	r.limit = 8 * uint(r.filled-loadSize+1)
	return true
}

// load returns the input from a bit below r.limit on. That is at least 57 bits,
// which is enough for a whole match.
func (r *inflater) load(bit uint) uint64 {
	i := bit / 8 % inputSize // the remainder only spares a bounds check
	return binary.LittleEndian.Uint64(r.input[i:i+loadSize:i+loadSize]) >> (bit % 8)
}

// decodeBlock goes on with a compressed block until that or the input ends, or the
// window is full.
func (r *inflater) decodeBlock() error {
	for r.compressed {
		r.decodeSteps()
		if r.written >= windowFull || r.used >= r.limit {
			break
		}
		if err := r.decodeSymbol(); err != nil {
			return err
		}
	}
	return nil
}

// decodeSteps decodes for as long as the tables suffice. It may write past the end
// of what it decodes.
//
// The loop has no calls, which would move its variables out of registers. It looks
// each step up in the bits left over from the one before, and so need not wait for
// the next load: a step and a distance take at most 33 of the 57.
func (r *inflater) decodeSteps() {
	used, end := r.used, uint(r.written)
	s := r.steps.lookup(r.load(used))
	for end < windowFull && used < r.limit {
		rest := r.load(used) >> s.bits()
		binary.LittleEndian.PutUint16(r.window[end:end+2:end+2], s.literals())
		length := s.length()
		if length == 0 {
			if s == 0 {
				break
			}
			used += s.bits()
			end += s.literalCount()
			s = r.steps.lookup(rest)
			continue
		}

		entry := r.distances.lookup(rest)
		distance := entry.decode(rest)
		to := end + s.literalCount()
		from := to - distance
		if from > windowFull { // it wrapped around
			break
		}
		if distance < length && distance < copySize { // a copy would read what it has yet to write
			if distance == 0 {
				break
			}
			for i := range length {
				r.window[uint16(to+i)] = r.window[uint16(from+i)]
			}
		} else {
			r.copyPiece(to, from)
			for i := uint(copySize); i < length; i += copySize {
				r.copyPiece(to+i, from+i)
			}
		}
		used += s.bits() + entry.bits()
		end = to + length
		s = r.steps.lookup(rest >> entry.bits())
	}
	r.used, r.written = used, int(end)
}

func (r *inflater) copyPiece(to, from uint) {
	*(*[copySize]byte)(r.window[uint16(to):]) = [copySize]byte(r.window[uint16(from):])
}

// decodeSymbol decodes one literal, one match or the end of the block.
func (r *inflater) decodeSymbol() error {
	next := r.load(r.used)
	symbol, codeBits := r.literalCode.decode(next)
	r.used += codeBits
	if symbol < literalCount {
		r.window[r.written] = byte(symbol)
		r.written++
		return nil
	}
	if symbol == endOfBlock {
		r.compressed = false
		return nil
	}
	lengths, isLength := lengthRange(symbol)
	if !isLength {
		return errSymbol
	}
	next >>= codeBits
	length := lengths.decode(next)
	next >>= lengths.extraBits

	symbol, codeBits = r.distanceCode.decode(next)
	if symbol >= distanceCount {
		return errSymbol
	}
	distances := distanceRanges[symbol]
	distance := distances.decode(next >> codeBits)
	if distance > r.written {
		return errDistance
	}
	r.used += lengths.extraBits + codeBits + distances.extraBits

	from, end := r.written-distance, r.written+length
	for r.written < end {
		r.written += copy(r.window[r.written:end], r.window[from:r.written])
	}
	return nil
}
