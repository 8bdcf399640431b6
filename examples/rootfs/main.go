// Rootfs scans, unpacks and mounts the layers of an image, and can run a command
// in the result. It can also export the image as one flat tar.
//
//	rootfs [-image PATH] [-ref NAME] [-commit OUT.tar] [-- COMMAND...]
//	rootfs [-image PATH] [-ref NAME] -export OUT.tar
//
// With no image it makes a demo image in memory. It needs no privilege, and
// leaves nothing behind. It is no sandbox: run only images that you trust.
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
