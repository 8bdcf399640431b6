package record

import (
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
)

const (
	// maxSize is that of the largest xattr, and more than any id map needs.
	maxSize = 64 << 10
	// smallSize fits wherever xattrs do, so that ENOSPC then means a full disk.
	smallSize = 512
	fileMode  = 0o644
	// newFile is the record's file while it is written. It is hidden like File.
	newFile = File + ".new"
)

// ReadPath returns the record of a directory, or the zero Record if it has none. It
// returns ErrUnfinished beside an unfinished one. Its errors name the directory.
func ReadPath(dir string) (Record, error) {
	r, err := Read(dirfd.Inode{FD: unix.AT_FDCWD, Name: dir + "/."})
	if err != nil {
		return r, fmt.Errorf("%s: %w", dir, err)
	}
	return r, nil
}

// Read is ReadPath for an inode.
func Read(dir dirfd.Inode) (Record, error) {
	r, err := find(dir)
	if err == nil && r.Unfinished {
		err = ErrUnfinished
	}
	return r, err
}

// find asks first the place that no container can write to. Of the other two, a
// container can write the one that its mount does not hide, which misleads only
// about its own upper.
func find(dir dirfd.Inode) (Record, error) {
	r, err := readXattr(dir, TrustedXattr)
	if err != nil || r.Exists() {
		return r, err
	}
	inFile, fileErr := readFile(dir)
	if inFile.Exists() && !inFile.Unfinished {
		return inFile, nil
	}
	r, err = readXattr(dir, UserXattr)
	if err != nil || r.Exists() {
		return r, err
	}
	return inFile, fileErr
}

func readXattr(dir dirfd.Inode, name string) (Record, error) {
	text, err := dir.Xattr(name)
	if errors.Is(err, unix.ENODATA) || errors.Is(err, unix.ENOTSUP) {
		return Record{}, nil
	}
	if err != nil {
		return Record{}, fmt.Errorf("reading the layer's record: %w", err)
	}
	return Parse(text)
}

func readFile(dir dirfd.Inode) (Record, error) {
	name := File
	if dir.Name != "" {
		name = dir.Name + "/" + File // not cleaned: ".." may follow a symlink
	}
	st, err := dirfd.Inode{FD: dir.FD, Name: name}.Stat()
	switch {
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.EPERM): // a mounted aufs forbids the name
		return Record{}, nil
	case err != nil:
		return Record{}, fmt.Errorf("reading the layer's record: %w", err)
	case st.Mode&unix.S_IFMT != unix.S_IFREG: // opening a device could do anything
		return Record{}, nil
	case st.Size == 0:
		return Record{Format: AUFS, Unfinished: true}, nil
	}
	fd, err := dirfd.OpenQuietly(dir.FD, name, 0)
	if err != nil {
		return Record{}, fmt.Errorf("reading the layer's record: %w", err)
	}
	file := os.NewFile(uintptr(fd), File)
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxSize))
	if err != nil {
		return Record{}, err
	}
	return Parse(string(text))
}

// InFile reports whether the record's place is File and not an xattr.
func (r Record) InFile() bool { return r.Format == AUFS || r.Own&FUSE != 0 }

// Write gives an open directory the record, in place of any that it has. A kill leaves
// the old one or the new. Where the filesystem or the caller cannot store it, the
// directory goes without one, which is no error.
func Write(dir int, r Record) error {
	var err error
	if r.InFile() {
		err = writeFile(dir, r)
	} else {
		err = writeXattr(dir, r)
	}
	if err != nil {
		return fmt.Errorf("writing the layer's record: %w", err)
	}
	return nil
}

func writeXattr(dir int, r Record) error {
	inode, name, text := dirfd.Inode{FD: dir}, TrustedXattr, r.String()
	if r.Format == OverlayUser {
		name = UserXattr
	}
	err := inode.SetXattr(name, text)
	switch {
	case errors.Is(err, unix.ENOTSUP), errors.Is(err, unix.EPERM):
		return nil
	case len(text) > smallSize && (errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.E2BIG) || errors.Is(err, unix.ERANGE)):
		return inode.RemoveXattr(name)
	}
	return err
}

// writeFile stores an unfinished record as an empty file, which is also what a power
// cut leaves of one whose layer was not flushed.
func writeFile(dir int, r Record) error {
	if r.Unfinished {
		fd, err := dirfd.Open(dir, File, unix.O_WRONLY|unix.O_CREAT|unix.O_TRUNC, fileMode)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		return dirfd.Inode{FD: fd}.Chmod(fileMode) // whatever the umask
	}
	fd, err := dirfd.Open(dir, File, unix.O_WRONLY|unix.O_NONBLOCK, 0)
	if errors.Is(err, unix.ENOENT) {
		return addFile(dir, r)
	}
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return dirfd.WriteAt(fd, []byte(r.String()), 0)
}

// addFile records a directory that is in use already, and so must never seem
// unfinished. It keeps the directory's time, which a commit would show.
func addFile(dir int, r Record) error {
	inode := dirfd.Inode{FD: dir}
	st, err := inode.Stat()
	if err != nil {
		return err
	}
	fd, err := dirfd.Open(dir, newFile, unix.O_WRONLY|unix.O_CREAT|unix.O_TRUNC|unix.O_DSYNC, fileMode)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := dirfd.WriteAt(fd, []byte(r.String()), 0); err != nil {
		return errors.Join(err, unix.Unlinkat(dir, newFile, 0))
	}
	if err := unix.Renameat(dir, newFile, dir, File); err != nil {
		return os.NewSyscallError("renameat", err)
	}
	if err := removeXattrs(inode); err != nil {
		return err
	}
	return os.NewSyscallError("utimensat", unix.UtimesNanoAt(dir, ".", []unix.Timespec{st.Atim, st.Mtim}, 0))
}

// Remove takes the record from an open directory.
func Remove(dir int) error {
	if err := unix.Unlinkat(dir, File, 0); err != nil && !errors.Is(err, unix.ENOENT) {
		return os.NewSyscallError("unlinkat", err)
	}
	return removeXattrs(dirfd.Inode{FD: dir})
}

// removeXattrs asks first, since a caller who cannot see trusted xattrs may not remove them.
func removeXattrs(dir dirfd.Inode) error {
	for _, name := range []string{TrustedXattr, UserXattr} {
		if _, err := dir.Xattr(name); err != nil {
			continue
		}
		if err := dir.RemoveXattr(name); err != nil {
			return err
		}
	}
	return nil
}

// Spoil marks an open directory of any format as unfinished, in every place that takes
// the mark, since some need no room on a full disk and others no privilege.
func Spoil(dir int) {
	for _, format := range []Format{Overlay, OverlayUser, AUFS} {
		_ = Write(dir, Record{Format: format, Unfinished: true})
	}
}

// Restore gives an open directory back the record that it had, or none. It keeps the
// directory's time.
func Restore(dir int, previous Record) error {
	if previous.InFile() {
		return Write(dir, previous)
	}
	st, err := dirfd.Inode{FD: dir}.Stat()
	if err == nil {
		err = Remove(dir)
	}
	if err == nil && previous.Exists() {
		err = Write(dir, previous)
	}
	if err != nil {
		return err
	}
	return os.NewSyscallError("utimensat", unix.UtimesNanoAt(dir, ".", []unix.Timespec{st.Atim, st.Mtim}, 0))
}

// Now reads the clock by which the kernel dates files, which lags by a few milliseconds.
// So no later change to a file has an earlier time.
func Now() time.Time {
	var now unix.Timespec
	if unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now) != nil {
		return time.Now()
	}
	return time.Unix(now.Unix())
}

// NextTick is Now once that clock has caught up, so that every earlier change to a file
// has an earlier time.
func NextTick() time.Time {
	const patience = 50 * time.Millisecond // in case the clock is set back
	start := time.Now()
	for !Now().After(start) && time.Since(start) < patience {
		time.Sleep(time.Millisecond)
	}
	return Now()
}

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
