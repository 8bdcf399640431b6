package dirfd

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// WriteAt writes all of data.
func WriteAt(fd int, data []byte, offset int64) error {
	for len(data) > 0 {
		n, err := unix.Pwrite(fd, data, offset)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return os.NewSyscallError("write", err)
		case n == 0:
			return io.ErrShortWrite
		default:
			data, offset = data[n:], offset+int64(n)
		}
	}
	return nil
}

// Fsync succeeds for what cannot be flushed at all, such as a pipe or some directories.
func Fsync(fd int) error {
	err := uninterrupted("fsync", func() error { return unix.Fsync(fd) })
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOTSUP) {
		return nil
	}
	return err
}

// ReadAt makes one read, which returns 0 at the end of the file.
func ReadAt(fd int, buffer []byte, offset int64) (n int, err error) {
	err = uninterrupted("read", func() error {
		n, err = unix.Pread(fd, buffer, offset)
		return err
	})
	return max(n, 0), err
}

// ReadFull fills buffer, or returns io.ErrUnexpectedEOF if the file ends first.
func ReadFull(fd int, buffer []byte, offset int64) error {
	for len(buffer) > 0 {
		n, err := ReadAt(fd, buffer, offset)
		if n == 0 {
			return cmp.Or(err, io.ErrUnexpectedEOF)
		}
		buffer, offset = buffer[n:], offset+int64(n)
	}
	return nil
}

// NextData returns the first offset from the given one on that is not in a hole, or
// size if there is none. It moves the file's offset.
func NextData(fd int, offset, size int64) int64 {
	next, err := unix.Seek(fd, offset, unix.SEEK_DATA)
	switch {
	case errors.Is(err, unix.ENXIO):
		return size
	case err != nil: // a filesystem that cannot tell has no holes
		return offset
	}
	return max(next, offset)
}

// Entry is a name in a directory.
type Entry struct {
	Name string
	Ino  uint64
	// Type is one of unix.DT_*. Some filesystems always say DT_UNKNOWN.
	Type uint8
}

// The offsets of the fields of struct linux_dirent64.
const (
	direntIno    = 0
	direntLength = 16
	direntType   = 18
	direntName   = 19
)

// ReadEntries reads on from an open directory's position, as much as fits in
// buffer, and calls visit for each entry except "." and "..". It reports whether
// there may be more.
func ReadEntries(dir int, buffer []byte, visit func(Entry)) (more bool, err error) {
	return readWithDots(dir, buffer, func(entry Entry) {
		if entry.Name != "." && entry.Name != ".." {
			visit(entry)
		}
	})
}

// ListedInode returns the inode number with which a newly opened directory lists
// ".", or 0 if it does not.
func ListedInode(dir int) (ino uint64, err error) {
	var buffer [4 << 10]byte
	for more := true; more && ino == 0; {
		more, err = readWithDots(dir, buffer[:], func(entry Entry) {
			if entry.Name == "." {
				ino = entry.Ino
			}
		})
	}
	return ino, err
}

func readWithDots(dir int, buffer []byte, visit func(Entry)) (more bool, err error) {
	var n int
	err = uninterrupted("getdents", func() error {
		n, err = unix.Getdents(dir, buffer)
		return err
	})
	if err != nil {
		return false, err
	}
	for records := buffer[:n]; len(records) > 0; {
		length := binary.NativeEndian.Uint16(records[direntLength:])
		name := unix.ByteSliceToString(records[direntName:length])
		visit(Entry{Name: name, Ino: binary.NativeEndian.Uint64(records[direntIno:]), Type: records[direntType]})
		records = records[length:]
	}
	return n > 0, nil
}

// Each calls visit for every entry of an open directory, in the filesystem's
// order.
func Each(dir int, visit func(Entry)) error {
	if err := rewind(dir); err != nil {
		return err
	}
	var buffer [8 << 10]byte
	for {
		more, err := ReadEntries(dir, buffer[:], visit)
		if !more {
			return err
		}
	}
}

// List returns the sorted names in an open directory.
func List(dir int) ([]string, error) {
	var names []string
	if err := Each(dir, func(entry Entry) { names = append(names, entry.Name) }); err != nil {
		return nil, err
	}
	slices.Sort(names)
	return names, nil
}

func rewind(dir int) error {
	_, err := unix.Seek(dir, 0, io.SeekStart)
	return os.NewSyscallError("lseek", err)
}

// EachFile opens every regular file below an open directory that has data, and hands it
// over to use, which several goroutines call at once.
func EachFile(ctx context.Context, dir int, use func(fd int) error) error {
	top, _, err := openPinned(dir, 0)
	if err != nil {
		return err
	}
	defer top.close()
	w := walk{op: "open", visitor: fileOpener(use)}
	return w.run(ctx, top.fd, "")
}

// fileOpener is the visitor of EachFile.
type fileOpener func(fd int) error

func (use fileOpener) file(dir int, name string) (isDir bool, err error) {
	st, err := Inode{FD: dir, Name: name}.Stat()
	if err != nil || st.Mode&unix.S_IFMT != unix.S_IFREG || st.Size == 0 {
		return st.Mode&unix.S_IFMT == unix.S_IFDIR, err
	}
	fd, err := OpenQuietly(dir, name, 0)
	if err != nil {
		return false, err
	}
	return false, use(fd)
}

func (fileOpener) enter(dir int, name string) (*level, error) {
	sub, _, err := openLevel(dir, name, 0)
	return sub, err
}

func (fileOpener) leave(int, *level) error { return nil }
