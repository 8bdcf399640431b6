package graphdriver

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	moby "github.com/docker/docker/daemon/graphdriver"
	"github.com/docker/docker/daemon/graphdriver/graphtest"
	"github.com/moby/go-archive"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/examples/internal/storetest"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/whiteout"
)

func TestTakeover(t *testing.T)          { storetest.Takeover(t, ours, stock) }
func TestFullDisk(t *testing.T)          { storetest.FullDisk(t, ours, func(string) {}) }
func TestPowerCut(t *testing.T)          { storetest.PowerCut(t, ours) }
func TestPutDetachesCopies(t *testing.T) { storetest.PutDetachesCopies(t, ours) }
func TestKill(t *testing.T)              { storetest.Kill(t, ours) }

func TestTakeoverOfLayerCases(t *testing.T) {
	t.Setenv("MOBY_DISABLE_PIGZ", "1")
	storetest.TakeoverOfLayerCases(t, ours, stock, "aufs-bookkeeping-and-plnk-links", "entries-inside-whiteout")
}

func TestTakeoverHidesRecords(t *testing.T) {
	storetest.RecordsStayHidden(t, storetest.TempDir(t), "overlay2/*/diff", ours, stock)
}

// moby finds its images under the driver's name, and starts only containers made under it.
func TestTakeoverKeepsTheName(t *testing.T) {
	readme, err := os.ReadFile("README.md")
	assert.NilError(t, err)
	_, block, _ := strings.Cut(string(readme), "```json\n")
	var config map[string]string
	assert.NilError(t, json.NewDecoder(strings.NewReader(block)).Decode(&config))
	layers := newStore(t, config["storage-driver"]).layers
	assert.Equal(t, layers.DriverName(), "overlay2")
	assert.Equal(t, layers.DriverStatus()[0], [2]string{"Implementation", Overlay})
}

func TestTakeoverOfARunningContainer(t *testing.T) {
	for _, turns := range [][2]storetest.Opener{{stock, ours}, {ours, stock}} {
		dir := storetest.TempDir(t)
		s := turns[0](t, dir)
		s.Create(t, "live", storetest.Pull(t, s, "", "f").ID)
		root := s.Start(t, "live")

		s = turns[1](t, dir)
		assert.Equal(t, storetest.Shows(t, s, "live"), "f")
		assert.Equal(t, layertest.Snapshot(t, root).String(), "f")
		s.Stop(t, "live")
		_, err := os.Stat(root)
		assert.ErrorIs(t, err, os.ErrNotExist)
	}
}

func TestTakeoverOfTheLastRelease(t *testing.T) {
	dir := storetest.Migration(t, func(dir string) error {
		_, err := moby.New(Overlay, moby.Options{Root: dir})
		return err
	}, Overlay)
	s := openStore(t, dir, Overlay)
	assert.Equal(t, s.layers.DriverName(), Overlay)
	assert.Equal(t, len(s.held), 2)
	for id, l := range s.held {
		assert.NilError(t, storetest.CheckPush(s, id, l.DiffID().String()))
		if l.Parent() != nil {
			assert.Equal(t, layertest.Snapshot(t, s.Mount(t, id)).String(), storetest.ReleasedImage)
		}
	}
	assert.Equal(t, storetest.Shows(t, s, "plain"), storetest.ReleasedContainer)
	assert.DeepEqual(t, layertest.Names(t, s.Commit(t, "plain")), []string{"d/", "d/.wh.new", "note"})
}

func TestOptionsAreObeyedOrRefusedByName(t *testing.T) {
	dir := storetest.TempDir(t) // which has no project quotas
	for _, option := range []string{"overlay2.size=1G", "overlay2.size=big", "overlay2.override_kernel_check=1", "dm.basesize=1G"} {
		_, err := moby.New(Overlay, moby.Options{Root: dir, DriverOptions: []string{option}})
		name, _, _ := strings.Cut(option, "=")
		assert.ErrorContains(t, err, name)
	}
	d := newDriver(t, moby.Options{Root: dir})
	for _, name := range []string{"size", "inodes"} {
		assert.ErrorContains(t, d.CreateReadWrite("limited", "", &moby.CreateOpts{StorageOpt: map[string]string{name: "1G"}}), name)
		assert.Assert(t, !d.Exists("limited"))
	}
}

func TestQuota(t *testing.T) {
	t.Setenv("TMPDIR", storetest.QuotaDir(t))
	graphtest.DriverTestSetQuota(t, Overlay, true)
}

func TestLayerBelowAnotherIsKept(t *testing.T) {
	d := newDriver(t, moby.Options{Root: storetest.TempDir(t)})
	assert.NilError(t, errors.Join(d.Create("base", "", nil), d.Create("top", "base", nil)))
	assert.ErrorIs(t, d.Remove("base"), whiteout.ErrInUse)
	assert.NilError(t, errors.Join(d.Remove("top"), d.Remove("base")))
}

func TestChangesOfABusyContainer(t *testing.T) {
	s := newStore(t, Overlay)
	s.Create(t, "busy", storetest.Pull(t, s, "", "f").ID)
	root := s.Start(t, "busy")
	assert.NilError(t, os.WriteFile(root+"/.wh.x", nil, 0o644))
	stop, stopped := make(chan struct{}), make(chan error)
	go func() {
		for i := 0; ; i++ {
			select {
			case <-stop:
				stopped <- nil
				return
			default:
			}
			dir := fmt.Sprint(root, "/d", i%4)
			if err := errors.Join(os.RemoveAll(dir), os.MkdirAll(dir+"/a/b/c", 0o755)); err != nil {
				stopped <- err
				return
			}
		}
	}()
	defer func() { close(stop); assert.Check(t, <-stopped) }()
	for range 300 {
		changes, err := s.container(t, "busy").Changes()
		assert.NilError(t, err)
		assert.Assert(t, slices.Contains(changes, archive.Change{Path: "/.wh.x", Kind: archive.ChangeAdd}), changes)
	}
}
