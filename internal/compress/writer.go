package compress

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"runtime"
	"slices"
	"sync"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

const (
	// maxDefaultWorkers is about as many as one goroutine that walks and hashes can feed.
	maxDefaultWorkers = 8
	// spareBlocks lets the workers go on while the oldest block is unfinished and the
	// newest is being filled.
	spareBlocks = 2
	// minWrite spares an unbuffered destination, such as a gRPC stream, small writes.
	minWrite = 64 << 10
)

// Options configure a Writer.
type Options struct {
	Format Format
	// Level is 1 to 9 for gzip and 1 to 22 for zstd. Zero is the default.
	Level int
	// Workers bounds the goroutines that compress. Zero is GOMAXPROCS, up to 8. Each
	// takes up to 4 MiB for gzip and 16 MiB for zstd (56 MiB from level 6), and the
	// Writer as much as two more.
	Workers int
}

// Writer compresses in parallel. The output depends only on the input, the format
// and the level: gzip is one member, and zstd a frame for every 4 MiB.
//
// The destination is written only during Write and Close, on the caller's
// goroutine. Every write of compressed data but the last has at least 64 KiB.
type Writer struct {
	ctx         context.Context
	cancel      context.CancelFunc
	destination io.Writer
	opts        Options
	blockSize   int

	filling *block
	queue   []*block    // given to the workers, oldest first
	jobs    chan *block // has room for all of queue
	started int         // workers
	running sync.WaitGroup

	trailer gzipTrailer
	output  []byte // compressed, and not yet written
	err     error
}

// NewWriter checks opts, and neither writes nor starts anything. With Format None
// the Writer passes each write on as it is. The caller must call Close or Abandon.
func NewWriter(ctx context.Context, destination io.Writer, opts Options) (*Writer, error) {
	if err := checkLevel(opts.Format, opts.Level); err != nil {
		return nil, err
	}
	if opts.Workers < 0 {
		return nil, fmt.Errorf("%w: the number of workers is negative", fs.ErrInvalid)
	}
	if opts.Workers == 0 {
		opts.Workers = min(runtime.GOMAXPROCS(0), maxDefaultWorkers)
	}
	const maxWorkers = 1024 // bounds the size of the channel
	opts.Workers = min(opts.Workers, maxWorkers)
	w := &Writer{destination: destination, opts: opts, blockSize: zstdFrameSize, filling: new(block)}
	w.jobs = make(chan *block, opts.Workers+spareBlocks)
	if opts.Format == Gzip {
		w.blockSize, w.output = gzipBlockSize, []byte(gzipPlainHeader)
	}
	w.ctx, w.cancel = context.WithCancel(ctx)
	return w, nil
}

func (w *Writer) Write(p []byte) (written int, _ error) {
	if w.err == nil {
		w.err = w.ctx.Err()
	}
	if w.err == nil && w.opts.Format == None {
		written, w.err = w.destination.Write(p)
		return written, w.err
	}
	for w.err == nil && written < len(p) {
		room := w.blockSize - len(w.filling.data)
		if room == 0 {
			w.err = w.nextBlock()
			continue
		}
		part := p[written:min(written+room, len(p))]
		w.add(part)
		written += len(part)
	}
	return written, w.err
}

// add copies data to the block being filled, which has room for it.
func (w *Writer) add(data []byte) {
	b := w.filling
	needed := len(b.data) + len(data)
	if needed > cap(b.data) && needed > w.blockSize/8 {
		b.data = slices.Grow(b.data, w.blockSize-len(b.data)) // once, and not for a small layer
	}
	b.data = append(b.data, data...)
	if w.opts.Format == Gzip {
		w.trailer.add(data)
	}
}

// nextBlock submits the full block and begins another.
func (w *Writer) nextBlock() error {
	full := w.filling
	w.submit(full)
	if len(w.queue) < cap(w.jobs) {
		w.filling = &block{data: make([]byte, 0, w.blockSize)}
	} else {
		w.filling = w.queue[0]
		if err := w.writeOldest(); err != nil {
			return err
		}
		w.filling.data = w.filling.data[:0]
	}
	if w.opts.Format == Gzip {
		w.filling.history = append(w.filling.history[:0], full.data[w.blockSize-gzipHistorySize:]...)
	}
	return nil
}

func (w *Writer) submit(b *block) {
	b.done = make(chan struct{})
	w.queue = append(w.queue, b)
	w.jobs <- b
	if w.started < w.opts.Workers {
		w.started++
		w.running.Add(1)
		go w.work()
	}
}

func (w *Writer) work() {
	defer w.running.Done()
	var e encoder // made for the first block that this worker gets
	for {
		select {
		case b := <-w.jobs:
			b.err = dirfd.PanicAsError(func() (err error) {
				if e == nil {
					e, err = newEncoder(w.opts.Format, w.opts.Level)
				}
				if err != nil {
					return err
				}
				b.compressed.Reset()
				return e.encode(w.ctx, b)
			})
			close(b.done)
		case <-w.ctx.Done():
			return
		}
	}
}

// writeOldest waits for the first block of the queue, and takes it off.
func (w *Writer) writeOldest() error {
	b := w.queue[0]
	select {
	case <-b.done:
	case <-w.ctx.Done():
		return w.ctx.Err()
	}
	if b.err != nil {
		return b.err
	}
	w.queue = slices.Delete(w.queue, 0, 1)
	if b.last && w.opts.Format == Gzip {
		trailer := w.trailer.encode()
		b.compressed.Write(trailer[:])
	}
	ready := b.compressed.Bytes()
	if len(w.output) > 0 || len(ready) < minWrite {
		w.output = append(w.output, ready...)
		ready = w.output
	}
	if len(ready) < minWrite && !b.last {
		return nil
	}
	w.output = w.output[:0]
	return layer.Write(w.destination, ready)
}

// Close writes the rest of the output and ends the workers. It does not close the
// destination.
func (w *Writer) Close() error {
	defer w.Abandon()
	if w.err != nil || w.opts.Format == None {
		return w.err
	}
	w.filling.last = true
	w.submit(w.filling)
	for len(w.queue) > 0 && w.err == nil {
		w.err = w.writeOldest()
	}
	return w.err
}

// Abandon ends the workers and writes nothing more. It does nothing after Close,
// so it can be deferred.
func (w *Writer) Abandon() {
	if w.err == nil {
		w.err = fs.ErrClosed
	}
	w.cancel()
	w.running.Wait()
}
