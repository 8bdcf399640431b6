//go:build !cgo || exclude_graphdriver_btrfs

package podman

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"go.podman.io/storage"
	graphdriver "go.podman.io/storage/drivers"
	"go.podman.io/storage/pkg/archive"
	"go.podman.io/storage/pkg/idtools"
	"go.podman.io/storage/pkg/system"
	"go.podman.io/storage/types"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/examples/internal/storetest"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/procmounts"
)

// podmanStore is podman's own store.
type podmanStore struct {
	store storage.Store
	close func() error
}

func newStore(t testing.TB, driver string, options ...string) podmanStore {
	return openStore(t, storetest.TempDir(t), driver, options...)
}

func openStore(t testing.TB, dir, driver string, options ...string) podmanStore {
	store, err := storage.GetStore(storeOptions(dir, driver, options...))
	assert.NilError(t, err)
	s := podmanStore{store, sync.OnceValue(func() error {
		defer store.Free()
		_, err := store.Shutdown(true)
		if errors.Is(err, storage.ErrLayerUsedByContainer) { // which it has unmounted all the same
			return nil
		}
		return err
	})}
	t.Cleanup(func() { s.Close(t) })
	return s
}

func storeOptions(dir, driver string, options ...string) types.StoreOptions {
	return types.StoreOptions{GraphRoot: dir + "/root", RunRoot: dir + "/run", GraphDriverName: driver, GraphDriverOptions: options}
}

func opener(driver string, options ...string) storetest.Opener {
	return func(t testing.TB, dir string) storetest.Store { return openStore(t, dir, driver, options...) }
}

func (s podmanStore) Close(t testing.TB) { assert.Check(t, s.close()) }

func (s podmanStore) driver(t testing.TB) graphdriver.Driver {
	driver, err := s.store.GraphDriver()
	assert.NilError(t, err)
	return driver
}

func (s podmanStore) DeleteLayer(t *testing.T, id string) {
	assert.NilError(t, s.store.DeleteLayer(id))
}

func (s podmanStore) Create(t *testing.T, container, top string) { s.create(t, container, top, nil) }

// create makes a container of an image whose top layer is top.
func (s podmanStore) create(t testing.TB, name, top string, options *storage.ContainerOptions) *storage.Container {
	image, err := s.store.CreateImage("", nil, top, "", nil)
	assert.NilError(t, err)
	container, err := s.store.CreateContainer("", strings.Fields(name), image.ID, "", "", options)
	assert.NilError(t, err)
	return container
}

func (s podmanStore) layerOf(t *testing.T, name string) string {
	container, err := s.store.Container(name)
	assert.NilError(t, err)
	return container.LayerID
}

func (s podmanStore) Start(t *testing.T, container string) string {
	root, err := s.store.Mount(container, "")
	assert.NilError(t, err)
	return root
}

func (s podmanStore) Stop(t *testing.T, container string) {
	_, err := s.store.Unmount(container, false)
	assert.NilError(t, err)
}

func (s podmanStore) Commit(t *testing.T, container string) []byte {
	return s.diff(t, s.layerOf(t, container))
}

func (s podmanStore) Delete(t *testing.T, container string) {
	assert.NilError(t, s.store.DeleteContainer(container))
}

// withIDMap gives a container 1000 ids from 100000.
func withIDMap() *storage.ContainerOptions {
	ids := []idtools.IDMap{{HostID: 100000, Size: 1000}}
	return &storage.ContainerOptions{IDMappingOptions: types.IDMappingOptions{UIDMap: ids, GIDMap: ids}}
}

func (s podmanStore) Pull(parent string, layer io.Reader) (id, diffID string, err error) {
	l, _, err := s.store.PutLayer("", parent, nil, "", false, nil, layer)
	if err != nil {
		return "", "", err
	}
	return l.ID, l.UncompressedDigest.String(), nil
}

func (s podmanStore) Push(id string) (io.ReadCloser, error) {
	return s.store.Diff("", id, &storage.DiffOptions{Compression: new(archive.Uncompressed)})
}

func (s podmanStore) Mount(t *testing.T, id string) string {
	_, root := s.run(t, id, nil)
	return root
}

// run makes a container of an image whose top layer is id, and mounts it.
func (s podmanStore) run(t testing.TB, id string, options *storage.ContainerOptions) (*storage.Container, string) {
	container := s.create(t, "", id, options)
	root, err := s.store.Mount(container.ID, "")
	assert.NilError(t, err)
	return container, root
}

func (s podmanStore) mustPull(t testing.TB, parent string, entries ...string) string {
	id, _, err := s.Pull(parent, bytes.NewReader(layertest.Tar(t, entries...)))
	assert.NilError(t, err)
	return id
}

func (s podmanStore) diff(t testing.TB, id string) []byte {
	tar, err := s.Push(id)
	assert.NilError(t, err)
	data, err := io.ReadAll(tar)
	assert.NilError(t, errors.Join(err, tar.Close()))
	return data
}

func TestPullThenPush(t *testing.T) {
	storetest.PullThenPush(t, newStore(t, Name), newStore(t, stock))
}

func TestCommit(t *testing.T)       { testCommit(t) }
func TestCommitOnFUSE(t *testing.T) { testCommit(t, fuseOption(t)) }

func testCommit(t *testing.T, options ...string) {
	s := newStore(t, Name, options...)
	base := s.mustPull(t, "", "./ mode=751", "dir/", "dir/old", "gone", "kept data=1")
	container, root := s.run(t, base, nil)
	assert.NilError(t, errors.Join(os.Remove(root+"/gone"), os.RemoveAll(root+"/dir")))
	assert.NilError(t, errors.Join(os.Mkdir(root+"/dir", 0o700), os.WriteFile(root+"/dir/new", []byte("2"), 0o600)))

	committed, diffID, err := s.Pull(base, bytes.NewReader(s.diff(t, container.LayerID)))
	assert.NilError(t, err)
	assert.NilError(t, storetest.CheckPush(s, committed, diffID))
	tree := layertest.Snapshot(t, s.Mount(t, committed))
	assert.Equal(t, tree.String(), "dir/ mode=700, dir/new data=2 mode=600, kept data=1")
	assert.Equal(t, tree["."].Mode, "0751")

	assert.NilError(t, s.store.Wipe())
	left, err := s.driver(t).ListLayers()
	assert.NilError(t, err)
	assert.Equal(t, len(left)+len(layertest.List(t, s.store.GraphRoot()+"/overlay/l")), 0)
}

func TestImageCannotChooseLabels(t *testing.T) {
	s := newStore(t, Name)
	const label = "system_u:object_r:shadow_t:s0"
	id, diffID, err := s.Pull("", bytes.NewReader(layertest.Tar(t, "f data=1 x:security.selinux="+label)))
	assert.NilError(t, err)
	value, _ := system.Lgetxattr(s.Mount(t, id)+"/f", "security.selinux") // there may be none
	assert.Assert(t, !strings.Contains(string(value), "shadow_t"))
	assert.NilError(t, storetest.CheckPush(s, id, diffID))
}

func TestVolatileContainerMountsAgain(t *testing.T) {
	testenv.NeedKernel(t, testenv.Volatile)
	s := newStore(t, Name)
	container, root := s.run(t, s.mustPull(t, "", "f"), &storage.ContainerOptions{Volatile: true})
	_, err := s.store.Unmount(container.ID, false)
	assert.NilError(t, err)
	_, err = s.store.Mount(container.ID, "")
	assert.NilError(t, err)
	mount, err := procmounts.Lookup(root)
	assert.NilError(t, err)
	assert.Assert(t, strings.Contains(mount.VFSOptions, "volatile"), mount.VFSOptions)
}

// Each podman command is a process with a driver of its own.
func TestOneProcessMountsAndAnotherUnmounts(t *testing.T) {
	testenv.NeedRoot(t)
	options := graphdriver.Options{Root: testenv.TempDir(t), RunRoot: t.TempDir()}
	first, err := graphdriver.GetDriver(Name, options)
	assert.NilError(t, err)
	assert.NilError(t, first.Create("layer", "", nil))
	root, err := first.Get("layer", graphdriver.MountOpts{})
	assert.NilError(t, err)
	isMounted := func() bool {
		mounted, err := procmounts.Mounted(root)
		assert.Assert(t, err == nil || errors.Is(err, os.ErrNotExist), err)
		return mounted
	}

	second, err := graphdriver.GetDriver(Name, options)
	assert.NilError(t, err)
	assert.NilError(t, second.Cleanup())
	assert.Assert(t, isMounted())
	assert.NilError(t, second.Put("layer"))
	assert.Assert(t, !isMounted())

	_, err = first.Get("layer", graphdriver.MountOpts{})
	assert.NilError(t, err)
	assert.NilError(t, first.Put("layer"))
	assert.Assert(t, !isMounted())
	assert.NilError(t, second.Put("layer"))
	assert.NilError(t, first.Cleanup())
}

func TestBusyMountIsDetached(t *testing.T)       { testBusyMountIsDetached(t) }
func TestBusyMountIsDetachedOnFUSE(t *testing.T) { testBusyMountIsDetached(t, fuseOption(t)) }

func testBusyMountIsDetached(t *testing.T, options ...string) {
	s := newStore(t, Name, options...)
	container, root := s.run(t, s.mustPull(t, "", "f"), nil)
	user, err := os.Open(root)
	assert.NilError(t, err)
	defer user.Close()
	_, err = s.store.Unmount(container.ID, false)
	assert.NilError(t, err)
	assert.NilError(t, s.store.DeleteContainer(container.ID))

	user.Close()
	s.Close(t)
	s = openStore(t, filepath.Dir(s.store.GraphRoot()), Name, options...)
	left, err := filepath.Glob(s.store.GraphRoot() + "/overlay/tempdirs/*")
	assert.NilError(t, err)
	assert.Equal(t, len(left), 0, left)
}

// podman opens the store's own directory to everyone once a container has an id map.
func TestHostUsersCannotReachLayers(t *testing.T) {
	s := newStore(t, Name)
	top := s.store.GraphRoot()
	base := s.mustPull(t, "", "su mode=4755")
	_, mapped := s.run(t, base, withIDMap())
	for _, path := range []string{mapped, s.Mount(t, base), top + "/overlay/" + base + "/diff"} {
		assert.Check(t, !storetest.CanReach(t, 1000, top, path), path)
		assert.Equal(t, storetest.CanReach(t, 100000, top, path), path == mapped)
	}
}

func TestOwnOptionsKeepMetacopy(t *testing.T) {
	s := newStore(t, Name, "mountopt=metacopy=on")
	layer, err := s.store.CreateLayer("", s.mustPull(t, "", "d/", "d/f data=1", "g data=2"), nil, "", true, nil)
	assert.NilError(t, err)
	root, err := s.store.Mount(layer.ID, "")
	assert.NilError(t, err)
	assert.NilError(t, errors.Join(os.Rename(root+"/d", root+"/e"), os.Chmod(root+"/g", 0o600)))
	_, err = s.store.Unmount(layer.ID, false)
	assert.NilError(t, err)

	image, err := s.store.CreateImage("", nil, layer.ID, "", nil)
	assert.NilError(t, err)
	root, err = s.store.MountImage(image.ID, nil, "") // with the one option "ro"
	assert.NilError(t, err)
	assert.Equal(t, layertest.Snapshot(t, root).String(), "e/, e/f data=1, g data=2 mode=600")
}

func TestPullReplacesAForgottenLayer(t *testing.T) {
	s := newStore(t, Name)
	driver := s.driver(t)
	assert.NilError(t, errors.Join(driver.Create("forgotten", "", nil), driver.Create("above", "forgotten", nil)))
	_, err := driver.ApplyDiff("forgotten", graphdriver.ApplyDiffOpts{Diff: bytes.NewReader(layertest.Tar(t, "old"))})
	assert.NilError(t, err)

	_, _, err = s.store.PutLayer("forgotten", "", nil, "", false, nil, bytes.NewReader(layertest.Tar(t, "new")))
	assert.NilError(t, err)
	assert.Equal(t, layertest.Snapshot(t, s.Mount(t, "forgotten")).String(), "new")
}

func TestSizeOfAContainerThatCannotBeCommitted(t *testing.T) {
	s := newStore(t, Name)
	container, root := s.run(t, s.mustPull(t, "", "f"), nil)
	const written = 1 << 20
	assert.NilError(t, os.WriteFile(root+"/.wh.name", make([]byte, written), 0o644))
	size, err := s.store.DiffSize("", container.LayerID)
	assert.NilError(t, err)
	assert.Assert(t, size >= written && size < written+16<<10, size)
}
