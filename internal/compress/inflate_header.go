package compress

import "slices"

// The code lengths of a fixed block, from RFC 1951, section 3.2.6.
var (
	fixedLiteralLengths  = slices.Concat(repeated(8, 144), repeated(9, 112), repeated(7, 24), repeated(8, 8))
	fixedDistanceLengths = repeated(5, 32)
)

func repeated(length uint8, count int) []uint8 { return slices.Repeat([]uint8{length}, count) }

// peek and take give zeros once r.err is set.
func (r *inflater) peek() uint64 {
	if !r.refill() {
		return 0
	}
	return r.load(r.used)
}

func (r *inflater) take(bits uint) int {
	value := r.peek() & (1<<bits - 1)
	r.used += bits
	return int(value)
}

// readHeader begins a block.
func (r *inflater) readHeader() error {
	const stored, fixed, dynamic = 0, 1, 2
	r.last = r.take(1) == 1
	switch r.take(2) {
	case stored:
		r.used += -r.used % 8
		r.stored = r.take(16)
		if r.stored != r.take(16)^0xffff {
			return errBlock
		}
	case fixed:
		return r.useFixedCodes()
	case dynamic:
		return r.readCodes()
	default:
		return errBlock
	}
	return nil
}

// readCodes follows RFC 1951, section 3.2.7.
func (r *inflater) readCodes() error {
	const maxLiterals, maxDistances = firstLength + lengthCount, distanceCount
	literals := firstLength + r.take(5)
	distances := 1 + r.take(5)
	given := 4 + r.take(4) // lengths of the code for the other lengths
	if literals > maxLiterals || distances > maxDistances {
		return errBlock
	}
	var lengths [maxLiterals + maxDistances]uint8
	order := [...]int{16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15}
	for _, symbol := range order[:given] {
		lengths[symbol] = uint8(r.take(3))
	}
	var ofLengths huffman
	if !ofLengths.build(lengths[:len(order)]) || !r.readLengths(lengths[:literals+distances], &ofLengths) {
		return errCode
	}
	return r.useCodes(lengths[:literals], lengths[literals:literals+distances])
}

func (r *inflater) useFixedCodes() error {
	if r.codesAreFixed {
		r.compressed = true
		return nil
	}
	err := r.useCodes(fixedLiteralLengths, fixedDistanceLengths)
	r.codesAreFixed = true
	return err
}

func (r *inflater) useCodes(literalLengths, distanceLengths []uint8) error {
	r.codesAreFixed = false
	if !r.literalCode.build(literalLengths) || !r.distanceCode.build(distanceLengths) {
		return errCode
	}
	r.steps.build(&r.literalCode)
	r.distances.build(&r.distanceCode)
	r.compressed = true
	return nil
}

func (r *inflater) readLengths(lengths []uint8, ofLengths *huffman) (valid bool) {
	const repeat, fewZeros, manyZeros = 16, 17, 18
	const longestCode = 7
	var table [1 << longestCode]struct{ symbol, bits uint8 }
	for width := uint(1); width <= longestCode; width++ {
		for i, symbol := range ofLengths.withLength(width) {
			for code := int(ofLengths.codeOf(width, i)); code < len(table); code += 1 << width {
				table[code].symbol, table[code].bits = uint8(symbol), uint8(width)
			}
		}
	}
	for i := 0; i < len(lengths); {
		entry := table[r.peek()%uint64(len(table))]
		if entry.bits == 0 || entry.symbol == repeat && i == 0 {
			return false
		}
		r.used += uint(entry.bits)
		length, count := entry.symbol, 1
		switch length {
		case repeat:
			length, count = lengths[i-1], 3+r.take(2)
		case fewZeros:
			length, count = 0, 3+r.take(3)
		case manyZeros:
			length, count = 0, 11+r.take(7)
		}
		if i+count > len(lengths) {
			return false
		}
		for range count {
			lengths[i] = length
			i++
		}
	}
	return true
}
