package overlay

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
)

// impatient returns a context that ends as soon as anyone waits on it.
func impatient(t *testing.T) context.Context {
	ctx, cancel := context.WithCancel(t.Context())
	return impatientContext{ctx, cancel}
}

type impatientContext struct {
	context.Context
	cancel func()
}

func (c impatientContext) Done() <-chan struct{} {
	c.cancel()
	return c.Context.Done()
}

// expectInUse checks that no other mount gets the directories that s is writing to.
func (f *fixture) expectInUse(s Stack) {
	f.Helper()
	ownWork, ownUpper, onTop := s, s, readOnly(s)
	ownWork.Work, ownUpper.Upper = f.mkdir("own work"), f.mkdir("own upper")
	onTop.Lowers = append([]string{s.Upper}, s.Lowers...)
	second := f.mkdir("second")
	for path, stacks := range map[string][]Stack{s.Upper: {s, ownWork, onTop}, s.Work: {ownUpper}} {
		for _, other := range stacks {
			expectFault(f, other.Mount(impatient(f.T), second), path, unix.EBUSY)
			assert.Equal(f, f.list(second), "")
		}
	}
}

func TestUpperIsMountedOnce(t *testing.T) {
	for _, prefix := range []string{"l", "a,b:c"} {
		f := newFixture(t)
		s := f.stack(prefix, 1)
		f.mount(s)
		f.expectInUse(s)
		f.write(f.target+"/1", "the refusals did no harm")

		user, err := os.Open(f.target)
		assert.NilError(t, err)
		assert.NilError(t, unix.Unmount(f.target, unix.MNT_DETACH))
		f.expectInUse(s)
		time.AfterFunc(2*time.Millisecond, func() { user.Close() })
		assert.NilError(t, s.Mount(t.Context(), f.target), "it waits for a teardown")
	}
}

func TestUpperInAnotherNamespaceIsInUseUntilThatEnds(t *testing.T) {
	sleep := testenv.NeedProgram(t, "sleep")
	f := newFixture(t)
	s := f.stack("l", 1)
	f.mount(s)
	container := exec.Command(sleep, "600")
	container.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
	assert.NilError(t, container.Start())
	t.Cleanup(func() { _ = container.Process.Kill() })
	f.unmount()
	f.expectInUse(s)
	assert.NilError(t, container.Process.Kill())
	assert.ErrorContains(t, container.Wait(), "killed")
	assert.NilError(t, s.Mount(t.Context(), f.target))
}

// mountAtOnce returns how many of several simultaneous mounts of s succeed.
func (f *fixture) mountAtOnce(ctx context.Context, s Stack, count int) (mounted int) {
	var running sync.WaitGroup
	errs := make([]error, count)
	for i := range count {
		target := f.mkdir("target" + strconv.Itoa(i))
		running.Add(1)
		go func() {
			defer running.Done()
			errs[i] = s.Mount(ctx, target)
		}()
	}
	running.Wait()
	for _, err := range errs {
		if err == nil {
			mounted++
		} else {
			assert.ErrorIs(f, err, unix.EBUSY)
		}
	}
	return mounted
}

func TestOneOfManyMountsGetsTheUpper(t *testing.T) {
	f := newFixture(t)
	assert.Equal(t, f.mountAtOnce(t.Context(), f.stack("l", 1), 4), 1)
}

func TestSnapshotIsSharedAsALower(t *testing.T) {
	f := newFixture(t)
	s := f.stack("l", 1)
	f.mount(s)
	f.unmount()
	snapshot := Stack{Lowers: []string{s.Upper, s.Lowers[0]}}
	assert.Equal(t, f.mountAtOnce(t.Context(), snapshot, 16), 16)
}

func TestCallersFlockDoesNotStopAMount(t *testing.T) {
	f := newFixture(t)
	s := f.stack("l", 1)
	upper, err := os.Open(s.Upper)
	assert.NilError(t, errors.Join(err, unix.Flock(int(upper.Fd()), unix.LOCK_EX)))
	defer upper.Close()
	f.mount(s)
}
