package driver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/core/snapshots/storage"
	"github.com/containerd/log"

	"github.com/unionkit/unionkit/examples/internal/hostmount"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/whiteout"
)

// Config has the settings of containerd's overlayfs snapshotter, under their names
// in its configuration file.
type Config struct {
	// Root is the store's directory.
	Root string `toml:"root_path"`
	// MountOptions are added to every overlay mount.
	MountOptions []string `toml:"mount_options"`
	// UpperdirLabel gives each snapshot a label with the path of its directory.
	UpperdirLabel bool `toml:"upperdir_label"`
	// SyncRemove makes Remove delete the files, which are otherwise left to Cleanup.
	SyncRemove bool `toml:"sync_remove"`
	// SlowChown lets containerd copy an image where a mount cannot map its ids.
	SlowChown bool `toml:"slow_chown"`

	// AsOverlayfs says that containerd knows the snapshotter as "overlayfs". Under that
	// name alone, its own differ keeps the whiteouts of layers unpacked in parallel.
	AsOverlayfs bool `toml:"-"`
}

// NewSnapshotter opens the store in the directory root with the default settings.
func NewSnapshotter(ctx context.Context, root string) (*Snapshotter, error) {
	return Config{Root: root, SlowChown: true}.Open(ctx)
}

// Open opens the store, making it if need be. One that exists opens on a full disk too.
func (c Config) Open(ctx context.Context) (*Snapshotter, error) {
	root, err := filepath.Abs(c.Root)
	if err != nil {
		return nil, err
	}
	s := &Snapshotter{config: c, dir: filepath.Join(root, "snapshots")}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return nil, err
	}
	features, err := overlay.Probe(ctx, root)
	if err != nil {
		return nil, err
	}
	_, base, err := features.Recommend()
	if err != nil {
		return nil, err
	}
	s.settings, err = hostmount.Settings(base, features.Defaults, c.MountOptions)
	if err != nil {
		return nil, fmt.Errorf("mount_options: %w", err)
	}
	s.format = formatOf(s.settings)
	// A daemon that starts on a full disk may run for months, so a doubt must not
	// change how its containers are mounted.
	s.canIDMap = features.IDMap == nil || errors.Is(features.IDMap, syscall.ENOSPC)

	// Refuse now, and not at the first container, what cannot be mounted.
	if err := s.tryMountOptions(ctx); err != nil {
		return nil, fmt.Errorf("mount_options %q: %w", c.MountOptions, err)
	}
	if _, err := s.stack(storage.Snapshot{ParentIDs: []string{"no", "such"}}).MountOptions(); err != nil {
		return nil, fmt.Errorf("containerd cannot mount layers in %s: %w", root, err)
	}
	s.db, err = storage.NewMetaStore(filepath.Join(root, "metadata.db"))
	if err != nil {
		return nil, err
	}
	return s, nil
}

// tryMountOptions works among the snapshots, so that Cleanup deletes what a kill leaves.
func (s *Snapshotter) tryMountOptions(ctx context.Context) error {
	if len(s.config.MountOptions) == 0 {
		return nil
	}
	dir, err := os.MkdirTemp(s.dir, "trial-")
	if errors.Is(err, syscall.ENOSPC) {
		log.G(ctx).Warn("mount_options were not tried, since the disk is full")
		return nil
	}
	if err != nil {
		return err
	}
	err = hostmount.Try(ctx, dir, s.settings)
	return errors.Join(err, whiteout.Remove(ctx, dir))
}

// Capabilities returns what containerd should be told that s can do.
func (s *Snapshotter) Capabilities() []string {
	capabilities := []string{snapshots.RebaseCap}
	if s.canIDMap {
		capabilities = append(capabilities, "remap-ids")
	}
	if !s.config.SlowChown {
		capabilities = append(capabilities, "only-remap-ids")
	}
	return capabilities
}
