// Rootfs scans, unpacks and mounts the layers of an image, and can run a command
// in the result. It can also export the image as one flat tar.
//
//	rootfs [-image PATH] [-ref NAME] [-commit OUT.tar] [-- COMMAND...]
//	rootfs [-image PATH] [-ref NAME] -export OUT.tar
//
// With no image it makes a demo image in memory. It needs no privilege, and
// leaves nothing behind in $TMPDIR. An ordinary user loses the image's owners and
// devices, and is told how many.
//
// PATH may be compressed with gzip, zstd or bzip2. NAME is a name, tag or digest, from
// which docker.io/library/ and :latest may be left out. Artifacts, signatures and other
// platforms are passed over. Every layer is checked against its digest.
//
// COMMAND has the image's environment, a pid namespace, /proc and a small /dev. That is
// no security boundary: run only images that you trust. Standard output and the exit
// status are the command's, except for 125 if rootfs fails, 126 if the command cannot run
// and 127 if it is not found. -commit writes its changes even if it fails.
package main

import (
	"flag"
	"fmt"
	"os"

	"github.com/unionkit/unionkit/examples/internal/sandbox"
)

type options struct {
	image, ref     string
	commit, export string
	command        []string
}

func parseFlags() options {
	var opts options
	flags := flag.NewFlagSet("rootfs", flag.ExitOnError)
	flags.StringVar(&opts.image, "image", "", "`PATH` of an OCI layout (folder or archive) or a docker save archive")
	flags.StringVar(&opts.ref, "ref", "", "tag or `NAME` of the image, if PATH holds several (default: the first)")
	flags.StringVar(&opts.commit, "commit", "", "write what COMMAND changed to `OUT.tar`, or .tar.gz or .tar.zst")
	flags.StringVar(&opts.export, "export", "", "write the image's whole tree to `OUT.tar`, or .tar.gz or .tar.zst, and mount nothing")
	flags.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: rootfs [-image PATH] [-ref NAME] [-commit OUT.tar] [-- COMMAND...]")
		fmt.Fprintln(os.Stderr, "       rootfs [-image PATH] [-ref NAME] -export OUT.tar")
		flags.PrintDefaults()
	}
	_ = flags.Parse(os.Args[1:]) // exits on an error
	opts.command = flags.Args()
	problem := ""
	switch {
	case opts.export != "" && (opts.commit != "" || len(opts.command) > 0):
		problem = "-export takes no COMMAND and no -commit"
	case opts.commit != "" && len(opts.command) == 0:
		problem = "-commit needs a COMMAND"
	case opts.image == "" && (opts.ref != "" || len(opts.command) > 0):
		problem = "-ref and COMMAND need -image: the demo image has no programs"
	default:
		return opts
	}
	fmt.Fprintln(os.Stderr, "rootfs:", problem)
	flags.Usage()
	os.Exit(sandbox.StatusUsage)
	return opts
}
