package inflate

// peek and take give zeros once r.err is set.
func (r *Reader) peek() uint64 {
	if !r.refill() {
		return 0
	}
	return nextBits(r.input, r.used)
}

func (r *Reader) take(bits uint) int {
	value := r.peek() & (1<<bits - 1)
	r.used += bits
	return int(value)
}

// readHeader begins a block.
func (r *Reader) readHeader() error {
	const stored, fixed, dynamic = 0, 1, 2
	r.last = r.take(1) == 1
	switch r.take(2) {
	case stored:
		r.used += -r.used % 8
		if r.stored = r.take(16); r.stored != r.take(16)^0xffff {
			return errBlock
		}
	case fixed:
		r.coded = fixedCodes()
	case dynamic:
		r.coded = &r.dynamic
		return r.readCodes()
	default:
		return errBlock
	}
	return nil
}

// readCodes follows RFC 1951, section 3.2.7.
func (r *Reader) readCodes() error {
	const maxLiterals, maxDistances = 286, 30
	literals, distances, given := 257+r.take(5), 1+r.take(5), 4+r.take(4)
	if literals > maxLiterals || distances > maxDistances {
		return errBlock
	}
	var lengths [maxLiterals + maxDistances]uint8
	order := [...]int{16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15}
	for _, symbol := range order[:given] {
		lengths[symbol] = uint8(r.take(3))
	}
	ofLengths := &r.dynamic.distances // free until those are known
	if !ofLengths.build(lengths[:len(order)], &literalAlphabet) ||
		!r.readLengths(lengths[:literals+distances], ofLengths) ||
		!r.dynamic.literals.build(lengths[:literals], &literalAlphabet) ||
		!r.dynamic.distances.build(lengths[literals:literals+distances], &distanceAlphabet) {
		return errCode
	}
	return nil
}

func (r *Reader) readLengths(lengths []uint8, ofLengths *code) (valid bool) {
	const repeat, fewZeros, manyZeros = 16, 17, 18
	for i := 0; i < len(lengths); {
		m := ofLengths.quick(r.peek())
		if m == 0 || m.value() == repeat && i == 0 {
			return false
		}
		r.used += m.wordBits()
		length, count := uint8(m.value()), 1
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
