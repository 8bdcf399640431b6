package unionmount

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/procmounts"
)

var noStatmount = []uint32{unix.SYS_STATMOUNT, unix.SYS_LISTMOUNT}

// withAndWithoutStatmount runs a test as it is, and as under a container's seccomp profile.
func withAndWithoutStatmount(t *testing.T, test func(*testing.T)) {
	t.Run("statmount", test)
	t.Run("denied", func(t *testing.T) {
		if testenv.Alone(t) {
			testenv.DenySyscalls(t, noStatmount...)
			test(t)
		}
	})
}

func TestHiddenMountsWithoutStatmount(t *testing.T) {
	if !testenv.Alone(t) {
		return
	}
	testenv.DenySyscalls(t, noStatmount...)
	t.Run("held", TestHiddenMountStaysHeld)
	t.Run("successor", TestRemovedMountIsNotTakenForItsSuccessor)
	t.Run("cleanup", TestCleanupOfAHiddenMount)
}

func TestParentRenamedDuringTheRetriesOfAPut(t *testing.T) {
	withAndWithoutStatmount(t, func(t *testing.T) {
		h := newHarness(t, ManagerOptions{Unmount: UnmountOptions{Timeout: 200 * time.Millisecond}})
		assert.NilError(t, h.get(stackA))
		keepBusy(t, h.target)
		put := h.start(1, h.put)
		time.Sleep(20 * time.Millisecond) // the answer is the same if the rename comes first
		assert.NilError(t, os.Rename(h.dir, h.dir+".moved"))
		assert.Check(t, errors.Is(<-put, unix.EBUSY))
		assert.NilError(t, os.Rename(h.dir+".moved", h.dir))
	})
}

func TestPutSaysWhenItCannotTell(t *testing.T) {
	if !testenv.Alone(t) {
		return
	}
	h := newHarness(t, ManagerOptions{ForgetRemoved: true})
	testenv.DenySyscalls(t, noStatmount...)
	testenv.HideProc(t)
	assert.NilError(t, h.get(stackA))
	assert.NilError(t, h.put(), "the ordinary case needs neither")
	assert.NilError(t, h.get(stackA))
	undo := bindOnItself(t, h.dir, 0)
	assert.ErrorIs(t, h.put(), errors.ErrUnsupported)
	assert.NilError(t, undo())
	assert.NilError(t, h.put())
	h.assertEvents("mounted unmounted mounted failed unmounted")
}

// No mount is touched here: an unguarded unmount of the root would make it read-only.
func TestRootIsRecognisedByItsName(t *testing.T) {
	root, err := mountsys.StatPoint("/")
	assert.NilError(t, err)
	dir := scratch(t)
	assert.NilError(t, os.Symlink("/", dir+"/link"))
	for path, want := range map[string]bool{"/": true, "/..": true, dir + "/link/dev/..": true, dir: false} {
		assert.Equal(t, isProcessRoot(path, mountsys.Point{IsRoot: true, Unique: !root.Unique}), want, path)
	}
}

func TestCallersDoNotMakeAPutBusy(t *testing.T) {
	h := newHarness(t, ManagerOptions{Unmount: noRetry})
	assert.NilError(t, os.Symlink("target", h.dir+"/link"))
	var running sync.WaitGroup
	for _, name := range []string{h.target, h.target + "/.", h.dir + "/link"} {
		running.Add(1)
		go func() {
			defer running.Done()
			for range rounds(1000) {
				if !assert.Check(t, h.Get(t.Context(), name, stackA)) || !assert.Check(t, h.Put(t.Context(), name)) {
					return
				}
			}
		}()
	}
	running.Wait()
	h.assertIdle()
}

// tableBytesRead counts what the process has read, which in these tests is only
// the mount table.
func tableBytesRead(t *testing.T) (total int) {
	counters, err := os.ReadFile("/proc/self/io")
	if err != nil {
		testenv.Skip(t, "procio", err.Error())
	}
	_, err = fmt.Sscanf(string(counters), "rchar: %d", &total)
	assert.NilError(t, err)
	return total
}

func TestReleasingManyTargetsSeldomReadsTheTable(t *testing.T) {
	if !testenv.Alone(t) {
		return
	}
	testenv.DenySyscalls(t, noStatmount...)
	put := func(h *harness, target string) error { return h.Put(h.t.Context(), target) }
	recursive := UnmountOptions{Recursive: true}
	for name, c := range map[string]struct {
		opts    UnmountOptions
		prepare func(t *testing.T, target string)
		release func(h *harness, target string) error // nil leaves it to Cleanup
	}{
		"cleanup":   {},
		"recursive": {opts: recursive, release: put},
		"lazy":      {opts: UnmountOptions{Recursive: true, Lazy: true}, release: put},
		"submounts": {recursive, func(t *testing.T, target string) { tmpfs(t, "shm", target+"/dev/shm") }, put},
		"removed":   {prepare: func(t *testing.T, target string) { assert.NilError(t, unix.Unmount(target, 0)) }, release: put},
		"Unmount":   {release: func(h *harness, target string) error { return Unmount(h.t.Context(), target, recursive) }},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t, ManagerOptions{Unmount: c.opts})
			var targets []string
			for i := range 60 {
				targets = append(targets, mkdir(t, fmt.Sprint(h.dir, "/", i)))
				// Before Linux 6.8 the manager asks a stack to recognise a tmpfs's root.
				assert.NilError(t, h.Get(t.Context(), targets[i], trustingStack{stackA}))
			}
			for i := 0; c.prepare != nil && i < len(targets); i++ {
				c.prepare(t, targets[i])
			}
			table, err := os.ReadFile("/proc/self/mountinfo")
			assert.NilError(t, err)
			before := tableBytesRead(t)
			for i := 0; c.release != nil && i < len(targets); i++ {
				assert.NilError(t, c.release(h, targets[i]))
			}
			assert.NilError(t, h.Cleanup(t.Context(), h.dir))
			read := tableBytesRead(t) - before
			// Before Linux 5.8 mount ids can come from small files in /proc too.
			assert.Assert(t, read < 4*len(table)+1000*len(targets), "read %d bytes of a table of %d", read, len(table))
			h.assertIdle()
		})
	}
}

// trustingStack verifies without reading the table.
type trustingStack struct{ tmpfsStack }

func (trustingStack) Verify(context.Context, string) error { return nil }

func TestRecursivePutFindsSubmountsThatCameLater(t *testing.T) {
	withAndWithoutStatmount(t, func(t *testing.T) {
		h := newHarness(t, ManagerOptions{Unmount: UnmountOptions{Recursive: true}})
		tmpfs(t, "neighbour", h.target+"0")
		for _, submounts := range [][]string{{"/a"}, {"/b", "/b/c"}, {"/d/hidden", "/d", "/d"}} {
			assert.NilError(t, h.get(stackA))
			for _, path := range submounts {
				tmpfs(t, "sub", h.target+path)
			}
			assert.NilError(t, h.put())
			assertMounts(t, h.dir, "neighbour")
		}
	})
}

func TestForgetRemoved(t *testing.T) {
	withAndWithoutStatmount(t, func(t *testing.T) {
		h := newHarness(t, ManagerOptions{ForgetRemoved: true})
		holdTwiceAndRemove := func() {
			assert.NilError(t, h.get(stackA))
			assert.NilError(t, h.get(stackA))
			assert.NilError(t, unix.Unmount(h.target, 0))
		}
		holdTwiceAndRemove()
		assert.NilError(t, h.get(stackB), "the target is no longer held for another stack")
		assert.NilError(t, h.put())
		h.assertIdle()

		holdTwiceAndRemove()
		assert.NilError(t, h.put())
		h.assertIdle()
		assert.ErrorIs(t, h.put(), procmounts.ErrNotMounted)
		h.assertEvents("mounted unmounted mounted unmounted mounted unmounted")

		assert.NilError(t, h.get(stackA))
		assert.NilError(t, h.get(stackA))
		undo := bindOnItself(t, h.dir, 0)
		assert.NilError(t, h.put())
		assert.ErrorIs(t, h.put(), unix.EBUSY, "a hidden mount has not been removed")
		assert.NilError(t, undo())
		assert.NilError(t, h.put())
		h.assertIdle()
	})
}

func TestFailureAfterMountLeavesNoMount(t *testing.T) {
	if !testenv.Alone(t) {
		return
	}
	h := newHarness(t, ManagerOptions{})
	// Without statx, looking at the new mount takes a descriptor.
	testenv.DenySyscalls(t, unix.SYS_STATX)
	var limit unix.Rlimit
	assert.NilError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	err := h.get(tmpfsStack{name: "a", after: func(context.Context) error {
		return unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max})
	}})
	assert.NilError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	assert.ErrorIs(t, err, unix.EMFILE)
	h.assertIdle()
}

func TestErrorsHaveOneType(t *testing.T) {
	h := newHarness(t, ManagerOptions{})
	unknown := Call{Target: h.target, FSType: "no-such-filesystem"}.Do()
	assert.ErrorIs(t, unknown, errors.ErrUnsupported)
	assert.ErrorIs(t, unknown, unix.ENODEV)
	assert.NilError(t, os.Symlink("loop", h.dir+"/loop"))
	for _, err := range []error{
		unknown,
		h.get(tmpfsStack{before: func(context.Context) error { return io.EOF }}),
		h.Put(t.Context(), h.dir+"/loop"),
		h.Cleanup(t.Context(), ""),
	} {
		var failure *Error
		assert.Assert(t, errors.As(err, &failure), err)
	}
}

// inOwnNamespace calls fn on a thread that has a copy of the mount namespace.
func inOwnNamespace(t *testing.T, fn func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // for good, so that the thread ends
		if unix.Gettid() == unix.Getpid() {
			defer runtime.UnlockOSThread()
			inOwnNamespace(t, fn) // not on the main thread, which /proc/self describes
			return
		}
		if assert.Check(t, unix.Unshare(unix.CLONE_NEWNS)) {
			fn()
		}
	}()
	<-done
}

func TestRecursiveUnmountStaysInTheThreadsNamespace(t *testing.T) {
	dir := scratch(t)
	tmpfs(t, "a", dir+"/a")
	tmpfs(t, "a", dir+"/b")
	inOwnNamespace(t, func() {
		assert.Check(t, Unmount(t.Context(), dir, UnmountOptions{Recursive: true}))
		left, err := procmounts.Under(dir)
		assert.Check(t, err == nil && len(left) == 0, "%v, %v", left, err)
	})
	assertMounts(t, dir, "a", "a")
}

func TestCopiesInOtherNamespaces(t *testing.T) {
	for propagation, copyStays := range map[Propagation]bool{Private: true, 0: false} {
		dir := scratch(t)
		assert.NilError(t, IsolateDir(dir, propagation))
		tmpfs(t, "a", dir+"/target")
		copied, unmounted, stays := make(chan struct{}), make(chan struct{}), make(chan bool)
		removed := make(chan struct{})
		go inOwnNamespace(t, func() {
			close(copied)
			<-unmounted
			mounted, err := procmounts.Mounted(dir + "/target")
			assert.Check(t, err)
			stays <- mounted
			<-removed
			_, err = os.Stat(dir + "/target")
			assert.Check(t, errors.Is(err, fs.ErrNotExist))
			left, err := procmounts.Under(dir)
			assert.Check(t, err)
			stays <- len(left) > 1
		})
		<-copied
		assert.Check(t, Unmount(t.Context(), dir+"/target", UnmountOptions{}))
		close(unmounted)
		assert.Equal(t, <-stays, copyStays)
		assert.Check(t, os.Remove(dir+"/target"))
		close(removed)
		assert.Assert(t, !<-stays, "removing the directory detaches the copy")
	}
}
