// Package node runs a private containerd for the demo, the tests and the
// measurements.
//
// A node keeps every file and socket in one temporary directory. The daemon has
// its own mount, network and pid namespaces, so that its shims, containers and
// mounts end when it does. The caller should have a mount namespace too, since
// ctr and the proxy make temporary mounts.
package node

import (
	"bytes"
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"text/template"
	"time"

	"github.com/unionkit/unionkit/examples/internal/sandbox"
)

// Namespace is the containerd namespace that a node's commands use.
const Namespace = "unionkit"

// maxTempDir leaves room for "/node0123456789/s" in containerd's 42 characters.
const maxTempDir = 25

// A Mode says which snapshotter and differ a node uses.
type Mode string

// The modes.
const (
	Stock      Mode = "stock"       // containerd's own overlayfs and walking differ
	TakenOver  Mode = "taken over"  // ours in their place, with the same configuration
	BuiltIn    Mode = "built in"    // ours, linked into the daemon as "unionkit"
	Proxy      Mode = "proxy"       // ours, beside an unmodified daemon
	DifferOnly Mode = "differ only" // containerd's overlayfs, with our differ as a proxy
)

//go:embed config.toml
var configTemplate string

// A Node is a running containerd.
type Node struct {
	Dir  string
	Mode Mode

	// These take effect at Restart.
	Extra        string // a configuration file for the daemon to import
	Unconfigured bool   // leaves it to Extra to choose the mode's plugins
	CRI          bool   // serves Kubernetes's interface too

	daemon, proxy *process
	containers    atomic.Int64 // how many have been run
}

// Start builds the programs, which takes minutes the first time, and starts a
// node. The working directory must be inside this module.
func Start(ctx context.Context, mode Mode) (*Node, error) {
	if _, err := exec.LookPath("runc"); err != nil {
		return nil, err
	}
	if len(os.TempDir()) > maxTempDir {
		return nil, fmt.Errorf("set TMPDIR to a path of at most %d characters, so that the shim's sockets fit", maxTempDir)
	}
	dir, err := os.MkdirTemp("", "node")
	if err != nil {
		return nil, err
	}
	n := &Node{Dir: dir}
	err = errors.Join(
		os.Chmod(dir, 0o711), // a container with id maps must reach its root
		os.Mkdir(n.path("bin"), 0o755),
		os.Mkdir(n.path("tmp"), 0o700))
	if err == nil {
		err = n.Restart(ctx, mode)
	}
	if err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

// Restart ends the node's processes, and starts them in mode on the same store.
func (n *Node) Restart(ctx context.Context, mode Mode) error {
	n.daemon.kill()
	n.proxy.kill()
	n.Mode = mode
	daemon := "containerd"
	if mode == BuiltIn || mode == TakenOver {
		daemon = "containerd-unionkit"
	}
	for _, tool := range []string{daemon, "ctr", "containerd-shim-runc-v2"} {
		if err := n.install(ctx, tool); err != nil {
			return err
		}
	}
	if err := os.WriteFile(n.path("extra.toml"), []byte(cmp.Or(n.Extra, "version = 4")), 0o600); err != nil {
		return err
	}
	var config bytes.Buffer
	if err := template.Must(template.New("").Parse(configTemplate)).Execute(&config, n); err != nil {
		return err
	}
	if err := os.WriteFile(n.path("config.toml"), config.Bytes(), 0o600); err != nil {
		return err
	}
	if n.HasProxy() {
		if err := n.StartProxy(ctx); err != nil {
			return err
		}
	}
	const prepare = `mount -t proc proc /proc && busybox ip link set lo up && exec "$@"`
	cmd := exec.Command("sh", "-c", prepare, "sh", n.path("bin", daemon), "--config", n.path("config.toml"))
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID, Unshareflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWNET}
	var err error
	n.daemon, err = n.serve(ctx, cmd, n.Address())
	return err
}

// StartProxy starts the proxy plugin, as Start does, after KillProxy.
func (n *Node) StartProxy(ctx context.Context) error {
	if err := n.install(ctx, "unionkit-proxy"); err != nil {
		return err
	}
	socket := n.path("proxy.sock")
	cmd := exec.Command(n.path("bin", "unionkit-proxy"), "-root", n.path("proxy"), "-listen", socket, "-containerd", n.Address())
	cmd.SysProcAttr = &syscall.SysProcAttr{}
	var err error
	n.proxy, err = n.serve(ctx, cmd, socket)
	return err
}

// KillProxy ends the proxy plugin with SIGKILL.
func (n *Node) KillProxy() { n.proxy.kill() }

// Close ends the node and deletes its directory.
func (n *Node) Close() error {
	err := n.removeTasks()
	n.daemon.kill()
	n.proxy.kill()
	return errors.Join(err, sandbox.Remove(n.Dir))
}

// removeTasks has runc delete the cgroups of running containers, which would
// outlast the daemon's namespaces.
func (n *Node) removeTasks() error {
	if n.containers.Swap(0) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	tasks, err := Output(n.Ctr(ctx, "tasks", "ls", "--quiet"))
	if err != nil || len(tasks) == 0 {
		return err
	}
	_, err = Output(n.Ctr(ctx, append([]string{"tasks", "rm", "--force"}, strings.Fields(string(tasks))...)...))
	return err
}

func (n *Node) path(names ...string) string { return filepath.Join(n.Dir, filepath.Join(names...)) }

// Address returns the daemon's socket.
func (n *Node) Address() string { return n.path("containerd.sock") }

// PID returns the daemon's process id.
func (n *Node) PID() int { return n.daemon.cmd.Process.Pid }

// HasProxy reports whether the node runs the proxy plugin.
func (n *Node) HasProxy() bool { return n.Mode == Proxy || n.Mode == DifferOnly }

// Snapshotter returns the name of the node's snapshotter.
func (n *Node) Snapshotter() string {
	switch n.Mode {
	case Stock, TakenOver, DifferOnly:
		return "overlayfs"
	}
	return "unionkit"
}

// Differ returns the name of the node's differ.
func (n *Node) Differ() string {
	switch n.Mode {
	case Stock, TakenOver:
		return "walking"
	case BuiltIn:
		return "unionkit"
	}
	return "unionkit-diff"
}

// SnapshotsDir returns the directory that has an entry for each snapshot.
func (n *Node) SnapshotsDir() string {
	if n.Mode == Proxy {
		return n.path("proxy", "snapshots")
	}
	return n.path("root", "io.containerd.snapshotter.v1."+n.Snapshotter(), "snapshots")
}

// install links to one of the tools in go.mod.
func (n *Node) install(ctx context.Context, tool string) error {
	program, err := build(ctx, tool)
	if err != nil {
		return err
	}
	link := n.path("bin", tool)
	if err := os.Remove(link); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return os.Symlink(program, link)
}

// built saves asking the go command again, which takes half a second.
var built sync.Map

// build returns the path of a tool, which Go builds once and caches.
func build(ctx context.Context, tool string) (string, error) {
	if program, known := built.Load(tool); known {
		return program.(string), nil
	}
	// The first answer after a build may name a temporary file that is gone already.
	for range 2 {
		cmd := exec.CommandContext(ctx, "go", "tool", "-n", tool)
		cmd.Env = append(os.Environ(), "GOFLAGS=-buildvcs=false")
		out, err := Output(cmd)
		if err != nil {
			return "", err
		}
		program := strings.TrimSpace(string(out))
		if _, err := os.Stat(program); err == nil {
			built.Store(tool, program)
			return program, nil
		}
	}
	return "", fmt.Errorf("go tool left no executable for %s", tool)
}

func (n *Node) environment() []string {
	return append(os.Environ(),
		"PATH="+n.path("bin")+":"+os.Getenv("PATH"),
		"TMPDIR="+n.path("tmp"),
		"XDG_RUNTIME_DIR="+n.path("tmp"),
		"CONTAINERD_ADDRESS="+n.Address(),
		"CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS=1",
		"CONTAINERD_NAMESPACE="+Namespace,
		"CONTAINERD_SNAPSHOTTER="+n.Snapshotter())
}

// serve starts cmd and waits until it listens on socket.
func (n *Node) serve(ctx context.Context, cmd *exec.Cmd, socket string) (*process, error) {
	logFile, err := os.OpenFile(n.path("log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer logFile.Close()
	cmd.Env, cmd.Stdout, cmd.Stderr = n.environment(), logFile, logFile
	p, err := startProcess(cmd)
	if err != nil {
		return nil, err
	}
	for {
		conn, err := net.Dial("unix", socket)
		if err == nil {
			return p, conn.Close()
		}
		select {
		case <-ctx.Done():
			return p, ctx.Err()
		case <-p.ended:
			return p, fmt.Errorf("%s: %s:\n%s", cmd, cmd.ProcessState, n.Log())
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// Log returns what the daemon and the proxy have printed.
func (n *Node) Log() string {
	text, err := os.ReadFile(n.path("log"))
	if err != nil {
		return err.Error()
	}
	return string(text)
}

// Ctr returns a ctr command for this node.
func (n *Node) Ctr(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, n.path("bin", "ctr"), append([]string{"--address", n.Address()}, args...)...)
	cmd.Env = n.environment()
	return cmd
}

// Run returns a "ctr run" command that shares no directory and no cgroup with any
// other containerd. runc makes the cgroup, and deletes it with the task.
func (n *Node) Run(ctx context.Context, args ...string) *exec.Cmd {
	cgroup := fmt.Sprintf("unionkit-%s-%d", filepath.Base(n.Dir), n.containers.Add(1))
	private := []string{"run", "--cgroup", cgroup, "--runc-root", n.path("runc"), "--fifo-dir", n.path("fifo")}
	return n.Ctr(ctx, slices.Concat(private, args)...)
}

// RunToEnd runs a container and returns all that it printed. ctr closes its pipes as
// soon as the container exits, and the shim closes a log file when stdout ends, so both
// can lose output. The shim does wait for a logging program, before ctr ends.
func (n *Node) RunToEnd(ctx context.Context, args ...string) ([]byte, error) {
	file, err := os.CreateTemp(n.path("tmp"), "output")
	if err != nil {
		return nil, err
	}
	defer os.Remove(file.Name())
	defer file.Close()
	// The program gets stdout and stderr as 3 and 4, and closes 5 when it is ready.
	quoted := "'" + strings.ReplaceAll(file.Name(), "'", `'\''`) + "'"
	logger := "trap '' TERM; exec >>" + quoted + " 5>&-; cat <&4 & cat <&3; wait"
	uri := url.URL{Scheme: "binary", Path: "/bin/sh", RawQuery: url.Values{"-c": {logger}}.Encode()}
	_, runErr := Output(n.Run(ctx, slices.Concat([]string{"--log-uri", uri.String()}, args)...))
	printed, err := io.ReadAll(file)
	if runErr != nil {
		return nil, fmt.Errorf("%w: %s", runErr, bytes.TrimSpace(printed))
	}
	return printed, err
}

// Output runs cmd and returns its standard output. An error quotes the rest.
func Output(cmd *exec.Cmd) ([]byte, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", cmd, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return out, nil
}
