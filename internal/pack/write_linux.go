package pack

import (
	"context"
	"crypto/sha256"
	"fmt"
	"hash"
	"io"

	"github.com/unionkit/unionkit/internal/compress"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tarstream"
	"github.com/unionkit/unionkit/internal/view"
)

// Encoding says how to write a tar, and which of its digests are wanted.
type Encoding struct {
	Compression        compress.Options
	Digest, BlobDigest bool
}

// Written describes a tar. whiteout.DiffResult documents its fields.
type Written struct {
	Entries, TarSize, Size int64
	Digest, BlobDigest     string
	BlobSize               int64
	Sockets                []string
}

// Write writes the entries to w as a layer.
func Write(ctx context.Context, w io.Writer, v *view.View, opts Options, encoding Encoding) (Written, error) {
	blob := newDigester(w, encoding.BlobDigest)
	compressor, err := compress.NewWriter(ctx, blob, encoding.Compression)
	if err != nil {
		return Written{}, err
	}
	defer compressor.Abandon() // so that a failed layer is plainly cut short
	tar := newDigester(compressor, encoding.Digest)
	if encoding.Compression.Format == compress.None && encoding.BlobDigest {
		tar = blob // the same bytes, hashed once
	}

	var written Written
	out := &output{ctx: ctx, view: v, opts: opts, sockets: func(path string) error {
		written.Sockets = append(written.Sockets, path)
		return v.Budget().Remember(path)
	}}
	err = tarstream.Write(ctx, tar, v.Budget().Limits, func(sink layer.Sink) error {
		counted, err := out.run(sink)
		written.Entries, written.Size = counted.entries, counted.size
		return err
	})
	if err != nil {
		return Written{}, err
	}
	if err := compressor.Close(); err != nil {
		return Written{}, err
	}
	written.TarSize = tar.size
	if encoding.Digest {
		written.Digest = tar.digest()
	}
	if encoding.BlobDigest {
		written.BlobDigest, written.BlobSize = blob.digest(), blob.size
	}
	return written, nil
}

// digester counts what is written through it, and hashes it if asked to.
type digester struct {
	w    io.Writer
	hash hash.Hash
	size int64
}

func newDigester(w io.Writer, hashed bool) *digester {
	if hashed {
		return &digester{w: w, hash: sha256.New()}
	}
	return &digester{w: w}
}

func (d *digester) Write(data []byte) (int, error) {
	if d.hash != nil {
		d.hash.Write(data)
	}
	d.size += int64(len(data))
	return d.w.Write(data)
}

func (d *digester) digest() string { return fmt.Sprintf("sha256:%x", d.hash.Sum(nil)) }
