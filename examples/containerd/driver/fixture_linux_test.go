package driver_test

import (
	"bytes"
	"context"
	"io"
	"path/filepath"
	"slices"
	"testing"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/metadata"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/plugins/content/local"
	"github.com/containerd/log"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"go.etcd.io/bbolt"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/examples/containerd/driver"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
)

func TestMain(m *testing.M) {
	log.L.Logger.SetOutput(io.Discard)
	testenv.Main(m)
}

// A store is a snapshotter, a differ and a content store, with no daemon.
type store struct {
	*driver.Snapshotter
	t       *testing.T
	name    string // by which containerd knows the snapshotter
	ctx     context.Context
	content content.Store
	differ  *driver.Differ
	applier diff.Applier // of unpack
}

// memoryDir spares a test the databases' many syncs.
func memoryDir(t *testing.T) string {
	t.Helper()
	testenv.NeedRoot(t)
	dir := testenv.TempDir(t)
	testenv.Tmpfs(t, dir, "mode=755,size=1g")
	return dir
}

func newStore(t *testing.T, root string) *store {
	t.Helper()
	return configuredStore(t, driver.Config{Root: root})
}

func configuredStore(t *testing.T, config driver.Config) *store {
	t.Helper()
	s := &store{t: t, name: "unionkit", ctx: namespaces.WithNamespace(t.Context(), "test")}
	var err error
	s.Snapshotter, err = config.Open(s.ctx)
	assert.NilError(t, err)
	t.Cleanup(func() { assert.Check(t, s.Close()) })

	dir := memoryDir(t)
	blobs, err := local.NewStore(dir)
	assert.NilError(t, err)
	bolt, err := bbolt.Open(filepath.Join(dir, "meta.db"), 0o600, nil)
	assert.NilError(t, err)
	t.Cleanup(func() { assert.Check(t, bolt.Close()) })
	db := metadata.NewDB(bolt, blobs, nil)
	assert.NilError(t, db.Init(s.ctx))
	s.content = db.ContentStore()
	s.differ = driver.NewDiffer(s.Snapshotter, s.content)
	s.applier = s.differ
	return s
}

func (s *store) addBlob(mediaType string, data []byte) ocispec.Descriptor {
	s.t.Helper()
	desc := ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(data), Size: int64(len(data))}
	assert.NilError(s.t, content.WriteBlob(s.ctx, s.content, desc.Digest.String(), bytes.NewReader(data), desc))
	return desc
}

func (s *store) readBlob(desc ocispec.Descriptor) []byte {
	s.t.Helper()
	blob, err := s.content.ReaderAt(s.ctx, desc)
	assert.NilError(s.t, err)
	defer blob.Close()
	data, err := io.ReadAll(content.NewReader(blob))
	assert.NilError(s.t, err)
	return data
}

func (s *store) prepare(key, parent string, opts ...snapshots.Opt) []mount.Mount {
	s.t.Helper()
	mounts, err := s.Prepare(s.ctx, key, parent, opts...)
	assert.NilError(s.t, err)
	return mounts
}

// apply takes entries in the words of layertest.Tar.
func (s *store) apply(mounts []mount.Mount, entries ...string) {
	s.t.Helper()
	_, err := s.differ.Apply(s.ctx, s.addBlob(ocispec.MediaTypeImageLayer, layertest.Tar(s.t, entries...)), mounts)
	assert.NilError(s.t, err)
}

func (s *store) addLayer(name, parent string, entries ...string) {
	s.t.Helper()
	s.apply(s.prepare("new", parent), entries...)
	assert.NilError(s.t, s.Commit(s.ctx, name, "new"))
}

func (s *store) view(name string) []mount.Mount {
	s.t.Helper()
	mounts, err := s.View(s.ctx, "view", name)
	assert.NilError(s.t, err)
	if name != "" { // or the view has a directory of its own
		assert.NilError(s.t, s.Remove(s.ctx, "view"))
	}
	return mounts
}

// compare returns the plain tar that turns lower into upper.
func (s *store) compare(lower, upper []mount.Mount, opts ...diff.Opt) []byte {
	s.t.Helper()
	desc, err := s.differ.Compare(s.ctx, lower, upper, append(opts, diff.WithMediaType(ocispec.MediaTypeImageLayer))...)
	assert.NilError(s.t, err)
	return s.readBlob(desc)
}

// mounted passes a copy, since containerd rewrites the options of a mount with id maps.
func (s *store) mounted(mounts []mount.Mount, use func(root string) error) {
	s.t.Helper()
	m := mounts[0]
	m.Options = slices.Clone(m.Options)
	assert.NilError(s.t, mount.WithTempMount(s.ctx, []mount.Mount{m}, use))
}

func (s *store) tree(mounts []mount.Mount) (tree layertest.Tree) {
	s.t.Helper()
	s.mounted(mounts, func(root string) error {
		tree = layertest.Snapshot(s.t, root)
		return nil
	})
	return tree
}
