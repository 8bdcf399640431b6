package view

import (
	"io"
	"io/fs"
	"math"
	"os"
	"path"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tarstream"
)

// fileInfo is the fs.FileInfo of a file that was asked for by the given path.
type fileInfo struct {
	path string
	file *File
}

var typeBits = map[byte]fs.FileMode{
	layer.TypeDir: fs.ModeDir, layer.TypeSymlink: fs.ModeSymlink, layer.TypeFIFO: fs.ModeNamedPipe,
	layer.TypeBlock: fs.ModeDevice, layer.TypeChar: fs.ModeDevice | fs.ModeCharDevice, layer.TypeSocket: fs.ModeSocket,
}

func (i fileInfo) Name() string       { return path.Base(i.path) }
func (i fileInfo) Size() int64        { return i.file.Size + int64(len(i.file.Link)) }
func (i fileInfo) ModTime() time.Time { return i.file.ModTime }
func (i fileInfo) IsDir() bool        { return i.file.IsDir() }

func (i fileInfo) Mode() fs.FileMode {
	mode := typeBits[i.file.Type] | fs.FileMode(i.file.Mode).Perm()
	if i.file.Mode&unix.S_ISUID != 0 {
		mode |= fs.ModeSetuid
	}
	if i.file.Mode&unix.S_ISGID != 0 {
		mode |= fs.ModeSetgid
	}
	if i.file.Mode&unix.S_ISVTX != 0 {
		mode |= fs.ModeSticky
	}
	return mode
}

// Sys returns a new *tar.Header.
func (i fileInfo) Sys() any {
	entry := i.file.Entry
	if i.path != "." {
		entry.Path = i.path
	}
	return tarstream.ToTar(&entry)
}

// regularFile has only those methods of an os.File that cannot change it.
type regularFile struct {
	info fileInfo
	data *os.File
}

func (f *regularFile) Stat() (fs.FileInfo, error)                { return f.info, nil }
func (f *regularFile) Read(p []byte) (int, error)                { return f.data.Read(p) }
func (f *regularFile) ReadAt(p []byte, off int64) (int, error)   { return f.data.ReadAt(p, off) }
func (f *regularFile) Seek(off int64, whence int) (int64, error) { return f.data.Seek(off, whence) }
func (f *regularFile) Close() error                              { return f.data.Close() }

// emptyFile is a device, a FIFO or a socket. As in a tar, it has no contents.
type emptyFile struct {
	info   fileInfo
	closed atomic.Bool
}

func (f *emptyFile) Stat() (fs.FileInfo, error) { return f.info, nil }

func (f *emptyFile) Read([]byte) (int, error) {
	switch {
	case f.closed.Load():
		return 0, &fs.PathError{Op: "read", Path: f.info.path, Err: fs.ErrClosed}
	case f.info.IsDir():
		return 0, &fs.PathError{Op: "read", Path: f.info.path, Err: unix.EISDIR}
	}
	return 0, io.EOF
}

func (f *emptyFile) Close() error {
	if f.closed.Swap(true) {
		return &fs.PathError{Op: "close", Path: f.info.path, Err: fs.ErrClosed}
	}
	return nil
}

// dirFile is an open directory. It holds no descriptor.
type dirFile struct {
	emptyFile
	fs *FS

	mu     sync.Mutex
	listed bool
	unread []Name
}

// ReadDir implements fs.ReadDirFile. The entries are in order of name.
func (d *dirFile) ReadDir(count int) (entries []fs.DirEntry, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	err = d.fs.do("readdir", d.info.path, func() error {
		if err := d.list(); err != nil {
			return err
		}
		// The entries hold their xattrs, which a layer can make large.
		memory := layer.Budget{Limits: d.fs.limits}
		for len(d.unread) > 0 && (count <= 0 || len(entries) < count) {
			name := d.unread[0]
			file, err := d.fs.view.LookupListed(d.info.file, name)
			if err == nil {
				err = memory.AddBytes(file.Footprint())
			}
			if err != nil {
				return err
			}
			d.unread = d.unread[1:]
			if file != nil {
				entries = append(entries, fs.FileInfoToDirEntry(fileInfo{path.Join(d.info.path, name.Name), file}))
			}
		}
		return nil
	})
	if err == nil && count > 0 && len(entries) == 0 {
		return nil, io.EOF
	}
	return entries, err
}

func (d *dirFile) list() error {
	if d.closed.Load() {
		return fs.ErrClosed
	}
	if d.listed {
		return nil
	}
	return d.fs.view.List(d.info.file, math.MaxInt, func(names []Name) error {
		d.unread, d.listed = names, true
		return nil
	})
}
