package compress

import "encoding/binary"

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
