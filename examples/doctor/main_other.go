//go:build !linux

package main

import "log"

func main() {
	parseFlags()
	log.Fatal("doctor: overlay mounts need Linux")
}
