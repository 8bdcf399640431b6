package tarstream

// This file gives the tar reader the bytes of a layer, in one of two ways.
//
// A Stream reads everything. It is a pipeline: one goroutine reads and
// decompresses into chunks, a second hashes them if a digest is wanted, and the
// caller's takes them and hands them back for reuse. A Window is for a caller that
// skips the data of a plain tar: it seeks, and reads little but the headers.

import (
	"context"
	"hash"
	"io"
	"time"

	"github.com/unionkit/unionkit/internal/compress"
	"github.com/unionkit/unionkit/internal/dirfd"
)

const (
	// maxBytesAhead bounds the memory of all chunks together.
	maxBytesAhead = 4 << 20
	// closeGrace is how long Close waits for a Read of the caller's reader that is
	// under way. One that takes longer may be blocked for good.
	closeGrace = 100 * time.Millisecond
)

// StreamOptions configure a Stream.
type StreamOptions struct {
	ZstdWindow int64
	// Chunks bounds how far the stream reads ahead. A chunk has 32 KiB at first, and
	// 1 MiB in a large layer. Together they never have more than 4 MiB.
	Chunks int
	// Observe, unless it is nil, sees every byte of the tar once, in order, on the
	// goroutine that reads the Stream.
	Observe func([]byte)
	// Digest, unless it is nil, is given every byte of the tar on another goroutine.
	// It is complete once the Stream has returned io.EOF or layer.ErrTrailingData.
	// After any other error it must be left alone until Close has returned.
	Digest hash.Hash
}

// Stream reads and decompresses a layer ahead of its caller.
type Stream struct {
	ctx     context.Context
	stop    context.CancelFunc
	observe func([]byte)

	// The channels of chunks have room for all of them, so no send blocks.
	filled   chan chunk
	spare    chan []byte
	produced chan struct{} // closed when produce has returned
	hashed   chan struct{} // closed when hash has returned; nil without a digest

	current chunk
	unread  []byte // of current
}

// A chunk has data or an error.
type chunk struct {
	data []byte
	err  error
}

// ReadAhead starts to read layer. The caller must call Close.
func ReadAhead(ctx context.Context, layer io.Reader, opts StreamOptions) *Stream {
	s := &Stream{
		observe:  opts.Observe,
		filled:   make(chan chunk, opts.Chunks+1), // the last has only the error
		spare:    make(chan []byte, opts.Chunks),
		produced: make(chan struct{}),
	}
	s.ctx, s.stop = context.WithCancel(ctx)
	decompressed := s.filled
	if opts.Digest != nil {
		decompressed = make(chan chunk, cap(s.filled))
		s.hashed = make(chan struct{})
		go runStage(s.filled, s.hashed, func() error { return s.hash(opts.Digest, decompressed) })
	}
	go runStage(decompressed, s.produced, func() error { return s.produce(layer, opts, decompressed) })
	return s
}

// runStage sends the error that ends a stage, or its panic, as the last chunk.
func runStage(out chan<- chunk, done chan<- struct{}, stage func() error) {
	out <- chunk{err: dirfd.PanicAsError(stage)}
	close(done)
}

// produce ends with an error, which is io.EOF after a sound layer.
func (s *Stream) produce(layer io.Reader, opts StreamOptions, out chan<- chunk) error {
	tar, err := compress.NewReader(contextReader{s.ctx, layer}, opts.ZstdWindow)
	if err != nil {
		return err
	}
	buffers := bufferPool{spare: s.spare, limit: opts.Chunks}
	for total := int64(0); ; {
		buffer, err := buffers.get(s.ctx, compress.BufferSize(total))
		if err != nil {
			return err
		}
		n, err := tar.Read(buffer)
		total += int64(n)
		out <- chunk{data: buffer[:n]}
		if err != nil {
			return err
		}
	}
}

// bufferPool makes buffers only when none is spare.
type bufferPool struct {
	spare <-chan []byte
	count int // in use or spare
	limit int
}

// get waits if all the buffers are in use. The size never falls from call to call.
func (p *bufferPool) get(ctx context.Context, size int) ([]byte, error) {
	limit := min(p.limit, maxBytesAhead/size)
	for ctx.Err() == nil {
		if len(p.spare) == 0 && p.count < limit {
			p.count++
			return make([]byte, size), nil
		}
		select {
		case buffer := <-p.spare:
			if cap(buffer) >= size {
				return buffer[:size], nil
			}
			p.count--
		case <-ctx.Done():
		}
	}
	return nil, ctx.Err()
}

// hash has a goroutine to itself because either neighbour may be the slowest stage:
// decompressing for large files, and creating them for small ones.
func (s *Stream) hash(digest hash.Hash, in <-chan chunk) error {
	for s.ctx.Err() == nil {
		select {
		case c := <-in:
			if c.err != nil {
				return c.err
			}
			digest.Write(c.data)
			s.filled <- c
		case <-s.ctx.Done():
		}
	}
	return s.ctx.Err()
}

// Take returns between one and n unread bytes, which are valid until the next call.
func (s *Stream) Take(n int64) ([]byte, error) {
	for len(s.unread) == 0 {
		if err := s.nextChunk(); err != nil {
			return nil, err
		}
	}
	taken := s.unread[:min(n, int64(len(s.unread)))]
	s.unread = s.unread[len(taken):]
	return taken, nil
}

func (s *Stream) nextChunk() error {
	if err := s.ctx.Err(); err != nil {
		return err
	}
	if s.current.err != nil {
		return s.current.err
	}
	if s.current.data != nil {
		s.spare <- s.current.data
	}
	select {
	case s.current = <-s.filled:
	case <-s.ctx.Done():
		return s.ctx.Err()
	}
	if s.observe != nil && len(s.current.data) > 0 {
		s.observe(s.current.data)
	}
	s.unread = s.current.data
	return nil
}

func (s *Stream) Read(p []byte) (int, error) {
	data, err := s.Take(int64(len(p)))
	return copy(p, data), err
}

// Skip discards n bytes, or returns io.EOF if there are fewer.
func (s *Stream) Skip(n int64) error {
	for n > 0 {
		data, err := s.Take(n)
		if err != nil {
			return err
		}
		n -= int64(len(data))
	}
	return nil
}

// Close ends the reading. No Read of the layer begins after it, though one that is
// blocked may go on.
func (s *Stream) Close() {
	s.stop()
	if s.hashed != nil {
		<-s.hashed
	}
	select {
	case <-s.produced:
	case <-time.After(closeGrace):
	}
}

// maxEmptyReads is the bound that bufio uses.
const maxEmptyReads = 100

// WithContext returns a reader that begins no Read once ctx has ended, and that
// never returns 0, nil.
func WithContext(ctx context.Context, r io.Reader) io.Reader { return contextReader{ctx, r} }

type contextReader struct {
	ctx    context.Context
	reader io.Reader
}

func (r contextReader) Read(p []byte) (int, error) {
	for range maxEmptyReads {
		if err := r.ctx.Err(); err != nil {
			return 0, err
		}
		n, err := r.reader.Read(p)
		if n != 0 || err != nil {
			return n, err
		}
	}
	return 0, io.ErrNoProgress
}
