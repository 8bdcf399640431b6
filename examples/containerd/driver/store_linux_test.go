package driver_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/containerd/containerd/v2/core/diff/apply"
	"github.com/containerd/containerd/v2/core/snapshots"
	stock "github.com/containerd/containerd/v2/plugins/snapshots/overlay"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/examples/containerd/driver"
	"github.com/unionkit/unionkit/examples/internal/storetest"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/procmounts"
)

func TestCleanup(t *testing.T) {
	for _, syncRemove := range []bool{false, true} {
		root := memoryDir(t)
		s := configuredStore(t, driver.Config{Root: root, SyncRemove: syncRemove})
		assert.NilError(t, s.Cleanup(s.ctx))
		s.addLayer("kept", "", "a")
		s.addLayer("removed", "kept", "b")
		assert.NilError(t, s.Remove(s.ctx, "removed"))
		assert.Equal(t, len(layertest.List(t, root+"/snapshots")) == 1, syncRemove)
		assert.NilError(t, s.Cleanup(s.ctx))
		assert.DeepEqual(t, layertest.List(t, root+"/snapshots"), []string{"1"})
	}
}

func TestRootThatNoMountOptionCanName(t *testing.T) {
	_, err := driver.NewSnapshotter(t.Context(), filepath.Join(memoryDir(t), "a:b"))
	assert.ErrorContains(t, err, "containerd cannot mount layers in")
}

func TestMountOptions(t *testing.T) {
	s := configuredStore(t, driver.Config{Root: memoryDir(t), MountOptions: []string{"nodev,nosuid", "volatile"}})
	s.addLayer("base", "", "a")
	mounts := s.prepare("container", "base")
	assert.Check(t, is.Contains(mounts[0].Options, "volatile"))
	s.mounted(mounts, func(root string) error {
		mount, err := procmounts.Lookup(root)
		assert.NilError(t, err)
		assert.Check(t, is.Contains(mount.Options, "nosuid,nodev"))
		return nil
	})
	for _, option := range []string{"unheard_of=1", "upperdir=/", "xino=sometimes"} {
		_, err := driver.Config{Root: memoryDir(t), MountOptions: []string{option}}.Open(s.ctx)
		assert.ErrorContains(t, err, "mount_options")
	}
}

func TestUpperdirLabel(t *testing.T) {
	root := memoryDir(t)
	s := configuredStore(t, driver.Config{Root: root, UpperdirLabel: true})
	s.addLayer("base", "", "a")
	stated, err := s.Stat(s.ctx, "base")
	assert.NilError(t, err)
	updated, err := s.Update(s.ctx, snapshots.Info{Name: "base"}, "labels.note")
	assert.NilError(t, err)
	infos := []snapshots.Info{stated, updated}
	assert.NilError(t, s.Walk(s.ctx, func(_ context.Context, info snapshots.Info) error {
		infos = append(infos, info)
		return nil
	}))
	assert.Assert(t, is.Len(infos, 3))
	for _, info := range infos {
		assert.Equal(t, info.Labels["containerd.io/snapshot/overlay.upperdir"], root+"/snapshots/1/fs")
	}
}

// The stock snapshotter and ours take turns on one store, whose container depends on its mount options.
func TestTakeover(t *testing.T) {
	root, options := memoryDir(t), []string{"metacopy=on"}
	other := newStore(t, memoryDir(t))
	addStockLayer := func(sn snapshots.Snapshotter, name, parent string, entries ...string) {
		mounts, err := sn.Prepare(other.ctx, "new", parent)
		assert.NilError(t, err)
		layer := other.addBlob(ocispec.MediaTypeImageLayer, layertest.Tar(t, entries...))
		_, err = apply.NewFileSystemApplier(other.content).Apply(other.ctx, layer, mounts)
		assert.NilError(t, err)
		assert.NilError(t, sn.Commit(other.ctx, name, "new"))
	}
	shows := func(sn snapshots.Snapshotter, key string) string {
		mounts, err := sn.Mounts(other.ctx, key)
		assert.NilError(t, err)
		return other.tree(mounts).String()
	}
	theirs, err := stock.NewSnapshotter(root, stock.WithMountOptions(options))
	assert.NilError(t, err)
	addStockLayer(theirs, "1", "", "d/", "d/old", "a", "b", "c data=1")
	addStockLayer(theirs, "2", "1", "d/", "d/.wh..wh..opq", "d/f data=2", ".wh.a")
	mounts, err := theirs.Prepare(other.ctx, "old", "2")
	assert.NilError(t, err)
	other.mounted(mounts, func(root string) error {
		return errors.Join(os.Chmod(root+"/c", 0o600), os.Rename(root+"/d", root+"/e"))
	})
	assert.NilError(t, theirs.Close())
	const old = "b, c data=1 mode=600, e/, e/f data=2"

	ours := configuredStore(t, driver.Config{Root: root, MountOptions: options})
	assert.Equal(t, shows(ours, "old"), old)
	layer := ours.addBlob(ocispec.MediaTypeImageLayer, ours.compare(ours.view("2"), mounts))
	_, err = ours.differ.Apply(ours.ctx, layer, ours.prepare("copy", "2"))
	assert.NilError(t, err)
	ours.addLayer("3", "2", ".wh.b", "d/ours")
	assert.NilError(t, ours.Close())

	theirs, err = stock.NewSnapshotter(root, stock.WithMountOptions(options))
	assert.NilError(t, err)
	assert.Equal(t, shows(theirs, "old"), old)
	assert.Equal(t, shows(theirs, "copy"), old)
	addStockLayer(theirs, "4", "3", "d/theirs")
	assert.NilError(t, theirs.Close())

	ours = newStore(t, root)
	assert.Equal(t, ours.tree(ours.view("4")).String(), "c data=1, d/, d/f data=2, d/ours, d/theirs")
}

func TestTakeoverOfTheLastRelease(t *testing.T) {
	s := newStore(t, storetest.Released(t))
	assert.Equal(t, s.tree(s.view("top")).String(), storetest.ReleasedImage)
	mounts, err := s.Mounts(s.ctx, "plain")
	assert.NilError(t, err)
	assert.Equal(t, s.tree(mounts).String(), storetest.ReleasedContainer)
	assert.DeepEqual(t, layertest.Names(t, s.compare(s.view("top"), mounts)), []string{"d/", "d/.wh.new", "note"})
}

func TestFullDisk(t *testing.T) {
	for _, fsType := range []string{"ext4", "xfs"} {
		t.Run(fsType, func(t *testing.T) {
			config := driver.Config{Root: testenv.LoopDir(t, fsType), MountOptions: []string{"nodev"}}
			s := configuredStore(t, config)
			capabilities := s.Capabilities()
			s.addLayer("base", "", "f data=1")
			s.mounted(s.prepare("greedy", "base"), func(root string) error {
				storetest.Fill(t, root)
				return nil
			})
			assert.NilError(t, s.Close())
			storetest.Fill(t, config.Root)

			s = configuredStore(t, config)
			assert.DeepEqual(t, s.Capabilities(), capabilities)
			assert.NilError(t, errors.Join(s.Remove(s.ctx, "greedy"), s.Cleanup(s.ctx)))
			storetest.AssertFreed(t, config.Root)
			assert.Equal(t, s.tree(s.prepare("next", "base")).String(), "f data=1")
		})
	}
}
