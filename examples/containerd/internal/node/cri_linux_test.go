package node_test

import (
	"fmt"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"
	"gotest.tools/v3/poll"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/unionkit/unionkit/examples/containerd/internal/node"
	"github.com/unionkit/unionkit/internal/layertest"
)

// A kubelet makes the calls that Kubernetes would.
type kubelet struct {
	daemon
	runtime cri.RuntimeServiceClient
	images  cri.ImageServiceClient
}

func startForCRI(t *testing.T) daemon {
	d := start(t, node.Stock)
	d.CRI = true
	return d
}

// connect returns once CRI is ready.
func (d daemon) connect() kubelet {
	conn, err := grpc.NewClient("unix://"+d.Address(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	assert.NilError(d.t, err)
	d.t.Cleanup(func() { conn.Close() })
	k := kubelet{d, cri.NewRuntimeServiceClient(conn), cri.NewImageServiceClient(conn)}
	poll.WaitOn(d.t, func(poll.LogT) poll.Result {
		if _, err := k.runtime.ListPodSandbox(d.t.Context(), &cri.ListPodSandboxRequest{}); err != nil {
			return poll.Continue("%v", err)
		}
		return poll.Success()
	}, poll.WithTimeout(time.Minute))
	return k
}

// pull pulls an image from a registry that the node loses at its next restart.
func (k kubelet) pull(img node.Image) (name string) {
	name = k.serveImage(img, false)
	_, err := k.images.PullImage(k.t.Context(), &cri.PullImageRequest{Image: &cri.ImageSpec{Image: name}})
	assert.NilError(k.t, err)
	return name
}

// sandboxConfig has the node start its pods with an image that it has.
func sandboxConfig(image string) string {
	return fmt.Sprintf("[plugins.\"io.containerd.cri.v1.images\".pinned_images]\nsandbox = %q", image)
}

// runPod runs a script in a pod on the node's network, and returns what it printed.
func (k kubelet) runPod(image, script string) string {
	t, ctx := k.t, k.t.Context()
	namespaces := &cri.NamespaceOption{Network: cri.NamespaceMode_NODE, Pid: cri.NamespaceMode_CONTAINER}
	config := &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Name: "pod", Namespace: "test", Uid: "1"},
		Linux: &cri.LinuxPodSandboxConfig{
			CgroupParent:    ".", // the test's own
			SecurityContext: &cri.LinuxSandboxSecurityContext{NamespaceOptions: namespaces},
		},
	}
	pod, err := k.runtime.RunPodSandbox(ctx, &cri.RunPodSandboxRequest{Config: config})
	assert.NilError(t, err)
	defer func() {
		_, err := k.runtime.RemovePodSandbox(ctx, &cri.RemovePodSandboxRequest{PodSandboxId: pod.PodSandboxId})
		assert.Check(t, err)
	}()
	container, err := k.runtime.CreateContainer(ctx, &cri.CreateContainerRequest{PodSandboxId: pod.PodSandboxId, SandboxConfig: config, Config: &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: "app"},
		Image:    &cri.ImageSpec{Image: image},
		Linux:    &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{NamespaceOptions: namespaces}},
	}})
	assert.NilError(t, err)
	_, err = k.runtime.StartContainer(ctx, &cri.StartContainerRequest{ContainerId: container.ContainerId})
	assert.NilError(t, err)
	result, err := k.runtime.ExecSync(ctx, &cri.ExecSyncRequest{ContainerId: container.ContainerId, Cmd: []string{"sh", "-ec", script}})
	assert.NilError(t, err)
	assert.Equal(t, result.ExitCode, int32(0), "%s", result.Stderr)
	return string(result.Stdout)
}

// Only our differ follows the lower layer's symlink.
func (d daemon) imageThroughSymlink() node.Image {
	return node.Image{d.busybox, layertest.Tar(d.t, "usr/", "lib link=usr"), layertest.Tar(d.t, "lib/x")}
}

// The blobs are discarded and the registry is gone, so nothing can be unpacked again.
func TestCRITakeover(t *testing.T) {
	d := startForCRI(t)
	const discard = "[plugins.\"io.containerd.cri.v1.images\"]\ndiscard_unpacked_layers = true"
	d.restart(node.Stock, discard)
	sandbox := d.connect().pull(node.Image{d.busybox})

	d.restart(node.TakenOver, discard, sandboxConfig(sandbox))
	k := d.connect()
	app := k.pull(d.imageThroughSymlink())
	assert.Equal(t, k.runPod(sandbox, "echo hello >/note; cat /note"), "hello\n")
	assert.Equal(t, k.runPod(app, "ls /usr"), "x\n")

	d.restart(node.Stock, discard, sandboxConfig(sandbox))
	assert.Equal(t, d.connect().runPod(app, "ls /usr"), "x\n")
}

func TestCRIWithTheReadmeFiles(t *testing.T) {
	for i, mode := range []node.Mode{node.DifferOnly, node.Proxy} {
		t.Run(string(mode), func(t *testing.T) {
			d := startForCRI(t)
			d.restart(node.Stock)
			sandbox := d.connect().pull(node.Image{d.busybox})

			d.Unconfigured, d.Extra = true, d.readmeFiles()[i]+sandboxConfig(sandbox)
			assert.NilError(t, d.Restart(t.Context(), mode))
			k := d.connect()
			app := k.pull(d.imageThroughSymlink())
			assert.Equal(t, k.runPod(app, "ls /usr"), "x\n")
			assert.Check(t, is.Contains(k.runPod(app, "grep ' / ' /proc/mounts"), d.SnapshotsDir()))

			d.restart(node.Stock, sandboxConfig(sandbox))
			assert.Equal(t, d.connect().runPod(app, "ls /home"), "app\n")
		})
	}
}
