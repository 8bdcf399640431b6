package inflate

import (
	"math/bits"
	"slices"
	"sync"
)

const (
	maxCodeBits = 15
	tableBits   = 11
	maxSymbols  = 288
)

// A meaning is what a code word stands for. From the low end it has the word's
// length (8 bits), the number of extra bits after it (4), a kind (4) and a value
// (16). One of no kind is invalid, or in a table too long to be found there.
type meaning uint32

const (
	literal    meaning = 1 << (12 + iota) // the value as it is
	ranged                                // the value plus the extra bits
	endOfBlock                            // no value
)

func (m meaning) wordBits() uint  { return uint(m & 63) } // 63 spares shifts a check
func (m meaning) extraBits() uint { return uint(m >> 8 & 15) }
func (m meaning) value() int      { return int(m >> 16) }

// resolve returns a ranged value, and how many of next spell it.
func (m meaning) resolve(next uint64) (value int, used uint) {
	return m.value() + int(next>>m.wordBits()&(1<<m.extraBits()-1)), m.wordBits() + m.extraBits()
}

// The alphabets of RFC 1951, section 3.2.5. The first also serves code lengths.
var literalAlphabet, distanceAlphabet = func() (literals, distances [maxSymbols]meaning) {
	for symbol := range meaning(256) {
		literals[symbol] = literal | symbol<<16
	}
	literals[256], literals[285] = endOfBlock, ranged|longestMatch<<16
	fill := func(alphabet []meaning, value, perWidth int) {
		for i := range alphabet {
			extra := max(i/perWidth-1, 0)
			alphabet[i] = ranged | meaning(value<<16|extra<<8)
			value += 1 << extra
		}
	}
	fill(literals[257:285], 3, 4)
	fill(distances[:30], 1, 2)
	return literals, distances
}()

// A code is a canonical Huffman code.
type code struct {
	table  [1 << tableBits]meaning // by the next bits of input
	counts [maxCodeBits + 1]int    // of words, by length
	sorted [maxSymbols]meaning     // by word
}

// codes are those of one block.
type codes struct{ literals, distances code }

var fixedCodes = sync.OnceValue(func() *codes {
	run := func(length uint8, count int) []uint8 { return slices.Repeat([]uint8{length}, count) }
	fixed := new(codes)
	fixed.literals.build(slices.Concat(run(8, 144), run(9, 112), run(7, 24), run(8, 8)), &literalAlphabet)
	fixed.distances.build(run(5, 32), &distanceAlphabet)
	return fixed
})

// build makes the code that has the given word length for each symbol, and
// reports whether there is one.
func (c *code) build(lengths []uint8, alphabet *[maxSymbols]meaning) bool {
	clear(c.counts[:])
	for _, length := range lengths {
		c.counts[length]++
	}
	var place [maxCodeBits + 1]int
	words, unused := 0, 1
	for length := 1; length <= maxCodeBits; length++ {
		place[length] = words
		words, unused = words+c.counts[length], 2*unused-c.counts[length]
	}
	// Only a code with no word, or one word of one bit, may leave some unused.
	if unused != 0 && (words > 1 || words != c.counts[1]) {
		return false
	}
	for symbol, length := range lengths {
		if length > 0 {
			c.sorted[place[length]] = alphabet[symbol] | meaning(length)
			place[length]++
		}
	}
	// Each further bit doubles the table, and means nothing to the shorter words.
	c.table[0] = 0
	word, rest := uint16(0), c.sorted[:]
	for length := 1; length <= tableBits; length++ {
		half := 1 << (length - 1)
		copy(c.table[half:], c.table[:half])
		for _, m := range rest[:c.counts[length]] {
			c.table[bits.Reverse16(word)>>(16-length)] = m
			word++
		}
		word, rest = word<<1, rest[c.counts[length]:]
	}
	return true
}

// quick returns the meaning of the word that next begins with, or 0 if that is
// not in the table.
func (c *code) quick(next uint64) meaning { return c.table[next%(1<<tableBits)] }

// slow is like quick for a word of any length.
func (c *code) slow(next uint64) meaning {
	rank, shorter := 0, 0 // among the words that are not shorter
	for _, count := range c.counts[1:] {
		if rank = rank<<1 | int(next&1); rank < count {
			return c.sorted[shorter+rank]
		}
		rank, shorter, next = rank-count, shorter+count, next>>1
	}
	return 0
}
