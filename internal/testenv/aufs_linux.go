package testenv

import (
	"bytes"
	"os"
	"testing"

	"gotest.tools/v3/assert"
)

// HasAUFS reports whether the kernel has aufs loaded.
func HasAUFS(t testing.TB) bool {
	t.Helper()
	filesystems, err := os.ReadFile("/proc/filesystems")
	assert.NilError(t, err)
	return bytes.Contains(filesystems, []byte("\taufs\n"))
}

// NeedAUFS skips the test unless it can mount aufs.
func NeedAUFS(t testing.TB) {
	t.Helper()
	if !HasAUFS(t) {
		Skip(t, "aufs", "not in /proc/filesystems")
	}
	NeedRoot(t)
}
