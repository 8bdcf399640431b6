// Stress puts the mount manager under the load of a busy container host: it
// mounts N containers, mounts N more while unmounting the first, and unmounts the
// rest. It prints a table of the stages, and ends by checking that no mount,
// descriptor or goroutine is left.
//
//	stress [-n 1000] [-parallel 100] [-depth 10] [-fs overlay|aufs] [-baseline] [-deferred N] [-quiet]
//
// It works in $TMPDIR, in a mount namespace of its own. Overlay needs no root.
package main

import (
	"flag"
	"fmt"
	"os"
)

type config struct {
	count, parallel, depth int
	fsType                 string
	baseline               bool
	deferred               int
	quiet                  bool
}

func parseFlags() config {
	var c config
	flag.IntVar(&c.count, "n", 1000, "containers in each of the two batches")
	flag.IntVar(&c.parallel, "parallel", 100, "calls of each kind under way at once")
	flag.IntVar(&c.depth, "depth", 10, "lower layers of each container")
	flag.StringVar(&c.fsType, "fs", "overlay", "overlay or aufs")
	flag.BoolVar(&c.baseline, "baseline", false, "run again with one lock around every call, and compare")
	flag.IntVar(&c.deferred, "deferred", 0, "overlay teardowns that may be left to the background")
	flag.BoolVar(&c.quiet, "quiet", false, "print no progress")
	flag.Parse()
	switch {
	case flag.NArg() > 0:
		badUsage("unexpected argument " + flag.Arg(0))
	case min(c.count, c.parallel, c.depth) < 1 || c.deferred < 0:
		badUsage("-n, -parallel and -depth must be at least 1, and -deferred at least 0")
	case c.fsType != "overlay" && c.fsType != "aufs":
		badUsage("-fs must be overlay or aufs")
	}
	return c
}

func badUsage(reason string) {
	fmt.Fprintln(os.Stderr, "stress:", reason)
	flag.PrintDefaults()
	os.Exit(2)
}
