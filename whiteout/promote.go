package whiteout

import (
	"context"

	pkgerrors "github.com/pkg/errors"
)

// PromoteOptions configure Promote.
type PromoteOptions struct {
	// Overwrite lets the layers win where the host has changed the same path.
	Overwrite bool
	// Limits applies PathBytes, PathDepth, Entries, XattrBytes and IndexBytes.
	Limits Limits
}

// Promote writes what layers change into tree, the directory that lay beneath them. The
// layers are topmost first, were begun by [NewUpper] or merged from such, and must not be
// mounted (ErrInUse). It returns what it has changed, once that is on the disk.
//
// If the host has changed a path since the layers were begun, and they change it too, the
// error is ErrConflict, the result lists those paths, and nothing is written. The host's
// other edits are kept. A file that was copied up but never changed is no change. The
// tree's root keeps its attributes, and a directory that stays gets the present time if
// it gains or loses a name.
//
// New files are first copied into .unionkit-promote in the tree, and then renamed into
// place. So an error nearly always leaves the tree as it was. After a kill each file is
// the old one or the whole new one, and the next Promote of that tree, even of no layers,
// finishes the job or clears it away. Call it before anything else reads those layers.
//
// Promote notes its success in the topmost layer, and later calls pass over that layer
// and those below it. Remove them: over the changed tree they no longer show the same.
func Promote(ctx context.Context, tree string, layers []string, opts PromoteOptions) (ChangesResult, error) {
	result, err := promoteLayers(ctx, tree, layers, opts)
	return result, pkgerrors.Wrapf(err, "promote to %s", tree)
}
