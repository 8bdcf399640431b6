// Demo starts a private containerd with unionkit's proxy plugin, runs a container
// in it, and removes everything. It needs root, runc and a static busybox.
//
//	demo [COMMAND...]
//
// With no command it also turns the container's changes into a layer, and runs
// the image that results.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/unionkit/unionkit/examples/containerd/internal/node"
	"github.com/unionkit/unionkit/examples/internal/sandbox"
)

func main() {
	err := errors.New("containerd needs root")
	if os.Geteuid() == 0 {
		err = sandbox.Enter()
	}
	ctx := sandbox.Context()
	if err == nil {
		err = demo(ctx, os.Args[1:])
	}
	sandbox.Exit(ctx, "demo", 0, 1, err)
}

func demo(ctx context.Context, command []string) (err error) {
	base, err := node.Busybox()
	if err != nil {
		return err
	}
	fmt.Fprintln(os.Stderr, "Starting containerd. Building it takes a few minutes the first time.")
	n, err := node.Start(ctx, node.Proxy)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, n.Close()) }()

	if len(command) > 0 {
		return attach(ctx, n, node.Image{base}, command)
	}
	err = run(ctx, n, "first", node.Image{base}, "sh", "-c", `id; echo "Hello from a committed layer." >/home/app/note`)
	if err != nil {
		return err
	}
	layer, err := node.Output(n.Ctr(ctx, "snapshots", "diff", "first"))
	if err != nil {
		return err
	}
	fmt.Fprintf(os.Stderr, "The container's changes are a layer of %d bytes.\n", len(layer))
	return run(ctx, n, "second", node.Image{base, layer}, "cat", "/home/app/note")
}

// prepare imports img, and returns the arguments of "ctr run" for command in a
// container called name.
func prepare(ctx context.Context, n *node.Node, name string, img node.Image, command []string) ([]string, error) {
	ref := "localhost/" + name + ":latest"
	if err := n.Import(ctx, ref, img); err != nil {
		return nil, err
	}
	return append([]string{"--user", "app", "--", ref, name}, command...), nil
}

// run runs command in a container called name, and then shows what it printed.
func run(ctx context.Context, n *node.Node, name string, img node.Image, command ...string) error {
	args, err := prepare(ctx, n, name, img, command)
	if err != nil {
		return err
	}
	printed, err := n.RunToEnd(ctx, args...)
	if err != nil {
		return cmp.Or(ctx.Err(), fmt.Errorf("container %s: %w", name, err))
	}
	_, err = os.Stdout.Write(printed)
	return err
}

// attach runs command in a container that has this program's input and output.
func attach(ctx context.Context, n *node.Node, img node.Image, command []string) error {
	args, err := prepare(ctx, n, "first", img, command)
	if err != nil {
		return err
	}
	cmd := n.Run(ctx, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	if err := cmd.Run(); err != nil {
		return cmp.Or(ctx.Err(), fmt.Errorf("container first: %w", err))
	}
	return nil
}
