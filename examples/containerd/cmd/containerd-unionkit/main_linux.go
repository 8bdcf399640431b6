// Containerd-unionkit is containerd with unionkit in place of the snapshotter
// "overlayfs" and the differ "walking". It also has both under the name "unionkit".
package main

import (
	"context"
	"log"
	"os"

	_ "github.com/containerd/containerd/v2/cmd/containerd/builtins"
	"github.com/containerd/containerd/v2/cmd/containerd/command"

	"github.com/unionkit/unionkit/examples/containerd/plugin"
)

func main() {
	plugin.TakeOver()
	plugin.Register("unionkit")
	if err := command.App().Run(context.Background(), os.Args); err != nil {
		log.Fatal(err)
	}
}
