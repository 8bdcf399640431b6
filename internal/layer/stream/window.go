package stream

import (
	"context"
	"io"

	"github.com/unionkit/unionkit/internal/layer/tarfile"
)

// windowSize holds the headers of several small files, yet copies little of a
// large one.
const windowSize = 16 << 10

// Window reads a plain tar and seeks past what is skipped.
type Window struct {
	ctx      context.Context
	file     io.ReadSeeker
	buffer   []byte
	unread   []byte
	position int64 // of the first byte after unread
	end      int64
	moved    bool // the file's own offset is not position
	// Size is the length of the tar.
	Size int64
}

// NewWindow returns nil, with layer's offset unchanged, if layer cannot seek or
// is not a plain tar.
func NewWindow(ctx context.Context, layer io.Reader) (*Window, error) {
	file, ok := layer.(io.ReadSeeker)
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
	w := &Window{ctx: ctx, file: file, buffer: make([]byte, windowSize), position: start, end: end, moved: true, Size: end - start}
	if err := w.slide(); err != nil && err != io.EOF {
		return nil, err
	}
	if tarfile.IsHeader(w.unread) {
		return w, nil
	}
	_, err = file.Seek(start, io.SeekStart)
	return nil, err
}

func (w *Window) slide() error {
	if err := w.ctx.Err(); err != nil {
		return err
	}
	if w.position >= w.end {
		return io.EOF
	}
	if w.moved {
		if _, err := w.file.Seek(w.position, io.SeekStart); err != nil {
			return err
		}
	}
	n, err := io.ReadFull(w.file, w.buffer[:min(windowSize, w.end-w.position)])
	if err == io.EOF {
		err = io.ErrUnexpectedEOF // the file has shrunk
	}
	w.unread, w.position, w.moved = w.buffer[:n], w.position+int64(n), false
	return err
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
	w.unread, w.position, w.moved = nil, w.position+beyond, true
	return nil
}
