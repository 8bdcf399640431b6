package unpack

import (
	"bytes"
	"cmp"
	"io"
	"iter"
	"os"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tarstream"
)

// holeBytes is the shortest run of zeros that is sure not to be written, if it starts at
// a multiple of its length. Shorter holes would only scatter a file over the disk.
const holeBytes = 32 << 10

var zeros [holeBytes]byte

// writeNonZero is dirfd.WriteAt for a new file, where what is not written reads as zeros.
// It returns where the last bytes that it wrote end, or 0. Other data costs it one
// comparison in each holeBytes.
func writeNonZero(fd int, data []byte, offset int64) (writtenEnd int64, _ error) {
	write := func(from, to int) error {
		if from < to {
			writtenEnd = offset + int64(to)
		}
		return dirfd.WriteAt(fd, data[from:to], offset+int64(from))
	}
	unwritten := 0
	for start, end := 0, 0; start < len(data); start = end {
		end = min(len(data), start+holeBytes-int((offset+int64(start))%holeBytes))
		if !bytes.Equal(data[start:end], zeros[:end-start]) {
			continue
		}
		if err := write(unwritten, start); err != nil {
			return 0, err
		}
		unwritten = end
	}
	err := write(unwritten, len(data))
	return writtenEnd, err
}

// extend gives a file its size, if it ends in a hole.
func extend(fd int, writtenEnd, size int64) error {
	if writtenEnd == size {
		return nil
	}
	return os.NewSyscallError("ftruncate", unix.Ftruncate(fd, size))
}

// writeWhole writes a queued file.
func writeWhole(fd int, data []byte) error {
	if len(data) < holeBytes {
		return dirfd.WriteAt(fd, data, 0)
	}
	end, err := writeNonZero(fd, data, 0)
	if err != nil {
		return err
	}
	return extend(fd, end, int64(len(data)))
}

// writeData writes a file that is too large to queue, or has holes.
func (s *Sink) writeData(fd int, e *layer.Entry) error {
	w := &extentWriter{fd: fd, rest: e.StoredRanges(), flush: s.flush}
	// XFS allocates ahead of a file that grows, and keeps what then falls into a hole.
	if err := extend(fd, 0, e.Size); err != nil {
		return err
	}
	_, err := io.Copy(w, e.Data)
	return err
}

// writebackBytes is how much of a large file is handed to the disk at a time.
const writebackBytes = 2 << 20

// extentWriter spreads the bytes of a tar entry over the ranges that they belong in.
type extentWriter struct {
	fd      int
	rest    layer.Ranges
	flush   *flusher
	started int64 // the disk has been told to write all before this offset
}

func (w *extentWriter) Write(p []byte) (written int, _ error) {
	for written < len(p) {
		offset, length := w.rest.Take(len(p) - written)
		if length == 0 {
			return written, io.ErrShortWrite
		}
		end, err := writeNonZero(w.fd, p[written:written+length], offset)
		if err != nil {
			return written, err
		}
		written += length
		end -= end % writebackBytes // whole pages, or the next write would wait for the last one
		if end > w.started {
			w.flush.startWriting(w.fd, w.started, end-w.started)
			w.started = end
		}
	}
	return written, nil
}

// copyData copies a file of the given size, unless it is written meanwhile. What a
// shorter file lacks would otherwise pass for a hole.
func (s *Sink) copyData(to, from int, size int64) error {
	return tarstream.ReadUnmodified(from, size, func() error {
		if unix.IoctlFileClone(to, from) == nil { // a reflink, where the filesystem has them
			return nil
		}
		return s.copyWithHoles(to, from, size)
	})
}

func (s *Sink) copyWithHoles(to, from int, size int64) error {
	if err := extend(to, 0, size); err != nil {
		return err
	}
	for data := range dataExtents(from, 0, size) {
		if err := s.copyRange(to, from, data.Offset, data.Offset+data.Length); err != nil {
			return err
		}
	}
	return nil
}

// dataExtents yields the parts of a file, between two offsets, that are not holes.
func dataExtents(fd int, offset, limit int64) iter.Seq[layer.Extent] {
	return func(yield func(layer.Extent) bool) {
		for offset < limit {
			start := dirfd.NextData(fd, offset, limit)
			end, err := unix.Seek(fd, start, unix.SEEK_HOLE)
			if err != nil || end <= start || end > limit {
				end = limit
			}
			if start >= limit || !yield(layer.Extent{Offset: start, Length: end - start}) {
				return
			}
			offset = end
		}
	}
}

func (s *Sink) copyRange(to, from int, offset, end int64) error {
	if s.buffer == nil {
		s.buffer = make([]byte, 256<<10)
	}
	for offset < end {
		if err := s.ctx.Err(); err != nil {
			return err
		}
		n, err := dirfd.ReadAt(from, s.buffer[:min(end-offset, int64(len(s.buffer)))], offset)
		if n == 0 {
			return cmp.Or(err, layer.ErrChanged)
		}
		if err := dirfd.WriteAt(to, s.buffer[:n], offset); err != nil {
			return err
		}
		offset += int64(n)
	}
	return nil
}
