package mountsys

// This file asks aufs for its branches. They are also in /sys/fs/aufs, but reading those
// of a mount that is ending crashes the kernel: aufs_kill_sb clears the pointer that
// sysaufs_si_show follows. An open directory keeps the mount from ending.

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"unsafe"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// The direction bits of an ioctl differ between architectures, so they are borrowed.
const (
	IoctlRead  = unix.FS_IOC_GETFLAGS & 0xe0000000
	IoctlWrite = unix.FS_IOC_SETFLAGS & 0xe0000000
)

// From aufs's include/uapi/linux/aufs_type.h.
const (
	AUFSMagic = 0x61756673

	permWritable  = 1
	permWhiteouts = 1 << 12

	branchInfoSize  = 4096
	ioctlBranchInfo = IoctlWrite | branchInfoSize<<16 | 'A'<<8 | 5
)

// An AUFSBranch is one layer of a mounted aufs.
type AUFSBranch struct {
	Path      string
	Writable  bool
	Whiteouts bool
	ID        int16
}

// EachAUFSBranch calls visit for the branches of every aufs among mounts that its mount
// point leads to. It waits for one that is being flushed.
func EachAUFSBranch(ctx context.Context, mounts []*mountinfo.Info, visit func(mount string, branch AUFSBranch)) error {
	isFlushing := func(err error) bool { return errors.Is(err, unix.EAGAIN) }
	for _, m := range mounts {
		if m.FSType != "aufs" {
			continue
		}
		var branches []AUFSBranch
		err := Retry(ctx, defaultTimeout, isFlushing, func() (err error) {
			branches, err = aufsBranchesAt(m.Mountpoint)
			return err
		})
		if isFlushing(err) {
			return fmt.Errorf("listing the branches of %s: %w", m.Mountpoint, err)
		}
		for _, branch := range branches { // after another error the mount has gone, or is out of reach
			visit(m.Mountpoint, branch)
		}
	}
	return nil
}

func aufsBranchesAt(path string) ([]AUFSBranch, error) {
	dir, err := OpenLayer(path)
	if err != nil {
		return nil, err
	}
	defer unix.Close(dir)
	var filesystem unix.Statfs_t
	if err := unix.Fstatfs(dir, &filesystem); err != nil || filesystem.Type != AUFSMagic {
		return nil, err
	}
	return AUFSBranches(dir)
}

// ErrBranchName is the error for a branch that aufs cannot name.
var ErrBranchName = fmt.Errorf("aufs cannot report a path that exceeds a page once escaped: %w", unix.ENAMETOOLONG)

// AUFSBranches lists those of an open directory's aufs, topmost first. If a path is too
// long to report, it returns the branches down to that one, and ENAMETOOLONG.
func AUFSBranches(dir int) ([]AUFSBranch, error) {
	count, err := askBranches(dir, nil)
	if err != nil {
		return nil, err
	}
	// The kernel is not told the buffer's size. Should a branch be added now,
	// it must run into a page that it cannot write, not into Go's heap.
	page := os.Getpagesize()
	size := (count*branchInfoSize + page - 1) / page * page
	buf, err := unix.Mmap(-1, 0, size+page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	defer unix.Munmap(buf) //nolint:errcheck // fails only for a bad address
	err = unix.Mprotect(buf[size:], unix.PROT_NONE)
	if err == nil {
		_, err = askBranches(dir, unsafe.Pointer(&buf[0]))
	}
	if errors.Is(err, unix.EFAULT) {
		now, _ := askBranches(dir, nil)
		if now == count {
			return parseBranches(buf[:size]), ErrBranchName
		}
		err = unix.EAGAIN
	}
	if err != nil {
		return nil, err
	}
	return parseBranches(buf[:size]), nil
}

// askBranches fills buf, or without one returns the number of branches.
func askBranches(dir int, buf unsafe.Pointer) (int, error) {
	count, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(dir), ioctlBranchInfo, uintptr(buf))
	if errno != 0 {
		return -1, errno
	}
	return int(count), nil
}

// parseBranches reads an array of union aufs_brinfo, as far as it is filled.
func parseBranches(buf []byte) []AUFSBranch {
	var branches []AUFSBranch
	for ; len(buf) > 0; buf = buf[branchInfoSize:] {
		perm := binary.NativeEndian.Uint32(buf[4:])
		if perm == 0 {
			break
		}
		branches = append(branches, AUFSBranch{
			Path:      UnescapeOctal(unix.ByteSliceToString(buf[8:branchInfoSize])),
			Writable:  perm&permWritable != 0,
			Whiteouts: perm&(permWritable|permWhiteouts) != 0,
			ID:        int16(binary.NativeEndian.Uint16(buf)),
		})
	}
	return branches
}
