package view

// This file presents a merged view as an fs.FS.
//
// It resolves a name itself, one component at a time, so that no symlink is ever
// followed by the kernel: an absolute one starts again at the stack's root, and
// ".." stops there. It opens only regular files, never a device or a FIFO.

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tarstream"
)

// An FS forgets the directories that it has found when they pass either bound.
const (
	maxCachedDirs  = 1024
	maxCachedBytes = 8 << 20
)

// FS is a stack of layers. It is safe for concurrent use.
type FS struct {
	limits *layer.Limits
	root   *File
	stop   context.CancelFunc

	inUse sync.RWMutex // held for reading by each call, and for writing by Close
	view  *View        // nil once closed

	cacheMu     sync.Mutex
	cached      map[dirName]*File
	cachedBytes int
}

type dirName struct {
	parent *File
	name   string
}

// NewFS returns the FS of at least one layer. The caller must call Close.
func NewFS(opts Options) (*FS, error) {
	ctx, stop := context.WithCancel(context.Background())
	opts.LongLived = true
	view, err := Open(ctx, opts)
	if err != nil {
		stop()
		return nil, err
	}
	f := &FS{limits: view.Budget().Limits, view: view, stop: stop, cached: map[dirName]*File{}}
	f.root, err = view.Root(0)
	if err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// Close ends the calls in progress and releases the descriptors.
func (f *FS) Close() {
	f.stop()
	f.inUse.Lock()
	defer f.inUse.Unlock()
	if f.view != nil {
		f.view.Close()
		f.view = nil
	}
}

// do runs work unless the FS is closed, and gives its error the form of package fs.
func (f *FS) do(op, name string, work func() error) error {
	f.inUse.RLock()
	defer f.inUse.RUnlock()
	err := fs.ErrClosed
	if f.view != nil {
		err = work()
	}
	if errors.Is(err, context.Canceled) {
		err = fs.ErrClosed
	}
	if err != nil {
		return &fs.PathError{Op: op, Path: name, Err: err}
	}
	return nil
}

// Open implements fs.FS.
func (f *FS) Open(name string) (opened fs.File, err error) {
	err = f.do("open", name, func() error {
		file, err := f.resolve(name, followLast)
		if err != nil {
			return err
		}
		info := fileInfo{name, file}
		switch file.Type {
		case layer.TypeDir:
			opened = &dirFile{emptyFile: emptyFile{info: info}, fs: f}
		case layer.TypeFile:
			fd, err := f.view.OpenData(file)
			if err != nil {
				return err
			}
			opened = &regularFile{info, os.NewFile(uintptr(fd), name)}
		default:
			opened = &emptyFile{info: info}
		}
		return nil
	})
	return opened, err
}

// Stat implements fs.StatFS.
func (f *FS) Stat(name string) (fs.FileInfo, error) { return f.stat("stat", name, followLast) }

// Lstat is Stat, except that it describes a symlink itself.
func (f *FS) Lstat(name string) (fs.FileInfo, error) { return f.stat("lstat", name, keepLast) }

func (f *FS) stat(op, name string, last lastSymlink) (info fs.FileInfo, err error) {
	err = f.do(op, name, func() error {
		file, err := f.resolve(name, last)
		if err == nil {
			info = fileInfo{name, file}
		}
		return err
	})
	return info, err
}

// ReadLink returns a symlink's text.
func (f *FS) ReadLink(name string) (text string, err error) {
	err = f.do("readlink", name, func() error {
		file, err := f.resolve(name, keepLast)
		if err != nil {
			return err
		}
		if file.Type != layer.TypeSymlink {
			return fs.ErrInvalid
		}
		text = file.Link
		return nil
	})
	return text, err
}

// lastSymlink says what to do if a name's last component is a symlink.
type lastSymlink bool

const (
	followLast lastSymlink = true
	keepLast   lastSymlink = false
)

// resolve finds a file as the kernel would for a process whose root is the stack.
func (f *FS) resolve(name string, last lastSymlink) (*File, error) {
	// Package fs asks for UTF-8, but a name that ReadDir gives must open.
	if !fs.ValidPath(strings.ToValidUTF8(name, "_")) {
		return nil, fs.ErrInvalid
	}
	if err := layer.CheckPath(name, f.limits); err != nil {
		return nil, err
	}
	trail := []*File{f.root} // from the root to the current file
	symlinks := 0
	for rest, more := name, true; more; {
		var component string
		component, rest, more = strings.Cut(rest, "/")
		current := trail[len(trail)-1]
		switch {
		case !current.IsDir():
			return nil, unix.ENOTDIR
		case component == "" || component == ".":
			continue
		case component == "..":
			trail = trail[:max(len(trail)-1, 1)]
			continue
		case int64(len(trail)) > f.limits.PathDepth:
			return nil, layer.OverLimit("PathDepth", f.limits.PathDepth)
		}
		file, err := f.lookup(trail, component)
		if err != nil {
			return nil, err
		}
		if file.Type != layer.TypeSymlink || !more && last == keepLast {
			trail = append(trail, file)
			continue
		}
		symlinks++
		if symlinks > layer.MaxSymlinks {
			return nil, unix.ELOOP
		}
		if strings.HasPrefix(file.Link, "/") {
			trail = trail[:1]
		}
		if more {
			rest = file.Link + "/" + rest
		} else {
			rest, more = file.Link, true
		}
	}
	return trail[len(trail)-1], nil
}

// lookup returns a file in the last directory of trail. It remembers directories, since
// finding their parts takes a system call for each layer.
func (f *FS) lookup(trail []*File, name string) (*File, error) {
	dir := trail[len(trail)-1]
	f.cacheMu.Lock()
	file := f.cached[dirName{dir, name}]
	f.cacheMu.Unlock()
	if file != nil {
		return file, nil
	}
	file, err := f.view.Lookup(dir, strings.Clone(name))
	if err != nil {
		return nil, err
	}
	if file == nil {
		return nil, unix.ENOENT
	}
	if file.IsDir() {
		f.remember(append(trail, file))
	}
	return file, nil
}

// remember adds the last directory of trail. When it makes room it keeps the others
// too, since a walk is still in them.
func (f *FS) remember(trail []*File) {
	f.cacheMu.Lock()
	defer f.cacheMu.Unlock()
	first := len(trail) - 1
	if len(f.cached) >= maxCachedDirs+len(trail) || f.cachedBytes >= maxCachedBytes {
		clear(f.cached)
		f.cachedBytes, first = 0, 1
	}
	for i := first; i < len(trail); i++ {
		f.cached[dirName{trail[i-1], trail[i].location.name}] = trail[i]
	}
	f.cachedBytes += trail[len(trail)-1].Footprint()
}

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
		budget, held := d.fs.view.Budget(), 0
		defer func() { budget.Release(held) }()
		for len(d.unread) > 0 && (count <= 0 || len(entries) < count) {
			name := d.unread[0]
			file, err := d.fs.view.LookupListed(d.info.file, name)
			if err != nil {
				return err
			}
			if file != nil && file.Err != nil {
				return file.Err
			}
			if err := budget.AddBytes(file.Footprint()); err != nil {
				return err
			}
			held += file.Footprint()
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
	return d.fs.view.List(d.info.file, AllLayers, func(names []Name) error {
		d.unread, d.listed = names, true
		return nil
	})
}
