//go:build !cgo || exclude_graphdriver_btrfs

package podman

import (
	"bytes"
	"errors"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"go.podman.io/storage"
	graphdriver "go.podman.io/storage/drivers"
	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/examples/internal/storetest"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

func TestTakeover(t *testing.T)          { storetest.Takeover(t, opener(Name), opener(stock)) }
func TestPowerCut(t *testing.T)          { storetest.PowerCut(t, opener(Name)) }
func TestPutDetachesCopies(t *testing.T) { storetest.PutDetachesCopies(t, opener(Name)) }
func TestKill(t *testing.T)              { storetest.Kill(t, opener(Name)) }

// Ours is not given the option: the store remembers it.
func TestTakeoverOnFUSE(t *testing.T) {
	if testenv.Alone(t) { // the stock driver decides once in a process how it commits
		storetest.Takeover(t, opener(Name), opener(stock, fuseOption(t)))
	}
}

func TestTakeoverOfLayerCases(t *testing.T) {
	storetest.TakeoverOfLayerCases(t, opener(Name), opener(stock),
		"aufs-bookkeeping-and-plnk-links", "entries-inside-whiteout", "implied-parent-is-lower-symlink", "whiteout-through-lower-symlink")
}

// The stock driver commits from the upper directory in the first two cases, and
// through a mount in the others. It chooses once in a process.
func TestTakeoverHidesRecords(t *testing.T) {
	check := func(t *testing.T, dir string, options ...string) {
		storetest.RecordsStayHidden(t, dir, "root/overlay/*/diff", opener(Name, options...), opener(stock, options...))
	}
	t.Run("root", func(t *testing.T) {
		if testenv.Alone(t) {
			check(t, storetest.TempDir(t))
		}
	})
	t.Run("rootless", func(t *testing.T) {
		testenv.NeedKernel(t, testenv.UserXattr)
		if testenv.InUserNS(t) {
			check(t, testenv.TempDir(t))
		}
	})
	t.Run("metacopy", func(t *testing.T) {
		if testenv.Alone(t) {
			check(t, storetest.TempDir(t), "mountopt=metacopy=on")
		}
	})
	t.Run("FUSE", func(t *testing.T) {
		if testenv.Alone(t) {
			check(t, storetest.TempDir(t), fuseOption(t))
		}
	})
}

// A store that the kernel has served gets a mount_program, under either driver.
func TestStoreMovesToFUSE(t *testing.T) {
	for _, first := range []string{Name, stock} {
		dir := storetest.TempDir(t)
		s := openStore(t, dir, first)
		top := s.mustPull(t, s.mustPull(t, "", "d/", "d/old", "a", "b", "c", "e"), "d/", "d/.wh..wh..opq", ".wh.a")
		s.Create(t, "old", top)
		assert.NilError(t, os.Remove(s.Start(t, "old")+"/b"))
		s.Close(t)

		s = openStore(t, dir, Name, fuseOption(t))
		assert.DeepEqual(t, layertest.Names(t, s.Commit(t, "old")), []string{".wh.b"})
		assert.NilError(t, os.Remove(s.Start(t, "old")+"/c"))
		assert.DeepEqual(t, layertest.Names(t, s.Commit(t, "old")), []string{".wh.b", ".wh.c"})
		assert.Equal(t, layertest.Snapshot(t, s.Mount(t, s.mustPull(t, top, ".wh.e", "d/new"))).String(), "b, c, d/, d/new")
	}
}

// For fuse-overlayfs the stock driver writes another format than for the kernel, and records neither.
func TestTakeoverOfMixedFormatsOnFUSE(t *testing.T) {
	for name, lowersOptions := range map[string][]string{"kernel": nil, "FUSE": {fuseOption(t)}} {
		for _, opensFirst := range []string{Name, stock} {
			if name == "kernel" && opensFirst == Name {
				continue // TestStoreMovesToFUSE
			}
			dir := storetest.TempDir(t)
			s := openStore(t, dir, opensFirst, lowersOptions...)
			s.Close(t)
			s = openStore(t, dir, stock, lowersOptions...)
			base := s.mustPull(t, "", "e/ mode=777", "l link=real", "o/", "o/old", "real/", "real/w data=kept")
			middle := s.mustPull(t, base, ".wh.e", ".wh.l", "o/", "o/.wh..wh..opq", "o/kept")
			s.Close(t)
			openStore(t, dir, stock, fuseOption(t)).Close(t)

			s = openStore(t, dir, Name, fuseOption(t))
			s.Create(t, "new", s.mustPull(t, middle, "e/y", "l/w data=new", "o/new"))
			assert.Equal(t, storetest.Shows(t, s, "new"), "e/, e/y, l/, l/w data=new, o/, o/kept, o/new, real/, real/w data=kept")
		}
	}
}

// The option stands in for a kernel whose default it is.
func TestTakeoverWithAnIndex(t *testing.T) {
	dir := testenv.LoopDir(t, "ext4")
	s := openStore(t, dir, stock, "overlay.mountopt=index=on")
	s.Create(t, "old", s.mustPull(t, "", "a data=old", "b hard=a"))
	assert.NilError(t, os.WriteFile(s.Start(t, "old")+"/a", []byte("new"), 0o644))
	s.Close(t)
	assert.Equal(t, storetest.Shows(t, openStore(t, dir, Name), "old"), "a data=new, b hard=a")
}

func TestContainerStartsAfterItsFUSEServerEnded(t *testing.T) {
	s := newStore(t, Name, fuseOption(t))
	s.Create(t, "container", s.mustPull(t, "", "f"))
	killed, err := graphdriver.GetDriver(Name, graphdriver.Options{Root: s.store.GraphRoot(), RunRoot: s.store.RunRoot()})
	assert.NilError(t, err)
	layer := s.layerOf(t, "container")
	endServer := func() string {
		root, err := killed.Get(layer, graphdriver.MountOpts{})
		assert.NilError(t, err)
		user, err := os.Open(root)
		assert.NilError(t, err)
		defer user.Close()
		assert.ErrorIs(t, syscall.Unmount(root, syscall.MNT_FORCE), syscall.EBUSY) // which ends the connection first
		return root
	}
	root := endServer()
	assert.NilError(t, s.driver(t).Put(layer))
	_, err = os.Lstat(root)
	assert.ErrorIs(t, err, os.ErrNotExist)

	endServer()
	assert.Equal(t, storetest.Shows(t, s, "container"), "f")
}

func TestTakeoverWithMetacopy(t *testing.T) {
	const option = "overlay.mountopt=nodev,metacopy=on"
	dir := storetest.TempDir(t)
	s := openStore(t, dir, stock, option)
	base := s.mustPull(t, "", "d/", "d/f data=1", "g data=2")
	s.Create(t, "old", base)
	root := s.Start(t, "old")
	assert.NilError(t, errors.Join(os.Rename(root+"/d", root+"/e"), os.Chmod(root+"/g", 0o600)))
	s.Close(t)

	s = openStore(t, dir, Name, option)
	const want = "e/, e/f data=1, g data=2 mode=600"
	assert.Equal(t, storetest.Shows(t, s, "old"), want)
	committed, _, err := s.Pull(base, bytes.NewReader(s.Commit(t, "old")))
	assert.NilError(t, err)
	assert.Equal(t, layertest.Snapshot(t, s.Mount(t, committed)).String(), want)
}

func TestTakeoverOfARunningContainer(t *testing.T) {
	for _, drivers := range [][2]string{{stock, Name}, {Name, stock}} {
		dir := storetest.TempDir(t)
		s := openStore(t, dir, drivers[0])
		s.Create(t, "live", s.mustPull(t, "", "f"))
		root := s.Start(t, "live")

		s = openStore(t, dir, drivers[1])
		assert.Equal(t, storetest.Shows(t, s, "live"), "f")
		assert.Equal(t, layertest.Snapshot(t, root).String(), "f")
		s.Stop(t, "live")
		_, err := os.Stat(root + "/f")
		assert.ErrorIs(t, err, os.ErrNotExist)
	}
}

func TestTakeoverOfTheLastRelease(t *testing.T) {
	dir := storetest.Migration(t, func(dir string) error {
		_, err := storage.GetStore(storeOptions(dir, Name))
		return err
	}, "root/unionkit")
	s := openStore(t, dir, Name)
	layers, err := s.store.Layers()
	assert.NilError(t, err)
	assert.Equal(t, len(layers), 5) // the image's two, a copy for the id map, and the containers'
	for _, l := range layers {
		if l.UncompressedDigest != "" {
			assert.NilError(t, storetest.CheckPush(s, l.ID, l.UncompressedDigest.String()))
		}
	}
	root, err := s.store.MountImage("image", nil, "")
	assert.NilError(t, err)
	assert.Equal(t, layertest.Snapshot(t, root).String(), storetest.ReleasedImage)
	assert.Equal(t, storetest.Shows(t, s, "plain"), storetest.ReleasedContainer)
	mapped := layertest.Snapshot(t, s.Start(t, "mapped"))
	assert.DeepEqual(t, []uint32{mapped["kept"].UID, mapped["note"].UID, mapped["usr/lib/x"].UID}, []uint32{100005, 100000, 100000})
	for _, container := range []string{"plain", "mapped"} {
		assert.DeepEqual(t, layertest.Names(t, s.Commit(t, container)), []string{"d/", "d/.wh.new", "note"})
	}
}

// With the README's build tag, a program that asks for the stock driver gets ours.
func TestTakeoverOfTheStockName(t *testing.T) {
	if testing.Short() {
		testenv.Skip(t, "long", "builds a program")
	}
	dir, shared := storetest.TempDir(t), storetest.TempDir(t)
	s := openStore(t, shared, stock)
	s.Create(t, "elsewhere", s.mustPull(t, "", "borrowed"))
	s.Close(t)
	s = openStore(t, dir, stock)
	s.Create(t, "old", s.mustPull(t, "", "own"))
	s.Close(t)

	cmd := exec.Command("go", "run", "-tags=exclude_graphdriver_btrfs,exclude_graphdriver_overlay", "./testdata/host", dir, shared+"/root")
	out, err := cmd.CombinedOutput()
	assert.NilError(t, err, "%s", out)
	assert.Equal(t, string(out), "overlay by unionkit\nown\nborrowed\n")
}

// The answers of the first probe are lost, as at a reboot.
func TestFullDisk(t *testing.T) {
	storetest.FullDisk(t, func(t testing.TB, dir string) storetest.Store {
		if err := os.Symlink(storetest.TempDir(t), dir+"/run"); !errors.Is(err, os.ErrExist) {
			assert.NilError(t, err)
		}
		return openStore(t, dir, Name)
	}, func(dir string) { assert.NilError(t, os.Remove(dir+"/run/unionkit-features.json")) })
}

// podman does not flush the headers of a layer that it fills under its lock.
func TestPowerCutAfterALockedPull(t *testing.T) {
	dir := testenv.LoopDir(t, "ext4")
	s := openStore(t, dir, Name)
	l, err := s.store.CreateLayer("", "", nil, "", false, nil)
	assert.NilError(t, err)
	_, err = s.store.ApplyDiff(l.ID, bytes.NewReader(layertest.Tar(t, "f data=1")))
	assert.NilError(t, err)
	assert.DeepEqual(t, openStore(t, storetest.CutPower(t, dir), Name).diff(t, l.ID), layertest.Tar(t, "f data=1"))
}

// readerFunc is an empty reader that calls a function.
type readerFunc func()

func (f readerFunc) Read([]byte) (int, error) {
	f()
	return 0, io.EOF
}

// If the pull held the store's lock, this would never end.
func TestPullLeavesTheStoreUnlocked(t *testing.T) {
	s := newStore(t, Name)
	base := s.mustPull(t, "", "f")
	layer := layertest.Tar(t, "g size=100000")
	var listed []storage.Layer
	var meanwhile error
	id, diffID, err := s.Pull(base, io.MultiReader(bytes.NewReader(layer[:50000]), readerFunc(func() {
		listed, meanwhile = s.store.Layers()
		// Another command opens the store, and sweeps it.
		_, err := graphdriver.GetDriver(Name, graphdriver.Options{Root: s.store.GraphRoot(), RunRoot: s.store.RunRoot()})
		meanwhile = errors.Join(meanwhile, err)
	}), bytes.NewReader(layer[50000:])))
	assert.NilError(t, errors.Join(err, meanwhile))
	assert.Check(t, is.Len(listed, 1))
	assert.NilError(t, storetest.CheckPush(s, id, diffID))
}

func TestLayerBelowAnotherIsKept(t *testing.T) {
	d := newStore(t, Name).driver(t)
	assert.NilError(t, errors.Join(d.Create("a", "", nil), d.Create("b", "a", nil), d.Create("c", "b", nil)))
	assert.ErrorIs(t, d.Remove("a"), whiteout.ErrInUse)
	_, err := d.Get("c", graphdriver.MountOpts{})
	assert.NilError(t, err)
	finish, err := d.DeferredRemove("a")
	assert.ErrorIs(t, errors.Join(err, finish()), whiteout.ErrInUse)

	ids, err := d.ListLayers()
	assert.NilError(t, err)
	assert.Equal(t, strings.Join(ids, ""), "cba")
	for _, id := range ids {
		assert.NilError(t, d.Remove(id))
	}
}
