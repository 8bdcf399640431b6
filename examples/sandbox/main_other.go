//go:build !linux

package main

import "os"

func main() {
	parseFlags()
	say("overlay mounts need Linux")
	os.Exit(1)
}
