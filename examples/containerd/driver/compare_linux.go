package driver

import (
	"archive/tar"
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/epoch"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/unionkit/unionkit/whiteout"
)

var compressions = map[string]whiteout.Compression{
	ocispec.MediaTypeImageLayer:     whiteout.Uncompressed,
	ocispec.MediaTypeImageLayerGzip: whiteout.Gzip,
	ocispec.MediaTypeImageLayerZstd: whiteout.Zstd,
}

// Compare puts the layer that turns lower into upper in the content store.
func (d *Differ) Compare(ctx context.Context, lower, upper []mount.Mount, opts ...diff.Opt) (ocispec.Descriptor, error) {
	config := diff.Config{}
	for _, opt := range opts {
		if err := opt(&config); err != nil {
			return ocispec.Descriptor{}, err
		}
	}
	desc := ocispec.Descriptor{MediaType: cmp.Or(config.MediaType, ocispec.MediaTypeImageLayerGzip)}
	compression, known := compressions[desc.MediaType]
	if !known || config.Compressor != nil {
		// This error sends containerd on to its next differ.
		return desc, fmt.Errorf("media type %q or a custom compressor: %w", desc.MediaType, errdefs.ErrNotImplemented)
	}
	for _, mounts := range [][]mount.Mount{lower, upper} { // decline before anything is stored
		if _, err := parseMounts(mounts); err != nil {
			return desc, err
		}
	}
	diffOpts := whiteout.DiffOptions{Compression: compression, Digest: true, BlobDigest: true, Filter: commitFilter}
	limit := cmp.Or(config.SourceDateEpoch, epoch.FromContext(ctx))
	if limit != nil {
		diffOpts.MaxModTime = *limit
	}

	ref := cmp.Or(config.Reference, "unionkit-"+rand.Text())
	w, err := d.content.Writer(ctx, content.WithRef(ref), content.WithDescriptor(desc))
	if err != nil {
		return desc, err
	}
	defer w.Close()
	result, err := writeBlob(ctx, w, lower, upper, diffOpts)
	if err != nil {
		w.Close()
		return desc, errors.Join(err, d.content.Abort(context.WithoutCancel(ctx), ref))
	}
	desc.Digest, desc.Size = digest.Digest(result.BlobDigest), result.BlobSize
	blobLabels := map[string]string{}
	maps.Copy(blobLabels, config.Labels)
	blobLabels[labels.LabelUncompressed] = result.Digest // clients take it for the DiffID
	return desc, d.commitBlob(ctx, w, desc, blobLabels)
}

// commitFilter makes layers like containerd's own: they have no root entry, and
// their times are whole seconds, which saves an extended header for each file.
func commitFilter(h *tar.Header) (bool, error) {
	h.ModTime = h.ModTime.Truncate(time.Second)
	dropTrustedXattrs(h)
	return h.Name != "./", nil
}

func writeBlob(ctx context.Context, w content.Writer, lower, upper []mount.Mount, opts whiteout.DiffOptions) (whiteout.DiffResult, error) {
	if err := w.Truncate(0); err != nil { // an earlier attempt may have used the reference
		return whiteout.DiffResult{}, err
	}
	buffered := bufio.NewWriterSize(w, transferSize)
	result, err := writeLayer(ctx, buffered, lower, upper, opts)
	if err != nil {
		return result, err
	}
	return result, buffered.Flush()
}

// writeLayer reads only the top directory if lower is the parent of upper.
// Otherwise it mounts both and compares the two trees.
func writeLayer(ctx context.Context, w io.Writer, lower, upper []mount.Mount, opts whiteout.DiffOptions) (result whiteout.DiffResult, err error) {
	older, err := parseMounts(lower)
	if err != nil {
		return result, err
	}
	newer, err := parseMounts(upper)
	if err != nil {
		return result, err
	}
	dirs := layersOf(newer)
	// With an index, the upper directory lacks the other names of a changed file.
	if len(dirs) > 1 && !newer.Index && slices.Equal(dirs[1:], layersOf(older)) {
		opts.Format, opts.Lowers, opts.DataLowers = formatOf(newer), dirs[1:], newer.DataLowers
		opts.UIDMap, opts.GIDMap, opts.IDMappedLowers = idMaps(newer)
		opts.SkipUnchanged = true
		return whiteout.Diff(ctx, w, dirs[0], opts)
	}
	_, _, olderMapped := idMaps(older)
	_, _, newerMapped := idMaps(newer)
	if olderMapped || newerMapped {
		// No read-only mount shows such an upper and its lowers with the same ids.
		return result, fmt.Errorf("%w: a writable snapshot with id maps can be compared only with its parent", errdefs.ErrFailedPrecondition)
	}
	err = mount.WithReadonlyTempMount(ctx, mount.RemoveIDMapOption(lower), func(oldRoot string) error {
		return mount.WithReadonlyTempMount(ctx, mount.RemoveIDMapOption(upper), func(newRoot string) error {
			opts.Format, opts.Lowers = whiteout.Flat, []string{oldRoot}
			result, err = whiteout.Diff(ctx, w, newRoot, opts)
			return err
		})
	})
	return result, err
}

// commitBlob labels the blob even if the store had it already.
func (d *Differ) commitBlob(ctx context.Context, w content.Writer, desc ocispec.Descriptor, blobLabels map[string]string) error {
	err := w.Commit(ctx, desc.Size, desc.Digest, content.WithLabels(blobLabels))
	if !errdefs.IsAlreadyExists(err) {
		return err
	}
	var fields []string
	for name := range blobLabels {
		fields = append(fields, "labels."+name)
	}
	_, err = d.content.Update(ctx, content.Info{Digest: desc.Digest, Labels: blobLabels}, fields...)
	return err
}
