package testenv

import (
	"os"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"
)

func TestMain(m *testing.M) { Main(m) }

func TestMountNamespaceIsPrivate(t *testing.T) {
	NeedRoot(t)
	ours, err := os.Readlink("/proc/self/ns/mnt")
	assert.NilError(t, err)
	parents, err := os.Readlink("/proc/" + strconv.Itoa(os.Getppid()) + "/ns/mnt")
	assert.NilError(t, err)
	assert.Assert(t, ours != parents)
}

func TestUserNSMountsButHasOneID(t *testing.T) {
	if !InUserNS(t) {
		return
	}
	dir := TempDir(t)
	Tmpfs(t, dir, "")
	assert.ErrorIs(t, os.Chown(dir, 1, 1), unix.EINVAL)
}

func TestUnprivilegedIsBoundByModes(t *testing.T) {
	if !Unprivileged(t) {
		return
	}
	dir := TempDir(t)
	assert.NilError(t, os.Mkdir(dir+"/shut", 0))
	assert.ErrorIs(t, os.Mkdir(dir+"/shut/sub", 0o755), unix.EACCES)
}
