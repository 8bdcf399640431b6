package aufsctl

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/mountsys"
)

// From aufs's include/uapi/linux/aufs_type.h.
const (
	Magic     = mountsys.AUFSMagic
	rootInode = 2

	ioctlBranchFD  = mountsys.IoctlWrite | 8<<16 | 'A'<<8 | 2
	ioctlInodeBusy = mountsys.IoctlRead | mountsys.IoctlWrite | 24<<16 | 'A'<<8 | 3
)

const openDir = unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC

var (
	// ErrNotAUFS says that a path is on another filesystem.
	ErrNotAUFS = errors.New("not an aufs")
	// ErrNotRoot says that a path is on aufs but cannot reach all its names.
	ErrNotRoot = errors.New("not the root of its aufs")
	// ErrMaintenance says that another thread is in pseudo-link maintenance
	// mode. To unmount meanwhile would hang for good.
	ErrMaintenance = fmt.Errorf("aufs is in pseudo-link maintenance mode: %w", unix.EBUSY)
)

// IsTransient reports whether an operation that failed with err may work later.
func IsTransient(err error) bool {
	return errors.Is(err, unix.EBUSY) || errors.Is(err, unix.EAGAIN)
}

// InKernel reports whether the kernel may have aufs loaded.
func InKernel() bool {
	return unix.Access("/proc/fs/aufs", unix.F_OK) == nil || unix.Access("/proc/fs", unix.F_OK) != nil
}

// FS is an open directory of an aufs. It keeps the mount busy, which turns a
// concurrent unmount into EBUSY where it could otherwise hang.
type FS struct {
	fd       int
	path     string
	dev      uint64
	isRoot   bool
	readOnly bool
}

// Open opens the directory path. It fails with ErrNotAUFS on any other filesystem.
func Open(path string) (*FS, error) {
	fd, err := unix.Open(path, openDir, 0)
	if errors.Is(err, unix.EAGAIN) {
		return nil, ErrMaintenance
	}
	if err != nil {
		return nil, pathError("open", path, err)
	}
	f := &FS{fd: fd, path: path}
	if err := f.describe(); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

func (f *FS) describe() error {
	var (
		fsStat unix.Statfs_t
		stat   unix.Stat_t
	)
	err := unix.Fstatfs(f.fd, &fsStat)
	if err == nil && fsStat.Type != Magic {
		return ErrNotAUFS
	}
	if err == nil {
		err = unix.Fstat(f.fd, &stat)
	}
	if errors.Is(err, unix.EAGAIN) {
		return ErrMaintenance
	}
	if err != nil {
		return pathError("stat", f.path, err)
	}
	f.dev = dirfd.IDOf(&stat).Dev
	f.isRoot = stat.Ino == rootInode
	f.readOnly = fsStat.Flags&unix.ST_RDONLY != 0
	return nil
}

// Close releases the mount.
func (f *FS) Close() { unix.Close(f.fd) }

// IsRoot reports whether f is the root directory of its filesystem.
func (f *FS) IsRoot() bool { return f.isRoot }

// Writable reports whether anything can be written through f's mount.
func (f *FS) Writable() bool {
	if f.readOnly {
		return false
	}
	fd, err := f.openBranch(nil)
	if err == nil {
		unix.Close(fd)
	}
	return !errors.Is(err, unix.ENOENT)
}

// Branches is mountsys.AUFSBranches for f.
func (f *FS) Branches() ([]mountsys.AUFSBranch, error) {
	branches, err := mountsys.AUFSBranches(f.fd)
	if err != nil {
		err = pathError("list branches of", f.path, err)
	}
	return branches, err
}

// branchRequest is struct aufs_wbr_fd.
type branchRequest struct {
	_  uint32
	id int16
	_  int16
}

// openBranch opens the root of a writable branch: the first if request is nil.
func (f *FS) openBranch(request *branchRequest) (int, error) {
	// aufs never sets close-on-exec, even on request.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fd, err := f.ioctl(ioctlBranchFD, unsafe.Pointer(request))
	if err != nil {
		return -1, pathError("open writable branch of", f.path, err)
	}
	unix.CloseOnExec(fd)
	return fd, nil
}

// includesAllWritable reports whether f has no writable branch but those listed.
// It tries every id, which is slow but needs no path.
func (f *FS) includesAllWritable(listed []mountsys.AUFSBranch) bool {
	// Ids wrap around in kernels built for 127 branches, so roots are counted.
	roots := make(map[dirfd.ID]bool)
	for id := range int16(math.MaxInt16) {
		fd, err := f.openBranch(&branchRequest{id: id})
		if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) { // no such branch, or a read-only one
			continue
		}
		if err != nil {
			return false
		}
		var st unix.Stat_t
		err = unix.Fstat(fd, &st)
		unix.Close(fd)
		if err != nil {
			return false
		}
		roots[dirfd.IDOf(&st)] = true
	}
	writable := slices.DeleteFunc(slices.Clone(listed), func(b mountsys.AUFSBranch) bool { return !b.Writable })
	return len(roots) == len(writable)
}

// branchInode returns the inode number that the file with the aufs number inode
// has in the branch at index, or 0 if it is not there or not in memory.
func (f *FS) branchInode(inode uint64, index int) (uint64, error) {
	request := struct { // aufs_ibusy
		inode, branchInode uint64
		index              int16
		_                  [3]int16
	}{inode: inode, index: int16(index)}
	if _, err := f.ioctl(ioctlInodeBusy, unsafe.Pointer(&request)); err != nil {
		return 0, pathError("look up pseudo-link in", f.path, err)
	}
	return request.branchInode, nil
}

func (f *FS) ioctl(request uintptr, arg unsafe.Pointer) (int, error) {
	result, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(f.fd), request, uintptr(arg))
	if errno != 0 {
		return -1, errno
	}
	return int(result), nil
}

func pathError(op, path string, err error) error {
	return &fs.PathError{Op: op, Path: path, Err: err}
}
