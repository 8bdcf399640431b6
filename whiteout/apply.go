package whiteout

import (
	"context"
	"io"

	pkgerrors "github.com/pkg/errors"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/unpack"
)

// ApplyOptions configure Apply, NewUpper and Verify. For the first layer of an image, set
// Format and Base. For the others, set Lowers.
type ApplyOptions struct {
	// Format may be zero over Lowers that have a record, which then gives it.
	Format Format

	// Lowers are the directories of the layers below, topmost first. Base says that
	// nothing lies below. With neither, every whiteout is kept, and what depends on the
	// lowers is ErrNeedsLowers. Flat ignores both.
	Lowers []string
	Base   bool
	// FUSE says that fuse-overlayfs will mount the stack, so that Lowers may be in any
	// mixture of the formats, as other programs write them for it.
	FUSE bool
	// GuessParents is for layers that are unpacked in parallel, with neither Lowers nor
	// Base. It allows a directory that the layer uses without listing it, which
	// ApplyResult.GuessedParents then tells of.
	GuessParents bool

	// UIDMap and GIDMap shift the layer's ids. Left empty, they are those in the record
	// of Lowers, or else shift nothing.
	UIDMap, GIDMap []IDMap
	// IDMappedLowers says that Lowers hold container ids, since it is the mount that
	// maps them. What the directory takes from them is then shifted too. It is needed
	// only for Lowers without a record.
	IDMappedLowers bool

	// ApplyRoot gives the directory the attributes of the layer's entry for its root,
	// which containerd and moby pass over. Otherwise a directory that exists keeps its
	// own, and a new one has those of the topmost lower's root, or 0755.
	ApplyRoot bool
	// SharedStore says that the host's other users are meant to reach the directory.
	// Without it, a setuid or setgid program, a capability, a device or something that
	// all may write to, other than a sticky directory, is refused with fs.ErrPermission,
	// unless a parent keeps them out.
	SharedStore bool
	// Strict refuses the irregular layers that container runtimes tolerate. See
	// ApplyResult.Irregularities.
	Strict bool
	// Filter, if set, is called for each entry on the goroutine of Apply. What has gone
	// by cannot be changed, so it is fs.ErrInvalid to keep a hard link and drop or rename
	// its target, or to drop a directory after keeping entries in it.
	Filter Filter

	// AllowLoss names what may be lost, and reported, in place of ErrLoss. An
	// ordinary user needs LossOwners|LossDevices|LossXattrs for most images. An
	// opaque marker is never allowed to be lost, and a full disk is no loss.
	AllowLoss LossKind

	// NoSync returns without waiting for the disk. A power loss can then leave a
	// directory that looks finished and has empty files.
	NoSync bool

	// Recipe, if set, receives what [Reassemble] needs besides the directory. It is
	// written after the layer has been read and before the directory appears; after
	// an error, discard it. If it is a file, it is flushed with the layer. It keeps what
	// a Filter drops. Flat has no recipe.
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
	// GuessedParents says that, under GuessParents, the layer used a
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
type LossKind = unpack.LossKind

const (
	// LossOwners leaves a file with the caller, or if its id is not in the map, with
	// the container's root. Its setuid and setgid bits stay. It also covers a mode
	// bit that the kernel drops, as it does setgid for a caller outside the group.
	LossOwners = unpack.Owners
	// LossDevices leaves a device out. It still hides a lower file of its name. It
	// also covers a 0:0 character device, which overlay would read as a whiteout.
	LossDevices = unpack.Devices
	// LossXattrs covers capabilities, ACLs and every other xattr. A file that loses its
	// ACL also loses the mode bits that would give anyone more than the ACL did.
	LossXattrs = unpack.Xattrs
	// LossForeignXattrs is always allowed. It covers what Linux never stores, such
	// as com.apple.* or a user xattr on a symlink, and what belongs to one filesystem
	// or host, such as system.nfs4_acl and the labels of SELinux and Smack.
	LossForeignXattrs = unpack.ForeignXattrs
	// LossTimes is always allowed. It covers a time beyond the filesystem's range, in
	// place of which the file has the nearest.
	LossTimes = unpack.Times
)

// Loss is one thing that was left out. It has a Kind, a Path relative to the layer's root,
// the name of the Xattr if it is one, and an Err that says why.
type Loss = unpack.Loss

// Apply unpacks a plain, gzip, zstd or bzip2 layer into dir, whose parent must exist.
// It reads the layer to its end, so that checksums are verified, and returns when the
// directory is on the disk.
//
// In every format but Flat, dir must be absent or empty, and an error leaves it as it
// was. After a kill or a power loss it is whole, or absent, or ErrUnfinished to mounts
// and readers. The next Apply clears what was left.
//
// Flat changes dir in place, making it if need be, and cannot roll back, but each file
// that it replaces is the old one or the whole new one. It deletes and replaces nothing
// on another mount: that is EBUSY.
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

// NewUpper makes dir, which must be absent or empty, the upper directory for a mount of
// opts.Lowers. A mount's root has the attributes of its upper, so dir gets those of the
// topmost lower's root, shifted by any id maps. Its record says when it was begun.
func NewUpper(ctx context.Context, dir string, opts ApplyOptions) error {
	return pkgerrors.Wrapf(newUpper(ctx, dir, opts), "make the upper %s", dir)
}

// Reassemble writes the exact uncompressed tar that was applied to dir, from the
// directory and the recipe that [Apply] wrote. It needs neither the format nor the
// lowers, and dir may have been moved or copied.
//
// A file that is missing or has other contents is ErrChanged, and a recipe that is
// not whole is ErrDamaged. After an error, discard what was written: it is never the
// whole tar. The recipe need not be trusted, since Reassemble reads only regular
// files inside dir.
//
// A file whose mode denies an ordinary user access is EACCES, as in [Diff]. Reassemble
// waits for a blocked Read or Write.
func Reassemble(ctx context.Context, w io.Writer, dir string, recipe io.Reader) error {
	return pkgerrors.Wrapf(reassemble(ctx, w, dir, recipe), "reassemble layer from %s", dir)
}

// Damage is a path at which a directory differs from its layer. It has the string fields
// Path, which is as in [Change], and Problem, which is for people to read.
type Damage = unpack.Damage

// Verify compares dir with the recipe that [Apply] wrote for it, and returns the paths that
// differ, in order. It compares names, types, data, modes, owners, xattrs, link targets,
// hard links, whiteouts and opaque marks, but no times. It writes nothing.
//
// opts are those that Apply took. What the directory's record says may be left out, which
// is all but Lowers, Filter, AllowLoss and ApplyRoot. The root's own attributes are compared
// only with ApplyRoot. WantDigest also proves that the recipe is the layer's.
//
// A recipe that is not whole is ErrDamaged, and a directory that is not is ErrUnfinished.
func Verify(ctx context.Context, dir string, recipe io.Reader, opts ApplyOptions) ([]Damage, error) {
	damage, err := verify(ctx, dir, recipe, opts)
	return damage, pkgerrors.Wrapf(err, "verify %s", dir)
}
