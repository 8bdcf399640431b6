package node_test

import (
	"bytes"
	"fmt"
	"net"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/examples/containerd/internal/node"
	"github.com/unionkit/unionkit/internal/layertest"
)

// listen opens a port on the loopback interface of the daemon's network namespace.
func (d daemon) listen() (listener net.Listener) {
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", d.PID()))
	assert.NilError(d.t, err)
	defer namespace.Close()
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with the goroutine
		err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET)
		if err == nil {
			listener, err = net.Listen("tcp", "127.0.0.1:0")
		}
		done <- err
	}()
	assert.NilError(d.t, <-done)
	return listener
}

// serveImage runs a registry, and returns the image's name. With parallel it holds the
// lowest layer back until all the others have been applied, which a serial unpack never does.
func (d daemon) serveImage(img node.Image, parallel bool) string {
	manifest, blobs, err := img.Blobs()
	assert.NilError(d.t, err)
	othersApplied := func() bool {
		applied, _ := filepath.Glob(d.SnapshotsDir() + "/*/rebase/applied") // the pattern is sound
		return len(applied) == len(img)-1
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		id := digest.Digest(path.Base(r.URL.Path))
		deadline := time.Now().Add(time.Minute)
		for parallel && id == digest.FromBytes(img[0]) && !othersApplied() {
			if time.Now().After(deadline) {
				http.NotFound(w, r)
				return
			}
			time.Sleep(10 * time.Millisecond)
		}
		w.Header().Set("Content-Type", manifest.MediaType)
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(blobs[id]))
	})}
	listener := d.listen()
	go server.Serve(listener) //nolint:errcheck // it ends at Close
	d.t.Cleanup(func() { server.Close() })
	return fmt.Sprintf("%s/app@%s", listener.Addr(), manifest.Digest)
}

func TestParallelPull(t *testing.T) {
	for _, mode := range []node.Mode{node.Proxy, node.BuiltIn, node.TakenOver} {
		t.Run(string(mode), func(t *testing.T) {
			d := start(t, mode)
			if mode == node.TakenOver {
				d.restart(mode, `plugins."io.containerd.transfer.v1.local".max_concurrent_unpacks = 3`)
			}
			name := d.serveImage(node.Image{
				d.busybox,
				layertest.Tar(t, "etc/", "etc/.wh.group", "usr/", "usr/lib/", "lib link=usr/lib", "tmp/ mode=1777"),
				layertest.Tar(t, "lib/x data=through", "tmp/y", "users hard=etc/passwd"),
			}, true)
			d.ctr("images", "pull", "--plain-http", name)
			const inspect = "ls /etc; stat -c %a /tmp; grep -c app /users; cat /usr/lib/x"
			assert.Equal(t, d.run("--rm", name, "pulled", "sh", "-ec", inspect), "passwd\n1777\n1\nthrough")
			d.removeAll()
		})
	}
}
