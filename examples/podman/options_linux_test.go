//go:build !cgo || exclude_graphdriver_btrfs

package podman

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"go.podman.io/storage"
	graphdriver "go.podman.io/storage/drivers"
	"go.podman.io/storage/types"
	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/examples/internal/storetest"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/whiteout"
)

// configured opens a store from the text of a storage.conf, whose first lines are the README's.
func configured(t *testing.T, text string) podmanStore {
	readme, err := os.ReadFile("README.md")
	assert.NilError(t, err)
	_, block, _ := strings.Cut(string(readme), "```toml\n")
	block, _, _ = strings.Cut(block, "```")
	dir := storetest.TempDir(t)
	text = fmt.Sprintf("%sgraphroot = %q\nrunroot = %q\n%s", block, dir+"/root", dir+"/run", text)
	assert.NilError(t, os.WriteFile(dir+"/storage.conf", []byte(text), 0o600))
	t.Setenv("CONTAINERS_STORAGE_CONF", dir+"/storage.conf")
	options, err := types.LoadStoreOptions(types.LoadOptions{})
	assert.NilError(t, err)
	assert.Equal(t, options.GraphDriverName, Name)
	return openStore(t, dir, Name, options.GraphDriverOptions...)
}

func TestMountOptions(t *testing.T) {
	s := configured(t, `
		[storage.options.overlay]
		mountopt = "nodev,noatime"
		use_composefs = "false"
		[storage.options.zfs]
		mountopt = "noexec"`)
	container, root := s.run(t, s.mustPull(t, "", "f"), nil)
	mount, err := procmounts.Lookup(root)
	assert.NilError(t, err)
	assert.Equal(t, mount.Options, "rw,nodev,noatime")

	root, err = s.store.MountImage(container.ImageID, nil, "")
	assert.NilError(t, err)
	assert.ErrorIs(t, os.Remove(root+"/f"), syscall.EROFS)
}

func TestMountOptionsOnFUSE(t *testing.T) {
	_, program, _ := strings.Cut(fuseOption(t), "=")
	for _, mountopt := range []string{"nodev,metacopy=on", "nodev,fsync=0", "nodev,noacl"} {
		s := configured(t, fmt.Sprintf("[storage.options.overlay]\nmount_program = %q\nmountopt = %q", program, mountopt))
		mount, err := procmounts.Lookup(s.Mount(t, s.mustPull(t, "", "f")))
		assert.NilError(t, err)
		assert.Check(t, is.Contains(mount.FSType, "fuse"))
		assert.Check(t, is.Contains(mount.Options, "nodev"))
	}
}

func TestOtherOptionsAreRefusedByName(t *testing.T) {
	dir := storetest.TempDir(t) // which has no project quotas
	for option, name := range map[string]string{
		"overlay.force_mask=700": "force_mask", "overlay.use_composefs=true": "use_composefs",
		"additionallayerstore=/": "additionallayerstore", "overlay.size=1G": "size", "inodes=5": "inodes",
		"sync=sometimes": "sync", "mountopt": "mountopt", "overlay.unheard_of=1": "unheard_of", "ovrelay.size=1G": "ovrelay",
		"mountopt=nodev,unheard_of": "unheard_of", "mountopt=upperdir=/": "upperdir",
		"mount_program=/absent": "mount_program", "imagestore=/absent": "imagestore",
	} {
		_, err := storage.GetStore(storeOptions(dir, Name, option))
		assert.Check(t, is.ErrorContains(err, name))
	}
	split := storeOptions(dir, Name)
	split.ImageStore = dir + "/images"
	_, err := storage.GetStore(split)
	assert.ErrorContains(t, err, "imagestore")

	_, err = openStore(t, dir, Name).store.CreateContainer("", nil, "", "", "", &storage.ContainerOptions{StorageOpt: map[string]string{"size": "1G"}})
	assert.ErrorContains(t, err, "project quotas")
}

func TestQuota(t *testing.T) {
	dir := storetest.QuotaDir(t)
	s := openStore(t, dir, Name, "overlay.size=4M")
	base := s.mustPull(t, "", "f")
	s.Create(t, "small", base)
	s.create(t, "large", base, &storage.ContainerOptions{StorageOpt: map[string]string{"size": "16M"}})
	assert.ErrorIs(t, os.WriteFile(s.Start(t, "small")+"/data", make([]byte, 8<<20), 0o644), syscall.ENOSPC)
	assert.NilError(t, os.WriteFile(s.Start(t, "large")+"/data", make([]byte, 8<<20), 0o644))
	s.Stop(t, "small")
	s.Delete(t, "small")
}

func TestIgnoreChownErrors(t *testing.T) {
	testenv.NeedKernel(t, testenv.UserXattr)
	if !testenv.InUserNS(t) {
		return
	}
	layer := layertest.Tar(t, "f data=1 uid=5")
	_, _, err := openStore(t, testenv.TempDir(t), Name).Pull("", bytes.NewReader(layer))
	assert.ErrorIs(t, err, whiteout.ErrLoss)

	s := openStore(t, testenv.TempDir(t), Name, "overlay.ignore_chown_errors=true", "overlay.mountopt=nodev,metacopy=on")
	id, diffID, err := s.Pull("", bytes.NewReader(layer))
	assert.NilError(t, err)
	assert.NilError(t, storetest.CheckPush(s, id, diffID))
	assert.Equal(t, layertest.Snapshot(t, s.Mount(t, id)).String(), "f data=1")
}

func TestAdditionalImageStores(t *testing.T) {
	shared := storetest.TempDir(t)
	other := openStore(t, shared, stock)
	base := storetest.Pull(t, other, "", "a data=1", "gone")
	top := storetest.Pull(t, other, base.ID, ".wh.gone")
	_, err := other.store.CreateImage("", []string{"shared"}, top.ID, "", nil)
	assert.NilError(t, err)
	other.Close(t)
	assert.NilError(t, syscall.Mount("", shared, "", syscall.MS_REMOUNT|syscall.MS_BIND|syscall.MS_RDONLY, ""))

	s := configured(t, fmt.Sprintf("[storage.options]\nadditionalimagestores = [%q, %q]", t.TempDir(), shared+"/root"))
	_, err = s.store.CreateContainer("", []string{"container"}, "shared", "", "", nil)
	assert.NilError(t, err)
	assert.Equal(t, storetest.Shows(t, s, "container"), "a data=1")
	assert.NilError(t, storetest.CheckPush(s, base.ID, base.DiffID))
	assert.Equal(t, layertest.Snapshot(t, s.Mount(t, s.mustPull(t, top.ID, "b"))).String(), "a data=1, b")
	root, err := s.driver(t).Get(top.ID, graphdriver.MountOpts{})
	assert.NilError(t, err)
	assert.Equal(t, layertest.Snapshot(t, root).String(), "a data=1")
	assert.NilError(t, s.driver(t).Put(top.ID))
	assert.ErrorContains(t, s.driver(t).Remove(top.ID), "read-only store")
}

func TestSkipMountHome(t *testing.T) {
	for _, skip := range []bool{false, true} {
		s := newStore(t, Name, fmt.Sprint("overlay.skip_mount_home=", skip))
		home := s.store.GraphRoot() + "/overlay"
		before, err := procmounts.Mounted(home)
		s.Close(t)
		after, afterErr := procmounts.Mounted(home)
		assert.NilError(t, errors.Join(err, afterErr))
		assert.Assert(t, before == !skip && !after)
	}
}

// By default a pull flushes its own layer, which TestPowerCut shows, and not its neighbours' data.
func TestSyncOption(t *testing.T) {
	for option, want := range map[string]graphdriver.SyncMode{
		"vfs.sync=filesystem": graphdriver.SyncModeNone, "sync=none": graphdriver.SyncModeNone, "overlay.sync=filesystem": graphdriver.SyncModeFilesystem,
	} {
		assert.Equal(t, newStore(t, Name, option).driver(t).SyncMode(), want, option)
	}
}
