package dirfd

import (
	"encoding/binary"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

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
