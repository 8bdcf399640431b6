package unpack

import (
	"cmp"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tarstream"
)

// writeData writes a file that is too large to queue, or has holes.
func (s *Sink) writeData(fd int, e *layer.Entry) error {
	if e.Sparse {
		if err := unix.Ftruncate(fd, e.Size); err != nil {
			return os.NewSyscallError("ftruncate", err)
		}
	}
	_, err := io.Copy(&extentWriter{fd: fd, rest: e.StoredRanges(), startWriteback: s.opts.StartWriteback}, e.Data)
	return err
}

// extentWriter spreads the bytes of a tar entry over the ranges that they belong in.
type extentWriter struct {
	fd             int
	rest           layer.Ranges
	startWriteback bool
}

func (w *extentWriter) Write(p []byte) (written int, _ error) {
	for written < len(p) {
		offset, length := w.rest.Take(len(p) - written)
		if length == 0 {
			return written, io.ErrShortWrite
		}
		if err := dirfd.WriteAt(w.fd, p[written:written+length], offset); err != nil {
			return written, err
		}
		if w.startWriteback { // only a hint: the sync at the end reports any error
			_ = unix.SyncFileRange(w.fd, offset, int64(length), unix.SYNC_FILE_RANGE_WRITE)
		}
		written += length
	}
	return written, nil
}

// copyData copies a file of the given size, unless it is written meanwhile. What a
// shorter file lacks would otherwise pass for a hole.
func (s *Sink) copyData(to, from int, size int64) error {
	return tarstream.ReadUnmodified(from, size, func() error { return s.copyWithHoles(to, from, size) })
}

func (s *Sink) copyWithHoles(to, from int, size int64) error {
	for offset := int64(0); offset < size; {
		start := dirfd.NextData(from, offset, size)
		end, err := unix.Seek(from, start, unix.SEEK_HOLE)
		if err != nil || end <= start || end > size {
			end = size
		}
		if err := s.copyRange(to, from, start, end); err != nil {
			return err
		}
		offset = end
	}
	return os.NewSyscallError("ftruncate", unix.Ftruncate(to, size))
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
