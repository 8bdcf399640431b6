package tarstream

// This file is the sink that writes entries from a directory as a tar.
//
// The source runs on a goroutine of its own and fills chunks, reading files straight
// into them. The caller's goroutine writes the full chunks out, which includes
// hashing and compressing, and hands them back. The chunks are all the memory that
// the data takes.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

const (
	chunks = 8
	// The first chunk starts at this size and grows, so that a small layer costs little.
	firstChunkSize = 8 << 10
)

var zeros [endMarkerSize]byte

// archive is a tar being written.
type archive struct {
	ctx    context.Context
	meter  Meter
	chunk  []byte
	made   int         // how many chunks there are
	filled chan []byte // has room for all of them
	spare  chan []byte
}

// Write runs source on another goroutine, and writes the tar to w on this one. A
// failed tar has no end marker. A panic in source is returned as an error.
func Write(ctx context.Context, w io.Writer, limits *layer.Limits, source func(layer.Sink) error) (err error) {
	ctx, stop := context.WithCancel(ctx)
	a := &archive{
		ctx: ctx, meter: Meter{Limits: limits}, chunk: make([]byte, 0, firstChunkSize), made: 1,
		filled: make(chan []byte, chunks), spare: make(chan []byte, chunks),
	}
	sourceErr := errors.New("a callback ended its goroutine") // unless produce returns
	go func() {
		defer close(a.filled)
		sourceErr = dirfd.PanicAsError(func() error { return a.produce(source) })
	}()
	defer func() { // also when w panics
		stop()
		for chunk := range a.filled { // until the goroutine has ended
			a.spare <- chunk
		}
		err = cmp.Or(err, sourceErr)
	}()
	for chunk := range a.filled {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := layer.Write(w, chunk); err != nil {
			return err
		}
		a.spare <- chunk
	}
	return nil
}

func (a *archive) produce(source func(layer.Sink) error) error {
	if err := source(a); err != nil {
		return err
	}
	if err := a.meter.Finish(); err != nil {
		return err
	}
	if err := a.write(zeros[:]); err != nil {
		return err
	}
	a.filled <- a.chunk
	return nil
}

// Add appends an entry, with the data of a regular file from Disk.FD.
func (a *archive) Add(e *layer.Entry) error {
	if err := a.ctx.Err(); err != nil {
		return err
	}
	if err := layer.CheckUnreserved(e.Path); err != nil {
		return fmt.Errorf("%w; rename the file or drop it with a Filter, or if fuse-overlayfs wrote the directory, set FUSE", err)
	}
	if err := a.meter.Add(e); err != nil {
		return err
	}
	if err := a.write(a.meter.header); err != nil {
		return err
	}
	if e.Kind != layer.Ordinary || e.Type != layer.TypeFile {
		return nil
	}
	if err := a.copyFile(e.Disk.FD, e.Size); err != nil {
		return err
	}
	return a.write(zeros[:Padding(e.Size)])
}

// room returns the unused end of the chunk, which is not empty.
func (a *archive) room() ([]byte, error) {
	switch {
	case len(a.chunk) < cap(a.chunk):
	case cap(a.chunk) < a.fullChunkSize():
		a.chunk = append(make([]byte, 0, 4*cap(a.chunk)), a.chunk...)
	default:
		a.filled <- a.chunk
		if err := a.nextChunk(); err != nil {
			return nil, err
		}
	}
	return a.chunk[len(a.chunk):cap(a.chunk)], nil
}

// fullChunkSize is small at first, so that even a small tar is written out while it
// is being made. Later it is large, since each hand-over may have to wake a thread.
// Each size is firstChunkSize times a power of four.
func (a *archive) fullChunkSize() int {
	if a.meter.size < 2<<20 {
		return 128 << 10
	}
	return 512 << 10
}

func (a *archive) nextChunk() error {
	if len(a.spare) == 0 && a.made < chunks {
		a.chunk = make([]byte, 0, a.fullChunkSize())
		a.made++
		return nil
	}
	select {
	case chunk := <-a.spare:
		a.chunk = chunk[:0]
	case <-a.ctx.Done():
	}
	return a.ctx.Err()
}

func (a *archive) write(data []byte) error {
	for len(data) > 0 {
		room, err := a.room()
		if err != nil {
			return err
		}
		n := copy(room, data)
		a.chunk, data = a.chunk[:len(a.chunk)+n], data[n:]
	}
	return nil
}

// copyFile refuses a file that is written between two of its reads. Most files take
// one read, and are spared the check.
func (a *archive) copyFile(fd int, size int64) error {
	if size < int64(cap(a.chunk)-len(a.chunk)) {
		return a.readFile(fd, size)
	}
	return ReadUnmodified(fd, size, func() error { return a.readFile(fd, size) })
}

// readFile reads straight into the chunks. It asks for one byte too many, so that
// the last read also shows whether the file has grown.
func (a *archive) readFile(fd int, size int64) error {
	for left := size; ; {
		room, err := a.room()
		if err != nil {
			return err
		}
		if left < int64(len(room)) {
			room = room[:left+1]
		}
		n, err := dirfd.ReadAt(fd, room, size-left)
		if err != nil {
			return err
		}
		a.chunk = a.chunk[:len(a.chunk)+n]
		left -= int64(n)
		if left < 0 || left > 0 && n == 0 {
			return fmt.Errorf("%w: it no longer has %d bytes", layer.ErrChanged, size)
		}
		if left == 0 && n < len(room) {
			return nil
		}
	}
}

// ReadUnmodified calls read, and returns ErrChanged if the open file was written
// meanwhile or does not have the given size.
func ReadUnmodified(fd int, size int64, read func() error) error {
	before, err := dirfd.Inode{FD: fd}.Stat()
	if err != nil {
		return err
	}
	if err := read(); err != nil {
		return err
	}
	after, err := dirfd.Inode{FD: fd}.Stat()
	if err == nil && (after.Size != size || after.Mtim != before.Mtim) {
		return layer.ErrModified
	}
	return err
}
