//go:build !linux

package aufs

import (
	"context"
	"errors"
)

func (Stack) mount(context.Context, string) error       { return errors.ErrUnsupported }
func (Stack) verify(context.Context, string) error      { return errors.ErrUnsupported }
func branches(string) ([]Branch, error)                 { return nil, errors.ErrUnsupported }
func flush(context.Context, string, FlushOptions) error { return errors.ErrUnsupported }
func supported() error                                  { return errNoAUFS }
func probe(context.Context, string) error               { return errNoAUFS }
