// Package layer is the vocabulary that the layer packages share: an entry, its
// names, the limits and the errors. It imports none of them.
package layer

import (
	"cmp"
	"errors"
	"io"
	"time"
)

// Entry types. All but TypeSocket are the bytes that a tar header uses.
const (
	TypeFile     = '0'
	TypeHardLink = '1'
	TypeSymlink  = '2'
	TypeChar     = '3'
	TypeBlock    = '4'
	TypeDir      = '5'
	TypeFIFO     = '6'
	TypeGlobal   = 'g' // a PAX global header, which describes no file
	TypeSocket   = 's' // found only in directories
)

// Attrs is what an inode has besides its type and contents.
type Attrs struct {
	Mode       uint32 // permissions with the setuid, setgid and sticky bits
	UID, GID   uint32
	CopiedUp   bool // it is to keep overlay's mark of a copy of a lower file
	ModTime    time.Time
	AccessTime time.Time // zero if unknown
	Xattrs     []Xattr   // in order of name
}

// Extent is a range of a sparse file that holds data.
type Extent struct{ Offset, Length int64 }

// Entry is one entry of a layer. A sink may change it, but must copy what it
// keeps after Add has returned.
type Entry struct {
	Kind Kind
	// Path is clean and relative to the root, which is "". For a whiteout it is the
	// name that is deleted, and for an opaque marker the directory.
	Path string
	Type byte
	Link string // a symlink's text, or the clean path of a hard link's target
	Size int64  // of a regular file, holes included
	Attrs
	DevMajor, DevMinor uint32

	// Data reads a regular file's contents. For a Sparse file those are its
	// Extents, one after another.
	Data    io.Reader
	Sparse  bool
	Extents []Extent

	// DataOffset is where Data starts in the uncompressed tar, if the entry comes
	// from one.
	DataOffset int64
	// Disk is set if the entry comes from a directory.
	Disk *Disk
}

// Inode tells inodes apart. Layers that share a file by a hard link still show it
// as two, so the layer's position in its stack is part of it.
type Inode struct {
	Layer    int
	Dev, Ino uint64
	// Twin tells apart the files to which a filesystem has given one number.
	Twin int
}

// Disk describes the inode behind an entry that was read from a directory. Such a
// source gives every name of an inode in full. A last stage turns the later names
// into hard links, so that the other stages may drop or rename any of them.
type Disk struct {
	Inode Inode
	Links uint64
	// Variant tells apart the names of an inode that has changed between them, or that
	// a filter has edited in different ways. They cannot stay one inode.
	Variant string
	// FD is a regular file's contents, open for reading.
	FD int
	// Name, in the open directory Dir, is the inode itself, if a sink may make a
	// hard link to it in place of a copy. Otherwise it is "".
	Dir  int
	Name string
	// StaleOrigin says that the inode is marked as a copy of a file that the same layers made.
	StaleOrigin bool
	// Unchanged says that the lower layers show the same already. The entry is
	// there as a parent of what follows, or to keep hard links together.
	Unchanged bool
	// Err says why the entry cannot be stored. It is reported only after the
	// caller's filter, which may drop the entry.
	Err error
}

// Stored reports whether the entry becomes an inode, if only until the layer's end.
func (e *Entry) Stored() bool {
	return e.Kind == Ordinary || e.Type != TypeDir && IsPseudoLink(e.Path)
}

// AsInTar returns the entry as a tar lists it. Path is its name there, and a whiteout or
// a marker is an empty file.
func (e *Entry) AsInTar() Entry {
	listed := *e
	if !e.Stored() {
		listed = Entry{Type: TypeFile, Attrs: Attrs{Mode: 0o644, ModTime: time.Unix(0, 0)}}
	}
	listed.Path = TarName(e.Kind, e.Path)
	if listed.Type == TypeDir {
		listed.Path = cmp.Or(e.Path, ".") + "/"
	}
	return listed
}

// Sink takes a layer's entries, one at a time.
type Sink interface {
	Add(e *Entry) error
}

// SinkFunc makes a Sink of a function.
type SinkFunc func(e *Entry) error

// Add calls f.
func (f SinkFunc) Add(e *Entry) error { return f(e) }

// ErrSkipDir is what a stage returns for a directory that it drops with all its
// contents. A source that walks directories then does not enter it. A tar has no
// such order, so its source goes on, and the stage drops the contents itself.
var ErrSkipDir = errors.New("skip this directory")

// Ranges says where in a file each byte of an entry's Data belongs.
type Ranges struct {
	current Extent
	later   []Extent
}

// StoredRanges returns the ranges of a regular file that hold data.
func (e *Entry) StoredRanges() Ranges {
	if e.Sparse {
		return Ranges{later: e.Extents}
	}
	return Ranges{current: Extent{Length: e.Size}}
}

// Done reports whether all bytes have been taken.
func (r *Ranges) Done() bool { return r.current.Length == 0 && len(r.later) == 0 }

// Take returns the place of the next n bytes, or of as many as lie together.
func (r *Ranges) Take(n int) (offset int64, length int) {
	if r.current.Length == 0 && len(r.later) > 0 {
		r.current, r.later = r.later[0], r.later[1:]
	}
	offset, length = r.current.Offset, int(min(int64(n), r.current.Length))
	r.current.Offset += int64(length)
	r.current.Length -= int64(length)
	return offset, length
}

// AtEndOfRange reports whether the next byte, if any, lies in another range.
func (r *Ranges) AtEndOfRange() bool { return r.current.Length == 0 }
