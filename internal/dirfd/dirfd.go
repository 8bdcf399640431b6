// Package dirfd works on files relative to open directories. No call follows a
// final symlink, so a caller who passes one component at a time stays inside
// the directory it started from.
//
// Opening a name does enter whatever is mounted on it. [Mount] tells when that
// has happened, and the functions that walk a tree never let it happen.
package dirfd

import (
	"fmt"
	"runtime/debug"
)

// What follows keeps a panic on one of the library's goroutines from ending
// the program. No caller could recover it there.

// PanicAsError calls fn and returns its error. If fn panics, the error holds the
// panic's value and stack, and wraps the value if that is an error.
func PanicAsError(fn func() error) (err error) {
	defer func() {
		switch value := recover().(type) {
		case nil:
		case error:
			err = fmt.Errorf("panicked: %w\n%s", value, debug.Stack())
		default:
			err = fmt.Errorf("panicked: %v\n%s", value, debug.Stack())
		}
	}()
	return fn()
}
