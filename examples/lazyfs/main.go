// Lazyfs serves uncompressed layer tars, without unpacking them, as FUSE lower
// layers of an overlay, and shows what it saves to turn xattrs off for the layers
// that need none.
//
//	lazyfs [-run SCRIPT] [LAYER.tar...]
//
// Layers are given lowest first; with none it makes its own. It walks the merged
// tree with xattrs on and as the scanner advises, and prints the requests and the
// server's CPU time. With -run it runs a shell script in the merged tree instead.
// It must be able to open /dev/fuse.
package main

import (
	"flag"
	"fmt"
	"os"
)

func parseFlags() (script string, tars []string) {
	flags := flag.NewFlagSet("lazyfs", flag.ExitOnError)
	flags.StringVar(&script, "run", "", "run `SCRIPT` with sh in the merged tree, in place of measuring")
	flags.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: lazyfs [-run SCRIPT] [LAYER.tar...]")
		flags.PrintDefaults()
	}
	_ = flags.Parse(os.Args[1:]) // exits on an error
	return script, flags.Args()
}
