package whiteout_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/aufs"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

var overlayBase = whiteout.ApplyOptions{Format: whiteout.Overlay, Base: true}

func assertRemoved(t *testing.T, store, name string) {
	t.Helper()
	before := layertest.List(t, store)
	assert.NilError(t, whiteout.Remove(t.Context(), store+"/"+name))
	assert.DeepEqual(t, layertest.List(t, store), slices.DeleteFunc(before, func(other string) bool { return other == name }))
}

func TestRemoveFreesAFullDisk(t *testing.T) {
	eachDisk(t, journaledDisks, func(t *testing.T, store string) {
		must(whiteout.Apply(t.Context(), store+"/l", bytes.NewReader(manyFiles(t)), overlayBase))
		testenv.FillDisk(t, store)
		// Until the store's own blocks have no room for a longer name either. btrfs has room apart.
		for i := 0; i < 1000 && os.Symlink("x", fmt.Sprint(store, "/", i)) == nil; i++ {
			assert.NilError(t, t.Context().Err())
		}
		assertRemoved(t, store, "l")
	})
}

// XFS renames nothing out of its project, so this deletes in place.
func TestRemoveInPlaceLeavesNothingThatPassesForALayer(t *testing.T) {
	store, xfsIO := testenv.LoopDir(t, "xfs"), testenv.NeedProgram(t, "xfs_io")
	shell(t, store, fmt.Sprintf("%[1]s -c 'chproj 1' -c 'chattr +P' .; mkdir container; %[1]s -c 'chproj 2' container", xfsIO))
	layer := store + "/container/upper"
	shell(t, store, fmt.Sprintf("mkdir %[1]s; %[2]s -c 'chproj 3' %[1]s", layer, xfsIO))
	must(whiteout.Apply(t.Context(), layer, bytes.NewReader(manyFiles(t)), overlayBase))

	assert.ErrorIs(t, whiteout.Remove(endingAfterChecks(t, 50), store+"/container"), context.Canceled)
	for _, dir := range []string{store + "/container", layer} {
		_, err := whiteout.Changes(t.Context(), dir, whiteout.DiffOptions{Format: whiteout.Overlay})
		assert.ErrorIs(t, err, whiteout.ErrUnfinished)
	}
	assert.NilError(t, whiteout.Sweep(t.Context(), store))
	assert.Equal(t, len(layertest.List(t, store)), 0)
}

func TestRemoveOnAnOverlay(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	s.push("store/layer/d/f")
	assertRemoved(t, s.mount(s.newDir(), ",redirect_dir=off")+"/store", "layer")
}

func TestRemoveLiftsFlags(t *testing.T) {
	store := testenv.LoopDir(t, "ext4")
	shell(t, store, "mkdir -p l/d; touch l/f l/d/log; "+testenv.NeedProgram(t, "chattr")+" +i l/f l/d l; chattr +a l/d/log")
	assertRemoved(t, store, "l")
}

func TestRemoveDeletesReadOnlySubvolumes(t *testing.T) {
	store := testenv.LoopDir(t, "btrfs")
	testenv.NeedProgram(t, "btrfs")
	shell(t, store, "btrfs subvolume create kept; touch kept/f; mkdir l; btrfs subvolume snapshot -r kept l/inner; btrfs subvolume snapshot -r kept whole")
	assertRemoved(t, store, "l")
	assertRemoved(t, store, "whole")
	assert.DeepEqual(t, layertest.List(t, store+"/kept"), []string{"f"})
}

func checkRemoveSparesAMount(t *testing.T, format whiteout.Format, mount func(target, upper, work string, lowers []string) error) {
	s := newStack(t, format)
	s.push("old")
	s.push("new")
	container, target := s.newDir(), s.newDir()
	upper, work := container+"/upper", container+"/work"
	assert.NilError(t, errors.Join(whiteout.NewUpper(t.Context(), upper, whiteout.ApplyOptions{Lowers: s.lowers}), os.Mkdir(work, 0o700)))
	alias := s.newPath()
	assert.NilError(t, os.Symlink(s.dir, alias))
	assert.NilError(t, mount(target, upper, work, s.lowers))
	used := []string{s.lowers[0], s.lowers[1], upper, container, alias + "/1"}
	if format != whiteout.AUFS {
		used = append(used, work)
	}
	results := make(chan error) // each may wait a second for fuse-overlayfs to end
	for _, dir := range used {
		go func() { results <- whiteout.Remove(t.Context(), dir) }()
	}
	for range used {
		assert.Check(t, is.ErrorIs(<-results, whiteout.ErrInUse))
	}
	assert.DeepEqual(t, layertest.List(t, target), []string{"new", "old"})
	assert.NilError(t, unionmount.Unmount(t.Context(), target, unionmount.UnmountOptions{}))
	for _, dir := range used {
		assert.NilError(t, whiteout.Remove(t.Context(), dir))
	}
}

func TestRemoveSparesWhatAnOverlayUses(t *testing.T) {
	testenv.NeedRoot(t)
	checkRemoveSparesAMount(t, whiteout.Overlay, func(target, upper, work string, lowers []string) error {
		return overlay.Stack{Lowers: lowers, Upper: upper, Work: work}.Mount(t.Context(), target)
	})
}

func TestRemoveSparesLowersThatTheMountTableHides(t *testing.T) {
	testenv.NeedRoot(t)
	t.Run("behind id maps", func(t *testing.T) {
		testenv.NeedKernel(t, testenv.IDMappedLowers)
		ids := []overlay.IDMap{{HostID: 1000, Size: 100}}
		checkRemoveSparesAMount(t, whiteout.Overlay, func(target, upper, work string, lowers []string) error {
			return overlay.Stack{Lowers: lowers, Upper: upper, Work: work, UIDMap: ids, GIDMap: ids}.Mount(t.Context(), target)
		})
	})
	t.Run("behind short names", func(t *testing.T) {
		checkRemoveSparesAMount(t, whiteout.Overlay, func(target, upper, work string, lowers []string) error {
			above := t.TempDir()
			for i := range 400 { // more than a line of the table may hold
				dir := fmt.Sprintf("%s/%0200d", above, i)
				assert.NilError(t, os.Mkdir(dir, 0o755))
				lowers = append([]string{dir}, lowers...)
			}
			return overlay.Stack{Lowers: lowers, Upper: upper, Work: work}.Mount(t.Context(), target)
		})
	})
}

func TestRemoveSparesWhatFUSEUses(t *testing.T) {
	testenv.NeedRoot(t)
	program := testenv.NeedProgram(t, "fuse-overlayfs")
	checkRemoveSparesAMount(t, whiteout.Overlay, func(target, upper, work string, lowers []string) error {
		return overlay.Stack{Lowers: lowers, Upper: upper, Work: work, FUSEProgram: program}.Mount(t.Context(), target)
	})
}

func TestRemoveSparesWhatAUFSUses(t *testing.T) {
	needAUFS(t)
	checkRemoveSparesAMount(t, whiteout.AUFS, func(target, upper, _ string, lowers []string) error {
		return aufs.Stack{Lowers: lowers, Upper: upper}.Mount(t.Context(), target)
	})
}

func TestRemoveSparesWhatIsBoundElsewhere(t *testing.T) {
	testenv.NeedMount(t)
	s := newStack(t, whiteout.AUFS)
	s.opts.AllowLoss = anyLoss
	s.push("d/f")
	target := s.newDir()
	assert.NilError(t, unix.Mount(s.lowers[0]+"/d", target, "", unix.MS_BIND, ""))
	assert.ErrorIs(t, whiteout.Remove(t.Context(), s.lowers[0]), whiteout.ErrInUse)
	unmount(t, target)
	assertRemoved(t, s.dir, "1")
}

func TestSweepTakesOnlyWhatKilledCallsLeft(t *testing.T) {
	testenv.NeedMount(t)
	store := testenv.TempDir(t)
	for _, name := range []string{"killed in place", "live in place", "empty", "peer", "half removed"} {
		assert.NilError(t, os.Mkdir(store+"/"+name, 0o755))
	}
	plantFiles(t, store+"/peer", 1)
	plantFiles(t, store+"/half removed", 200)
	assert.ErrorIs(t, whiteout.Remove(endingAfterChecks(t, 50), store+"/half removed"), context.Canceled)
	killApply(t, store+"/killed")
	killApply(t, store+"/killed in place")
	outside := testenv.TempDir(t)
	killApply(t, outside)
	assert.NilError(t, os.Symlink(outside, store+"/symlink"))
	must(whiteout.Apply(t.Context(), store+"/whole", bytes.NewReader(tarOf(t, "f")), baseLayer))

	during := func(act func()) whiteout.ApplyOptions {
		opts := baseLayer
		opts.Filter = func(*tar.Header) (bool, error) {
			act()
			return true, nil
		}
		return opts
	}
	must(whiteout.Apply(t.Context(), store+"/live", bytes.NewReader(tarOf(t, "f")), during(func() {
		must(whiteout.Apply(t.Context(), store+"/live in place", bytes.NewReader(tarOf(t, "f")), during(func() {
			assert.NilError(t, whiteout.Sweep(t.Context(), store))
		})))
	})))
	assert.DeepEqual(t, layertest.List(t, store), []string{"empty", "live", "live in place", "peer", "symlink", "whole"})
	assert.Assert(t, len(layertest.List(t, outside)) > 1)
}

// A Sweep that comes between any two steps of a call must not fail it.
func TestSweepBesideManyCalls(t *testing.T) {
	testenv.NeedMount(t)
	store := testenv.TempDir(t)
	ctx, stop := context.WithCancel(t.Context())
	swept := make(chan struct{})
	go func() {
		defer close(swept)
		for ctx.Err() == nil {
			if err := whiteout.Sweep(t.Context(), store); err != nil {
				t.Error(err)
			}
		}
	}()
	defer func() { <-swept }()
	defer stop()
	layer, opts := tarOf(t, "d/f data=1"), baseLayer
	opts.NoSync = true
	for i := range 300 {
		if i%2 == 0 {
			assert.NilError(t, os.Mkdir(store+"/layer", 0o755))
		}
		_, err := whiteout.Apply(t.Context(), store+"/layer", bytes.NewReader(layer), opts)
		assert.NilError(t, err)
		assert.Equal(t, string(must(os.ReadFile(store+"/layer/d/f"))), "1")
		assert.NilError(t, whiteout.Remove(t.Context(), store+"/layer"))
	}
}
