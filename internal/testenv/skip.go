// Package testenv gives tests a real kernel to mount on without touching the
// host's mount table, and accounts for every test that has to be skipped.
package testenv

import (
	"os"
	"slices"
	"strings"
	"testing"
)

// maySkipEnv lists, separated by commas, what the machine is expected to lack.
const maySkipEnv = "UNIONKIT_MAY_SKIP"

// Skip skips the test because the machine lacks need, a short word such as
// "aufs" or "root". When UNIONKIT_MAY_SKIP is set and does not list need, the
// test fails instead, so that a broken probe cannot hide behind a skip.
func Skip(t testing.TB, need, reason string) {
	t.Helper()
	expected, strict := os.LookupEnv(maySkipEnv)
	if strict && !slices.Contains(strings.Split(expected, ","), need) {
		t.Fatalf("unexpected skip: needs %s: %s", need, reason)
	}
	t.Skipf("needs %s: %s", need, reason) //nolint:forbidigo // the one place that skips
}
