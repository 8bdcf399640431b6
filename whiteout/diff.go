package whiteout

import (
	"context"
	"io"
	"time"

	pkgerrors "github.com/pkg/errors"
)

// Compression is how Diff encodes the tar.
type Compression int

// The compressions.
const (
	Uncompressed Compression = iota
	Gzip
	Zstd
)

// DiffOptions configure Diff, Changes, Export, Squash and SquashChanges. Format, FUSE and
// the id maps are needed only for directories that have no record of them, as this
// package and overlay.Stack.Mount leave one. Contradicting a record is an error.
type DiffOptions struct {
	Format Format

	// Lowers are all the layers that the directory was mounted over, topmost first,
	// and DataLowers its data-only layers. They supply the data of metacopy files
	// and the contents of renamed directories, which are ErrNeedsLowers without.
	// Whiteouts and markers that hide nothing in them are left out; without Lowers,
	// all are kept. With Flat, Lowers holds at most one: the tree to compare with.
	Lowers, DataLowers []string

	// UIDMap and GIDMap shift host ids back. An empty one shifts nothing, and an
	// id outside one that is not empty is ErrUnrepresentable.
	UIDMap, GIDMap []IDMap
	// IDMappedLowers says that Lowers hold container ids, since it was the mount
	// that mapped them, so that only the ids in upper are shifted.
	IDMappedLowers bool

	// FUSE says that fuse-overlayfs wrote the directory, so that a .wh. file and a 0:0
	// device are both whiteouts, whatever the Format. Never set it for the kernel's
	// overlay, under which a container can make a file of that name.
	FUSE bool

	// Filter sees each entry with container ids and its clamped time, and each name
	// of a hard-linked file as a file, so dropping one leaves the others whole. It can
	// drop what would be an error: a mount point, which it sees without attributes, a
	// file called .wh.x, or one that cannot be read or whose owner cannot be mapped.
	// Diff does not show it sockets. Diff calls it on another goroutine, and returns
	// its panic as an error.
	Filter Filter
	// SkipUnchanged leaves out the copy-ups that were never changed, by comparing them
	// with Lowers, contents included. With no Lowers, the layer is taken for a base
	// layer, unless it is recorded as lying on others.
	SkipUnchanged bool

	Compression Compression
	// CompressionLevel is 1 to 9 for Gzip and 1 to 22 for Zstd. Zero means 5 and 3.
	CompressionLevel int
	// Workers bounds the goroutines that compress. Zero means GOMAXPROCS, up to 8.
	// The output is the same for any number.
	Workers int

	// MaxModTime, unless zero, replaces later times, as SOURCE_DATE_EPOCH asks.
	MaxModTime time.Time

	// Digest asks for DiffResult.Digest, and BlobDigest for DiffResult.BlobDigest
	// and BlobSize.
	Digest, BlobDigest bool

	// Limits refuse a layer that Apply would refuse under the same ones.
	Limits Limits
}

// DiffResult describes a written layer.
type DiffResult struct {
	Entries int64
	TarSize int64 // bytes of the uncompressed tar
	Size    int64 // bytes in regular files, counting hard links once

	// Digest is the layer's DiffID, "sha256:" and the hash of the uncompressed
	// tar, if that was asked for.
	Digest string
	// BlobDigest and BlobSize describe the bytes written, after compression, as an
	// image's manifest does, if they were asked for.
	BlobDigest string
	BlobSize   int64

	// Sockets were left out, since a tar cannot hold them. One that may have
	// replaced a lower file leaves a whiteout.
	Sockets []string
}

// Diff writes the directory upper to w as an OCI layer. The same directory gives
// the same bytes. The root has an entry only if its mode, owner or xattrs differ
// from those of the topmost lower, or with no Lowers, from a plain 0755 directory.
//
// With Flat, upper is a whole tree, and the layer turns the tree in Lowers into it.
// Files with equal attributes are compared byte for byte.
//
// Unmount the directory, or pause what writes to it, first: a change that Diff
// notices is ErrChanged. A mount inside it is EBUSY. Reading changes nothing, so a file
// whose mode denies an ordinary user access is EACCES; root of a user namespace can
// read it. After an error, discard what was written.
//
// Diff calls w on the caller's goroutine, and waits for a Write that blocks even
// if ctx ends.
func Diff(ctx context.Context, w io.Writer, upper string, opts DiffOptions) (DiffResult, error) {
	result, err := writeLayer(ctx, w, []string{upper}, opts, false)
	if err != nil {
		return DiffResult{}, pkgerrors.Wrapf(err, "diff %s", upper)
	}
	return result, nil
}

// ChangeKind says what happened to a path. The values are those of docker diff.
type ChangeKind int

// The kinds of change.
const (
	Modified ChangeKind = iota
	Added
	Deleted
)

// String returns the letter that docker diff prints: C, A or D.
func (k ChangeKind) String() string {
	if k < Modified || k > Deleted {
		return "?"
	}
	return "CAD"[k : k+1]
}

// Change is one path that a directory changes.
type Change struct {
	Kind ChangeKind
	Path string // relative to the root, which is "."
}

// ChangesResult is what Changes found.
type ChangesResult struct {
	// Changes is in order of path. The parents of a change are changes too, and a
	// deleted directory stands for its contents.
	Changes []Change
	Size    int64 // as in DiffResult
}

// Changes lists what Diff would write, reading file data only for SkipUnchanged and
// Flat. It also lists what no tar can hold: sockets, and files called .wh.x. The
// directory may be that of a running container; a file that vanishes is left out.
//
// It tells Modified from Added by looking in Lowers. Where that takes layers which the
// records name and the caller has left out, the error is ErrNeedsLowers.
func Changes(ctx context.Context, upper string, opts DiffOptions) (ChangesResult, error) {
	result, err := listChanges(ctx, []string{upper}, opts)
	if err != nil {
		return ChangesResult{}, pkgerrors.Wrapf(err, "list changes in %s", upper)
	}
	return result, nil
}
