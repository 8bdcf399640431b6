package compress

import (
	"math/bits"
	"slices"
)

// The alphabets of RFC 1951, section 3.2.5.
const (
	literalCount       = 256
	endOfBlock         = 256
	firstLength        = 257
	lengthCount        = 29
	maxLengthExtraBits = 5
	distanceCount      = 30

	maxSymbols  = 288
	noSymbol    = maxSymbols
	maxCodeBits = 15
)

// valueRange is what a length or distance symbol stands for: base plus the number
// in the extra bits that follow the symbol's code.
type valueRange struct{ base, extraBits uint }

func (v valueRange) decode(next uint64) int { return int(v.base + uint(next)&(1<<v.extraBits-1)) }

var (
	lengthRanges   = append(makeRanges(lengthCount-1, 3, 4), valueRange{base: longestMatch})
	distanceRanges = makeRanges(distanceCount, 1, 2)
)

// makeRanges returns adjoining ranges. The first 2*perWidth hold one value each,
// and then the width doubles after every perWidth.
func makeRanges(count int, base uint, perWidth int) []valueRange {
	ranges := make([]valueRange, count)
	for i := range ranges {
		ranges[i] = valueRange{base, uint(max(i/perWidth-1, 0))}
		base += 1 << ranges[i].extraBits
	}
	return ranges
}

func lengthRange(symbol int) (_ valueRange, isLength bool) {
	if symbol < firstLength || symbol >= firstLength+lengthCount {
		return valueRange{}, false
	}
	return lengthRanges[symbol-firstLength], true
}

// huffman is a canonical Huffman code: the codes of one length are consecutive
// numbers, given to the symbols in order.
type huffman struct {
	symbols [maxSymbols]uint16 // in the order of their codes
	// These are indexed by the length of a code.
	counts     [maxCodeBits + 1]uint16
	firstCode  [maxCodeBits + 1]uint16
	firstIndex [maxCodeBits + 1]uint16 // in symbols
}

// build makes the code that has the given length for each symbol, and reports
// whether there is one.
func (h *huffman) build(lengths []uint8) bool {
	clear(h.counts[:])
	for _, length := range lengths {
		h.counts[length]++
	}
	symbols, code, unused := 0, 0, 1
	for length := 1; length <= maxCodeBits; length++ {
		count := int(h.counts[length])
		h.firstIndex[length], h.firstCode[length] = uint16(symbols), uint16(code)
		symbols += count
		code = 2 * (code + count)
		unused = 2*unused - count
	}
	// Only a code with no symbol, or one symbol of one bit, may be incomplete.
	if unused != 0 && (symbols > 1 || symbols != int(h.counts[1])) {
		return false
	}
	next := h.firstIndex
	next[0] = uint16(symbols) // unused symbols go last, which is faster than skipping them
	for symbol, length := range lengths {
		h.symbols[next[length]] = uint16(symbol)
		next[length]++
	}
	return true
}

// withLength returns the symbols whose codes have that length.
func (h *huffman) withLength(length uint) []uint16 {
	return h.symbols[h.firstIndex[length]:][:h.counts[length]]
}

// codeOf returns the code of withLength(length)[i], as it lies in the input.
func (h *huffman) codeOf(length uint, i int) uint32 {
	return uint32(bits.Reverse16(h.firstCode[length]+uint16(i)) >> (16 - length))
}

// decode returns the symbol whose code next begins with, and the length of that
// code. It returns noSymbol if there is none.
func (h *huffman) decode(next uint64) (symbol int, length uint) {
	reversed := bits.Reverse16(uint16(next))
	for length = 1; length <= maxCodeBits; length++ {
		i := reversed>>(16-length) - h.firstCode[length]
		if i < h.counts[length] {
			return int(h.symbols[h.firstIndex[length]+i]), length
		}
	}
	return noSymbol, 0
}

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

// Both tables are indexed by the next bits of input, first bit lowest. Both are
// built by doubling: a table for n bits is two copies of the table for n-1, since
// a further bit means nothing to the shorter entries, plus the entries that take
// exactly n. Their sizes are those that measured fastest.
const (
	stepTableBits     = 12
	distanceTableBits = 8
)

// A step is what the next bits say: a literal, two literals, the length of a match,
// or a literal and a length. From the low end it holds the number of those bits
// (6 bits), the number of literals (2), the length (8) and the literals (16). Zero
// stands for anything else.
type step uint32

const longestStepMatch = 255

func literalStep(literal uint16, bits uint) step { return step(literal)<<16 | 1<<6 | step(bits) }
func lengthStep(length, bits uint) step          { return step(length<<8 | bits) }

func (s step) bits() uint         { return uint(s & 63) }
func (s step) literalCount() uint { return uint(s>>6) & 3 }
func (s step) length() uint       { return uint(uint8(s >> 8)) }
func (s step) literals() uint16   { return uint16(s >> 16) }

// asSecond returns what to add to the step of one literal so that s follows it.
func (s step) asSecond() step { return s&0xffff | s>>16<<24 }

// codedStep is a step of one symbol, with the bits that encode it.
type codedStep struct {
	code uint32
	step step
}

type stepTable [1 << stepTableBits]step

func (t *stepTable) lookup(next uint64) step { return t[next%uint64(len(t))] }

func (t *stepTable) build(h *huffman) {
	var storage [literalCount + longestStepMatch]codedStep
	free := storage[:0]
	// By width in bits. The literals are the first of the singles.
	var literals, singles [stepTableBits + 1][]codedStep
	t[0] = 0
	for width := uint(1); width <= stepTableBits; width++ {
		half := 1 << (width - 1)
		copy(t[half:], t[:half])
		literals[width] = appendLiterals(free, h, width)
		singles[width] = literals[width]
		for codeBits := width; codeBits > 0 && width-codeBits <= maxLengthExtraBits; codeBits-- {
			singles[width] = appendLengths(singles[width], h, len(literals[codeBits]), codeBits, width)
		}
		free = singles[width][len(singles[width]):]
		for _, single := range singles[width] {
			t[single.code] = single.step
		}
		for firstBits := uint(1); firstBits < width; firstBits++ {
			t.addPairs(literals[firstBits], firstBits, singles[width-firstBits])
		}
	}
}

func appendLiterals(steps []codedStep, h *huffman, width uint) []codedStep {
	for i, symbol := range h.withLength(width) {
		if symbol < literalCount {
			steps = append(steps, codedStep{h.codeOf(width, i), literalStep(symbol, width)})
		}
	}
	return steps
}

// appendLengths adds the lengths whose code has codeBits, and width with the extra
// bits. It skips that many literals, which come first among such codes.
func appendLengths(steps []codedStep, h *huffman, literals int, codeBits, width uint) []codedStep {
	symbols := h.withLength(codeBits)
	for i := literals; i < len(symbols); i++ {
		lengths, isLength := lengthRange(int(symbols[i]))
		if !isLength || codeBits+lengths.extraBits != width {
			continue
		}
		code := h.codeOf(codeBits, i)
		for extra := uint(0); extra < 1<<lengths.extraBits && lengths.base+extra <= longestStepMatch; extra++ {
			steps = append(steps, codedStep{code | uint32(extra<<codeBits), lengthStep(lengths.base+extra, width)})
		}
	}
	return steps
}

func (t *stepTable) addPairs(firsts []codedStep, firstBits uint, seconds []codedStep) {
	if len(firsts) == 0 {
		return
	}
	for _, second := range seconds {
		code, addition := second.code<<firstBits, second.step.asSecond()
		for _, first := range firsts {
			t[first.code|code] = first.step + addition
		}
	}
}

// A distanceEntry decodes a distance. From the low end it holds the number of bits
// with the extra ones (8 bits), the number without them (8), a mask for the extra
// ones (16) and the base (32). Zero, which stands for a long or invalid code,
// decodes to the impossible distance 0.
type distanceEntry uint64

func (e distanceEntry) bits() uint { return uint(e & 63) }

func (e distanceEntry) decode(next uint64) uint {
	codeBits, extraMask, base := e>>8&63, uint16(e>>16), uint(e>>32)
	return base + uint(uint16(next>>codeBits)&extraMask)
}

type distanceTable [1 << distanceTableBits]distanceEntry

func (t *distanceTable) lookup(next uint64) distanceEntry { return t[next%uint64(len(t))] }

func (t *distanceTable) build(h *huffman) {
	t[0] = 0
	for width := uint(1); width <= distanceTableBits; width++ {
		half := 1 << (width - 1)
		copy(t[half:], t[:half])
		for i, symbol := range h.withLength(width) {
			if symbol >= distanceCount {
				continue
			}
			r := distanceRanges[symbol]
			extraMask := uint(1)<<r.extraBits - 1
			t[h.codeOf(width, i)] = distanceEntry(r.base)<<32 | distanceEntry(extraMask<<16|width<<8|(width+r.extraBits))
		}
	}
}
