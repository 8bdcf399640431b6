package whiteout_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

var baseLayer = whiteout.ApplyOptions{Format: whiteout.AUFS, Base: true}

func manyFiles(t testing.TB) []byte {
	entries := []string{"./ mode=711"}
	for i := range 400 {
		entries = append(entries, fmt.Sprintf("d%d/f%d size=10000", i/20, i))
	}
	return layertest.Tar(t, entries...)
}

// then is a reader that calls itself when it is reached.
type then func() error

func (f then) Read([]byte) (int, error) { return 0, f() }

func openDescriptors(t *testing.T) int { return len(layertest.List(t, "/proc/self/fd")) }

func TestFailureLeavesTheDirectoryAsItWas(t *testing.T) {
	testenv.NeedMount(t)
	layer, broken := manyFiles(t), errors.New("connection lost")
	half := func(rest io.Reader) io.Reader { return io.MultiReader(bytes.NewReader(layer[:len(layer)/2]), rest) }
	for _, name := range []string{"absent", "empty"} {
		parent := testenv.TempDir(t)
		testenv.Tmpfs(t, parent, "size=3m")
		assert.NilError(t, os.Mkdir(parent+"/empty", 0o750))
		before, descriptors := layertest.Snapshot(t, parent), openDescriptors(t)
		assertUnchanged := func() {
			t.Helper()
			after := layertest.Snapshot(t, parent)
			after["."] = before["."]
			assert.DeepEqual(t, after, before)
			assert.Equal(t, openDescriptors(t), descriptors)
		}
		dir := parent + "/" + name

		lenient := baseLayer
		lenient.AllowLoss = anyLoss
		_, err := whiteout.Apply(t.Context(), dir, bytes.NewReader(layer), lenient)
		assert.ErrorIs(t, err, unix.ENOSPC)
		assertUnchanged()

		_, err = whiteout.Apply(t.Context(), dir, half(iotest.ErrReader(broken)), baseLayer)
		assert.ErrorIs(t, err, broken)
		assertUnchanged()
		assert.Assert(t, !errors.Is(err, whiteout.ErrDamaged))

		_, err = whiteout.Apply(t.Context(), dir, half(then(func() error { panic("oops") })), baseLayer)
		assert.ErrorContains(t, err, "panicked: oops")
		assertUnchanged()

		ctx, cancel := context.WithCancel(t.Context())
		_, err = whiteout.Apply(ctx, dir, half(then(func() error {
			cancel()
			<-t.Context().Done() // blocked for as long as Apply runs
			return io.EOF
		})), baseLayer)
		assert.ErrorIs(t, err, context.Canceled)
		assertUnchanged()

		func() {
			defer assertUnchanged()
			defer func() { assert.Equal(t, recover(), broken) }()
			panicking := baseLayer
			panicking.Progress = func(p whiteout.Progress) {
				if p.Entries > 100 {
					panic(broken)
				}
			}
			_, _ = whiteout.Apply(t.Context(), dir, bytes.NewReader(layer), panicking)
		}()
	}
}

func TestRunningOutOfDescriptorsLeavesNothing(t *testing.T) {
	var limit unix.Rlimit
	assert.NilError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	assert.NilError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 64, Max: limit.Max}))
	defer func() { assert.NilError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)) }()
	parent := t.TempDir()
	assert.NilError(t, os.MkdirAll(parent+"/flat/"+strings.Repeat("d/", 200), 0o755))
	_, err := whiteout.Apply(t.Context(), parent+"/flat", bytes.NewReader(tarOf(t, ".wh.d")), whiteout.ApplyOptions{Format: whiteout.Flat})
	assert.NilError(t, err)
	assert.NilError(t, os.Remove(parent+"/flat"))

	// However few there are, and wherever the call runs out.
	layer := tarOf(t, "a/f data=1, b/f data=1, "+strings.Repeat("d/", 200))
	for spare := range uint64(12) {
		scarce := uint64(openDescriptors(t)) + spare
		assert.NilError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: scarce, Max: limit.Max}))
		_, err = whiteout.Apply(t.Context(), parent+"/layer", bytes.NewReader(layer), baseLayer)
		assert.NilError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
		assert.ErrorIs(t, err, unix.EMFILE)
		assert.Equal(t, len(layertest.List(t, parent)), 0, "with %d descriptors", spare)
	}
}

func TestDirectoryMustBeFree(t *testing.T) {
	testenv.NeedMount(t)
	parent := testenv.TempDir(t)
	assert.NilError(t, os.Mkdir(parent+"/empty", 0o755))
	for _, dir := range []string{parent + "/absent", parent + "/empty/"} {
		var second error
		layer := io.MultiReader(bytes.NewReader(tarOf(t, "first")), then(func() error {
			_, second = whiteout.Apply(t.Context(), dir, bytes.NewReader(tarOf(t, "second")), baseLayer)
			return io.EOF
		}))
		_, err := whiteout.Apply(t.Context(), dir, layer, baseLayer)
		assert.NilError(t, err)
		assert.ErrorIs(t, second, whiteout.ErrInUse)
		_, err = whiteout.Apply(t.Context(), dir, bytes.NewReader(tarOf(t, "third")), baseLayer)
		assert.ErrorIs(t, err, whiteout.ErrNotEmpty)
		assert.DeepEqual(t, layertest.List(t, dir), []string{record.File, "first"})
	}
}

const killedDirEnv = "UNIONKIT_TEST_APPLY_TO"

// killApply has another process apply half a layer to dir.
func killApply(t *testing.T, dir string) {
	child := exec.Command("/proc/self/exe", "-test.run=^TestKilledProcess$")
	child.Env = append(os.Environ(), killedDirEnv+"="+dir)
	assert.ErrorContains(t, child.Run(), "killed")
}

func TestKilledProcess(t *testing.T) {
	if dir := os.Getenv(killedDirEnv); dir != "" {
		opts := baseLayer
		opts.Progress = func(p whiteout.Progress) {
			if p.Entries > 200 {
				_ = unix.Kill(os.Getpid(), unix.SIGKILL)
			}
		}
		_, err := whiteout.Apply(t.Context(), dir, bytes.NewReader(manyFiles(t)), opts)
		t.Fatal("not killed:", err)
	}
	testenv.NeedMount(t)
	for _, existed := range []bool{false, true} {
		parent, name := testenv.TempDir(t), strings.Repeat("n", 255)
		dir := parent + "/" + name
		if existed {
			assert.NilError(t, os.Mkdir(dir, 0o755))
		}
		for range 2 {
			killApply(t, dir)
			left := layertest.List(t, parent)
			assert.Assert(t, len(left) == 1 && (left[0] == name) == existed, left)
		}
		if existed {
			_, err := whiteout.Apply(t.Context(), parent+"/next", bytes.NewReader(nil), whiteout.ApplyOptions{Lowers: []string{dir}})
			assert.ErrorIs(t, err, whiteout.ErrUnfinished)
		}
		_, err := whiteout.Apply(t.Context(), dir, bytes.NewReader(tarOf(t, "f")), baseLayer)
		assert.NilError(t, err)
		assert.DeepEqual(t, layertest.List(t, parent), []string{name})
		assert.DeepEqual(t, layertest.List(t, dir), []string{record.File, "f"})
	}
}
