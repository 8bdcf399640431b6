package record

import (
	"os"

	"golang.org/x/sys/unix"
)

// A Claim says what a directory is being used for. It is a read lock on one byte,
// which belongs to an open file and so ends with the last process that has that open.
// Unlike flock, it leaves the directory free for the caller's own locks.
type Claim int64

const (
	// AsUpper is held while a directory is being mounted as an upper, and by
	// fuse-overlayfs on its upper and work directories.
	AsUpper Claim = iota
	// AsLower is held by fuse-overlayfs on its lowers.
	AsLower
	// Asking is held while the kernel is asked whether a lower is some mount's upper.
	Asking
)

// Take makes the claim on a directory that is open for reading, whoever else has it.
func (c Claim) Take(dir int) error { return c.set(dir, unix.F_RDLCK) }

// Drop ends the claim, also in a forked child that has yet to close its descriptors.
func (c Claim) Drop(dir int) {
	_ = c.set(dir, unix.F_UNLCK) // closing dir will end it too
}

func (c Claim) set(dir int, kind int16) error {
	lock := unix.Flock_t{Type: kind, Start: int64(c), Len: 1}
	return os.NewSyscallError("fcntl", unix.FcntlFlock(uintptr(dir), unix.F_OFD_SETLK, &lock))
}

// IsHeld reports whether another open file has the claim on the directory.
func (c Claim) IsHeld(dir int) (bool, error) { return isLocked(dir, int64(c), 1) }

// IsClaimed reports whether fuse-overlayfs uses the directory, or a mount is under way.
func IsClaimed(dir int) (bool, error) { return isLocked(dir, int64(AsUpper), int64(Asking)+1) }

func isLocked(dir int, start, length int64) (bool, error) {
	lock := unix.Flock_t{Type: unix.F_WRLCK, Start: start, Len: length}
	err := unix.FcntlFlock(uintptr(dir), unix.F_OFD_GETLK, &lock)
	return err == nil && lock.Type != unix.F_UNLCK, os.NewSyscallError("fcntl", err)
}
