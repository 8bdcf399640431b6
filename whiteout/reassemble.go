package whiteout

import (
	"context"
	"io"

	pkgerrors "github.com/pkg/errors"

	"github.com/unionkit/unionkit/internal/unpack"
)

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
