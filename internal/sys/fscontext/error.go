package fscontext

// Error is a call that the kernel refused.
type Error struct {
	Err     error  // the errno
	Message string // empty where the kernel wrote only to its log
}

func (e *Error) Error() string {
	if e.Message == "" {
		return e.Err.Error()
	}
	return e.Err.Error() + " (" + e.Message + ")"
}

func (e *Error) Unwrap() error { return e.Err }
