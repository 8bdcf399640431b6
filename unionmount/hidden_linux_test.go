package unionmount

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"
)

func bindOnItself(t *testing.T, dir string, flags uintptr) (undo func() error) {
	t.Helper()
	assert.NilError(t, unix.Mount(dir, dir, "", unix.MS_BIND|flags, ""))
	return func() error { return unix.Unmount(dir, unix.MNT_DETACH) }
}

func TestHiddenMountStaysHeld(t *testing.T) {
	for name, hide := range map[string]func(h *harness) (undo func() error){
		"bind on itself": func(h *harness) func() error { return bindOnItself(h.t, h.target, 0) },
		"bind of parent": func(h *harness) func() error { return bindOnItself(h.t, h.dir, 0) },
		"rbind":          func(h *harness) func() error { return bindOnItself(h.t, h.dir, unix.MS_REC) },
		"renamed parent": func(h *harness) func() error {
			assert.NilError(h.t, os.Rename(h.dir, h.dir+".moved"))
			return func() error { return os.Rename(h.dir+".moved", h.dir) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t, ManagerOptions{Unmount: noRetry})
			assert.NilError(t, h.get(stackA))
			undo := hide(h)
			assert.ErrorIs(t, h.get(stackA), unix.EBUSY)
			assert.ErrorIs(t, h.put(), unix.EBUSY)
			assert.NilError(t, undo())
			assert.NilError(t, h.put())
			h.assertEvents("mounted failed failed unmounted")
			h.assertIdle()
		})
	}
}

// Before Linux 6.8 the next mount gets the id and the device of the last.
func TestRemovedMountIsNotTakenForItsSuccessor(t *testing.T) {
	h := newHarness(t, ManagerOptions{})
	assert.NilError(t, h.get(stackA))
	assert.NilError(t, unix.Unmount(h.target, 0))
	tmpfs(t, "successor", h.dir+"/elsewhere")
	assert.NilError(t, h.put())
	assertMounts(t, h.dir, "successor")
}

func TestCleanupOfAHiddenMount(t *testing.T) {
	h := newHarness(t, ManagerOptions{Unmount: noRetry})
	assert.NilError(t, h.get(stackA))
	undo := bindOnItself(t, filepath.Dir(h.dir), 0)
	assert.ErrorIs(t, h.Cleanup(t.Context(), h.dir), unix.EBUSY)
	assert.NilError(t, undo())

	bindOnItself(t, h.dir, unix.MS_REC)
	assert.NilError(t, h.Cleanup(t.Context(), h.dir), "what hides it is within reach")
	h.assertEvents("mounted failed unmounted")
	h.assertIdle()
}

func TestNoUnmountThroughASymlinkInACoveringMount(t *testing.T) {
	h := newHarness(t, ManagerOptions{Unmount: noRetry})
	outside := h.dir + "/outside"
	tmpfs(t, "outside", outside+"/shm")
	tmpfs(t, "hidden", h.target+"/dev/shm")
	tmpfs(t, "cover", h.target)
	assert.NilError(t, os.Symlink(outside, h.target+"/dev"))
	keepBusy(t, h.target)

	assert.ErrorIs(t, h.Cleanup(t.Context(), h.target), unix.EBUSY)
	assertMounts(t, outside, "outside")
	assert.ErrorIs(t, Unmount(t.Context(), h.target, UnmountOptions{Timeout: -1, Recursive: true}), unix.EBUSY)
	assertMounts(t, outside, "outside")
	assertMounts(t, h.target, "cover", "hidden")
}
