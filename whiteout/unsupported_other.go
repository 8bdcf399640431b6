//go:build !linux

package whiteout

import (
	"context"
	"errors"
	"io"
)

func apply(context.Context, string, io.Reader, ApplyOptions) (ApplyResult, error) {
	return ApplyResult{}, errors.ErrUnsupported
}

func reassemble(context.Context, io.Writer, string, io.Reader) error { return errors.ErrUnsupported }

func writeLayer(context.Context, io.Writer, []string, DiffOptions, bool) (DiffResult, error) {
	return DiffResult{}, errors.ErrUnsupported
}

func listChanges(context.Context, []string, DiffOptions) (ChangesResult, error) {
	return ChangesResult{}, errors.ErrUnsupported
}

func verify(context.Context, string, io.Reader, ApplyOptions) ([]Damage, error) {
	return nil, errors.ErrUnsupported
}

func merge(context.Context, string, []string, ConvertOptions) error { return errors.ErrUnsupported }

func promoteLayers(context.Context, string, []string, PromoteOptions) (ChangesResult, error) {
	return ChangesResult{}, errors.ErrUnsupported
}

func openStack([]string, StackOptions) (openedStack, error) { return nil, errors.ErrUnsupported }

func newUpper(context.Context, string, ApplyOptions) error { return errors.ErrUnsupported }

func sweep(context.Context, string) error { return errors.ErrUnsupported }

func removeLayer(context.Context, string) error { return errors.ErrUnsupported }

func usage(context.Context, string) (UsageResult, error) { return UsageResult{}, errors.ErrUnsupported }
