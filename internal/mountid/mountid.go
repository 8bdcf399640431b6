// Package mountid tells which mount a path is on, and whether it is that
// mount's root, without reading the mount table or waiting for the filesystem.
package mountid

// Point describes the mount that a path leads to.
type Point struct {
	// IsRoot says that the path is a mount point.
	IsRoot bool
	// ID is the mount's id, or 0 where /proc is missing on an old kernel.
	ID uint64
	// Unique says that ID is of the kind that is never reused (Linux 6.8) and
	// that statmount takes. Otherwise it is the id in the mount table.
	Unique bool
	// Dev and Ino are the file's, or 0 where the filesystem would not say.
	Dev, Ino uint64
}
