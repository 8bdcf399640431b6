package stream

import (
	"context"
	"io"

	"github.com/unionkit/unionkit/internal/layer/tarfile"
)

const (
	findsPerBatch = 256
	batchesAhead  = 4
)

// scout runs ahead of a Window on another core and gathers the blocks that seem to
// be headers, which nearly halves the time of a scan. It only ever supplies a
// file's true bytes, so a wrong guess costs speed and nothing else.
type scout struct {
	cancel context.CancelFunc
	found  chan []find
	batch  []find
}

type find struct {
	offset int64
	block  [tarfile.BlockSize]byte
}

func startScout(ctx context.Context, file io.ReaderAt, start, end int64) *scout {
	ctx, cancel := context.WithCancel(ctx)
	s := &scout{cancel: cancel, found: make(chan []find, batchesAhead)}
	go s.run(&Window{ctx: ctx, file: file, buffer: make([]byte, windowSize), position: start, end: end})
	return s
}

func (s *scout) run(w *Window) {
	defer close(s.found)
	// Two more than the channel holds: one being filled, and one being read.
	var batches [batchesAhead + 2][]find
	var extension int64 // bytes of it that are still to come
	for n := 0; ; n++ {
		batch := &batches[n%len(batches)]
		if *batch == nil {
			*batch = make([]find, findsPerBatch)
		}
		for i := range *batch {
			if !w.scoutBlock(&(*batch)[i], &extension) {
				s.found <- (*batch)[:i]
				return
			}
		}
		s.found <- *batch
	}
}

// scoutBlock reads a block and moves on to the next one that is not a file's data.
func (w *Window) scoutBlock(f *find, extension *int64) (ok bool) {
	f.offset = w.position - int64(len(w.unread))
	if _, err := io.ReadFull(w, f.block[:]); err != nil {
		return false
	}
	if *extension > 0 {
		*extension -= tarfile.BlockSize
		return true
	}
	length, extends := tarfile.Guess(f.block[:])
	if extends {
		*extension = length
		return true
	}
	return length >= 0 && w.Skip(length) == nil
}

// at returns the bytes from offset to the end of its block if they have been
// found. They are valid until the next call, whose offset must be no lower.
func (s *scout) at(offset int64) []byte {
	for {
		for ; len(s.batch) > 0; s.batch = s.batch[1:] {
			if f := &s.batch[0]; offset < f.offset {
				return nil
			} else if offset-f.offset < tarfile.BlockSize {
				return f.block[offset-f.offset:]
			}
		}
		var more bool
		if s.batch, more = <-s.found; !more {
			return nil
		}
	}
}

func (s *scout) stop() {
	s.cancel()
	for batch := range s.found { // so that it is not left blocked on the channel
		s.batch = batch
	}
}
