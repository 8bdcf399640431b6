package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

// Scratch is a temporary directory that can hold overlay layers.
type Scratch struct {
	Dir      string
	Features overlay.Features
}

// NewScratch makes a directory in $TMPDIR. If that filesystem cannot hold an upper
// directory, as inside a container, it mounts a tmpfs there.
func NewScratch(ctx context.Context, prefix string) (*Scratch, error) {
	parent, err := filepath.Abs(os.TempDir())
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp(parent, prefix)
	if err != nil {
		return nil, err
	}
	s := &Scratch{Dir: dir}
	if err = s.probe(ctx); errors.Is(err, errors.ErrUnsupported) && unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=700") == nil {
		err = s.probe(ctx)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("cannot use overlay in %s: %w", parent, err), Remove(dir))
	}
	return s, nil
}

func (s *Scratch) probe(ctx context.Context) error {
	f, err := overlay.Probe(ctx, s.Dir)
	s.Features = f
	switch {
	case err != nil:
		return err
	case f.Mount != nil:
		return f.Mount
	case f.Upper != nil:
		return f.Upper
	case f.NeedsUserXattr():
		return nil
	}
	return f.TrustedXattr
}

// Format returns the format that layers must have here.
func (s *Scratch) Format() whiteout.Format {
	if s.Features.NeedsUserXattr() {
		return whiteout.OverlayUser
	}
	return whiteout.Overlay
}

// Remove deletes dir, but only after all that is mounted in it has gone.
func Remove(dir string) error {
	err := unionmount.Unmount(context.Background(), dir, unionmount.UnmountOptions{Recursive: true})
	if err != nil {
		return err
	}
	return os.RemoveAll(dir)
}
