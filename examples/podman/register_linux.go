package podman

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	graphdriver "go.podman.io/storage/drivers"
)

// podman's interface has no contexts.
var ctx = context.Background()

func init() { register(Name) }

func register(name string) {
	registerWith(name, graphdriver.Driver.DeferredRemove, graphdriver.ApplyDiffStaging.CommitStagedLayer)
}

// The shapes of two types in go.podman.io/storage/internal/tempdir, which a driver's
// methods must have but cannot name: CleanupTempDirFunc and StagedAddition.
type (
	cleanupFunc    interface{ ~func() error }
	stagedAddition interface{ ~struct{ Path string } }
)

// registerWith takes the two methods only to infer those types.
func registerWith[Cleanup cleanupFunc, Staged stagedAddition](name string,
	_ func(graphdriver.Driver, string) (Cleanup, error), _ func(graphdriver.ApplyDiffStaging, string, *Staged) error,
) {
	type complete interface {
		graphdriver.DiffGetterDriver
		graphdriver.ApplyDiffStaging
	}
	graphdriver.MustRegister(name, func(_ string, options graphdriver.Options) (graphdriver.Driver, error) {
		d, err := open(name, options)
		if errors.Is(err, errors.ErrUnsupported) {
			return nil, fmt.Errorf("%w: %w", graphdriver.ErrNotSupported, err)
		}
		if err != nil {
			return nil, err
		}
		return any(unlockedDriver[Cleanup, Staged]{d}).(complete), nil
	})
}

// An unlockedDriver adds the methods with which podman unpacks and deletes layers
// while its store is not locked.
type unlockedDriver[Cleanup cleanupFunc, Staged stagedAddition] struct{ *driver }

// DeferredRemove does not refuse a layer for the sake of an unmounted one above it.
// podman has looked for those that it knows, and has marked this one as half deleted:
// until that succeeds, the store does not open.
func (d unlockedDriver[Cleanup, Staged]) DeferredRemove(id string) (Cleanup, error) {
	return d.store.Discard(ctx, id)
}

func (d unlockedDriver[Cleanup, Staged]) StartStagingDiffToApply(parent string, options graphdriver.ApplyDiffOpts) (Cleanup, *Staged, int64, error) {
	opts, err := d.applyOptions(options)
	if err != nil {
		return nil, nil, -1, err
	}
	if parent != "" {
		below, err := d.store.Load(parent)
		if errors.Is(err, fs.ErrNotExist) { // another process has removed it, and the caller may pull it again
			err = fmt.Errorf("parent layer %s: %w: %w", parent, graphdriver.ErrLayerUnknown, err)
		}
		if err != nil {
			return nil, nil, -1, err
		}
		opts.Lowers = below.Stack()
	}
	temp, err := d.store.NewTemp()
	if err != nil {
		return nil, nil, -1, err
	}
	cleanup := func() error { return temp.Remove(ctx) }
	result, err := d.store.Unpack(ctx, temp.Dir, options.Diff, opts)
	if err != nil {
		return cleanup, nil, -1, err
	}
	logLosses(result)
	return cleanup, &Staged{Path: temp.Dir}, result.Size, nil
}

func (d unlockedDriver[Cleanup, Staged]) CommitStagedLayer(id string, staged *Staged) error {
	return d.store.Install(id, struct{ Path string }(*staged).Path)
}
