package dirfd

// This file keeps a panic on one of the library's goroutines from ending
// the program. No caller could recover it there.

import (
	"fmt"
	"runtime/debug"
)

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
