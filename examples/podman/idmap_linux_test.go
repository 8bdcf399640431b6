//go:build !cgo || exclude_graphdriver_btrfs

package podman

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/examples/internal/storetest"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
)

// eachWayToMap runs a test with a store's directory and options for each way of
// giving a container its ids.
func eachWayToMap(t *testing.T, test func(t *testing.T, dir string, copies bool, options ...string)) {
	t.Run("mount", func(t *testing.T) {
		testenv.NeedKernel(t, testenv.IDMappedLowers)
		test(t, testenv.LoopDir(t, "ext4"), false)
	})
	t.Run("copy", func(t *testing.T) {
		t.Setenv("_CONTAINERS_OVERLAY_DISABLE_IDMAP", "yes")
		test(t, storetest.TempDir(t), true)
	})
	t.Run("FUSE", func(t *testing.T) { test(t, storetest.TempDir(t), false, fuseOption(t)) })
}

const mappedImage = "home/ uid=100005 gid=100006, home/file data=1 mode=4755 uid=100005 gid=100000, link hard=home/file"

func (s podmanStore) pullForMapping(t *testing.T) (top string) {
	base := s.mustPull(t, "", "home/ uid=5 gid=6", "home/file data=1 mode=4755 uid=5", "link hard=home/file mode=4755 uid=5", "gone")
	return s.mustPull(t, base, ".wh.gone")
}

func writeAs(t *testing.T, file string, uid int) {
	assert.NilError(t, errors.Join(os.WriteFile(file, nil, 0o644), os.Chown(file, uid, 100000)))
}

func TestContainerWithIDMap(t *testing.T) {
	eachWayToMap(t, func(t *testing.T, dir string, copies bool, options ...string) {
		s := openStore(t, dir, Name, options...)
		top := s.pullForMapping(t)
		container, root := s.run(t, top, withIDMap())
		tree := layertest.Snapshot(t, root)
		assert.Equal(t, tree.String(), mappedImage)
		assert.Equal(t, tree["."].UID, uint32(100000))
		files, err := filepath.Glob(dir + "/root/overlay/*/diff*/home/file")
		assert.NilError(t, err)
		assert.Equal(t, len(files) > 1, copies, files)

		writeAs(t, root+"/new", 100007)
		headers := layertest.Headers(t, s.diff(t, container.LayerID))
		assert.Assert(t, is.Len(headers, 1))
		assert.Equal(t, headers[0].Uid, 7)
		assert.Check(t, is.Len(s.check(t).Layers, 0))
	})
}

func TestTakeoverOfAContainerWithIDMap(t *testing.T) {
	for _, drivers := range [][2]string{{stock, Name}, {Name, stock}} {
		t.Run("from "+drivers[0], func(t *testing.T) {
			eachWayToMap(t, func(t *testing.T, dir string, _ bool, options ...string) {
				s := openStore(t, dir, drivers[0], options...)
				top := s.pullForMapping(t)
				s.create(t, "used", top, withIDMap())
				s.create(t, "unused", top, withIDMap())
				writeAs(t, s.Start(t, "used")+"/new", 100007)
				s.Close(t)

				s = openStore(t, dir, drivers[1], options...)
				assert.Equal(t, storetest.Shows(t, s, "used"), mappedImage+", new uid=100007 gid=100000")
				root := s.Start(t, "unused")
				if drivers[1] == Name || options == nil { // on FUSE the stock driver maps the root twice
					assert.Equal(t, layertest.Snapshot(t, root)["."].UID, uint32(100000))
				}
				writeAs(t, root+"/new", 100007)
				s.Close(t)

				s = openStore(t, dir, Name, options...)
				for _, container := range []string{"used", "unused"} {
					headers := layertest.Headers(t, s.Commit(t, container))
					assert.Assert(t, is.Len(headers, 1))
					assert.Equal(t, headers[0].Uid, 7)
				}
			})
		})
	}
}

func TestOwnersOutsideTheIDMap(t *testing.T) {
	eachWayToMap(t, func(t *testing.T, dir string, _ bool, options ...string) {
		s := openStore(t, dir, Name, options...)
		container, root := s.run(t, s.mustPull(t, "", "f uid=70000 gid=5", "link hard=f uid=70000 gid=5"), withIDMap())
		assert.Equal(t, layertest.Snapshot(t, root).String(), "f uid=65534 gid=100005, link hard=f")
		if options == nil {
			writeAs(t, root+"/new", 0)
			commit, err := s.Push(container.LayerID)
			assert.NilError(t, err)
			defer commit.Close()
			_, err = io.ReadAll(commit)
			assert.ErrorContains(t, err, "not in the id map")
		}
	})
}

// A tar that an ordinary user has made gives its root to that user.
func TestImageRootOfAnotherOwner(t *testing.T) {
	testenv.NeedKernel(t, testenv.IDMappedLowers)
	for _, driver := range []string{stock, Name} {
		s := openStore(t, testenv.LoopDir(t, "ext4"), driver)
		top := s.mustPull(t, "", "./ uid=100000 gid=100000", "f uid=5")
		_, root := s.run(t, top, nil)
		assert.Equal(t, layertest.Snapshot(t, root)["."].UID, uint32(0), driver)
		_, root = s.run(t, top, withIDMap())
		tree := layertest.Snapshot(t, root)
		assert.DeepEqual(t, []uint32{tree["."].UID, tree["f"].UID}, []uint32{100000, 100005})
	}
}

// The commit of a container with an id map reads the copy in place of the image's top layer.
func TestMappedCopyIsPushed(t *testing.T) {
	t.Setenv("_CONTAINERS_OVERLAY_DISABLE_IDMAP", "yes")
	layer := layertest.Tar(t, ".wh..wh.plnk/", ".wh..wh.plnk/1 data=1", "a hard=.wh..wh.plnk/1")
	s := newStore(t, Name)
	top, diffID, err := s.Pull("", bytes.NewReader(layer))
	assert.NilError(t, err)
	container, _ := s.run(t, top, withIDMap())
	own, err := s.store.Layer(container.LayerID)
	assert.NilError(t, err)
	assert.Assert(t, own.Parent != top)
	assert.NilError(t, storetest.CheckPush(s, own.Parent, diffID))
}
