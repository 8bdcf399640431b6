package driver_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/diff/apply"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/core/unpack"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/semaphore"
	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/examples/containerd/driver"
	"github.com/unionkit/unionkit/examples/internal/storetest"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

// unpack gives layers to containerd's own unpacker, as a pull does, and returns
// the name of the top snapshot.
func (s *store) unpack(layers [][]byte, parallel bool, opts ...diff.ApplyOpt) (string, error) {
	config := ocispec.Image{RootFS: ocispec.RootFS{Type: "layers"}}
	manifest := ocispec.Manifest{MediaType: ocispec.MediaTypeImageManifest}
	for _, layer := range layers {
		manifest.Layers = append(manifest.Layers, s.addBlob(images.MediaTypeDockerSchema2Layer, layer))
	}
	config.RootFS.DiffIDs = diffIDs(s.t, layers)
	text, err := json.Marshal(config)
	assert.NilError(s.t, err)
	manifest.Config = s.addBlob(ocispec.MediaTypeImageConfig, text)
	text, err = json.Marshal(manifest)
	assert.NilError(s.t, err)

	unpackerOpts := []unpack.UnpackerOpt{unpack.WithUnpackPlatform(unpack.Platform{
		SnapshotterKey:          s.name,
		Snapshotter:             s.Snapshotter,
		SnapshotterCapabilities: s.Capabilities(),
		Applier:                 s.applier,
		ApplyOpts:               opts,
	})}
	if parallel {
		unpackerOpts = append(unpackerOpts, unpack.WithUnpackLimiter(semaphore.NewWeighted(4)))
	}
	unpacker, err := unpack.NewUnpacker(s.ctx, s.content, unpackerOpts...)
	assert.NilError(s.t, err)
	err = images.Dispatch(s.ctx, unpacker.Unpack(images.ChildrenHandler(s.content)), nil, s.addBlob(manifest.MediaType, text))
	_, unpackErr := unpacker.Wait()
	return identity.ChainID(config.RootFS.DiffIDs).String(), errors.Join(err, unpackErr)
}

// diffIDs has a made-up digest for a layer that cannot be applied.
func diffIDs(t *testing.T, layers [][]byte) (ids []digest.Digest) {
	dir := testenv.TempDir(t)
	for _, layer := range layers {
		opts := whiteout.ApplyOptions{Format: whiteout.Flat, Digest: true, NoSync: true, SharedStore: true, AllowLoss: whiteout.LossXattrs}
		result, err := whiteout.Apply(t.Context(), dir, bytes.NewReader(layer), opts)
		if err != nil {
			result.Digest = digest.FromBytes(layer).String()
		}
		ids = append(ids, digest.Digest(result.Digest))
	}
	return ids
}

// unpackBothWays returns the tree that layers give, which must not depend on
// whether they are unpacked in parallel, or nil if both ways refuse them.
func unpackBothWays(t *testing.T, layers [][]byte) layertest.Tree {
	var trees [2]layertest.Tree
	for i, parallel := range []bool{false, true} {
		root := memoryDir(t)
		s := newStore(t, root)
		top, err := s.unpack(layers, parallel)
		if err != nil {
			t.Logf("parallel=%v: %v", parallel, err)
			continue
		}
		trees[i] = s.tree(s.view(top))
		for name, file := range trees[i] {
			if file.Type == "dir" && file.MTime > startTime { // no layer gives its time
				file.MTime = 0
				trees[i][name] = file
			}
		}
		copies, err := filepath.Glob(root + "/snapshots/*/rebase")
		assert.NilError(t, err)
		assert.Check(t, is.Len(copies, 0))
	}
	assert.DeepEqual(t, trees[0], trees[1])
	return trees[0]
}

var startTime = time.Now().Add(-time.Minute).UnixNano()

func TestParallelUnpackOfTheLayerCases(t *testing.T) {
	testenv.NeedRoot(t)
	for i, c := range layertest.Cases(t) {
		if testing.Short() && i%10 != 0 {
			continue
		}
		t.Run(c.Name, func(t *testing.T) {
			tree := unpackBothWays(t, c.Layers)
			if c.Error != nil {
				assert.Assert(t, tree == nil)
				return
			}
			assert.Assert(t, tree != nil)
			// As in containerd, trusted xattrs are dropped, and so is a 0:0 device.
			for name, want := range c.Tree {
				maps.DeleteFunc(want.Xattrs, func(key string, _ []byte) bool { return strings.HasPrefix(key, "trusted.") })
				if slices.Contains(c.RefusedBy, "overlay") && want.Dev != nil && *want.Dev == "0:0" {
					delete(c.Tree, name)
				}
			}
			tree.Check(t, c.Tree)
		})
	}
}

// dependentLayers has each way in which a layer can depend on those below it.
func dependentLayers(t *testing.T) (layers [][]byte, want string) {
	return [][]byte{
		layertest.Tar(t, "gone data=0"),
		layertest.Tar(t, ".wh..wh..opq", "usr/", "usr/lib/", "lib link=usr/lib", "tmp/ mode=1777", "a data=1"),
		layertest.Tar(t, "lib/x data=2", "tmp/y data=3"),
		layertest.Tar(t, "b hard=a", "new/", "new/.wh.nothing"),
	}, "a data=1, b hard=a, lib link=usr/lib, new/, tmp/ mode=1777, tmp/y data=3, usr/, usr/lib/, usr/lib/x data=2"
}

func TestParallelUnpackOfDependentLayers(t *testing.T) {
	layers, want := dependentLayers(t)
	assert.Equal(t, unpackBothWays(t, layers).String(), want)
}

func TestRebaseRefusesALayerThatWasTakenForABase(t *testing.T) {
	s := newStore(t, memoryDir(t))
	s.addLayer("base", "", "secret")
	s.apply(s.prepare("next", ""), ".wh.secret")
	assert.ErrorIs(t, s.Commit(s.ctx, "top", "next", snapshots.WithParent("base")), errdefs.ErrFailedPrecondition)
}

// Under this name containerd describes a layer that awaits its parent as an overlay
// with nothing but an upper directory, to our differ and to its own.
func TestParallelUnpackAsOverlayfs(t *testing.T) {
	s := configuredStore(t, driver.Config{Root: memoryDir(t), AsOverlayfs: true})
	s.name = "overlayfs"
	layers, want := dependentLayers(t)
	top, err := s.unpack(layers, true)
	assert.NilError(t, err)
	assert.Equal(t, s.tree(s.view(top)).String(), want)

	s.applier = apply.NewFileSystemApplier(s.content)
	top, err = s.unpack([][]byte{layertest.Tar(t, "gone", "kept"), layertest.Tar(t, ".wh.gone")}, true)
	assert.NilError(t, err)
	assert.Equal(t, s.tree(s.view(top)).String(), "kept")
}

func TestLayersSurviveAPowerCut(t *testing.T) {
	for _, name := range []string{"serial", "parallel", "asked"} {
		t.Run(name, func(t *testing.T) {
			root := testenv.LoopDir(t, "ext4")
			layers, want := dependentLayers(t)
			before := newStore(t, root)
			before.differ.NoSync = name == "asked"
			top, err := before.unpack(layers, name == "parallel", diff.WithSyncFs(name == "asked"))
			assert.NilError(t, err)

			s := newStore(t, storetest.CutPower(t, root))
			assert.Equal(t, s.tree(s.view(top)).String(), want)
		})
	}
}
