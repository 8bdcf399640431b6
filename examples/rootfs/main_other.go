//go:build !linux

package main

import "log"

func main() {
	parseFlags()
	log.Fatal("rootfs: overlay mounts need Linux")
}
