// Doctor says which layer format and mount settings to use in a directory, what
// overlayfs can do there, which known problems this kernel is likely to have, and
// what I/O through an overlay costs.
//
//	doctor [-json] [DIR]
//
// DIR defaults to $TMPDIR. It needs 130 MiB there for a few seconds, and leaves
// nothing behind. An ordinary user gets the answers for a user namespace.
//
// Each time is a median of up to 61 rounds, in which the same work alternates between
// DIR and an overlay. A ratio above the usual one gets the verdict "slow".
package main

import (
	"flag"
	"fmt"
	"os"
)

func parseFlags() (dir string, asJSON bool) {
	flags := flag.NewFlagSet("doctor", flag.ExitOnError)
	flags.BoolVar(&asJSON, "json", false, "print JSON in place of tables")
	flags.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: doctor [-json] [DIR]")
		flags.PrintDefaults()
	}
	_ = flags.Parse(os.Args[1:]) // exits on an error
	switch flags.NArg() {
	case 0:
		dir = os.TempDir()
	case 1:
		dir = flags.Arg(0)
	default:
		flags.Usage()
		os.Exit(2)
	}
	return dir, asJSON
}
