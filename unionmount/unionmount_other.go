//go:build !linux

package unionmount

import (
	"context"
	"errors"
)

func mount(Call) error                     { return errors.ErrUnsupported }
func isolateDir(string, Propagation) error { return errors.ErrUnsupported }

func unmount(_ context.Context, target string, _ UnmountOptions) error {
	return newError("unmount", target, errors.ErrUnsupported)
}

type tableCache struct{}

func (*Manager) lockTarget(context.Context, string) (*entry, error) {
	return nil, errors.ErrUnsupported
}

func (*Manager) cleanup(_ context.Context, dir string) error {
	return newError("clean up", dir, errors.ErrUnsupported)
}

func (*Manager) get(context.Context, *entry, Stack) error { return errors.ErrUnsupported }
func (*Manager) put(context.Context, *entry) error        { return errors.ErrUnsupported }
