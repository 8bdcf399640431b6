package whiteout

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"math"
	"os"

	"github.com/unionkit/unionkit/internal/compress"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/pack"
	"github.com/unionkit/unionkit/internal/tarstream"
)

// walkFunc is a source of entries from a directory.
type walkFunc = func(layer.Sink) error

// pipeline is what DiffOptions do to the entries of any source.
type pipeline struct {
	opts   *DiffOptions
	limits *layer.Limits
	ids    layer.IDMapping // to container ids
	// ownLayers is how many of the source's layers lie above Lowers.
	ownLayers int
	// ownersUnused accepts entries whose ids cannot be mapped, for a sink that
	// stores none.
	ownersUnused bool
}

// newPipeline checks the options that do not concern the source.
func newPipeline(opts *DiffOptions) (*pipeline, error) {
	ids, idErr := newIDMap(opts.UIDMap, opts.GIDMap, toContainer)
	limits, limitErr := layer.WithDefaults(opts.Limits)
	return &pipeline{opts: opts, limits: limits, ids: ids, ownLayers: 1}, cmp.Or(idErr, limitErr)
}

// idsToLowers translates the ids of the source's own layers to those in Lowers.
func (p *pipeline) idsToLowers() layer.IDMapping {
	if p.opts.IDMappedLowers {
		return p.ids
	}
	return layer.IDMapping{}
}

// run sends the source's entries through the stages to sink, and its sockets to a
// sink of their own. It fills in the result's Entries and Size.
func (p *pipeline) run(walk walkFunc, sink, sockets layer.Sink) (DiffResult, error) {
	shiftedLayers := math.MaxInt
	if p.opts.IDMappedLowers {
		shiftedLayers = p.ownLayers
	}
	// From the last stage to the first.
	limiter := pack.Limit(sink, p.limits)
	sink = pack.HardLinks(limiter, p.limits)
	if p.ownersUnused {
		sink = acceptAnyOwner(sink)
	}
	sink = pack.HoldUnchangedDirs(sink, p.limits)
	sink = tarstream.Filter(sink, p.opts.Filter, p.limits)
	sink = pack.DivertSockets(sink, sockets)
	sink = pack.ClampTimes(sink, p.opts.MaxModTime)
	sink = pack.MapIDs(sink, p.ids, shiftedLayers)
	err := walk(sink)
	return DiffResult{Entries: limiter.Entries, Size: limiter.Size}, err
}

func acceptAnyOwner(next layer.Sink) layer.Sink {
	return layer.SinkFunc(func(e *layer.Entry) error {
		if e.Disk != nil && errors.Is(e.Disk.Err, ErrUnrepresentable) {
			e.Disk.Err = nil
		}
		return next.Add(e)
	})
}

// write writes the source's entries to w as a layer.
func (p *pipeline) write(ctx context.Context, w io.Writer, walk walkFunc) (result DiffResult, err error) {
	compression, known := map[Compression]compress.Format{Uncompressed: compress.None, Gzip: compress.Gzip, Zstd: compress.Zstd}[p.opts.Compression]
	if !known {
		return result, fmt.Errorf("%w: unknown compression %d", fs.ErrInvalid, p.opts.Compression)
	}
	blob := newDigester(w, p.opts.BlobDigest)
	compressor, err := compress.NewWriter(ctx, blob, compress.Options{Format: compression, Level: p.opts.CompressionLevel, Workers: p.opts.Workers})
	if err != nil {
		return result, err
	}
	defer compressor.Abandon() // so that a failed layer is plainly cut short
	tar := newDigester(compressor, p.opts.Digest)
	if compression == compress.None && p.opts.BlobDigest {
		tar = blob // the same bytes, hashed once
	}

	var sockets []string
	socketBudget := layer.Budget{Limits: p.limits}
	addSocket := func(e *layer.Entry) error {
		sockets = append(sockets, e.Path)
		return socketBudget.AddName(e.Path, 0)
	}
	err = tarstream.Write(ctx, tar, p.limits, func(sink layer.Sink) (err error) {
		result, err = p.run(walk, sink, layer.SinkFunc(addSocket))
		return err
	})
	if err != nil {
		return result, err
	}
	if err := compressor.Close(); err != nil {
		return result, err
	}
	result.TarSize, result.Sockets = tar.size, sockets
	if p.opts.Digest {
		result.Digest = formatDigest(tar.hash)
	}
	if p.opts.BlobDigest {
		result.BlobDigest, result.BlobSize = formatDigest(blob.hash), blob.size
	}
	return result, nil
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

// skipUnchangedRoot drops the root's entry if it has the mode, owner and xattrs of
// the lower root, or with none, of a plain directory.
func (p *pipeline) skipUnchangedRoot(next layer.Sink, lower *layer.Attrs) layer.Sink {
	return layer.SinkFunc(func(e *layer.Entry) error {
		if e.Path == "" && e.Kind == layer.Ordinary && e.Disk.Err == nil && p.isRootUnchanged(e.Attrs, lower) {
			return nil
		}
		return next.Add(e)
	})
}

func (p *pipeline) isRootUnchanged(root layer.Attrs, lower *layer.Attrs) bool {
	if lower != nil {
		root, err := p.idsToLowers().Attrs(root)
		return err == nil && pack.SameAttrs(&root, lower)
	}
	mapped, err := p.ids.Attrs(root)
	isRoots := err == nil && mapped.UID == 0 && mapped.GID == 0
	isCallers := root.UID == uint32(os.Geteuid()) && root.GID == uint32(os.Getegid())
	return root.Mode == 0o755 && len(root.Xattrs) == 0 && (isRoots || isCallers)
}
