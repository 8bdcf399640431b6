package dirfd

// This file lifts what keeps even root from deleting a file: the immutable and
// append-only flags, and the read-only flag of a btrfs subvolume.

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The direction bits of an ioctl's number differ between processors, so they are taken
// from numbers that x/sys has.
const (
	ioctlSizeAndType = 1<<29 - 1
	btrfsRead        = unix.FS_IOC_GETFLAGS&^ioctlSizeAndType | 8<<16 | 0x94<<8
	btrfsWrite       = unix.FS_IOC_SETFLAGS&^ioctlSizeAndType | 8<<16 | 0x94<<8
)

// These are btrfs's ioctls of the same names. Each takes a pointer to 64 bits.
const (
	BtrfsWaitSync       = btrfsWrite | 22
	BtrfsStartSync      = btrfsRead | 24
	btrfsSubvolSetFlags = btrfsWrite | 26
)

const (
	lockFlags          = 0x10 | 0x20 // FS_IMMUTABLE_FL and FS_APPEND_FL
	btrfsSubvolumeRoot = 256         // its inode number
)

// Unlock makes an open directory that is about to be deleted changeable, if the caller
// may. If not, the deletion will say so.
func Unlock(dir int) {
	var fs unix.Statfs_t
	st, err := Inode{FD: dir}.Stat()
	if err == nil && st.Ino == btrfsSubvolumeRoot && unix.Fstatfs(dir, &fs) == nil && uint32(fs.Type) == unix.BTRFS_SUPER_MAGIC {
		var writable uint64
		_, _, _ = unix.Syscall(unix.SYS_IOCTL, uintptr(dir), btrfsSubvolSetFlags, uintptr(unsafe.Pointer(&writable)))
	}
	_, _ = clearLockFlags(dir)
}

// clearLockFlags returns the flags that the file had.
func clearLockFlags(fd int) (uint32, error) {
	flags, err := unix.IoctlGetUint32(fd, unix.FS_IOC_GETFLAGS)
	if err != nil || flags&lockFlags == 0 {
		return flags, err
	}
	return flags, setFlags(fd, flags&^lockFlags)
}

func setFlags(fd int, flags uint32) error {
	return os.NewSyscallError("setting the file's flags", unix.IoctlSetPointerInt(fd, unix.FS_IOC_SETFLAGS, int(flags)))
}

// unlinkLocked is unlink for a file that has refused it. If it has other names,
// which may lie outside the tree, they keep its flags.
func unlinkLocked(dir int, name string, refusal error) (isDir bool, err error) {
	st, err := Inode{FD: dir, Name: name}.Stat()
	switch {
	case err != nil:
		return false, err
	case st.Mode&unix.S_IFMT == unix.S_IFDIR:
		return true, nil
	case st.Mode&unix.S_IFMT != unix.S_IFREG:
		return false, refusal
	}
	fd, err := OpenQuietly(dir, name, 0)
	if err != nil {
		return false, err
	}
	defer unix.Close(fd)
	if err := requireSameMount(dir, fd); err != nil {
		return false, err
	}
	flags, err := clearLockFlags(fd)
	if err != nil || flags&lockFlags == 0 {
		return false, refusal
	}
	err = unlinkat(dir, name, 0)
	if err != nil || st.Nlink > 1 {
		err = errors.Join(err, setFlags(fd, flags))
	}
	return false, err
}
