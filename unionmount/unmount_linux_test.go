package unionmount

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/procmounts"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var noRetry = UnmountOptions{Timeout: -1}

// scratch returns an empty directory that is no mount point.
func scratch(t *testing.T) string {
	testenv.NeedMount(t)
	return mkdir(t, testenv.TempDir(t)+"/d")
}

func mkdir(t *testing.T, dir string) string {
	t.Helper()
	assert.NilError(t, os.MkdirAll(dir, 0o755))
	return dir
}

func tmpfs(t *testing.T, source, dir string) {
	t.Helper()
	assert.NilError(t, Call{Source: source, Target: mkdir(t, dir), FSType: "tmpfs"}.Do())
}

// keepBusy holds dir open until the test ends or the file is closed.
func keepBusy(t *testing.T, dir string) *os.File {
	t.Helper()
	f, err := os.Open(dir)
	assert.NilError(t, err)
	t.Cleanup(func() { f.Close() })
	return f
}

// assertMounts checks the sources of the mounts under dir, topmost first.
func assertMounts(t *testing.T, dir string, want ...string) {
	t.Helper()
	mounts, err := procmounts.Under(dir)
	assert.NilError(t, err)
	var got []string
	for _, m := range mounts {
		got = append(got, m.Source)
	}
	assert.DeepEqual(t, got, want)
}

func TestCallRefusesDataThatWouldBeCut(t *testing.T) {
	dir := scratch(t)
	call := Call{Source: "s", Target: dir, FSType: "tmpfs", Data: strings.Repeat(",", os.Getpagesize()-len("mode=711")) + "mode=711"}
	assert.ErrorIs(t, call.Do(), ErrDataTooLong)
	assertMounts(t, dir)

	call.Data = call.Data[1:]
	assert.NilError(t, call.Do())
	info, err := os.Stat(dir)
	assert.NilError(t, err)
	assert.Equal(t, info.Mode().Perm(), os.FileMode(0o711))
}

func TestCallError(t *testing.T) {
	dir := scratch(t)
	var failure *Error
	assert.Assert(t, errors.As(Call{Target: dir, Flags: unix.MS_REMOUNT}.Do(), &failure))
	assert.Equal(t, *failure, Error{Op: "remount", Path: dir, Err: unix.EINVAL})
}

func TestUnmountOfNothingSucceeds(t *testing.T) {
	if !testenv.Unprivileged(t) { // to whom umount2 says EPERM
		return
	}
	dir := testenv.TempDir(t)
	assert.NilError(t, os.WriteFile(dir+"/file", nil, 0o644))
	for _, target := range []string{dir, dir + "/missing", dir + "/file", dir + "/file/below"} {
		assert.NilError(t, Unmount(t.Context(), target, UnmountOptions{}))
		assert.NilError(t, Unmount(t.Context(), target, UnmountOptions{Lazy: true, Recursive: true}))
	}
	assert.ErrorIs(t, Unmount(t.Context(), "/proc", UnmountOptions{}), unix.EPERM)
}

func TestUnmountClearsAStack(t *testing.T) {
	dir := scratch(t)
	tmpfs(t, "bottom", dir)
	tmpfs(t, "middle", dir)
	assert.NilError(t, unix.Mount(dir, dir, "", unix.MS_BIND, ""))
	t.Chdir(dir + "/..")
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	assert.NilError(t, Unmount(ended, "d/", UnmountOptions{}))
	assertMounts(t, dir)
}

func TestUnmountDoesNotFollowAFinalSymlink(t *testing.T) {
	dir := scratch(t)
	tmpfs(t, "outer", dir+"/m")
	tmpfs(t, "inner", dir+"/m/in")
	assert.NilError(t, os.Symlink("m", dir+"/link"))
	for _, target := range []string{"/link", "/link/", "/link/./"} {
		assert.ErrorIs(t, Unmount(t.Context(), dir+target, UnmountOptions{Lazy: true}), os.ErrInvalid)
		assertMounts(t, dir, "inner", "outer")
	}
	assert.NilError(t, errors.Join(os.Symlink(".", dir+"/parent"), os.Symlink("missing", dir+"/dangling")))
	assert.ErrorIs(t, Unmount(t.Context(), dir+"/parent", UnmountOptions{Recursive: true}), os.ErrInvalid)
	assert.NilError(t, Unmount(t.Context(), dir+"/parent", UnmountOptions{}))
	assert.NilError(t, Unmount(t.Context(), dir+"/dangling", UnmountOptions{Recursive: true}))
	assert.NilError(t, Unmount(t.Context(), dir+"/link/in", UnmountOptions{}))
	assertMounts(t, dir, "outer")
}

func TestUnmountOfABusyMount(t *testing.T) {
	dir := scratch(t)
	tmpfs(t, "busy", dir)
	user := keepBusy(t, dir)

	err := Unmount(t.Context(), dir, UnmountOptions{Timeout: time.Millisecond})
	assert.ErrorIs(t, err, unix.EBUSY)
	var failure *Error
	assert.Assert(t, errors.As(err, &failure))
	assert.Equal(t, failure.Op+" "+failure.Path, "unmount "+dir)

	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	err = Unmount(ctx, dir, UnmountOptions{Timeout: time.Hour})
	assert.ErrorIs(t, err, unix.EBUSY)
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	assertMounts(t, dir, "busy")

	time.AfterFunc(10*time.Millisecond, func() { user.Close() })
	assert.NilError(t, Unmount(t.Context(), dir, UnmountOptions{Timeout: time.Minute}))
	assertMounts(t, dir)
}

func TestLazyUnmountDetachesTheWorkingDirectory(t *testing.T) {
	dir := scratch(t)
	tmpfs(t, "outer", dir)
	tmpfs(t, "inner", dir+"/in")
	t.Chdir(dir)
	assert.NilError(t, Unmount(t.Context(), ".", UnmountOptions{Lazy: true}))
	assertMounts(t, dir)
}

func TestRecursiveUnmount(t *testing.T) {
	dir := scratch(t)
	for _, path := range []string{"/hidden/deep", "/hidden", "", "/a", "/a", "/a/b"} {
		tmpfs(t, "s", dir+path)
	}
	tmpfs(t, "neighbour", dir+"2")
	assert.ErrorIs(t, Unmount(t.Context(), dir, noRetry), unix.EBUSY)
	assert.NilError(t, Unmount(t.Context(), dir, UnmountOptions{Recursive: true}))
	assertMounts(t, dir)
	assertMounts(t, dir+"2", "neighbour")
}

func TestUnmountOfFUSEWithoutAServer(t *testing.T) {
	dir := scratch(t)
	testenv.StalledFUSE(t, dir, 0)
	assert.NilError(t, Unmount(t.Context(), dir, UnmountOptions{Recursive: true}))
	assert.NilError(t, testenv.StalledFUSE(t, dir, 0).Close())
	assert.NilError(t, Unmount(t.Context(), dir, UnmountOptions{}))
	assertMounts(t, dir)
}

// TestUnmountRefusals runs in a chroot that only it can see, on a mount of its
// own, so that a missing guard would harm nothing.
func TestUnmountRefusals(t *testing.T) {
	const dirEnv = "UNIONKIT_TEST_LOCKED"
	if dir := os.Getenv(dirEnv); dir != "" {
		assert.ErrorIs(t, Unmount(t.Context(), dir, UnmountOptions{}), unix.EINVAL, "a locked mount")
		assertMounts(t, dir, "locked")

		tmpfs(t, "root", dir)
		tmpfs(t, "inner", dir+"/in")
		assert.NilError(t, unix.Chroot(dir))
		for _, opts := range []UnmountOptions{{}, {Lazy: true}, {Recursive: true}} {
			assert.ErrorIs(t, Unmount(t.Context(), "/", opts), errProcessRoot)
		}
		assert.NilError(t, os.Mkdir("/still-writable", 0o755))
		assert.NilError(t, unix.Unmount("/in", 0))
		return
	}
	dir := scratch(t)
	tmpfs(t, "locked", dir)
	cmd := exec.Command("/proc/self/exe", "-test.run=^TestUnmountRefusals$")
	cmd.Env = append(os.Environ(), dirEnv+"="+dir)
	root := []syscall.SysProcIDMap{{Size: 1}}
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNS, UidMappings: root, GidMappings: root}
	out, err := cmd.CombinedOutput()
	if err != nil && cmd.ProcessState == nil {
		testenv.Skip(t, "userns", err.Error())
	}
	assert.NilError(t, err, "%s", out)
}

func TestIsolateDir(t *testing.T) {
	for propagation, want := range map[Propagation][2]bool{Private: {false, false}, Slave: {false, true}, Shared: {true, true}} {
		parent := scratch(t)
		tmpfs(t, "parent", parent)
		assert.NilError(t, unix.Mount("", parent, "", unix.MS_SHARED, ""))
		dir := mkdir(t, parent+"/targets")
		assert.NilError(t, IsolateDir(dir, propagation))
		tmpfs(t, "survivor", dir+"/a")
		assert.NilError(t, IsolateDir(dir, propagation))

		// One survivor: it is neither hidden nor copied to the parent.
		assertMounts(t, dir, "survivor", "parent")
		info, err := procmounts.Lookup(dir)
		assert.NilError(t, err)
		assert.Equal(t, [2]bool{strings.Contains(info.Optional, "shared"), strings.Contains(info.Optional, "master")}, want)
	}
}

func TestIsolateDirRefusals(t *testing.T) {
	dir := scratch(t)
	assert.ErrorIs(t, IsolateDir(dir+"/missing", Private), os.ErrNotExist)
	assert.ErrorIs(t, IsolateDir(dir, Private+1), os.ErrInvalid)
	tmpfs(t, "survivor", dir+"/a")
	assert.ErrorIs(t, IsolateDir(dir, Private), unix.EBUSY)
	assertMounts(t, dir, "survivor")
}

func TestWavesKeepOnlyRelatedPathsInOrder(t *testing.T) {
	paths := []string{"/d/a/x", "/d/a", "/d/ab", "/d/a", "/d/a/hidden", "/d/b", "/d"}
	assert.DeepEqual(t, waves(paths), [][]int{{0, 2, 5}, {1}, {3}, {4}, {6}})
}
