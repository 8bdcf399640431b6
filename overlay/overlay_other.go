//go:build !linux

package overlay

import (
	"context"
	"errors"
)

type route struct{}

func allRoutes() []route { return nil }

func mount(context.Context, Stack, string, []route) error { return errors.ErrUnsupported }

func verify(context.Context, Stack, string) error { return errors.ErrUnsupported }

func probe(context.Context, string) (Features, error) { return Features{}, errors.ErrUnsupported }

func runningKernel() (Kernel, error) { return Kernel{}, errors.ErrUnsupported }

func (p *spec) asMounted() *spec { return p }

func (p *spec) asListed() (*spec, error) { return p, nil }
