package mountsys

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestOldKernelsMethodAgreesWithStatx(t *testing.T) {
	testenv.NeedMount(t)
	t.Chdir(testenv.TempDir(t))
	for _, dir := range []string{"plain", "tmpfs", "bind"} {
		assert.NilError(t, os.Mkdir(dir, 0o755))
	}
	assert.NilError(t, os.WriteFile("file", nil, 0o644))
	assert.NilError(t, os.Symlink("tmpfs", "link"))
	assert.NilError(t, unix.Mount("", "tmpfs", "tmpfs", 0, ""))
	assert.NilError(t, unix.Mount("plain", "bind", "", unix.MS_BIND, ""))
	assert.NilError(t, unix.Mount("file", "file", "", unix.MS_BIND, ""))
	assert.NilError(t, os.Mkdir("tmpfs/sub", 0o755))

	for _, c := range []struct {
		path           string
		follow, isRoot bool
	}{
		{"/", true, true},
		{"plain", true, false},
		{"tmpfs", false, true},
		{"tmpfs/sub", true, false},
		{"tmpfs/sub/..", true, true},
		{"bind", true, true},
		{"file", false, true},
		{"link", true, true},
		{"link", false, false},
	} {
		byStatx, err := stat(c.path, c.follow, unix.STATX_MNT_ID)
		assert.NilError(t, err)
		assert.Equal(t, byStatx.IsRoot, c.isRoot, "%+v", c)
		old, err := withoutStatx(c.path, c.follow)
		assert.NilError(t, err)
		assert.Equal(t, old, Point{IsRoot: c.isRoot, ID: byStatx.ID, TableID: byStatx.ID}, "%+v", c)
	}
	_, err := withoutStatx("missing", true)
	assert.Assert(t, IsMissing(err))
}

// A fuseblk mount has a block device, and its server may be dead. The path here
// would fail any statfs, so success shows that none was made.
func TestIsTypeNeverAsksAMountOnABlockDevice(t *testing.T) {
	onLoopDevice := Point{Dev: unix.Mkdev(7, 1<<19)}
	isOverlay, err := onLoopDevice.IsType(t.TempDir()+"/absent", unix.OVERLAYFS_SUPER_MAGIC)
	assert.NilError(t, err)
	assert.Assert(t, !isOverlay)
}
