//go:build !linux

package unionmount

import (
	"context"
	"errors"
)

func mount(Call) error { return errors.ErrUnsupported }

func unmount(_ context.Context, target string, _ UnmountOptions) error {
	return newError("unmount", target, errors.ErrUnsupported)
}
