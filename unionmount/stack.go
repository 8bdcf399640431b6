package unionmount

import "context"

// A Stack is a set of layers that can be mounted as one tree. The Stack types
// of the overlay and aufs packages are two.
type Stack interface {
	// Mount mounts the stack on target, which exists. If it fails it leaves
	// nothing mounted.
	Mount(ctx context.Context, target string) error

	// Verify returns nil if target shows this very stack, all of it. The error
	// matches [ErrMismatch] if target shows something else, and
	// procmounts.ErrNotMounted if it is no mount point. It matches ENOTCONN
	// if target has this stack's FUSE mount, but the server has ended.
	Verify(ctx context.Context, target string) error

	// Key is equal for stacks that mount the same.
	Key() string
}
