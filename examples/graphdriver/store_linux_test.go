package graphdriver

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	_ "github.com/docker/docker/daemon/graphdriver/overlay2" // the stock driver
	"github.com/docker/docker/layer"
	"github.com/docker/docker/pkg/stringid"
	"github.com/moby/go-archive/compression"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/examples/internal/storetest"
	"github.com/unionkit/unionkit/internal/layertest"
)

// mobyStore is the daemon's own layer store.
type mobyStore struct {
	layers     layer.Store
	dir        string
	close      func() error
	held       map[string]layer.Layer // as an image would hold them
	containers map[string]layer.RWLayer
}

func newStore(t *testing.T, driver string) mobyStore {
	return openStore(t, storetest.TempDir(t), driver)
}

func openStore(t testing.TB, dir, driver string) mobyStore {
	layers, err := layer.NewStoreFromOptions(layer.StoreOptions{Root: dir, GraphDriver: driver})
	assert.NilError(t, err)
	s := mobyStore{layers, dir, sync.OnceValue(layers.Cleanup), map[string]layer.Layer{}, map[string]layer.RWLayer{}}
	t.Cleanup(func() { s.Close(t) })
	for id := range layers.Map() {
		s.held[id.String()], err = layers.Get(id)
		assert.NilError(t, err)
	}
	return s
}

func ours(t testing.TB, dir string) storetest.Store  { return openStore(t, dir, Overlay) }
func stock(t testing.TB, dir string) storetest.Store { return openStore(t, dir, stockName) }

func (s mobyStore) Close(t testing.TB) { assert.Check(t, s.close()) }

func (s mobyStore) DeleteLayer(t *testing.T, id string) {
	removed, err := s.layers.Release(s.held[id])
	assert.NilError(t, err)
	assert.Equal(t, len(removed), 1)
}

func (s mobyStore) Create(t *testing.T, container, top string) {
	var err error
	s.containers[container], err = s.layers.CreateRWLayer(container, layer.ChainID(top), &layer.CreateRWLayerOpts{InitFunc: func(string) error { return nil }})
	assert.NilError(t, err)
}

func (s mobyStore) container(t *testing.T, name string) layer.RWLayer {
	if s.containers[name] == nil { // moby deletes one when its last reference goes
		var err error
		s.containers[name], err = s.layers.GetRWLayer(name)
		assert.NilError(t, err)
	}
	return s.containers[name]
}

func (s mobyStore) Start(t *testing.T, container string) string {
	root, err := s.container(t, container).Mount("")
	assert.NilError(t, err)
	return root
}

func (s mobyStore) Stop(t *testing.T, container string) {
	assert.NilError(t, s.container(t, container).Unmount())
}

func (s mobyStore) Commit(t *testing.T, container string) []byte {
	tar, err := s.container(t, container).TarStream()
	assert.NilError(t, err)
	data, err := io.ReadAll(tar)
	assert.NilError(t, errors.Join(err, tar.Close()))
	return data
}

func (s mobyStore) Delete(t *testing.T, container string) {
	_, err := s.layers.ReleaseRWLayer(s.container(t, container))
	assert.NilError(t, err)
}

func (s mobyStore) Pull(parent string, compressed io.Reader) (id, diffID string, err error) {
	plain, err := compression.DecompressStream(compressed)
	if err != nil {
		return "", "", err
	}
	defer plain.Close()
	l, err := s.layers.Register(plain, layer.ChainID(parent))
	if err != nil {
		return "", "", err
	}
	s.held[l.ChainID().String()] = l
	return l.ChainID().String(), l.DiffID().String(), nil
}

func (s mobyStore) Push(id string) (io.ReadCloser, error) {
	if s.held[id] == nil {
		return nil, layer.ErrLayerDoesNotExist
	}
	return s.held[id].TarStream()
}

func (s mobyStore) Mount(t *testing.T, id string) string {
	container, err := s.layers.CreateRWLayer(stringid.GenerateRandomID(), layer.ChainID(id), nil)
	assert.NilError(t, err)
	root, err := container.Mount("")
	assert.NilError(t, err)
	t.Cleanup(func() { assert.Check(t, container.Unmount()) })
	return root
}

func (s mobyStore) mustPull(t *testing.T, parent string, entries ...string) (id, diffID string) {
	id, diffID, err := s.Pull(parent, bytes.NewReader(layertest.Tar(t, entries...)))
	assert.NilError(t, err)
	return id, diffID
}

func TestPullThenPush(t *testing.T) {
	t.Setenv("MOBY_DISABLE_PIGZ", "1") // which would hide junk after a gzip stream
	storetest.PullThenPush(t, newStore(t, Overlay), newStore(t, stockName))
}

func TestRootEntryIsIgnored(t *testing.T) {
	s := newStore(t, Overlay)
	base, _ := s.mustPull(t, "", "./ mode=700 uid=5")
	top, _ := s.mustPull(t, base, "./ mode=700 uid=5", "f")
	root := layertest.Snapshot(t, s.Mount(t, top))["."]
	assert.Equal(t, root.Mode, "0755")
	assert.Equal(t, root.UID, uint32(0))
}

// The first release of this driver kept no recipes.
func TestLayerWithoutRecipeIsPushed(t *testing.T) {
	s := newStore(t, Overlay)
	base, _ := s.mustPull(t, "", "usr/", "usr/lib/", "lib link=/usr/lib")
	top, diffID := s.mustPull(t, base, "./a data=1", "/b data=2", "lib/c data=3", "not\xffutf8 data=4")
	recipes, err := filepath.Glob(s.dir + "/overlay2/*/recipe")
	assert.NilError(t, err)
	assert.Equal(t, len(recipes), 2)
	assert.NilError(t, errors.Join(os.Remove(recipes[0]), os.Remove(recipes[1])))
	assert.NilError(t, storetest.CheckPush(s, top, diffID))
}

func TestDiffAgainstAnEarlierLayer(t *testing.T) {
	s := newStore(t, Overlay)
	base, _ := s.mustPull(t, "", "kept data=1", "gone data=2")
	middle, _ := s.mustPull(t, base, ".wh.gone", "brief", "first data=3")
	top, _ := s.mustPull(t, middle, ".wh.brief", "second data=4")
	l, err := s.layers.Get(layer.ChainID(top))
	assert.NilError(t, err)
	for from, want := range map[string]string{base: ".wh.gone first second", "": "first kept second"} {
		diff, err := l.TarStreamFrom(layer.ChainID(from))
		assert.NilError(t, err)
		data, err := io.ReadAll(diff)
		assert.NilError(t, errors.Join(err, diff.Close()))
		assert.Equal(t, strings.Join(slices.Sorted(slices.Values(layertest.Names(t, data))), " "), want)
	}
	assert.Equal(t, len(layertest.List(t, s.dir+"/overlay2/tempdirs")), 0, "a view was left behind")
}
