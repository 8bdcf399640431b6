package tarstream

// This file reads a layer tar, plain or compressed, as entries with clean
// names, whiteout kinds and xattrs, within the limits. Apply, the scanner and the
// translators all use it, so they cannot disagree about what a header says.

import (
	"context"
	"fmt"
	"hash"
	"io"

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
