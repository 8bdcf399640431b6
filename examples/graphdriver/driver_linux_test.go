package graphdriver

import (
	"bytes"
	"errors"
	"os"
	"syscall"
	"testing"

	moby "github.com/docker/docker/daemon/graphdriver"
	"github.com/docker/docker/daemon/graphdriver/graphtest"
	"github.com/moby/sys/user"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/examples/internal/storetest"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestOverlay(t *testing.T) { runMobySuite(t, Overlay, "overlay", 128) }

// A default aufs takes 127 branches, and the suite adds a base layer.
func TestAUFS(t *testing.T) { runMobySuite(t, AUFS, "aufs", 126) }

func TestApplyDiffCanBeRetried(t *testing.T) {
	testenv.NeedRoot(t)
	d, err := moby.New(Overlay, moby.Options{Root: testenv.TempDir(t)})
	assert.NilError(t, err)
	assert.NilError(t, errors.Join(d.Create("base", "", nil), d.Create("top", "base", nil)))
	layer := layertest.Tar(t, "f data=12345")
	_, err = d.ApplyDiff("top", "base", bytes.NewReader(layer[:514]))
	assert.ErrorIs(t, err, whiteout.ErrDamaged)

	_, err = d.Get("top", "")
	assert.NilError(t, err)
	_, err = d.ApplyDiff("top", "base", bytes.NewReader(layer))
	assert.ErrorContains(t, err, "unmounted")
	assert.NilError(t, d.Put("top"))

	_, err = d.ApplyDiff("top", "base", bytes.NewReader(layer))
	assert.NilError(t, err)
	root, err := d.Get("top", "")
	assert.NilError(t, err)
	assert.Equal(t, layertest.Snapshot(t, root).String(), "f data=12345")
	assert.NilError(t, d.Cleanup())
}

func TestBusyMountIsDetached(t *testing.T) {
	d := newDriver(t, moby.Options{Root: storetest.TempDir(t)})
	assert.NilError(t, errors.Join(d.Create("base", "", nil), d.CreateReadWrite("top", "base", nil)))
	root, err := d.Get("top", "")
	assert.NilError(t, err)
	file, err := os.Open(root)
	assert.NilError(t, err)
	defer file.Close()
	assert.NilError(t, d.Put("top"))
	if !testing.Short() { // Mount waits for the file to be closed
		_, err = d.Get("top", "")
		assert.ErrorIs(t, err, syscall.EBUSY)
	}
	assert.NilError(t, d.Remove("top"))
}

func TestHostUsersCannotReachLayers(t *testing.T) {
	top := storetest.TempDir(t)
	ids := []user.IDMap{{ParentID: 100000, Count: 1000}}
	d := newDriver(t, moby.Options{Root: top, IDMap: user.IdentityMapping{UIDMaps: ids, GIDMaps: ids}})
	assert.NilError(t, errors.Join(d.Create("base", "", nil), d.CreateReadWrite("top", "base", nil)))
	for _, id := range []string{"base", "top"} {
		root, err := d.Get(id, "")
		assert.NilError(t, err)
		assert.Check(t, !storetest.CanReach(t, 1000, top, root), id)
		assert.Check(t, storetest.CanReach(t, 100000, top, root), id)
	}
}

func newDriver(t *testing.T, options moby.Options) moby.Driver {
	d, err := moby.New(Overlay, options)
	assert.NilError(t, err)
	t.Cleanup(func() { assert.Check(t, d.Cleanup()) })
	return d
}

func runMobySuite(t *testing.T, name, need string, depth int) {
	t.Setenv("TMPDIR", storetest.TempDir(t))
	// The suite would skip by itself, unaccounted for.
	d, err := moby.New(name, moby.Options{Root: testenv.TempDir(t)})
	if moby.IsDriverNotSupported(err) {
		testenv.Skip(t, need, err.Error())
	}
	assert.NilError(t, err)
	assert.NilError(t, d.Cleanup())

	t.Run("CreateEmpty", func(t *testing.T) { graphtest.DriverTestCreateEmpty(t, name) })
	t.Run("CreateBase", func(t *testing.T) { graphtest.DriverTestCreateBase(t, name) })
	t.Run("CreateSnap", func(t *testing.T) { graphtest.DriverTestCreateSnap(t, name) })
	t.Run("DeepLayerRead", func(t *testing.T) { graphtest.DriverTestDeepLayerRead(t, depth, name) })
	t.Run("DiffApply", func(t *testing.T) { graphtest.DriverTestDiffApply(t, 250, name) })
	t.Run("Changes", func(t *testing.T) { graphtest.DriverTestChanges(t, name) })
}
