package unpack

// This file puts a layer on the disk without waiting for what other programs have
// written to the same filesystem.

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
)

type flushMethod int

const (
	// noFlush is for NoSync, and for filesystems in memory.
	noFlush flushMethod = iota
	// byJournal writes each file's data out, and then commits the journal once. It rests
	// on how ext4 and XFS work, not on a promise: a commit takes all earlier changes
	// along, and empties the disk's cache first.
	byJournal
	// byTransaction is for btrfs, which records where a file's data went only some time
	// after writing it. fsync waits for that. One transaction then takes all the rest.
	byTransaction
	// bySyncfs is for every other filesystem, ext4 without a journal included.
	bySyncfs
)

const (
	// maxFlushing is how many files stay open while the disk writes them. When it is
	// reached, the older half is waited for.
	maxFlushing = 64

	// A request to the disk for each small file takes much longer than syncfs, which joins
	// them. So after this many, small files are left for the end, when it is known whether
	// syncfs would wait for others.
	promptFiles = 256

	writeAndWait = unix.SYNC_FILE_RANGE_WAIT_BEFORE | unix.SYNC_FILE_RANGE_WRITE | unix.SYNC_FILE_RANGE_WAIT_AFTER
)

// flusher makes one directory durable. Workers may call it at once, but not during
// barrier, commit or close.
type flusher struct {
	ctx    context.Context
	noSync bool
	method flushMethod
	root   int
	device uint64

	smallFiles atomic.Int64
	postponed  atomic.Int64 // about how many bytes of the page cache they take

	mutex    sync.Mutex
	flushing []int
	// others has a directory of each other filesystem that a Flat layer reaches into.
	others map[uint64]int
}

func newFlusher(ctx context.Context, root int, noSync bool) (*flusher, error) {
	f := &flusher{ctx: ctx, root: root, noSync: noSync}
	if noSync {
		return f, nil
	}
	st, err := dirfd.Inode{FD: root}.Stat()
	if err != nil {
		return nil, err
	}
	var fs unix.Statfs_t
	if err := unix.Fstatfs(root, &fs); err != nil {
		return nil, os.NewSyscallError("fstatfs", err)
	}
	f.device = dirfd.IDOf(&st).Dev
	f.method = methodFor(uint32(fs.Type), f.device)
	return f, nil
}

func methodFor(magic uint32, device uint64) flushMethod {
	switch {
	case magic == unix.TMPFS_MAGIC, magic == unix.RAMFS_MAGIC:
		return noFlush
	case magic == unix.XFS_SUPER_MAGIC, magic == unix.EXT4_SUPER_MAGIC && hasOwnJournal(device):
		return byJournal
	case magic == unix.BTRFS_SUPER_MAGIC:
		return byTransaction
	}
	return bySyncfs
}

// hasOwnJournal reports whether an ext4 is known to have a journal on its own device.
// The kernel names such a journal after the device and its inode, which is number 8.
func hasOwnJournal(device uint64) bool {
	path, err := os.Readlink(fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(device), unix.Minor(device)))
	return err == nil && unix.Access("/proc/fs/jbd2/"+filepath.Base(path)+"-8", unix.F_OK) == nil
}

// startWriting has the disk begin on a range of a file, or with length 0 on all the rest.
func (f *flusher) startWriting(fd int, offset, length int64) {
	if f.method != noFlush { // only a hint: whoever waits gets the error
		_ = unix.SyncFileRange(fd, offset, length, unix.SYNC_FILE_RANGE_WRITE)
	}
}

// closeFile takes over a file that has data. The error may be an earlier file's.
func (f *flusher) closeFile(fd int) error {
	if f.method == noFlush || f.method == bySyncfs {
		return closeFD(fd)
	}
	f.startWriting(fd, 0, 0)
	var older []int
	f.mutex.Lock()
	f.flushing = append(f.flushing, fd)
	if len(f.flushing) == maxFlushing {
		older, f.flushing = f.flushing[:maxFlushing/2], f.flushing[maxFlushing/2:]
	}
	f.mutex.Unlock()
	return f.waitAndClose(older)
}

// closeOrPostpone is closeFile for a file in a directory that holds nothing but the layer.
func (f *flusher) closeOrPostpone(fd int, size int64) error {
	if f.method != byJournal || size > largestQueuedFile || f.smallFiles.Add(1) <= promptFiles {
		return f.closeFile(fd)
	}
	f.postponed.Add(size + int64(os.Getpagesize()))
	return closeFD(fd)
}

// flushPostponed takes syncfs if that has no more to write for others than for the layer.
func (f *flusher) flushPostponed() error {
	own := f.postponed.Swap(0)
	if own == 0 {
		return nil
	}
	if unwrittenBytes() > 2*own {
		err := dirfd.EachFile(f.ctx, f.root, f.closeFile)
		if !errors.Is(err, unix.EACCES) { // a mode may shut the owner out
			return err
		}
	}
	return syncfs(f.root)
}

// unwrittenBytes returns what the whole host has yet to write, or much if that is unknown.
func unwrittenBytes() (total int64) {
	info, _ := os.ReadFile("/proc/meminfo")
	for _, field := range []string{"\nDirty:", "\nWriteback:"} {
		_, rest, _ := strings.Cut(string(info), field)
		var kib int64
		if _, err := fmt.Sscan(rest, &kib); err != nil {
			return math.MaxInt64
		}
		total += kib << 10
	}
	return total
}

func closeFD(fd int) error { return os.NewSyscallError("close", unix.Close(fd)) }

func (f *flusher) waitAndClose(files []int) error {
	errs := make([]error, len(files))
	finish := func(i int) { errs[i] = errors.Join(f.waitForData(files[i]), closeFD(files[i])) }
	var running sync.WaitGroup
	for i := range files {
		if f.method != byTransaction {
			finish(i)
			continue
		}
		running.Add(1)
		go func() { // calls of fsync that overlap share one write of btrfs's log
			defer running.Done()
			finish(i)
		}()
	}
	running.Wait()
	return errors.Join(errs...)
}

// waitForData returns when no later change can reach the disk before the file's data.
func (f *flusher) waitForData(fd int) error {
	switch f.method {
	case noFlush:
		return nil
	case byJournal:
		return os.NewSyscallError("sync_file_range", dirfd.RetryEINTR(func() error { return unix.SyncFileRange(fd, 0, 0, writeAndWait) }))
	}
	return dirfd.Fsync(fd)
}

// include makes what was written to w, if that is a file, durable no later than the layer.
func (f *flusher) include(w io.Writer) error {
	file, isFile := w.(syscall.Conn)
	if f.noSync || !isFile {
		return nil
	}
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) {
		st, statErr := dirfd.Inode{FD: int(fd)}.Stat()
		sharesJournal := f.method == byJournal && statErr == nil && dirfd.IDOf(&st).Dev == f.device
		if sharesJournal && st.Mode&unix.S_IFMT == unix.S_IFREG {
			err = f.waitForData(int(fd))
		} else {
			err = dirfd.Fsync(int(fd))
		}
	})
	return errors.Join(controlErr, err)
}

// includeFilesystem is for a directory of a Flat tree that lies on the given device.
func (f *flusher) includeFilesystem(dir dirfd.Inode, device uint64) error {
	_, known := f.others[device]
	if f.noSync || device == f.device || known {
		return nil
	}
	fd, err := dirfd.OpenDir(dir.FD, dir.Name)
	if err != nil {
		return err
	}
	if f.others == nil {
		f.others = map[uint64]int{}
	}
	f.others[device] = fd
	return nil
}

// orderRoot keeps later changes from reaching the disk before those to the root.
func (f *flusher) orderRoot() error {
	if f.method == noFlush || f.method == byJournal {
		return nil
	}
	return dirfd.Fsync(f.root)
}

// barrier keeps later changes from reaching the disk before all that came so far.
func (f *flusher) barrier() error {
	if err := f.flushPostponed(); err != nil {
		return err
	}
	files := f.flushing
	f.flushing = nil
	if err := f.waitAndClose(files); err != nil {
		return err
	}
	switch f.method {
	case byTransaction:
		return commitBtrfs(f.root)
	case bySyncfs:
		return syncfs(f.root)
	}
	return nil
}

// commit returns when all changes so far are on the disk.
func (f *flusher) commit() error {
	for _, dir := range f.others {
		if err := syncfs(dir); err != nil {
			return err
		}
	}
	if err := f.barrier(); err != nil || f.method != byJournal {
		return err
	}
	// fsync commits only as far as the inode's own last change, so change its ctime.
	if err := unix.Fchown(f.root, -1, -1); err != nil {
		return syncfs(f.root)
	}
	return dirfd.Fsync(f.root)
}

// syncfs ends with an fsync, since ext4 without a journal empties the disk's cache
// before its last writes.
func syncfs(dir int) error {
	if err := unix.Syncfs(dir); err != nil {
		return os.NewSyscallError("syncfs", err)
	}
	return dirfd.Fsync(dir)
}

// commitBtrfs commits the running transaction. Unlike syncfs, it starts no writing of data.
func commitBtrfs(dir int) error {
	var transaction uint64
	for _, request := range []uintptr{dirfd.BtrfsStartSync, dirfd.BtrfsWaitSync} {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(dir), request, uintptr(unsafe.Pointer(&transaction)))
		if errno != 0 {
			return syncfs(dir) // which also knows whether the disk has failed
		}
	}
	return nil
}

func (f *flusher) close() {
	for _, fd := range f.flushing {
		unix.Close(fd)
	}
	for _, fd := range f.others {
		unix.Close(fd)
	}
}
