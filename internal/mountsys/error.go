package mountsys

// KernelError is a call that the kernel refused.
type KernelError struct {
	Err     error  // the errno
	Message string // empty where the kernel wrote only to its log
}

func (e *KernelError) Error() string {
	if e.Message == "" {
		return e.Err.Error()
	}
	return e.Err.Error() + " (" + e.Message + ")"
}

func (e *KernelError) Unwrap() error { return e.Err }
