//go:build !linux

package overlay

import (
	"context"
	"errors"
)

type restrictions struct{}

func mount(_ context.Context, _ Stack, target string, _ restrictions) error {
	return newError("mount", target, errors.ErrUnsupported)
}

func verify(_ context.Context, _ Stack, target string) error {
	return newError("verify", target, errors.ErrUnsupported)
}

func probe(context.Context, string) (Features, error) { return Features{}, errors.ErrUnsupported }

func runningKernel() (Kernel, error) { return Kernel{}, errors.ErrUnsupported }
