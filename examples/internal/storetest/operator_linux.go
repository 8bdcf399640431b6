package storetest

// What an operator does to a store, and what happens to one.

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
)

// An Opener opens the store in dir with one driver, until Close or the end of the test.
type Opener func(t testing.TB, dir string) Store

// A Pulled is a layer in a store.
type Pulled struct{ ID, DiffID string }

// Pull adds a layer whose entries are in the words of layertest.Tar.
func Pull(t testing.TB, s Store, parent string, entries ...string) Pulled {
	t.Helper()
	id, diffID, err := s.Pull(parent, bytes.NewReader(layertest.Tar(t, entries...)))
	assert.NilError(t, err)
	return Pulled{id, diffID}
}

// Shows returns the tree of a stopped container.
func Shows(t *testing.T, s Store, container string) string {
	t.Helper()
	defer s.Stop(t, container)
	return layertest.Snapshot(t, s.Start(t, container)).String()
}

// Takeover has the stock driver and ours take turns on one store. Each adds a layer
// and a container, and changes the oldest container.
func Takeover(t *testing.T, ours, stock Opener) {
	dir := TempDir(t)
	s := stock(t, dir)
	layers := []Pulled{Pull(t, s, "", "d/", "d/old", "gone0", "gone1", "gone2", "gone3", "kept data=1 uid=5", "link hard=kept uid=5")}
	layers = append(layers, Pull(t, s, layers[0].ID, "d/", "d/.wh..wh..opq", "d/new data=2", ".wh.gone0"))
	s.Create(t, "old", layers[1].ID)
	root := s.Start(t, "old")
	assert.NilError(t, errors.Join(os.RemoveAll(root+"/d"), os.Mkdir(root+"/d", 0o755), os.WriteFile(root+"/d/0", nil, 0o644)))
	s.Stop(t, "old")
	s.Close(t)
	want := map[string]string{"old": "d/, d/0, gone1, gone2, gone3, kept data=1 uid=5, link hard=kept"}
	image := "d/, d/new data=2, gone1, gone2, gone3, kept data=1 uid=5, link hard=kept"

	for i, open := range []Opener{ours, stock, ours} {
		turn := i + 1
		s = open(t, dir)
		for _, layer := range layers {
			assert.NilError(t, CheckPush(s, layer.ID, layer.DiffID), "turn %d", turn)
		}
		for name, tree := range want {
			assert.Equal(t, Shows(t, s, name), tree, "turn %d, container %s", turn, name)
		}
		gone := fmt.Sprint("gone", turn)
		layers = append(layers, Pull(t, s, layers[len(layers)-1].ID, ".wh."+gone, fmt.Sprintf("z%d data=%[1]d", turn)))
		image = strings.Replace(image, gone+", ", "", 1) + fmt.Sprintf(", z%d data=%[1]d", turn)
		name := fmt.Sprint("new", turn)
		s.Create(t, name, layers[len(layers)-1].ID)
		assert.NilError(t, os.Remove(s.Start(t, name)+"/d/new"))
		s.Stop(t, name)
		want[name] = strings.Replace(image, "d/new data=2, ", "", 1)

		assert.NilError(t, os.Remove(s.Start(t, "old")+"/"+gone))
		s.Stop(t, "old")
		want["old"] = strings.Replace(want["old"], gone+", ", "", 1)
		// What the other driver wrote in a container is committed rightly too.
		for name, parent := range map[string]string{"old": layers[1].ID, "new1": layers[2].ID} {
			if turn == 2 && name == "old" { // podman's driver gets its own container wrong on FUSE
				continue
			}
			committed, _, err := s.Pull(parent, bytes.NewReader(s.Commit(t, name)))
			assert.NilError(t, err)
			copied := fmt.Sprint(name, "-copy", turn)
			s.Create(t, copied, committed)
			assert.Equal(t, Shows(t, s, copied), want[name], "turn %d, the commit of %s", turn, name)
			s.Delete(t, copied)
		}
		s.Close(t)
	}
}

// TakeoverOfLayerCases pulls each layer case with one driver and pushes it with the
// other. The stock driver looks for a file's data under its name, so it can push
// the cases in storedElsewhere only if it has pulled them itself.
func TakeoverOfLayerCases(t *testing.T, ours, stock Opener, storedElsewhere ...string) {
	cases := layertest.Cases(t)
	// cross returns the cases that second cannot push, and those that first cannot.
	cross := func(first, second Opener) (lost, never []string) {
		dir := TempDir(t)
		s := first(t, dir)
		pushed := make([][]Pulled, len(cases))
		for i, c := range cases {
			pushed[i] = travel(s, c.Layers).pushed
			if len(pushed[i]) < len(c.Layers) {
				never = append(never, c.Name)
			}
		}
		s.Close(t)
		s = second(t, dir)
		for i, c := range cases {
			var err error
			for _, layer := range pushed[i] {
				err = errors.Join(err, CheckPush(s, layer.ID, layer.DiffID))
			}
			assert.Check(t, !errors.Is(err, errOtherBytes), "%s: %v", c.Name, err)
			if err != nil {
				lost = append(lost, c.Name)
			}
		}
		s.Close(t)
		return lost, never
	}
	lost, neverStock := cross(stock, ours)
	assert.Check(t, is.Len(lost, 0))
	lost, _ = cross(ours, stock)
	assert.DeepEqual(t, slices.DeleteFunc(lost, func(name string) bool { return slices.Contains(neverStock, name) }), storedElsewhere)
}

// Migration opens the package's stored store, whose layers are in home. The first try
// meets a running container, and each of the next is stopped at another layer.
func Migration(t *testing.T, open func(dir string) error, home string) (dir string) {
	dir = Released(t)
	home = filepath.Join(dir, home)
	ids := layertest.List(t, home+"/layers")
	running := filepath.Join(home, "mnt", ids[0])
	assert.NilError(t, syscall.Mount("running", running, "tmpfs", 0, "size=4k"))
	assert.ErrorContains(t, open(dir), running+" is mounted")
	assert.DeepEqual(t, layertest.List(t, home+"/layers"), ids)
	assert.NilError(t, syscall.Unmount(running, 0))

	for _, id := range ids {
		obstacle := filepath.Join(home, id)
		if os.WriteFile(obstacle, nil, 0o600) == nil { // or the layer has been moved
			assert.ErrorContains(t, open(dir), "migrate")
			assert.NilError(t, os.Remove(obstacle))
		}
	}
	return dir
}

// FullDisk has a container fill the disk, and deletes it after a restart. beforeRestart
// is given the store's directory.
func FullDisk(t *testing.T, open Opener, beforeRestart func(dir string)) {
	for _, fsType := range []string{"ext4", "xfs"} {
		t.Run(fsType, func(t *testing.T) {
			dir := testenv.LoopDir(t, fsType)
			s := open(t, dir)
			base := Pull(t, s, "", "f data=1")
			s.Create(t, "greedy", base.ID)
			Fill(t, s.Start(t, "greedy"))
			s.Stop(t, "greedy")
			s.Close(t)
			Fill(t, dir)
			beforeRestart(dir)

			s = open(t, dir)
			assert.NilError(t, CheckPush(s, base.ID, base.DiffID))
			s.Delete(t, "greedy")
			AssertFreed(t, dir)
		})
	}
}

// PowerCut cuts the power after a pull.
func PowerCut(t *testing.T, open Opener) {
	for _, fsType := range []string{"ext4", "xfs"} {
		t.Run(fsType, func(t *testing.T) {
			dir := testenv.LoopDir(t, fsType)
			s := open(t, dir)
			base := Pull(t, s, "", "gone", "kept data=1")
			top := Pull(t, s, base.ID, ".wh.gone", "new data=2")

			s = open(t, CutPower(t, dir))
			s.Create(t, "container", top.ID)
			assert.NilError(t, errors.Join(CheckPush(s, base.ID, base.DiffID), CheckPush(s, top.ID, top.DiffID)))
			assert.Equal(t, Shows(t, s, "container"), "kept data=1, new data=2")
		})
	}
}

// PutDetachesCopies makes a mount namespace while a container runs, as a service does
// that starts then.
func PutDetachesCopies(t *testing.T, open Opener) {
	s := open(t, TempDir(t))
	s.Create(t, "container", Pull(t, s, "", "f").ID)
	root := s.Start(t, "container")
	service := exec.Command("cat")
	service.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS} // which Go makes private
	input, err := service.StdinPipe()
	assert.NilError(t, err)
	assert.NilError(t, service.Start())
	defer func() { assert.Check(t, errors.Join(input.Close(), service.Wait())) }()
	hasCopy := func() bool {
		table, err := os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", service.Process.Pid))
		assert.NilError(t, err)
		return bytes.Contains(table, []byte(" "+root+" "))
	}
	assert.Assert(t, hasCopy())
	s.Stop(t, "container")
	assert.Assert(t, !hasCopy())
	assert.Equal(t, Shows(t, s, "container"), "f")
}

// killEnv gives a child process the store's directory and the layer to pull on.
const killEnv = "UNIONKIT_TEST_KILLED_PULL"

// Kill has another process die in the middle of a pull. It must be all of its test.
func Kill(t *testing.T, open Opener) {
	// The reader runs ahead of the files, so the layer is larger than any buffer.
	entries := []string{"witness data=1", "large size=33554432"}
	if dir, parent, isChild := strings.Cut(os.Getenv(killEnv), " "); isChild {
		layer := layertest.Tar(t, entries...)
		_, _, err := open(t, dir).Pull(parent, io.MultiReader(bytes.NewReader(layer[:len(layer)-4096]), fatalReader{}))
		t.Fatal("the pull ended:", err)
	}
	dir := TempDir(t)
	s := open(t, dir)
	base := Pull(t, s, "", "f data=1")
	s.Close(t)

	child := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), killEnv+"="+dir+" "+base.ID)
	out, err := child.CombinedOutput()
	assert.ErrorContains(t, err, "killed", "%s", out)
	leftovers := func() string { return run(t, "find", dir, "-name", "*staged*", "-o", "-name", "unionkit-[0-9]*") }
	assert.Assert(t, leftovers() != "")

	s = open(t, dir)
	assert.Equal(t, leftovers(), "")
	assert.NilError(t, CheckPush(s, base.ID, base.DiffID))
	top := Pull(t, s, base.ID, entries...)
	assert.NilError(t, CheckPush(s, top.ID, top.DiffID))
	s.DeleteLayer(t, top.ID)
	s.DeleteLayer(t, base.ID)
	assert.Equal(t, run(t, "find", dir, "-name", "f", "-o", "-name", "witness"), "")
}

type fatalReader struct{}

func (fatalReader) Read([]byte) (int, error) {
	return 0, syscall.Kill(os.Getpid(), syscall.SIGKILL)
}
