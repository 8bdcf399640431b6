package dirfd

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// maxPasses bounds the work on a tree that another process keeps filling. A
// quiet tree takes three passes at most, or a few more on a filesystem that
// skips entries when a directory changes during a listing.
const maxPasses = 32

// RemoveAll removes name from the open directory dir, with all that is below it,
// whatever the depth and the modes. An absent name is not an error.
//
// It removes nothing from another mount than that of root, which is dir or an
// open directory above it. If dir is on another mount, or name is or holds a
// mount point, the error matches EBUSY.
//
// It uses several goroutines and at most 36 descriptors, but needs only three, so
// that it can clean up after a caller who has run out of them.
func RemoveAll(ctx context.Context, root, dir int, name string) error {
	if err := requireSameMount(root, dir); err != nil {
		return &os.PathError{Op: "remove", Path: name, Err: err}
	}
	isDir, err := unlink(dir, name)
	switch {
	case isDir:
		return removeInPasses(ctx, dir, name, false)
	case err == nil || errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENAMETOOLONG):
		return nil
	}
	return &os.PathError{Op: "remove", Path: name, Err: err}
}

// Destroy is RemoveAll that also lifts the immutable and append-only flags and the
// read-only flag of subvolumes, where the caller may.
func Destroy(ctx context.Context, dir int, name string) error {
	err := RemoveAll(ctx, dir, dir, name)
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.EROFS) {
		return removeInPasses(ctx, dir, name, true)
	}
	return err
}

// Clear is RemoveAll for every name in dir.
func Clear(ctx context.Context, root, dir int) error {
	if err := requireSameMount(root, dir); err != nil {
		return err
	}
	return removeInPasses(ctx, dir, "", false)
}

// removeInPasses walks until it finds nothing. The first pass does nearly all the
// work, in parallel, and leaves the directories that its walkers shared.
func removeInPasses(ctx context.Context, dir int, name string, unlock bool) error {
	for pass := range maxPasses {
		r := remover{unlock: unlock}
		w := walk{op: "remove", visitor: &r, fewDescriptors: pass > 0 || unlock}
		err := w.run(ctx, dir, name)
		if !w.fewDescriptors && isOutOfDescriptors(err) {
			continue
		}
		if err != nil || !r.foundAny.Load() {
			return err
		}
	}
	return fmt.Errorf("another process keeps adding files to what is being removed: %w", unix.ENOTEMPTY)
}

// remover is the visitor that deletes.
type remover struct {
	unlock   bool
	foundAny atomic.Bool
}

func (r *remover) found() {
	if !r.foundAny.Load() { // a store would move the cache line between processors
		r.foundAny.Store(true)
	}
}

func (r *remover) file(dir int, name string) (isDir bool, err error) {
	isDir, err = unlink(dir, name)
	if r.unlock && (errors.Is(err, unix.EPERM) || errors.Is(err, unix.EROFS)) {
		isDir, err = unlinkLocked(dir, name, err)
	}
	if err == nil {
		r.found()
	}
	return isDir, err
}

func (r *remover) enter(dir int, name string) (*level, error) {
	r.found()
	sub, _, err := openLevel(dir, name, 0o700)
	// An empty directory can go without being opened.
	if err != nil && unlinkat(dir, name, unix.AT_REMOVEDIR) == nil {
		return nil, nil
	}
	if err == nil && r.unlock {
		Unlock(sub.fd)
	}
	return sub, err
}

func (r *remover) leave(dir int, sub *level) error {
	err := unlinkat(dir, sub.name, unix.AT_REMOVEDIR)
	if errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.EEXIST) || errors.Is(err, unix.ENOENT) {
		return nil // the next pass will see
	}
	return err
}

// unlink removes name unless it is a directory.
func unlink(dir int, name string) (isDir bool, err error) {
	err = unlinkat(dir, name, 0)
	if errors.Is(err, unix.EISDIR) {
		return true, nil
	}
	return false, err
}

// unlinkat relies on every kernel's refusal to remove a mount point.
func unlinkat(dir int, name string, flags int) error {
	err := uninterrupted("unlinkat", func() error { return unix.Unlinkat(dir, name, flags) })
	if errors.Is(err, unix.EBUSY) {
		return ErrOtherMount
	}
	return err
}

// What follows lifts what keeps even root from deleting a file: the immutable and
// append-only flags, and the read-only flag of a btrfs subvolume.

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
