package graphdriver

import (
	"context"

	"github.com/unionkit/unionkit/aufs"
	"github.com/unionkit/unionkit/examples/internal/hostmount"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

// filesystem is all that differs between the two drivers.
type filesystem struct {
	format whiteout.Format
	fuse   bool
	stack  func(lowers []string, upper, work, label string) unionmount.Stack
	// flush, if set, makes the upper directory of a live mount hold all of its changes.
	flush func(ctx context.Context, target string) error
}

func probeOverlay(ctx context.Context, home string) (filesystem, error) {
	features, err := overlay.Probe(ctx, home)
	if err != nil {
		return filesystem{}, err
	}
	formatName, base, err := features.Recommend()
	if err != nil {
		return filesystem{}, err
	}
	settings, err := hostmount.Settings(base, features.Defaults, nil)
	if err != nil {
		return filesystem{}, err
	}
	format, err := whiteout.ParseFormat(formatName)
	return filesystem{
		format: format,
		fuse:   settings.FUSEProgram != "",
		stack: func(lowers []string, upper, work, label string) unionmount.Stack {
			stack := settings
			stack.Lowers, stack.Upper, stack.Work, stack.Label = lowers, upper, work, label
			return stack
		},
	}, err
}

func probeAUFS(ctx context.Context, home string) (filesystem, error) {
	return filesystem{
		format: whiteout.AUFS,
		stack: func(lowers []string, upper, _, label string) unionmount.Stack {
			return aufs.Stack{Lowers: lowers, Upper: upper, Label: label}
		},
		flush: func(ctx context.Context, target string) error {
			mounted, err := procmounts.Mounted(target)
			if !mounted {
				return err
			}
			return aufs.Flush(ctx, target, aufs.FlushOptions{})
		},
	}, aufs.Probe(ctx, home)
}
