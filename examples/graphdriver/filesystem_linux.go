package graphdriver

import (
	"context"

	"github.com/unionkit/unionkit/aufs"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

// filesystem is all that differs between the two drivers.
type filesystem struct {
	format whiteout.Format
	stack  func(lowers []string, upper, work, label string) unionmount.Stack
	// settle makes the upper directory of a live mount hold all of its changes.
	settle func(ctx context.Context, target string) error
}

func probeOverlay(ctx context.Context, home string) (filesystem, error) {
	features, err := overlay.Probe(ctx, home)
	if err != nil {
		return filesystem{}, err
	}
	userXattr, format := features.NeedsUserXattr(), whiteout.Overlay
	if userXattr {
		format = whiteout.OverlayUser
	}
	return filesystem{
		format: format,
		stack: func(lowers []string, upper, work, label string) unionmount.Stack {
			return overlay.Stack{Lowers: lowers, Upper: upper, Work: work, Label: label, UserXattr: userXattr}
		},
		settle: func(context.Context, string) error { return nil },
	}, features.Upper
}

func probeAUFS(ctx context.Context, home string) (filesystem, error) {
	return filesystem{
		format: whiteout.AUFS,
		stack: func(lowers []string, upper, _, label string) unionmount.Stack {
			return aufs.Stack{Lowers: lowers, Upper: upper, Label: label}
		},
		settle: func(ctx context.Context, target string) error {
			if mounted, err := procmounts.Mounted(target); !mounted {
				return err
			}
			return aufs.Flush(ctx, target, aufs.FlushOptions{})
		},
	}, aufs.Probe(ctx, home)
}
