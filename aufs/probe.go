package aufs

import (
	"context"
	"errors"
	"fmt"

	pkgerrors "github.com/pkg/errors"
)

var errNoAUFS = fmt.Errorf("the kernel has no aufs: %w", errors.ErrUnsupported)

// Supported says whether the kernel has aufs, loading the module if need be. nil
// is yes, an error that matches [errors.ErrUnsupported] is no, and any other
// means that it could not tell.
func Supported() error { return pkgerrors.WithStack(supported()) }

// Probe says whether this process can use aufs with layers in dir, by mounting
// dir under a tmpfs in a private mount namespace. It writes nothing in dir, and so
// works on a full disk. The answers are those of [Supported], and the text of a no
// is the reason.
func Probe(ctx context.Context, dir string) error {
	return publicError("probe", dir, probe(ctx, dir))
}
