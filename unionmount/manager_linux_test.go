package unionmount

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"
	"gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/procmounts"
)

func TestGetAndPutCountAcrossSpellings(t *testing.T) {
	h := newHarness(t, ManagerOptions{})
	t.Chdir(h.dir)
	assert.NilError(t, os.Symlink("target", "link"))
	spellings := []string{h.target, h.target + "/", "target", "./link", h.dir + "//link/../target/."}
	for _, spelling := range spellings {
		assert.NilError(t, h.Get(t.Context(), spelling, stackA))
	}
	assert.ErrorIs(t, h.Get(t.Context(), "link", stackB), ErrMismatch)
	for _, spelling := range spellings {
		assertMounts(t, h.dir, "a")
		assert.NilError(t, h.Put(t.Context(), spelling))
	}
	assert.ErrorIs(t, h.put(), procmounts.ErrNotMounted)
	assert.ErrorIs(t, h.Put(t.Context(), "missing/too"), procmounts.ErrNotMounted)
	h.assertEvents("mounted unmounted")
	h.assertIdle()
}

func TestEndedContextStopsGetButNotPut(t *testing.T) {
	h := newHarness(t, ManagerOptions{})
	assert.ErrorIs(t, h.Get(endedContext(), h.target, stackA), context.Canceled)
	assert.NilError(t, h.get(stackA))
	assert.NilError(t, h.Put(endedContext(), h.target))
	h.assertIdle()
}

func TestStalledMountDelaysOnlyItsOwnTarget(t *testing.T) {
	h := newHarness(t, ManagerOptions{})
	g, first := h.stallGet(t.Context())

	other := mkdir(t, h.dir+"/other")
	assert.NilError(t, h.Get(t.Context(), other, stackB))
	assert.NilError(t, h.Put(t.Context(), other))

	ctx, cancel := context.WithCancel(t.Context())
	leaver := h.start(2, func() error { return h.Get(ctx, h.target, stackA) })
	stayer := h.start(3, func() error { return h.get(stackA) })
	cancel()
	assert.ErrorIs(t, <-leaver, context.Canceled)

	g.open <- nil
	assert.NilError(t, errors.Join(<-first, <-stayer, h.put()))
	assertMounts(t, h.dir, "a")
	assert.NilError(t, h.put())
	h.assertEvents("mounted unmounted")
	h.assertIdle()
}

func TestWaiterMountsAfterTheFirstGetFails(t *testing.T) {
	for _, cause := range []error{unix.EIO, context.Canceled} {
		h := newHarness(t, ManagerOptions{})
		ctx, cancel := context.WithCancel(t.Context())
		g, first := h.stallGet(ctx)
		second := h.start(2, func() error { return h.get(stackB) })
		if errors.Is(cause, unix.EIO) {
			g.open <- cause
		}
		cancel()
		assert.ErrorIs(t, <-first, cause)
		assert.NilError(t, <-second)
		assertMounts(t, h.dir, "b")
		assert.NilError(t, h.put())
		h.assertEvents("failed mounted unmounted")
		h.assertIdle()
	}
}

func TestGetDuringAnUnmountMountsAnew(t *testing.T) {
	h := newHarness(t, ManagerOptions{Unmount: UnmountOptions{Timeout: time.Minute}})
	assert.NilError(t, h.get(stackA))
	user := keepBusy(t, h.target)
	put := h.start(1, h.put)
	h.await(func() bool { return len(h.entries[h.target].locked) == 1 })
	get := h.start(2, func() error { return h.get(stackB) })
	assert.NilError(t, user.Close())
	assert.NilError(t, errors.Join(<-put, <-get))
	assertMounts(t, h.dir, "b")
	h.assertEvents("mounted unmounted mounted")
}

func TestFailedPutKeepsItsReference(t *testing.T) {
	h := newHarness(t, ManagerOptions{Unmount: noRetry})
	assert.NilError(t, h.get(stackA))
	user := keepBusy(t, h.target)
	assert.ErrorIs(t, h.put(), unix.EBUSY)
	assert.NilError(t, user.Close())

	assert.ErrorIs(t, h.get(stackB), ErrMismatch)
	assert.NilError(t, errors.Join(h.get(stackA), h.put()))
	assertMounts(t, h.dir, "a")
	assert.NilError(t, h.put())
	h.assertEvents("mounted failed unmounted")
	h.assertIdle()
}

// idleStack claims to mount.
type idleStack struct{ tmpfsStack }

func (idleStack) Mount(context.Context, string) error { return nil }

func TestMisbehavingStacks(t *testing.T) {
	h := newHarness(t, ManagerOptions{})
	boom := tmpfsStack{before: func(context.Context) error { panic("boom") }}
	assert.Assert(t, cmp.Panics(func() { _ = h.get(boom) }))
	assert.ErrorIs(t, h.get(idleStack{}), procmounts.ErrNotMounted)
	h.assertIdle()
	assert.NilError(t, h.get(stackA))
	h.assertEvents("failed mounted")
}

func TestMountRemovedFromOutside(t *testing.T) {
	h := newHarness(t, ManagerOptions{})
	assert.NilError(t, h.get(stackA))
	assert.NilError(t, unix.Unmount(h.target, 0))
	assert.NilError(t, errors.Join(h.get(stackA), h.put()))
	assertMounts(t, h.dir, "a")

	assert.NilError(t, unix.Unmount(h.target, 0))
	assert.NilError(t, os.Remove(h.target))
	assert.NilError(t, h.put())
	h.assertEvents("mounted unmounted mounted unmounted")
	h.assertIdle()
}

func TestPutLeavesAReplacement(t *testing.T) {
	h := newHarness(t, ManagerOptions{})
	assert.NilError(t, h.get(stackA))
	assert.NilError(t, unix.Unmount(h.target, 0))
	tmpfs(t, "foreign", h.target)
	assert.ErrorIs(t, h.get(stackA), ErrMismatch)
	assert.NilError(t, h.put())
	assertMounts(t, h.dir, "foreign")
}

func TestPutLeavesWhatIsAboveAndBeneath(t *testing.T) {
	h := newHarness(t, ManagerOptions{Unmount: UnmountOptions{Recursive: true}})
	tmpfs(t, "beneath", h.target)
	tmpfs(t, "hidden", h.target+"/sub")
	tmpfs(t, "a", h.target)
	assert.NilError(t, errors.Join(h.get(stackA), h.put()))
	tmpfs(t, "within", h.target+"/sub")

	tmpfs(t, "above", h.target)
	assert.ErrorIs(t, h.put(), unix.EBUSY)
	assertMounts(t, h.dir, "above", "within", "a", "hidden", "beneath")
	assert.NilError(t, unix.Unmount(h.target, 0))

	assert.NilError(t, h.put())
	assertMounts(t, h.dir, "hidden", "beneath")
}

func TestAdoption(t *testing.T) {
	h := newHarness(t, ManagerOptions{})
	tmpfs(t, "a", h.target)
	assert.ErrorIs(t, h.get(stackB), ErrMismatch)
	assert.NilError(t, errors.Join(h.get(stackA), h.put()))
	assertMounts(t, h.dir, "a")
	assert.NilError(t, h.put())
	h.assertIdle()

	tmpfs(t, "a", h.target) // whose container ends before anyone calls Get
	assert.NilError(t, h.put())
	h.assertEvents("failed adopted unmounted adopted unmounted")
	h.assertIdle()
}

func TestCloseWaitsAndLeavesMounts(t *testing.T) {
	h := newHarness(t, ManagerOptions{})
	g, first := h.stallGet(t.Context())
	second := h.start(2, func() error { return h.get(stackA) })
	closed := make(chan error)
	go func() { closed <- h.Close(t.Context()) }()
	h.await(func() bool { return h.closed })

	for _, err := range []error{h.get(stackA), h.put(), h.Wait(t.Context(), h.target), h.Cleanup(t.Context(), h.dir)} {
		assert.ErrorIs(t, err, ErrClosed)
	}
	g.open <- nil
	assert.NilError(t, <-closed)
	h.assertEvents("mounted")
	assert.NilError(t, errors.Join(<-first, <-second, h.Close(endedContext())))
	assertMounts(t, h.dir, "a")
}

func TestCloseThatGivesUpSilencesTheObserver(t *testing.T) {
	h := newHarness(t, ManagerOptions{})
	g, get := h.stallGet(t.Context())
	assert.ErrorIs(t, h.Close(endedContext()), context.Canceled)
	g.open <- nil
	assert.NilError(t, errors.Join(<-get, h.Close(t.Context())))
	h.assertEvents("")
}

func TestSlowObserverDelaysOnlyItsOwnTarget(t *testing.T) {
	g := newGate()
	h := newHarness(t, ManagerOptions{Observer: func(event Event) {
		if event.Kind == Mounted && strings.HasSuffix(event.Target, "/target") {
			assert.Check(t, g.pass(t.Context()))
		}
	}})
	get := h.start(1, func() error { return h.get(stackA) })
	<-g.reached
	put := h.start(2, h.put)
	other := mkdir(t, h.dir+"/other")
	assert.NilError(t, errors.Join(h.Get(t.Context(), other, stackB), h.Put(t.Context(), other)))
	h.assertEvents("mounted")
	g.open <- nil
	assert.NilError(t, errors.Join(<-get, <-put))
	h.assertEvents("mounted unmounted")
}

func TestCleanupGoesOnPastFailures(t *testing.T) {
	h := newHarness(t, ManagerOptions{Unmount: noRetry})
	gone := mkdir(t, h.dir+"/gone")
	assert.NilError(t, errors.Join(h.get(stackA), h.get(stackA), h.Get(t.Context(), gone, stackB), unix.Unmount(gone, 0)))
	tmpfs(t, "within", h.target+"/sub")
	tmpfs(t, "cover", h.target)
	tmpfs(t, "neighbour", h.dir+"2")
	var users []*os.File
	for _, name := range []string{"/busy1", "/busy2"} {
		tmpfs(t, "busy", h.dir+name)
		users = append(users, keepBusy(t, h.dir+name))
	}

	err := h.Cleanup(t.Context(), h.dir)
	assert.ErrorIs(t, err, unix.EBUSY)
	assert.ErrorContains(t, err, "/busy1")
	assert.ErrorContains(t, err, "/busy2")
	assertMounts(t, h.dir, "busy", "busy")

	assert.NilError(t, errors.Join(users[0].Close(), users[1].Close(), IsolateDir(gone, Private)))
	assert.NilError(t, errors.Join(h.Cleanup(t.Context(), h.dir), h.Cleanup(t.Context(), h.dir+"/missing")))
	assertMounts(t, h.dir+"2", "neighbour")
	h.assertEvents("mounted unmounted")
	h.assertIdle()
}

func TestCleanupWaitsForAMountUnderWay(t *testing.T) {
	h := newHarness(t, ManagerOptions{})
	assert.NilError(t, IsolateDir(h.dir, Private))
	g, get := h.stallGet(t.Context())
	cleanup := h.start(2, func() error { return h.Cleanup(t.Context(), h.dir) })
	g.open <- nil
	assert.NilError(t, errors.Join(<-get, <-cleanup))
	h.assertIdle()
}

func TestContendedTargets(t *testing.T) {
	h := newHarness(t, ManagerOptions{})
	var workers sync.WaitGroup
	for i := range 16 {
		target := mkdir(t, fmt.Sprint(h.dir, "/", i%4))
		workers.Add(1)
		go func() {
			defer workers.Done()
			for range rounds(50) {
				assert.Check(t, h.Get(t.Context(), target, stackA))
				assert.Check(t, stackA.Verify(t.Context(), target))
				assert.Check(t, h.Put(t.Context(), target))
			}
		}()
	}
	workers.Wait()
	h.assertIdle()
	mounted := make(map[string]bool)
	for _, event := range h.events {
		assert.Equal(t, event.Kind == Unmounted, mounted[event.Target], "%+v", event)
		mounted[event.Target] = event.Kind == Mounted
	}
}
