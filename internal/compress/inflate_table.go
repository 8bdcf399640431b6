package compress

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
