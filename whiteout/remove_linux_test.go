package whiteout_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

// plantFiles makes count small files below dir, ten to a directory.
func plantFiles(t testing.TB, dir string, count int) {
	t.Helper()
	for i := range count {
		path := fmt.Sprintf("%s/%d/%d/%d", dir, i/100, i/10, i)
		assert.NilError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		assert.NilError(t, os.WriteFile(path, []byte(path), 0o644))
	}
}

func TestUsageAgreesWithDu(t *testing.T) {
	du := testenv.NeedProgram(t, "du")
	dir := testenv.TempDir(t)
	plantFiles(t, dir, 300)
	assert.NilError(t, os.WriteFile(dir+"/large", make([]byte, 1<<20), 0o644))
	assert.NilError(t, os.Truncate(dir+"/0/0/0", 1<<30))
	for i := range 3 {
		assert.NilError(t, os.Link(dir+"/large", fmt.Sprint(dir, "/", i, "/link")))
	}
	assert.NilError(t, os.Symlink("1", dir+"/symlink"))
	assert.NilError(t, unix.Mkfifo(dir+"/fifo", 0o600))

	for path, inodes := range map[string]int64{"": 337, "/symlink": 1, "/symlink/": 112, "/large": 1} {
		var kibibytes int64
		_, err := fmt.Sscan(string(must(exec.Command(du, "-sk", dir+path).Output())), &kibibytes)
		assert.NilError(t, err)
		got, err := whiteout.Usage(t.Context(), dir+path)
		assert.NilError(t, err)
		assert.Equal(t, (got.Bytes+1023)/1024, kibibytes, path)
		assert.Equal(t, got.Inodes, inodes, path)
	}
	_, err := whiteout.Usage(t.Context(), dir+"/absent")
	assert.ErrorIs(t, err, fs.ErrNotExist)
}

// observedContext calls a function whenever a walk checks whether it has ended,
// which is before each step.
type observedContext struct {
	context.Context
	observe func()
}

func (c observedContext) Done() <-chan struct{} {
	c.observe()
	return c.Context.Done()
}

func onEachCheck(ctx context.Context, observe func()) context.Context {
	return observedContext{ctx, observe}
}

func endingAfterChecks(t *testing.T, limit int64) context.Context {
	ctx, cancel := context.WithCancel(t.Context())
	t.Cleanup(cancel)
	var checks atomic.Int64
	return onEachCheck(ctx, func() {
		if checks.Add(1) > limit {
			cancel()
		}
	})
}

func TestInterruptedRemoveIsFinishedLater(t *testing.T) {
	store := testenv.TempDir(t)
	for _, nameIsReused := range []bool{false, true} {
		plantFiles(t, store+"/layer", 200)
		assert.ErrorIs(t, whiteout.Remove(endingAfterChecks(t, 50), store+"/layer"), context.Canceled)
		left := layertest.List(t, store)
		assert.Assert(t, len(left) == 1 && left[0] != "layer", left)
		if nameIsReused {
			plantFiles(t, store+"/layer", 1)
		}
		assert.NilError(t, whiteout.Remove(t.Context(), store+"/layer/"))
		assert.Equal(t, len(layertest.List(t, store)), 0)
	}
}

func TestConcurrentRemovesAllSucceed(t *testing.T) {
	store := testenv.TempDir(t)
	plantFiles(t, store+"/layer", 300)
	results := make(chan error)
	for range 4 {
		go func() { results <- whiteout.Remove(t.Context(), store+"/layer") }()
	}
	for range 4 {
		assert.Check(t, <-results)
	}
	assert.Equal(t, len(layertest.List(t, store)), 0)
}

func TestRemoveAndApply(t *testing.T) {
	for _, existed := range []bool{false, true} {
		store := testenv.TempDir(t)
		if existed {
			assert.NilError(t, os.Mkdir(store+"/layer", 0o755))
		}
		input, feed := io.Pipe()
		applied := make(chan error)
		go func() {
			_, err := whiteout.Apply(t.Context(), store+"/layer", input, whiteout.ApplyOptions{Format: whiteout.AUFS})
			applied <- err
		}()
		must(feed.Write([]byte("x"))) // which returns once Apply is under way
		assert.ErrorIs(t, whiteout.Remove(t.Context(), store+"/layer"), whiteout.ErrInUse)
		written := layertest.List(t, store)[0]
		feed.CloseWithError(io.ErrClosedPipe)
		assert.ErrorIs(t, <-applied, io.ErrClosedPipe)

		plantFiles(t, store+"/"+written, 3) // as if it had been killed
		assert.NilError(t, whiteout.Remove(t.Context(), store+"/layer"))
		assert.Equal(t, len(layertest.List(t, store)), 0)
	}
}

func TestRemoveRefusesMountsBeforeItStarts(t *testing.T) {
	for name, denied := range map[string][]uint32{"listmount": nil, "table": {unix.SYS_LISTMOUNT, unix.SYS_STATX}} {
		t.Run(name, func(t *testing.T) {
			if !testenv.Alone(t) {
				return
			}
			testenv.DenySyscalls(t, denied...)
			store := testenv.TempDir(t)
			dir := store + "/a layer"
			plantFiles(t, dir, 20)
			plantFiles(t, store+"/a layer 2", 1)
			for _, point := range []string{dir, dir + "/0/1", dir + "/0/1/10"} {
				assert.NilError(t, unix.Mount(point, point, "", unix.MS_BIND, ""))
				err := whiteout.Remove(t.Context(), dir)
				assert.ErrorIs(t, err, unix.EBUSY)
				assert.ErrorContains(t, err, point+": another filesystem is mounted there")
				assert.NilError(t, unix.Unmount(point, 0))
				assert.Equal(t, must(whiteout.Usage(t.Context(), dir)).Inodes, int64(24))
			}
			testenv.Tmpfs(t, store+"/a layer 2", "")
			assert.NilError(t, whiteout.Remove(t.Context(), dir))
		})
	}
}

func TestRemoveSparesAMountThatItFindsLate(t *testing.T) {
	if !testenv.Alone(t) {
		return
	}
	store := testenv.TempDir(t)
	plantFiles(t, store+"/layer", 1)
	plantFiles(t, store+"/volume", 1)
	assert.NilError(t, unix.Mount(store+"/volume", store+"/layer/0/0", "", unix.MS_BIND, ""))
	testenv.HideProc(t)
	err := whiteout.Remove(t.Context(), store+"/layer")
	assert.ErrorIs(t, err, unix.EBUSY)
	assert.NilError(t, unix.Access(store+"/volume/0/0/0", unix.F_OK))
	mountpoint := layertest.List(t, store)[0] + "/0/0"
	assert.ErrorContains(t, err, mountpoint)

	assert.NilError(t, unix.Unmount(store+"/"+mountpoint, 0))
	assert.NilError(t, whiteout.Remove(t.Context(), store+"/layer"))
	assert.DeepEqual(t, layertest.List(t, store), []string{"volume"})
}

func TestUsageOfAVanishingTree(t *testing.T) {
	dir := testenv.TempDir(t)
	plantFiles(t, dir, 200)
	var checks atomic.Int64
	ctx := onEachCheck(t.Context(), func() {
		if checks.Add(1) == 8 { // some names have been listed by now
			assert.Check(t, errors.Join(os.RemoveAll(dir+"/0"), os.RemoveAll(dir+"/1")))
		}
	})
	got, err := whiteout.Usage(ctx, dir)
	assert.NilError(t, err)
	assert.Assert(t, got.Inodes < 223, got.Inodes)
}

func TestUsageAndRemoveHoldFewDescriptors(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(16))
	dir := testenv.TempDir(t) + "/layer"
	for i := range 8 {
		plantFiles(t, fmt.Sprint(dir, "/", i, strings.Repeat("/deep", 45)), 1)
	}
	before := openDescriptors(t)
	var counting sync.Mutex
	ctx := onEachCheck(t.Context(), func() {
		counting.Lock()
		defer counting.Unlock()
		assert.Check(t, openDescriptors(t) <= before+40)
	})
	must(whiteout.Usage(ctx, dir))
	assert.NilError(t, whiteout.Remove(ctx, dir))
	assert.Equal(t, openDescriptors(t), before)
}

func TestRemoveOfOddPaths(t *testing.T) {
	store := testenv.TempDir(t)
	t.Chdir(store)
	plantFiles(t, "kept", 1)
	for _, path := range []string{"link", "link/"} {
		assert.NilError(t, os.Symlink("kept", "link"))
		assert.NilError(t, whiteout.Remove(t.Context(), path))
	}
	for _, path := range []string{"absent", "absent/too", "kept/0/0/0/absent"} {
		assert.NilError(t, whiteout.Remove(t.Context(), path))
	}
	for _, path := range []string{"", ".", "kept/.", "kept/0/.."} {
		assert.ErrorIs(t, whiteout.Remove(t.Context(), path), fs.ErrInvalid)
	}
	assert.DeepEqual(t, layertest.List(t, store), []string{"kept"})
	assert.NilError(t, unix.Access("kept/0/0/0", unix.F_OK))
}

func TestUsageAndRemoveOfModeZero(t *testing.T) {
	if !testenv.Unprivileged(t) {
		return
	}
	store := testenv.TempDir(t)
	dir := store + "/layer"
	plantFiles(t, dir, 1)
	paths := []string{dir + "/0/0/0", dir + "/0/0", dir + "/0", dir}
	for _, path := range paths {
		assert.NilError(t, os.Chmod(path, 0))
	}
	_, err := whiteout.Usage(t.Context(), dir)
	assert.ErrorIs(t, err, fs.ErrPermission)
	for i := range paths {
		path := paths[len(paths)-1-i]
		assert.Equal(t, must(os.Stat(path)).Mode().Perm(), fs.FileMode(0), path)
		assert.NilError(t, os.Chmod(path, 0o100))
	}
	assert.NilError(t, os.Chmod(dir, 0))
	assert.NilError(t, whiteout.Remove(t.Context(), dir))
	assert.Equal(t, len(layertest.List(t, store)), 0)
}
