package testenv

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"
)

// NeedFUSE skips the test unless it may open /dev/fuse.
func NeedFUSE(t testing.TB) {
	t.Helper()
	if err := unix.Access("/dev/fuse", unix.R_OK|unix.W_OK); err != nil {
		Skip(t, "fuse", err.Error())
	}
}

// StalledFUSE mounts on dir a FUSE filesystem that belongs to uid and whose
// server never answers. Closing the returned file makes it a dead one.
func StalledFUSE(t testing.TB, dir string, uid int) *os.File {
	t.Helper()
	NeedMount(t)
	NeedFUSE(t)
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	assert.NilError(t, err)
	server := os.NewFile(uintptr(fd), "/dev/fuse")
	t.Cleanup(func() { server.Close() })
	options := fmt.Sprintf("fd=%d,rootmode=40000,user_id=%d,group_id=0", fd, uid)
	assert.NilError(t, unix.Mount("stalled", dir, "fuse.stalled", 0, options))
	return server
}
