// Package tarstream turns a tar's bytes into entries, and back.
package tarstream

// This file reads a layer tar, plain or compressed, as entries with clean
// names, whiteout kinds and xattrs, within the limits. Apply, the scanner and the
// translators all use it, so they cannot disagree about what a header says.

import (
	"context"
	"fmt"
	"hash"
	"io"
	"os"

	"github.com/unionkit/unionkit/internal/layer"
)

// SourceOptions say who else sees the tar's bytes. Each may be nil.
type SourceOptions struct {
	// Digest has hashed the whole tar once Walk has succeeded.
	Digest hash.Hash
	// Record is given each byte at the moment when it is read or skipped.
	Record io.Writer
	// Progress is called as the tar arrives, with the entries and bytes so far.
	Progress func(entries, tarSize int64)
}

// Source is an open layer. The caller must call Close.
type Source struct {
	ctx     context.Context
	decoder Decoder
	input   *input
	tar     *Reader
	entries int64
}

// Open starts to read a layer.
func Open(ctx context.Context, r io.Reader, decoder Decoder, opts SourceOptions) *Source {
	const chunksAhead = 8
	return openStream(ctx, r, decoder, opts, chunksAhead)
}

// OpenHeaders is for a sink that reads no data. It seeks where it can.
func OpenHeaders(ctx context.Context, r io.Reader, decoder Decoder) (*Source, error) {
	window, err := NewWindow(ctx, r)
	if err != nil {
		return nil, err
	}
	if window == nil {
		const chunksAhead = 2
		return openStream(ctx, r, decoder, SourceOptions{}, chunksAhead), nil
	}
	return newSource(ctx, decoder, &input{bytes: window}), nil
}

func openStream(ctx context.Context, r io.Reader, decoder Decoder, opts SourceOptions, chunksAhead int) *Source {
	var source *Source
	var arrived int64
	ahead := ReadAhead(ctx, r, StreamOptions{
		ZstdWindow: decoder.Limits.ZstdWindow,
		Chunks:     chunksAhead,
		Digest:     opts.Digest,
		Observe: func(data []byte) {
			arrived += int64(len(data))
			if opts.Progress != nil {
				opts.Progress(source.entries, arrived)
			}
		},
	})
	source = newSource(ctx, decoder, &input{bytes: ahead, stream: ahead, record: opts.Record})
	return source
}

func newSource(ctx context.Context, decoder Decoder, in *input) *Source {
	in.limit = decoder.Limits.TotalBytes
	tar := NewReader(in, decoder.Limits.HeaderBytes, decoder.Irregular)
	return &Source{ctx: ctx, decoder: decoder, input: in, tar: tar}
}

// Close stops the reading.
func (s *Source) Close() { s.input.bytes.Close() }

// Entries returns how many entries have been read.
func (s *Source) Entries() int64 { return s.entries }

// TarSize returns how many bytes of the uncompressed tar have been read.
func (s *Source) TarSize() int64 { return s.input.offset }

// Walk adds every entry to sink. It succeeds only when the input has been read to
// its end and was sound.
func (s *Source) Walk(sink layer.Sink) error {
	var entry layer.Entry
	var name string // of the latest entry, as the archive has it
	for {
		if err := s.ctx.Err(); err != nil {
			return err
		}
		header, err := s.tar.Next()
		switch {
		case err == io.EOF:
			return nil
		case err != nil && s.entries > 0:
			return fmt.Errorf("after %w", layer.EntryError(name, err))
		case err != nil:
			return err
		}
		name = header.Name
		if err := s.send(sink, &entry, header); err != nil {
			return layer.EntryError(name, err)
		}
	}
}

func (s *Source) send(sink layer.Sink, entry *layer.Entry, header *Header) error {
	s.entries++
	if s.entries > s.decoder.Limits.Entries {
		return layer.OverLimit("Entries", s.decoder.Limits.Entries)
	}
	if err := s.input.expectFile(header.Size, s.tar.Unread()); err != nil {
		return err
	}
	if err := s.decoder.decode(entry, header); err != nil {
		return err
	}
	entry.Data, entry.DataOffset = entryData{s}, s.input.offset
	if err := sink.Add(entry); err != nil {
		return err
	}
	return s.tar.SkipData()
}

// entryData reads the latest entry's data.
type entryData struct{ *Source }

func (d entryData) Read(p []byte) (int, error) { return d.tar.Read(p) }

// WriteTo hands over the stream's own buffers, which spares io.Copy a copy.
func (d entryData) WriteTo(w io.Writer) (int64, error) {
	start := d.input.offset
	d.input.copyTo = w
	err := d.tar.SkipData()
	d.input.copyTo = nil
	return d.input.offset - start, err
}

// input is the uncompressed tar on its way to the tar reader. It counts the bytes
// toward TotalBytes, and shows them to those who want them.
type input struct {
	bytes interface {
		ByteSource
		Close()
	}
	stream *Stream // bytes again, unless that seeks past what is skipped

	record io.Writer // gets every byte; may be nil
	copyTo io.Writer // gets what is skipped; may be nil

	offset, holes, limit int64
}

// expectFile refuses a file that would pass the limit before any of it is read.
// Its holes count too, since they cost as much as data to copy up or to commit.
func (in *input) expectFile(size, stored int64) error {
	if err := in.checkRoom(size); err != nil {
		return err
	}
	in.holes += size - stored
	return nil
}

func (in *input) checkRoom(n int64) error {
	if n > in.limit-in.offset-in.holes {
		return layer.OverLimit("TotalBytes", in.limit)
	}
	return nil
}

func (in *input) consume(data []byte) error {
	if err := in.checkRoom(int64(len(data))); err != nil {
		return err
	}
	in.offset += int64(len(data))
	if in.record == nil {
		return nil
	}
	_, err := in.record.Write(data)
	return err
}

func (in *input) Read(p []byte) (int, error) {
	n, readErr := in.bytes.Read(p)
	if err := in.consume(p[:n]); err != nil {
		return 0, err
	}
	return n, readErr
}

// Skip discards n bytes, or returns io.EOF if there are fewer.
func (in *input) Skip(n int64) error {
	if in.stream == nil {
		if err := in.bytes.Skip(n); err != nil {
			return err
		}
		err := in.checkRoom(n)
		in.offset += n
		return err
	}
	for n > 0 {
		data, err := in.stream.Take(n)
		if err != nil {
			return err
		}
		if err := in.consume(data); err != nil {
			return err
		}
		if in.copyTo != nil {
			if _, err := in.copyTo.Write(data); err != nil {
				return err
			}
		}
		n -= int64(len(data))
	}
	return nil
}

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
