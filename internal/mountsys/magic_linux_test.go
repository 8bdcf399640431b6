package mountsys

import (
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"
)

// A fuseblk mount has a block device, and its server may be dead. The path here
// would fail any statfs, so success shows that none was made.
func TestIsTypeNeverAsksAMountOnABlockDevice(t *testing.T) {
	onLoopDevice := Point{Dev: unix.Mkdev(7, 1<<19)}
	isOverlay, err := onLoopDevice.IsType(t.TempDir()+"/absent", unix.OVERLAYFS_SUPER_MAGIC)
	assert.NilError(t, err)
	assert.Assert(t, !isOverlay)
}
