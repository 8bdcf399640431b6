package compress

import "math/bits"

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
