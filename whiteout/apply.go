package whiteout

import (
	"context"
	"io"

	pkgerrors "github.com/pkg/errors"

	"github.com/unionkit/unionkit/internal/layer"
)

// ApplyOptions configure Apply. Only Format must be set.
type ApplyOptions struct {
	Format Format

	// Lowers are the directories of the layers below, topmost first, in the same
	// format. Base says that nothing lies below. With neither, as when layers
	// are unpacked in parallel, every whiteout is kept, what depends on the
	// lowers is ErrNeedsLowers, and the result tells of guessed parents. Flat
	// ignores both.
	Lowers []string
	Base   bool

	// UIDMap and GIDMap shift the layer's ids. An empty one shifts nothing.
	UIDMap, GIDMap []IDMap

	// IDMappedLowers says that Lowers hold container ids, since it is the mount that
	// maps them. What the directory takes from them is then shifted too. Set it when
	// you make the upper of an idmapped mount.
	IDMappedLowers bool

	// IgnoreRoot passes over the layer's entry for its root, as containerd and moby
	// do. A directory that exists keeps its mode, owner and xattrs.
	IgnoreRoot bool
	// Strict refuses the irregular layers that container runtimes tolerate. See
	// ApplyResult.Irregularities.
	Strict bool
	// Filter, if set, is called for each entry on the goroutine of Apply. A hard
	// link that it keeps needs its target kept too.
	Filter Filter

	// AllowLoss names what may be lost, and reported, in place of ErrLoss. An
	// ordinary user needs LossOwners|LossDevices|LossXattrs for most images. An
	// opaque marker is never allowed to be lost, and a full disk is no loss.
	AllowLoss LossKind

	// Sync flushes the filesystem before the directory appears. Without it, a power
	// loss can leave a directory that looks finished and has empty files.
	Sync bool

	// Recipe, if set, receives what [Reassemble] needs besides the directory. It is
	// written after the layer has been read and before the directory appears; after
	// an error, discard it. Flat has no recipe.
	Recipe io.Writer

	// Digest asks for ApplyResult.Digest. WantDigest does too, and makes any
	// other digest ErrDamaged before the directory appears.
	Digest     bool
	WantDigest string

	// Progress is called, on the goroutine of Apply, as the layer is read, and
	// once more at its end.
	Progress func(Progress)

	// Workers bounds the goroutines that create files. Each takes up to 2 MiB and 17
	// descriptors. There are never more than GOMAXPROCS, and with zero at most 8.
	Workers int

	Limits Limits
}

// Progress is how much of a layer has been read.
type Progress struct {
	Entries int64
	TarSize int64 // bytes of the uncompressed tar
}

// ApplyResult describes an applied layer.
type ApplyResult struct {
	Entries int64
	TarSize int64 // bytes of the uncompressed tar
	Size    int64 // bytes in regular files

	// Digest is the layer's DiffID, "sha256:" and the hash of the uncompressed
	// tar, if that was asked for.
	Digest string

	// Losses is what the layer has and the directory does not, in order of path.
	Losses []Loss

	// Irregularities are what Strict would have refused, in the layer's order. The
	// list stops at 1 MiB; IrregularCount goes on.
	Irregularities []Irregularity
	IrregularCount int64
	// GuessedParents says that, with neither Lowers nor Base, the layer used a
	// directory that it had not listed. If a lower layer has that as a symlink, or
	// other than 0755 and root's, the stack may be wrong: apply again with Lowers.
	GuessedParents bool
}

// Irregularity is something that a sound layer would not have, but that container
// runtimes tolerate: ".." above the root, a root that is no directory, an entry
// under a whiteout, a negative owner, an unusable text ACL, or data after the end.
//
// Its Path is relative to the layer's root, which is ".", and its Err is what Strict
// fails with.
type Irregularity = layer.Irregularity

// LossKind is a set of things that a directory may be unable to hold.
type LossKind uint

const (
	// LossOwners leaves a file with the caller, or if its id is not in the map, with
	// the container's root. Its setuid and setgid bits stay. It also covers a mode
	// bit that the kernel drops, as it does setgid for a caller outside the group.
	LossOwners LossKind = 1 << iota
	// LossDevices leaves a device out. It still hides a lower file of its name. It
	// also covers a 0:0 character device, which overlay would read as a whiteout.
	LossDevices
	// LossXattrs covers capabilities, ACLs and every other xattr.
	LossXattrs
	// LossForeignXattrs is always allowed. It covers what Linux never stores, such
	// as com.apple.* or a user xattr on a symlink, and what belongs to one filesystem,
	// such as system.nfs4_acl.
	LossForeignXattrs
)

// Loss is one thing that was left out.
type Loss struct {
	Kind  LossKind
	Path  string // relative to the layer's root
	Xattr string // its name, if it is one
	Err   error  // why
}

// Apply unpacks a plain, gzip, zstd or bzip2 layer into dir, whose parent must exist.
// It reads the layer to its end, so that checksums are verified.
//
// In every format but Flat, dir must be absent or empty, and an error leaves it
// as it was. An absent dir is built beside its place and appears whole or not at
// all, even if the process is killed; the next attempt clears what that left. An
// empty one is filled where it is, so a killed process leaves part of the layer.
//
// Flat changes dir in place, making it if need be, and cannot roll back: after
// an error, discard it. It deletes and replaces nothing on another mount: that is
// EBUSY.
//
// After an error no further Read of layer begins, but one that is blocked is left
// to return on its own. A blocked Write to Recipe is waited for.
func Apply(ctx context.Context, dir string, layer io.Reader, opts ApplyOptions) (ApplyResult, error) {
	result, err := apply(ctx, dir, layer, opts)
	if err != nil {
		return ApplyResult{}, pkgerrors.Wrapf(err, "apply layer to %s", dir)
	}
	return result, nil
}
