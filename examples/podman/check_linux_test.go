//go:build !cgo || exclude_graphdriver_btrfs

package podman

import (
	"errors"
	"os"
	"slices"
	"testing"

	"go.podman.io/storage"
	graphdriver "go.podman.io/storage/drivers"
	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/examples/internal/storetest"
	"github.com/unionkit/unionkit/internal/layertest"
)

func (s podmanStore) check(t *testing.T) storage.CheckReport {
	report, err := s.store.Check(storage.CheckEverything())
	assert.NilError(t, err)
	return report
}

func TestRepairLeavesMountedLayersAlone(t *testing.T) {
	s := newStore(t, Name)
	top := s.mustPull(t, s.mustPull(t, "", "a data=1"), "b data=2")
	container, running := s.run(t, top, nil)
	assert.NilError(t, os.WriteFile(running+"/work", nil, 0o644))
	_, mapped := s.run(t, top, withIDMap())
	s.create(t, "stopped", top, withIDMap())
	storetest.Shows(t, s, "stopped")
	// This one's mount has been detached, and lives on through an open file.
	s.Create(t, "lingering", top)
	open, err := os.Open(s.Start(t, "lingering"))
	assert.NilError(t, err)
	defer open.Close()
	s.Stop(t, "lingering")
	volume, err := s.store.MountImage(container.ImageID, []string{"noexec", "nosuid"}, "")
	assert.NilError(t, err)

	report := s.check(t)
	assert.Check(t, is.Len(report.Layers, 0))
	assert.Check(t, is.Len(s.store.Repair(report, storage.RepairEverything()), 0))
	// podman system check is a process with a driver of its own.
	other, err := graphdriver.GetDriver(Name, graphdriver.Options{Root: s.store.GraphRoot(), RunRoot: s.store.RunRoot()})
	assert.NilError(t, err)
	_, err = other.Get(container.LayerID, graphdriver.MountOpts{Options: []string{"ro"}})
	assert.NilError(t, errors.Join(err, other.Put(container.LayerID)))

	assert.DeepEqual(t, layertest.List(t, running), []string{"a", "b", "work"})
	assert.NilError(t, os.Remove(running+"/work"))
	assert.DeepEqual(t, layertest.List(t, mapped), []string{"a", "b"})
	assert.DeepEqual(t, layertest.List(t, volume), []string{"a", "b"})
}

func TestRepairRemovesADamagedImage(t *testing.T) {
	s := newStore(t, Name)
	base := s.mustPull(t, "", "a data=1")
	healthy := s.mustPull(t, "", "b data=2")
	for _, top := range []string{s.mustPull(t, base, "c"), healthy} {
		s.create(t, "", top, nil)
	}
	assert.NilError(t, os.WriteFile(s.store.GraphRoot()+"/overlay/"+base+"/diff/a", []byte("2"), 0o644))
	assert.NilError(t, errors.Join(s.driver(t).Create("lost", "", nil), s.driver(t).Create("lost too", "lost", nil)))

	assert.Check(t, is.Len(s.store.Repair(s.check(t), storage.RepairEverything()), 0))
	left, err := s.driver(t).ListLayers()
	assert.NilError(t, err)
	assert.Assert(t, len(left) == 2 && left[1] == healthy, left)
}

func TestContainerStartsAfterAKilledCheck(t *testing.T) {
	s := newStore(t, Name)
	s.Create(t, "container", s.mustPull(t, "", "f"))
	killed, err := graphdriver.GetDriver(Name, graphdriver.Options{Root: s.store.GraphRoot(), RunRoot: s.store.RunRoot()})
	assert.NilError(t, err)
	_, err = killed.Get(s.layerOf(t, "container"), graphdriver.MountOpts{Options: []string{"ro"}})
	assert.NilError(t, err)
	assert.NilError(t, os.Remove(s.Start(t, "container")+"/f"))
}

// Check compares a mount with its own reading of the tar headers, which is wrong for
// many sound layers whatever the driver. In three, it expects files that ought to be
// hidden, and that only the stock driver shows.
func TestCheckOfTheLayerCases(t *testing.T) {
	flagged := func(driver string) map[string]bool {
		s := newStore(t, driver)
		layers := map[string][]string{}
		for _, c := range layertest.Cases(t) {
			if ids := storetest.PullAll(s, c.Layers); len(ids) == len(c.Layers) {
				layers[c.Name] = ids
			}
		}
		report := s.check(t)
		result := map[string]bool{}
		for name, ids := range layers {
			result[name] = slices.ContainsFunc(ids, func(id string) bool { return report.Layers[id] != nil })
		}
		return result
	}
	ours := flagged(Name)
	var more []string
	for name, theirs := range flagged(stock) {
		if ours[name] && !theirs {
			more = append(more, name)
		}
	}
	slices.Sort(more)
	assert.DeepEqual(t, more, []string{"aufs-bookkeeping-and-plnk-links", "entries-inside-whiteout", "opaque-at-root"})
}
