package tarstream

import (
	"context"
	"io"

	"github.com/unionkit/unionkit/internal/dirfd"
)

const (
	blocksPerBatch = 256
	batchesAhead   = 4
	// minPrefetchSize spares a small tar the goroutine and its batches.
	minPrefetchSize = 1 << 20
)

// prefetcher runs ahead of a Window on another core and gathers the blocks that seem
// to be headers, so that reading them overlaps with parsing them. It only supplies
// a file's true bytes, so a wrong guess costs speed and nothing else. It stops at
// the first error; the Window then reads the rest itself.
type prefetcher struct {
	cancel  context.CancelFunc
	batches chan []fetchedBlock
	batch   []fetchedBlock // what is left of the latest
}

type fetchedBlock struct {
	offset int64
	data   [BlockSize]byte
}

func startPrefetcher(ctx context.Context, file io.ReaderAt, start, end int64) *prefetcher {
	ctx, cancel := context.WithCancel(ctx)
	p := &prefetcher{cancel: cancel, batches: make(chan []fetchedBlock, batchesAhead)}
	walk := &headerWalk{window: newWindow(ctx, file, start, end)}
	go func() {
		defer close(p.batches)
		_ = dirfd.PanicAsError(func() error { return p.run(walk) }) // the Window meets any real error itself
	}()
	return p
}

func (p *prefetcher) run(walk *headerWalk) error {
	// Two more than the channel holds: one being filled, and one being read.
	var ring [batchesAhead + 2][]fetchedBlock
	for slot := 0; ; slot = (slot + 1) % len(ring) {
		if ring[slot] == nil {
			ring[slot] = make([]fetchedBlock, blocksPerBatch)
		}
		batch := ring[slot]
		for i := range batch {
			if err := walk.next(&batch[i]); err != nil {
				p.batches <- batch[:i]
				return err
			}
		}
		p.batches <- batch
	}
}

// headerWalk visits the blocks of a tar that are not a file's data.
type headerWalk struct {
	window    *Window
	extension int64 // bytes of an extended header that are still to come
}

func (h *headerWalk) next(block *fetchedBlock) error {
	block.offset = h.window.position - int64(len(h.window.unread))
	if _, err := io.ReadFull(h.window, block.data[:]); err != nil {
		return err
	}
	if h.extension > 0 {
		h.extension -= BlockSize
		return nil
	}
	length, extends := Guess(block.data[:])
	if extends {
		h.extension = length
		return nil
	}
	if length < 0 {
		return io.EOF
	}
	return h.window.Skip(length)
}

// at returns the bytes from offset to the end of its block if they have been
// fetched. They are valid until the next call, whose offset must be no lower.
func (p *prefetcher) at(offset int64) []byte {
	for {
		for ; len(p.batch) > 0; p.batch = p.batch[1:] {
			block := &p.batch[0]
			if offset < block.offset {
				return nil
			}
			if offset-block.offset < BlockSize {
				return block.data[offset-block.offset:]
			}
		}
		batch, more := <-p.batches
		if !more {
			return nil
		}
		p.batch = batch
	}
}

func (p *prefetcher) stop() {
	p.cancel()
	for batch := range p.batches { // so that it is not left blocked on the channel
		p.batch = batch
	}
}
