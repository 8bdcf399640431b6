package unionmount

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/procmounts"
)

// releases are all the ways to remove a mount with what is within it.
var releases = map[string]struct {
	opts    ManagerOptions
	release func(h *harness) error
}{
	"recursive":     {release: unmountWith(UnmountOptions{Recursive: true})},
	"lazy":          {release: unmountWith(UnmountOptions{Lazy: true})},
	"both":          {release: unmountWith(UnmountOptions{Recursive: true, Lazy: true})},
	"cleanup":       {release: func(h *harness) error { return h.Cleanup(h.t.Context(), h.target) }},
	"recursive Put": {ManagerOptions{Unmount: UnmountOptions{Recursive: true}}, (*harness).put},
	"lazy Put":      {ManagerOptions{Unmount: UnmountOptions{Lazy: true}}, (*harness).put},
	"deferred Put":  {ManagerOptions{MaxDeferred: 1}, (*harness).put},
}

func unmountWith(opts UnmountOptions) func(*harness) error {
	return func(h *harness) error { return Unmount(h.t.Context(), h.target, opts) }
}

// onEveryRelease gives the test a mounted overlay, on a host whose mounts are shared.
func onEveryRelease(t *testing.T, test func(h *harness, release func())) {
	withAndWithoutStatmount(t, func(t *testing.T) {
		for name, r := range releases {
			t.Run(name, func(t *testing.T) {
				h := newHarness(t, r.opts)
				stack := newExclusiveOverlay(t, scratch(t))
				tmpfs(t, "host", h.dir)
				assert.NilError(t, unix.Mount("", h.dir, "", unix.MS_SHARED, ""))
				mkdir(t, h.target)
				assert.NilError(t, h.get(stack))
				test(h, func() { assert.NilError(t, errors.Join(r.release(h), h.Wait(t.Context(), h.target))) })
			})
		}
	})
}

func rbind(t *testing.T, source, target string) {
	t.Helper()
	assert.NilError(t, unix.Mount(source, mkdir(t, target), "", unix.MS_BIND|unix.MS_REC, ""))
}

func TestHostKeepsItsSubmounts(t *testing.T) {
	onEveryRelease(t, func(h *harness, release func()) {
		t, dev := h.t, h.dir+"/dev"
		tmpfs(t, "dev", dev)
		tmpfs(t, "pts", dev+"/pts")
		tmpfs(t, "deeper", dev+"/pts/deeper")
		tmpfs(t, "volume", h.dir+"/volumes/a")
		rbind(t, dev, h.target+"/dev")
		rbind(t, h.dir+"/volumes", h.target+"/volumes")
		rbind(t, dev, h.target+"/hidden/dev")
		tmpfs(t, "cover", h.target+"/hidden")
		release()
		assertMounts(t, h.target)
		assertMounts(t, dev, "deeper", "pts", "dev")
		assertMounts(t, h.dir+"/volumes", "volume")
	})
}

func TestCopiesOfATreeGoWithIt(t *testing.T) {
	onEveryRelease(t, func(h *harness, release func()) {
		t, peer := h.t, scratch(h.t)
		tmpfs(t, "dev", h.target+"/dev")
		tmpfs(t, "pts", h.target+"/dev/pts")
		rbind(t, h.dir, peer)
		release()
		assertMounts(t, peer, "host")
	})
}

func TestTargetThatIsABindOfTheHost(t *testing.T) {
	dir := scratch(t)
	host, target := dir+"/host", dir+"/target"
	tmpfs(t, "host", host)
	assert.NilError(t, unix.Mount("", host, "", unix.MS_SHARED, ""))
	tmpfs(t, "pts", host+"/pts")
	for _, opts := range []UnmountOptions{{Recursive: true}, {Lazy: true}} {
		rbind(t, host, target)
		assert.NilError(t, Unmount(t.Context(), target, opts))
		mounted, err := procmounts.Mounted(host + "/pts")
		assert.Assert(t, mounted, err)
	}
}
