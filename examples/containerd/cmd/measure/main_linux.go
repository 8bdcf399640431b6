// Measure times image import and commit in three real containerd daemons: with
// the stock overlayfs snapshotter, with ours built in, and with ours as a proxy.
//
//	measure [-tree DIR] [-rounds N] [-time DURATION]
//
// The image is busybox and one gzip layer that holds the tree. The daemons take
// turns, in an order that rotates, and each figure is the median time of a whole
// ctr command, begun after a sync. Each daemon has its defaults: ours flush every
// layer, and the stock one flushes none.
package main

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/unionkit/unionkit/examples/containerd/internal/node"
	"github.com/unionkit/unionkit/examples/internal/sandbox"
	"github.com/unionkit/unionkit/whiteout"
)

const imageName = "localhost/measure:latest"

var (
	tree   = flag.String("tree", "", "the `DIR` to make the layer of (default: the Go installation)")
	copied = flag.String("copy", "src/cmd", "the `PATH` in the tree that a container copies for the large commit")
	rounds = flag.Int("rounds", 7, "the most rounds to run")
	budget = flag.Duration("time", 2*time.Minute, "begin no round after this long")
)

// The steps of a round, in the order of the report.
const (
	stepImport      = "Import"
	stepUnpack      = "Unpack alone"
	stepSmallCommit = "Commit one file"
	stepLargeCommit = "Commit a copied tree"
)

// A contender is one daemon and its results.
type contender struct {
	*node.Node
	times map[string][]time.Duration
	size  int // of the large commit's gzip layer
}

func main() {
	flag.Parse()
	err := errors.New("containerd needs root")
	if os.Geteuid() == 0 {
		err = sandbox.Enter()
	}
	ctx := sandbox.Context()
	if err == nil {
		err = measure(ctx)
	}
	sandbox.Exit(ctx, "measure", 0, 1, err)
}

func measure(ctx context.Context) (err error) {
	if _, err := exec.LookPath("igzip"); err != nil {
		return fmt.Errorf("stock containerd is at its fastest with igzip, from the package isal: %w", err)
	}
	var contenders []*contender
	for _, mode := range []node.Mode{node.Stock, node.TakenOver, node.Proxy} {
		n, startErr := node.Start(ctx, mode)
		if startErr != nil {
			return startErr
		}
		defer func() { err = errors.Join(err, n.Close()) }()
		contenders = append(contenders, &contender{Node: n, times: map[string][]time.Duration{}})
	}
	archive := filepath.Join(contenders[0].Dir, "measure.tar")
	if err := saveImage(ctx, archive); err != nil {
		return err
	}
	start := time.Now()
	for round := 0; round == 0 || round < *rounds && time.Since(start) < *budget; round++ {
		for i := range contenders {
			c := contenders[(round+i)%len(contenders)]
			if err := c.round(ctx, archive); err != nil {
				return fmt.Errorf("%s: %w", c.Mode, err)
			}
		}
	}
	report(contenders)
	return nil
}

func saveImage(ctx context.Context, archive string) error {
	if *tree == "" {
		out, err := node.Output(exec.CommandContext(ctx, "go", "env", "GOROOT"))
		if err != nil {
			return err
		}
		*tree = strings.TrimSpace(string(out))
	}
	// Compressed by the standard library, as most layers in registries are.
	var layer bytes.Buffer
	compressor := gzip.NewWriter(&layer)
	result, err := whiteout.Diff(ctx, compressor, *tree, whiteout.DiffOptions{Format: whiteout.Flat, Filter: wholeSeconds})
	if err := errors.Join(err, compressor.Close()); err != nil {
		return err
	}
	fmt.Printf("The layer has %d entries and %.0f MB, or %.0f MB in gzip.\n", result.Entries, float64(result.TarSize)/1e6, float64(layer.Len())/1e6)
	busybox, err := node.Busybox()
	if err != nil {
		return err
	}
	return node.Image{layer.Bytes(), busybox}.Save(archive, imageName)
}

func wholeSeconds(h *tar.Header) (bool, error) {
	h.ModTime = h.ModTime.Truncate(time.Second)
	return true, nil
}

// round starts and ends with an empty store.
func (c *contender) round(ctx context.Context, archive string) error {
	var failure error
	// do runs cmd unless an earlier one has failed, and times it if step has a name.
	do := func(step string, cmd *exec.Cmd) (out []byte) {
		if failure != nil {
			return nil
		}
		if step != "" {
			syscall.Sync()
		}
		start := time.Now()
		out, failure = node.Output(cmd)
		c.times[step] = append(c.times[step], time.Since(start))
		return out
	}
	do(stepImport, c.Ctr(ctx, "images", "import", archive))
	do("", c.Run(ctx, imageName, "small", "sh", "-c", "echo changed >/note"))
	do(stepSmallCommit, c.Ctr(ctx, "snapshots", "diff", "small"))
	do("", c.Run(ctx, imageName, "large", "cp", "-a", "/"+*copied, "/copy"))
	c.size = len(do(stepLargeCommit, c.Ctr(ctx, "snapshots", "diff", "large")))
	do("", c.Ctr(ctx, "containers", "rm", "small", "large"))
	if failure == nil {
		failure = c.RemoveImages(ctx, imageName)
	}

	do("", c.Ctr(ctx, "images", "import", "--no-unpack", archive))
	listing := strings.Fields(string(do("", c.Ctr(ctx, "images", "ls"))))
	if failure != nil {
		return failure
	}
	manifest := slices.IndexFunc(listing, func(word string) bool { return strings.HasPrefix(word, "sha256:") })
	if manifest < 0 {
		return fmt.Errorf("no digest in the list of images: %q", listing)
	}
	do(stepUnpack, c.Ctr(ctx, "snapshots", "unpack", listing[manifest]))
	return errors.Join(failure, c.RemoveImages(ctx, imageName))
}

func report(contenders []*contender) {
	fmt.Printf("Medians of %d rounds in ms, with the range and the speed relative to stock.\n\n", len(contenders[0].times[stepImport]))
	fmt.Println("| Step | Stock | Built in | Proxy |\n|---|---|---|---|")
	median := func(times []time.Duration) float64 {
		slices.Sort(times)
		return (times[len(times)/2] + times[(len(times)-1)/2]).Seconds() / 2 * 1000
	}
	for _, step := range []string{stepImport, stepUnpack, stepSmallCommit, stepLargeCommit} {
		fmt.Printf("| %s |", step)
		stock := median(contenders[0].times[step])
		for _, c := range contenders {
			times := c.times[step]
			middle := median(times)
			fmt.Printf(" %.0f (%.0f-%.0f), %.2fx |", middle, slices.Min(times).Seconds()*1000, slices.Max(times).Seconds()*1000, stock/middle)
		}
		fmt.Println()
	}
	fmt.Print("| That commit's size, MB |")
	for _, c := range contenders {
		fmt.Printf(" %.1f |", float64(c.size)/1e6)
	}
	fmt.Println()
}
