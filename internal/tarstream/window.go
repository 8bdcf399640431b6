package tarstream

import (
	"context"
	"io"
	"os"

	"github.com/unionkit/unionkit/internal/layer"
)

// windowSize holds the headers of several small files, yet copies little of a
// large one.
const windowSize = 16 << 10

// Window reads a plain tar and seeks past what is skipped.
type Window struct {
	ctx      context.Context
	file     io.ReaderAt
	buffer   []byte
	unread   []byte
	position int64 // of the first byte after unread
	end      int64
	// Size is the length of the tar.
	Size int64
}

// NewWindow returns nil, with layer's offset unchanged, if layer cannot seek or
// is not a plain tar.
func NewWindow(ctx context.Context, source io.Reader) (*Window, error) {
	file, ok := source.(io.ReadSeeker)
	if !ok {
		return nil, nil
	}
	start, err := file.Seek(0, io.SeekCurrent)
	if err != nil {
		return nil, nil // a pipe
	}
	end, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, nil
	}
	w := newWindow(ctx, seekingReader{ctx, file}, start, end)
	// Not for any io.ReaderAt: a wrapper may inherit it and override only Read.
	osFile, isOSFile := source.(*os.File)
	if isOSFile {
		w.file = osFile
	}
	if err := w.slide(); err != nil && err != io.EOF {
		return nil, err
	}
	if !layer.IsTarHeader(w.unread) {
		_, err = file.Seek(start, io.SeekStart)
		return nil, err
	}
	return w, nil
}

func newWindow(ctx context.Context, file io.ReaderAt, start, end int64) *Window {
	return &Window{ctx: ctx, file: file, buffer: make([]byte, windowSize), position: start, end: end, Size: end - start}
}

// Close does nothing, since a Window reads only when it is asked to.
func (w *Window) Close() {}

func (w *Window) slide() error {
	if err := w.ctx.Err(); err != nil {
		return err
	}
	if w.position >= w.end {
		return io.EOF
	}
	wanted := w.buffer[:min(windowSize, w.end-w.position)]
	n, err := w.file.ReadAt(wanted, w.position)
	if err == io.EOF {
		err = io.ErrUnexpectedEOF // the file has shrunk
	}
	w.unread, w.position = wanted[:n], w.position+int64(n)
	return err
}

type seekingReader struct {
	ctx  context.Context
	file io.ReadSeeker
}

func (s seekingReader) ReadAt(p []byte, offset int64) (int, error) {
	if _, err := s.file.Seek(offset, io.SeekStart); err != nil {
		return 0, err
	}
	return io.ReadFull(contextReader{s.ctx, s.file}, p)
}

func (w *Window) Read(p []byte) (int, error) {
	if len(w.unread) == 0 {
		if err := w.slide(); err != nil {
			return 0, err
		}
	}
	n := copy(p, w.unread)
	w.unread = w.unread[n:]
	return n, nil
}

// Skip discards n bytes, or returns io.EOF if there are fewer.
func (w *Window) Skip(n int64) error {
	beyond := n - int64(len(w.unread))
	if beyond <= 0 {
		w.unread = w.unread[n:]
		return nil
	}
	if beyond > w.end-w.position {
		w.unread, w.position = nil, w.end
		return io.EOF
	}
	w.unread, w.position = nil, w.position+beyond
	return nil
}
