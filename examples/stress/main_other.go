//go:build !linux

package main

import "log"

func main() {
	parseFlags()
	log.Fatal("stress: union mounts need Linux")
}
