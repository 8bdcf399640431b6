//go:build !linux

package testenv

import (
	"os"
	"testing"
)

// Main runs the tests. Only Linux has namespaces to enter.
func Main(m *testing.M) { os.Exit(m.Run()) }
