package node_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/content"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/examples/containerd/internal/node"
	"github.com/unionkit/unionkit/examples/internal/storetest"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
)

// changes returns the names in a container's diff.
func (d daemon) changes(container string) []string {
	layer := d.ctr("snapshots", "diff", "--media-type", "application/vnd.oci.image.layer.v1.tar", container)
	return layertest.Names(d.t, []byte(layer))
}

// The stock daemon, ours and the stock one again, with one configuration and no blobs.
func TestTakeover(t *testing.T) {
	d := start(t, node.Stock)
	config := fmt.Sprintf(`[plugins."io.containerd.snapshotter.v1.overlayfs"]
		root_path = "%s/elsewhere"
		mount_options = ["nodev", "redirect_dir=on"]
		upperdir_label = true`, d.Dir)

	images := []node.Image{
		{d.busybox, layertest.Tar(t, "etc/", "etc/.wh.group")},
		d.imageThroughSymlink(),
	}
	for turn, mode := range []node.Mode{node.Stock, node.TakenOver, node.Stock} {
		d.restart(mode, config)
		if turn < len(images) {
			name := fmt.Sprint("localhost/app:", turn)
			assert.NilError(t, d.Import(t.Context(), name, images[turn]))
			d.run(name, fmt.Sprint("stopped", turn), "sh", "-ec", "echo kept >/note; rm /etc/passwd")
			for _, layer := range images[turn] {
				d.ctr("content", "rm", digest.FromBytes(layer).String())
			}
		}
		assert.Check(t, is.Contains(d.run("--rm", "localhost/app:0", "new", "grep", " / ", "/proc/mounts"), "nodev"), mode)
		assert.Equal(t, d.run("--rm", "localhost/app:0", "new", "ls", "/etc"), "passwd\n", mode)
		assert.Check(t, is.Contains(d.ctr("snapshots", "info", "stopped0"), d.Dir+"/elsewhere/snapshots/"), mode)
		for stopped := range min(turn+1, len(images)) {
			assert.DeepEqual(t, d.changes(fmt.Sprint("stopped", stopped)), []string{"etc/", "etc/.wh.passwd", "note"})
		}
		if turn > 0 {
			assert.Equal(t, d.run("--rm", "localhost/app:1", "new", "ls", "/usr"), "x\n", mode)
		}
	}
}

// The transfer service knows one differ, so ours has to pass on what it declines.
func TestTakeoverKeepsStreamProcessors(t *testing.T) {
	d := start(t, node.Stock)
	const mediaType = "application/vnd.oci.image.layer.v1.tar+copy"
	d.restart(node.TakenOver, fmt.Sprintf(`[stream_processors.copy]
		accepts = [%q]
		returns = "application/vnd.oci.image.layer.v1.tar"
		path = "cat"`, mediaType))
	layer := layertest.Tar(t, "passed data=1")
	id := digest.FromBytes(layer)
	client, err := containerd.New(d.Address(), containerd.WithDefaultNamespace(node.Namespace))
	assert.NilError(t, err)
	defer client.Close()
	ctx, release, err := client.WithLease(t.Context())
	assert.NilError(t, err)
	defer func() { assert.Check(t, release(ctx)) }()
	desc := ocispec.Descriptor{MediaType: mediaType, Digest: id, Size: int64(len(layer))}
	assert.NilError(t, content.WriteBlob(ctx, client.ContentStore(), "layer", bytes.NewReader(layer), desc))
	mounts, err := client.SnapshotService("overlayfs").Prepare(ctx, "new", "")
	assert.NilError(t, err)
	_, err = client.DiffService().Apply(ctx, desc, mounts)
	assert.NilError(t, err)
	assert.Equal(t, layertest.Snapshot(t, mounts[0].Source).String(), "passed data=1")
}

// readmeFiles returns the README's configuration files, with the node's paths.
func (d daemon) readmeFiles() (files []string) {
	readme, err := os.ReadFile("../../README.md")
	assert.NilError(d.t, err)
	paths := strings.NewReplacer("/run/unionkit.sock", d.Dir+"/proxy.sock", "/var/lib/unionkit", d.Dir+"/proxy")
	for _, block := range strings.Split(string(readme), "```toml\n")[1:] {
		block, _, _ = strings.Cut(block, "```")
		files = append(files, paths.Replace(block))
	}
	assert.Assert(d.t, is.Len(files, 2))
	return files
}

// Each of the README's files is added to a node with an image and a container, and taken away again.
func TestTakeoverByProxy(t *testing.T) {
	d := start(t, node.Stock)
	img := d.imageThroughSymlink()
	assert.NilError(t, d.Import(t.Context(), "localhost/base:1", img[:1]))
	d.run("localhost/base:1", "old", "rm", "/etc/group")
	d.Unconfigured = true
	for i, mode := range []node.Mode{node.DifferOnly, node.Proxy} {
		d.Extra = d.readmeFiles()[i]
		assert.NilError(t, d.Restart(t.Context(), mode))
		assert.NilError(t, d.Import(t.Context(), "localhost/app:1", img))
		assert.Equal(t, d.run("--rm", "localhost/app:1", "new", "ls", "/usr"), "x\n", mode)
		assert.Equal(t, d.run("--rm", "localhost/base:1", "new", "ls", "/etc"), "group\npasswd\n", mode)

		d.restart(node.Stock)
		assert.Equal(t, d.run("--rm", "localhost/app:1", "new", "ls", "/etc"), "group\npasswd\n", mode)
		assert.DeepEqual(t, d.changes("old"), []string{"etc/", "etc/.wh.group"})
	}
	d.removeAll()
}

// The default configuration imports the files in conf.d, which override its tables.
func TestReadmeFilesFitTheDefaultConfiguration(t *testing.T) {
	d := start(t, node.Stock)
	program, dir := filepath.Join(d.Dir, "bin", "containerd"), t.TempDir()
	defaults := d.output(exec.Command(program, "config", "default"))
	assert.Assert(t, is.Contains(defaults, "'/etc/containerd/conf.d/*.toml'"))
	assert.NilError(t, os.WriteFile(dir+"/config", []byte(strings.ReplaceAll(defaults, "/etc/containerd/conf.d", dir)), 0o600))
	for _, file := range d.readmeFiles() {
		assert.NilError(t, os.WriteFile(dir+"/unionkit.toml", []byte(file), 0o600))
		merged := d.output(exec.Command(program, "--config", dir+"/config", "config", "dump"))
		assert.Check(t, is.Contains(merged, "default = ['unionkit-diff', 'walking']"))
	}
}

// moveTo has the daemon and the proxy use the stores in dir from their next start.
func (d daemon) moveTo(dir string) {
	for _, name := range []string{"/root", "/proxy"} {
		assert.NilError(d.t, errors.Join(os.RemoveAll(d.Dir+name), os.MkdirAll(dir+name, 0o700), os.Symlink(dir+name, d.Dir+name)))
	}
}

func TestPowerCutAfterAnImport(t *testing.T) {
	for _, mode := range []node.Mode{node.TakenOver, node.Proxy, node.DifferOnly} {
		d := start(t, node.Stock)
		disk := testenv.LoopDir(t, "ext4")
		d.moveTo(disk)
		d.restart(mode)
		assert.NilError(t, d.Import(t.Context(), "localhost/app:1", node.Image{d.busybox, layertest.Tar(t, "note data=kept")}))

		d.moveTo(storetest.CutPower(t, disk))
		d.restart(mode)
		assert.Equal(t, d.run("--rm", "localhost/app:1", "new", "cat", "/note"), "kept", mode)
		assert.NilError(t, d.Close())
	}
}

func TestDaemonStartsOnAFullDisk(t *testing.T) {
	d := start(t, node.Stock)
	root := testenv.LoopDir(t, "xfs")
	d.moveTo(root)
	d.restart(node.TakenOver)
	assert.NilError(t, d.Import(t.Context(), "localhost/base:1", node.Image{d.busybox}))
	d.run("localhost/base:1", "greedy", "mkdir", "/fill")
	upper, err := filepath.Glob(d.SnapshotsDir() + "/*/fs/fill")
	assert.NilError(t, err)
	storetest.Fill(t, upper[0])

	d.restart(node.TakenOver)
	d.removeAll()
	storetest.AssertFreed(t, root)
}
