package driver

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/unionkit/unionkit/whiteout"
)

// transferSize is large because a proxy plugin makes a gRPC call of every read
// and write of a blob.
const transferSize = 1 << 20

// Differ implements containerd's diff.Applier and diff.Comparer. It also serves
// the mounts of other snapshotters.
type Differ struct {
	// NoSync flushes only the layers that containerd asks to have flushed. Its transfer
	// service never asks, so a power cut can then leave an image with empty files.
	NoSync bool

	snapshotters []*Snapshotter
	content      content.Store
}

// NewDiffer returns the differ for s and any more snapshotters, with layers in store.
func NewDiffer(s *Snapshotter, store content.Store, more ...*Snapshotter) *Differ {
	return &Differ{snapshotters: append([]*Snapshotter{s}, more...), content: store}
}

// isTar reports whether a media type is a plain or compressed tar. Any other suffix,
// such as +lz4 or +encrypted, is for a stream processor.
func isTar(ctx context.Context, mediaType string) bool {
	compression, err := images.DiffCompression(ctx, mediaType)
	_, suffix, _ := strings.Cut(mediaType, "+")
	return err == nil && (suffix == "" || suffix == compression)
}

// A blob is a layer in the content store, which can be read more than once.
type blob struct{ content.ReaderAt }

func (b blob) reader() io.Reader {
	return bufio.NewReaderSize(io.NewSectionReader(b, 0, b.Size()), int(min(b.Size(), transferSize)))
}

// Apply unpacks a layer into mounts, and describes its uncompressed tar.
func (d *Differ) Apply(ctx context.Context, desc ocispec.Descriptor, mounts []mount.Mount, opts ...diff.ApplyOpt) (ocispec.Descriptor, error) {
	config := diff.ApplyConfig{}
	for _, opt := range opts {
		if err := opt(ctx, desc, &config); err != nil {
			return ocispec.Descriptor{}, err
		}
	}
	if !isTar(ctx, desc.MediaType) {
		// This error sends containerd on to its next differ.
		return ocispec.Descriptor{}, fmt.Errorf("media type %q: %w", desc.MediaType, errdefs.ErrNotImplemented)
	}
	layer, err := d.content.ReaderAt(ctx, desc)
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	defer layer.Close()
	if config.Progress == nil {
		config.Progress = func(int64) {}
	}
	config.Progress(0)
	result, err := d.apply(ctx, blob{layer}, mounts, d.NoSync && !config.SyncFs)
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	config.Progress(layer.Size())
	logWarnings(ctx, result)
	return ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayer, Digest: digest.Digest(result.Digest), Size: result.TarSize}, nil
}

// apply writes straight to an empty upper directory, and otherwise through a mount.
func (d *Differ) apply(ctx context.Context, layer blob, mounts []mount.Mount, noSync bool) (result whiteout.ApplyResult, err error) {
	stack, err := parseMounts(mounts)
	if err != nil {
		return result, err
	}
	opts := applyOptions(formatOf(stack), noSync)
	opts.UIDMap, opts.GIDMap, opts.IDMappedLowers = idMaps(stack)
	owner := slices.IndexFunc(d.snapshotters, func(s *Snapshotter) bool { return s.owns(stack.Upper) })
	switch {
	case stack.Upper != "" && len(stack.Lowers) > 0:
		opts.Lowers = stack.Lowers
	case owner >= 0:
		opts.Format = d.snapshotters[owner].format
		r := rebaseOf(stack.Upper)
		awaitingParent, err := r.contents()
		if err != nil {
			return result, err
		}
		if awaitingParent != nil {
			return r.apply(ctx, stack.Upper, layer, opts)
		}
		opts.Base = true
	case stack.Upper != "" && mounts[0].Type == "overlay":
		return result, fmt.Errorf("%w: parallel unpack needs unionkit's snapshotter; set max_concurrent_unpacks to 1", errdefs.ErrNotImplemented)
	default:
		return applyMounted(ctx, layer, mounts, opts)
	}
	result, err = whiteout.Apply(ctx, stack.Upper, layer.reader(), opts)
	if errors.Is(err, whiteout.ErrNotEmpty) {
		return applyMounted(ctx, layer, mounts, opts)
	}
	return result, err
}

func applyMounted(ctx context.Context, layer blob, mounts []mount.Mount, opts whiteout.ApplyOptions) (result whiteout.ApplyResult, err error) {
	opts.Format, opts.Lowers, opts.Base, opts.IDMappedLowers = whiteout.Flat, nil, false, false
	if len(opts.UIDMap) == 0 {
		mounts = mount.RemoveIDMapOption(mounts) // a bind mount's directory stores the layer's own ids
	}
	err = mount.WithTempMount(ctx, mounts, func(root string) error {
		result, err = whiteout.Apply(ctx, root, layer.reader(), opts)
		return err
	})
	return result, err
}

// applyOptions follow containerd's own unpacker, which drops trusted xattrs, and
// goes on without what the filesystem cannot store.
func applyOptions(format whiteout.Format, noSync bool) whiteout.ApplyOptions {
	return whiteout.ApplyOptions{
		Format:    format,
		AllowLoss: whiteout.LossDevices | whiteout.LossXattrs,
		Digest:    true,
		NoSync:    noSync,
		// Our own snapshots are closed to other users. containerd's temporary mounts are
		// not, and another snapshotter's directories are its own affair.
		SharedStore: true,
		Filter: func(h *tar.Header) (bool, error) {
			dropTrustedXattrs(h)
			return true, nil
		},
	}
}

func dropTrustedXattrs(h *tar.Header) {
	maps.DeleteFunc(h.PAXRecords, func(key, _ string) bool { return strings.HasPrefix(key, "SCHILY.xattr.trusted.") })
}

func logWarnings(ctx context.Context, result whiteout.ApplyResult) {
	if len(result.Losses) > 0 {
		log.G(ctx).Warnf("layer %s: %d devices or xattrs were not stored, the first being %+v", result.Digest, len(result.Losses), result.Losses[0])
	}
	if len(result.Irregularities) > 0 {
		log.G(ctx).Warnf("layer %s is irregular: %+v", result.Digest, result.Irregularities[0])
	}
}
