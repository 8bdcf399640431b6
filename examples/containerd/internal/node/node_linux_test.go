package node_test

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"
	"gotest.tools/v3/poll"

	"github.com/unionkit/unionkit/examples/containerd/internal/node"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type daemon struct {
	*node.Node
	t       *testing.T
	busybox []byte
}

func needDaemon(t *testing.T) {
	t.Helper()
	testenv.NeedRoot(t)
	if testing.Short() {
		testenv.Skip(t, "long", "builds and runs containerd")
	}
	testenv.NeedProgram(t, "runc")
	testenv.NeedProgram(t, "busybox")
}

func start(t *testing.T, mode node.Mode) daemon {
	t.Helper()
	needDaemon(t)
	busybox, err := node.Busybox()
	assert.NilError(t, err)
	n, err := node.Start(t.Context(), mode)
	assert.NilError(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			log := n.Log()
			t.Log(log[max(0, len(log)-1000):])
		}
		assert.Check(t, n.Close())
	})
	return daemon{n, t, busybox}
}

// restart restarts the node with more lines of configuration.
func (d daemon) restart(mode node.Mode, extra ...string) {
	d.t.Helper()
	d.Extra = "version = 4\n" + strings.Join(extra, "\n")
	assert.NilError(d.t, d.Restart(d.t.Context(), mode))
}

func (d daemon) output(cmd *exec.Cmd) string {
	d.t.Helper()
	out, err := node.Output(cmd)
	assert.NilError(d.t, err)
	return string(out)
}

func (d daemon) ctr(args ...string) string {
	d.t.Helper()
	return d.output(d.Ctr(d.t.Context(), args...))
}

func (d daemon) run(args ...string) string {
	d.t.Helper()
	printed, err := d.RunToEnd(d.t.Context(), args...)
	assert.NilError(d.t, err)
	return string(printed)
}

// removeAll checks that nothing is left once the images and containers have gone.
func (d daemon) removeAll() {
	d.t.Helper()
	for container := range strings.FieldsSeq(d.ctr("containers", "ls", "--quiet")) {
		d.ctr("containers", "rm", container)
	}
	assert.NilError(d.t, d.RemoveImages(d.t.Context(), strings.Fields(d.ctr("images", "ls", "--quiet"))...))
	assert.Check(d.t, is.Len(layertest.List(d.t, d.SnapshotsDir()), 0))
	assert.Check(d.t, is.Equal(d.ctr("content", "ls", "--quiet"), ""))
}

// lifecycle imports an image with two more layers, changes files as an ordinary
// user, commits, runs the result and removes everything.
func (d daemon) lifecycle(img node.Image, runFlags ...string) {
	d.t.Helper()
	img = append(img,
		layertest.Tar(d.t, "./ mode=700", "etc/secret", "home/app/old uid=1000 data=old", "home/app/d/ uid=1000", "home/app/d/stale"),
		layertest.Tar(d.t, "etc/.wh.secret", "home/app/kept data=kept"))
	assert.NilError(d.t, d.Import(d.t.Context(), "localhost/app:1", img))
	const change = `id -u; ls /etc; cd /home/app; rm -rf old d; mkdir d; echo new >d/new; ln d/new link`
	assert.Equal(d.t, d.run(append(runFlags, "--user", "app", "localhost/app:1", "first", "sh", "-ec", change)...), "1000\ngroup\npasswd\n")

	layer := d.ctr("snapshots", "diff", "first")
	assert.NilError(d.t, d.Import(d.t.Context(), "localhost/app:2", append(img, []byte(layer))))
	const inspect = `cd /home/app; stat -c '%n %u %h' d/* kept link; ls; cat link`
	assert.Equal(d.t, d.run("--rm", "--user", "app", "localhost/app:2", "second", "sh", "-ec", inspect),
		"d/new 1000 2\nkept 0 1\nlink 1000 2\nd\nkept\nlink\nnew\n")
	d.removeAll()
}

func TestLifecycle(t *testing.T) {
	for _, mode := range []node.Mode{node.Proxy, node.BuiltIn, node.TakenOver, node.DifferOnly} {
		t.Run(string(mode), func(t *testing.T) {
			d := start(t, mode)
			d.lifecycle(node.Image{d.busybox})
		})
	}
}

func Test128Layers(t *testing.T) {
	d := start(t, node.Proxy)
	img := node.Image{d.busybox}
	for i := 2; i <= 126; i++ {
		img = append(img, layertest.Tar(t, fmt.Sprintf("app/%d", i)))
	}
	assert.NilError(t, d.Import(t.Context(), "localhost/deep:1", img))
	assert.Equal(t, d.run("--rm", "localhost/deep:1", "count", "sh", "-c", "ls /app | wc -l"), "125\n")
	d.lifecycle(img)
}

func TestIDMaps(t *testing.T) {
	testenv.NeedKernel(t, testenv.IDMappedLowers)
	d := start(t, node.Proxy)
	flags := []string{"--uidmap", "0:100000:65536", "--gidmap", "0:200000:65536", "--remap-labels"}
	assert.NilError(t, d.Import(t.Context(), "localhost/base:1", node.Image{d.busybox}))
	assert.Equal(t, d.run(append(flags, "localhost/base:1", "root", "sh", "-ec", "echo >/made; stat -c %u:%g / /bin /made")...), "0:0\n0:0\n0:0\n")
	made, err := filepath.Glob(d.SnapshotsDir() + "/*/fs/made")
	assert.NilError(t, err)
	assert.Assert(t, is.Len(made, 1))
	file, _ := layertest.ReadFile(t, made[0])
	assert.Equal(t, fmt.Sprint(file.UID, file.GID), "100000 200000")
	d.lifecycle(node.Image{d.busybox}, flags...)
}

func TestKillInMidUnpack(t *testing.T) {
	d := start(t, node.Proxy)
	const files = 30000
	var entries []string
	for i := range files {
		entries = append(entries, fmt.Sprintf("many/%d data=%[1]d", i))
	}
	img := node.Image{d.busybox, layertest.Tar(t, entries...)}
	imported := make(chan error, 1)
	go func() { imported <- d.Import(t.Context(), "localhost/many:1", img) }()
	partial := filepath.Join(d.SnapshotsDir(), "2/fs/many")
	for len(imported) == 0 {
		if _, err := os.Stat(partial + "/100"); err == nil {
			break
		}
		time.Sleep(time.Millisecond)
	}
	d.KillProxy()
	assert.Assert(t, <-imported != nil)
	assert.Assert(t, len(layertest.List(t, partial)) < files)

	assert.ErrorContains(t, d.reachProxy(), "proxy.sock")
	assert.NilError(t, d.StartProxy(t.Context()))
	poll.WaitOn(t, func(poll.LogT) poll.Result { // containerd pauses between its tries to connect
		if err := d.reachProxy(); err != nil {
			return poll.Continue("%v", err)
		}
		return poll.Success()
	}, poll.WithTimeout(time.Minute))
	assert.NilError(t, d.Import(t.Context(), "localhost/many:1", img))
	lines := strings.Fields(d.run("--rm", "localhost/many:1", "read", "sh", "-ec", "cd /many; grep . *"))
	assert.Equal(t, len(lines), files)
	for _, line := range lines {
		name, data, _ := strings.Cut(line, ":")
		assert.Equal(t, data, name)
	}
	d.lifecycle(node.Image{d.busybox})
}

// reachProxy makes a call that containerd must pass on to the proxy. Listing the
// snapshots is no such call once the garbage collector has left none.
func (d daemon) reachProxy() error {
	if _, err := node.Output(d.Ctr(d.t.Context(), "snapshots", "view", "probe")); err != nil {
		return err
	}
	d.ctr("snapshots", "rm", "probe")
	return nil
}

func TestFailedContainerIsQuoted(t *testing.T) {
	d := start(t, node.Proxy)
	assert.NilError(t, d.Import(t.Context(), "localhost/base:1", node.Image{d.busybox}))
	_, err := d.RunToEnd(t.Context(), "--rm", "localhost/base:1", "failing", "cat", "/absent")
	assert.ErrorContains(t, err, "exit status 1")
	assert.ErrorContains(t, err, "No such file or directory")
}

func TestNewLayerOutlivesACollection(t *testing.T) {
	d := start(t, node.Proxy)
	assert.NilError(t, d.Import(t.Context(), "localhost/base:1", node.Image{d.busybox}))
	d.run("localhost/base:1", "first", "mkdir", "/new")
	layer := digest.FromString(d.ctr("snapshots", "diff", "first"))
	d.ctr("images", "rm", "--sync", "localhost/base:1")
	assert.Assert(t, is.Contains(d.ctr("content", "ls", "--quiet"), layer.String()))
}

func TestCloseRemovesARunningContainer(t *testing.T) {
	d := start(t, node.Proxy)
	assert.NilError(t, d.Import(t.Context(), "localhost/base:1", node.Image{d.busybox}))
	d.output(d.Run(t.Context(), "--detach", "--null-io", "localhost/base:1", "running", "sleep", "1000"))
	cgroups := func() string {
		return d.output(exec.Command("find", "/sys/fs/cgroup", "-ignore_readdir_race", "-name", "*"+filepath.Base(d.Dir)+"*"))
	}
	assert.Assert(t, cgroups() != "")
	assert.NilError(t, d.Close())
	assert.Equal(t, cgroups(), "")
}

// The README's command.
func TestDemo(t *testing.T) {
	needDaemon(t)
	tmp := testenv.TempDir(t)
	cmd := exec.Command("go", "run", "./cmd/demo")
	cmd.Dir, cmd.Env = "../..", append(os.Environ(), "TMPDIR="+tmp)
	out, err := node.Output(cmd)
	assert.NilError(t, err)
	assert.Assert(t, bytes.HasPrefix(out, []byte("uid=1000(app)")), "%s", out)
	assert.Assert(t, bytes.HasSuffix(out, []byte("Hello from a committed layer.\n")), "%s", out)
	assert.Check(t, is.Len(layertest.List(t, tmp), 0))
}
