//go:build !linux

package main

import "log"

func main() {
	parseFlags()
	log.Fatal("lazyfs: overlay mounts need Linux")
}
