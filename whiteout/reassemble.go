package whiteout

import (
	"context"
	"io"

	pkgerrors "github.com/pkg/errors"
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
