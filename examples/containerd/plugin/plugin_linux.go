// Package plugin builds unionkit's snapshotter and differ into a containerd. Call its
// functions before containerd's own main function.
package plugin

import (
	"cmp"
	"context"
	"errors"

	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/metadata"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/errdefs"
	"github.com/containerd/platforms"
	"github.com/containerd/plugin"
	"github.com/containerd/plugin/registry"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/unionkit/unionkit/examples/containerd/driver"
)

// The plugins that containerd uses unless it is told otherwise.
const (
	stockSnapshotter = "overlayfs"
	stockDiffer      = "walking"
)

type differConfig struct {
	AlwaysSync bool `toml:"sync_fs"`
}

// Register adds a snapshotter and a differ, both called name.
func Register(name string) {
	registerSnapshotter(name)
	registry.Register(&plugin.Registration{
		Type:     plugins.DiffPlugin,
		ID:       name,
		Config:   &differConfig{AlwaysSync: true},
		Requires: []plugin.Type{plugins.MetadataPlugin, plugins.SnapshotPlugin},
		InitFn: func(ic *plugin.InitContext) (any, error) {
			ic.Meta.Platforms = append(ic.Meta.Platforms, platforms.DefaultSpec())
			return newDiffer(ic)
		},
	})
}

// TakeOver puts the snapshotter in place of "overlayfs", and the differ in front of
// "walking", which still gets what ours declines. The daemon's configuration, images
// and containers stay as they are.
func TakeOver() {
	registerSnapshotter(stockSnapshotter)
	walking := unregister(plugins.DiffPlugin, stockDiffer)
	if walking == nil {
		panic("TakeOver needs the import of containerd's plugins/diff/walking/plugin")
	}
	newStock := walking.InitFn
	walking.Config = &differConfig{AlwaysSync: true}
	walking.Requires = append(walking.Requires, plugins.SnapshotPlugin)
	walking.InitFn = func(ic *plugin.InitContext) (any, error) {
		stock, err := newStock(ic)
		if err != nil {
			return nil, err
		}
		ours, err := newDiffer(ic)
		if errors.Is(err, errNoSnapshotter) { // the daemon may be using another
			return stock, nil
		}
		return fallback{ours, stock.(differ)}, err
	}
	registry.Register(walking)
}

// unregister takes a plugin out of containerd's registry, and returns it or nil.
func unregister(kind plugin.Type, name string) (removed *plugin.Registration) {
	var all []*plugin.Registration
	registry.Graph(func(r *plugin.Registration) bool { // the one way to see them in their own order
		all = append(all, r)
		return true
	})
	registry.Reset()
	for _, r := range all {
		if r.Type == kind && r.ID == name {
			removed = r
		} else {
			registry.Register(r)
		}
	}
	return removed
}

func registerSnapshotter(name string) {
	unregister(plugins.SnapshotPlugin, name)
	registry.Register(&plugin.Registration{
		Type:   plugins.SnapshotPlugin,
		ID:     name,
		Config: &driver.Config{SlowChown: name != stockSnapshotter, AsOverlayfs: name == stockSnapshotter},
		InitFn: newSnapshotter,
	})
}

func newSnapshotter(ic *plugin.InitContext) (any, error) {
	config := *ic.Config.(*driver.Config)
	config.Root = cmp.Or(config.Root, ic.Properties[plugins.PropertyRootDir])
	snapshotter, err := config.Open(ic.Context)
	if err != nil {
		return nil, err
	}
	ic.Meta.Platforms = append(ic.Meta.Platforms, platforms.DefaultSpec())
	ic.Meta.Capabilities = snapshotter.Capabilities()
	ic.Meta.Exports[plugins.SnapshotterRootDir] = config.Root
	return snapshotter, nil
}

var errNoSnapshotter = errors.New("none of unionkit's snapshotters has started")

func newDiffer(ic *plugin.InitContext) (*driver.Differ, error) {
	var snapshotters []*driver.Snapshotter
	for _, p := range ic.GetAll() {
		instance, _ := p.Instance() // containerd has logged why a plugin failed
		if snapshotter, isOurs := instance.(*driver.Snapshotter); isOurs {
			snapshotters = append(snapshotters, snapshotter)
		}
	}
	if len(snapshotters) == 0 {
		return nil, errNoSnapshotter
	}
	db, err := ic.GetSingle(plugins.MetadataPlugin)
	if err != nil {
		return nil, err
	}
	differ := driver.NewDiffer(snapshotters[0], db.(*metadata.DB).ContentStore(), snapshotters[1:]...)
	differ.NoSync = !ic.Config.(*differConfig).AlwaysSync
	return differ, nil
}

type differ interface {
	diff.Applier
	diff.Comparer
}

// A fallback gives the stock differ what ours declines. The transfer service knows
// only one differ, and would fail the pull.
type fallback struct {
	ours  *driver.Differ
	stock differ
}

func (f fallback) Apply(ctx context.Context, desc ocispec.Descriptor, mounts []mount.Mount, opts ...diff.ApplyOpt) (ocispec.Descriptor, error) {
	applied, err := f.ours.Apply(ctx, desc, mounts, opts...)
	if !errdefs.IsNotImplemented(err) {
		return applied, err
	}
	if !f.ours.NoSync {
		opts = append(opts, diff.WithSyncFs(true))
	}
	return f.stock.Apply(ctx, desc, mounts, opts...)
}

func (f fallback) Compare(ctx context.Context, lower, upper []mount.Mount, opts ...diff.Opt) (ocispec.Descriptor, error) {
	layer, err := f.ours.Compare(ctx, lower, upper, opts...)
	if !errdefs.IsNotImplemented(err) {
		return layer, err
	}
	return f.stock.Compare(ctx, lower, upper, opts...)
}
