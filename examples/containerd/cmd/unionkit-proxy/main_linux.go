// Unionkit-proxy serves unionkit's snapshotter and differ to an unmodified
// containerd, as proxy plugins.
//
//	unionkit-proxy -root DIR -listen SOCKET -containerd SOCKET [FLAG...]
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	diffapi "github.com/containerd/containerd/api/services/diff/v1"
	leasesapi "github.com/containerd/containerd/api/services/leases/v1"
	snapshotsapi "github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/containerd/containerd/v2/contrib/diffservice"
	"github.com/containerd/containerd/v2/contrib/snapshotservice"
	contentproxy "github.com/containerd/containerd/v2/core/content/proxy"
	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/leases"
	leasesproxy "github.com/containerd/containerd/v2/core/leases/proxy"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/unionkit/unionkit/examples/containerd/driver"
)

var (
	root          = flag.String("root", "", "the `DIR` that holds the snapshots")
	socket        = flag.String("listen", "", "the `SOCKET` to serve on")
	daemon        = flag.String("containerd", "", "containerd's `SOCKET`, for its content store")
	alwaysSync    = flag.Bool("sync", true, "make every layer durable, whether or not containerd asks")
	mountOptions  = flag.String("mount-options", "", "a `LIST` of options for every overlay mount, as in mount_options")
	upperdirLabel = flag.Bool("upperdir-label", false, "label each snapshot with its directory, as upperdir_label does")
	leaseTime     = flag.Duration("lease", time.Hour, "how long a new layer is kept though nothing refers to it")
)

func main() {
	flag.Parse()
	if *root == "" || *socket == "" || *daemon == "" || flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	if err := serve(); err != nil {
		log.Fatal(err)
	}
}

func serve() error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	config := driver.Config{Root: *root, UpperdirLabel: *upperdirLabel, SlowChown: true}
	if *mountOptions != "" {
		config.MountOptions = []string{*mountOptions}
	}
	snapshotter, err := config.Open(ctx)
	if err != nil {
		return err
	}
	defer snapshotter.Close()
	conn, err := dial(*daemon)
	if err != nil {
		return err
	}
	defer conn.Close()
	differ := driver.NewDiffer(snapshotter, contentproxy.NewContentStore(conn))
	differ.NoSync = !*alwaysSync
	comparer := leasingComparer{differ, leasesproxy.NewLeaseManager(leasesapi.NewLeasesClient(conn)), *leaseTime}

	server := grpc.NewServer(grpc.UnaryInterceptor(forwardNamespace))
	snapshotsapi.RegisterSnapshotsServer(server, snapshotservice.FromSnapshotter(snapshotter))
	diffapi.RegisterDiffServer(server, diffservice.FromApplierAndComparer(differ, comparer))
	listener, err := listen(*socket)
	if err != nil {
		return err
	}
	log.Printf("serving on %s, with the capabilities %q", *socket, snapshotter.Capabilities())
	context.AfterFunc(ctx, server.GracefulStop)
	return server.Serve(listener)
}

// dial connects at the first call, so containerd may start later, and restart.
func dial(socket string) (*grpc.ClientConn, error) {
	socket, err := filepath.Abs(socket)
	if err != nil {
		return nil, err
	}
	retries := backoff.DefaultConfig
	retries.MaxDelay = time.Second
	return grpc.NewClient("unix://"+socket,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: retries, MinConnectTimeout: time.Minute}),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
}

// listen replaces the socket of a plugin that was killed, and nothing else.
func listen(socket string) (net.Listener, error) {
	info, err := os.Lstat(socket)
	if err == nil && info.Mode().Type() == os.ModeSocket {
		conn, err := net.Dial("unix", socket)
		if err == nil {
			conn.Close()
			return nil, fmt.Errorf("another process is serving on %s", socket)
		}
		if err := os.Remove(socket); err != nil {
			return nil, err
		}
	}
	syscall.Umask(0o077) // whoever can connect can write anywhere as root
	listener, err := net.Listen("unix", socket)
	syscall.Umask(0o022)
	return listener, err
}

// forwardNamespace makes the calls back to containerd use the caller's namespace.
func forwardNamespace(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	namespace, found := namespaces.Namespace(ctx)
	if found {
		ctx = namespaces.WithNamespace(ctx, namespace)
	}
	return handler(ctx, request)
}

// A leasingComparer writes each layer under a lease of its own. containerd does
// not tell a proxy plugin the client's lease, and without one the garbage
// collector could take the layer before the client refers to it.
type leasingComparer struct {
	differ    *driver.Differ
	leases    leases.Manager
	leaseTime time.Duration
}

func (c leasingComparer) Compare(ctx context.Context, lower, upper []mount.Mount, opts ...diff.Opt) (ocispec.Descriptor, error) {
	lease, err := c.leases.Create(ctx, leases.WithRandomID(), leases.WithExpiration(c.leaseTime))
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	desc, err := c.differ.Compare(leases.WithLease(ctx, lease.ID), lower, upper, opts...)
	if err != nil && ctx.Err() == nil {
		err = errors.Join(err, c.leases.Delete(ctx, lease))
	}
	return desc, err
}
