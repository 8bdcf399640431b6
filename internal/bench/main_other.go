//go:build !linux

// Bench compares unionkit with its peers, on Linux.
package main

import "log"

func main() { log.Fatal("bench needs Linux") }
