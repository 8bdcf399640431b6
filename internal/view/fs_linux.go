package view

// This file presents a merged view as an fs.FS.
//
// It resolves a name itself, one component at a time, so that no symlink is ever
// followed by the kernel: an absolute one starts again at the stack's root, and
// ".." stops there. It opens only regular files, never a device or a FIFO.

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/layer"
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
	view, err := New(ctx, opts)
	if err != nil {
		stop()
		return nil, err
	}
	f := &FS{limits: opts.Limits, view: view, stop: stop, cached: map[dirName]*File{}}
	f.root, err = view.Root(0)
	if err == nil {
		err = opts.Format.CheckRoot(&f.root.Info)
	}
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
		file, err := f.lookup(current, component)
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

// lookup returns a file in dir. It remembers directories, since finding their parts
// takes a system call for each layer.
func (f *FS) lookup(dir *File, name string) (*File, error) {
	f.cacheMu.Lock()
	file := f.cached[dirName{dir, name}]
	f.cacheMu.Unlock()
	if file != nil {
		return file, nil
	}
	file, err := f.view.Lookup(dir, name)
	if err != nil {
		return nil, err
	}
	if file == nil {
		return nil, unix.ENOENT
	}
	if file.IsDir() {
		f.remember(dirName{dir, strings.Clone(name)}, file)
	}
	return file, nil
}

func (f *FS) remember(key dirName, dir *File) {
	f.cacheMu.Lock()
	defer f.cacheMu.Unlock()
	if len(f.cached) >= maxCachedDirs || f.cachedBytes >= maxCachedBytes {
		clear(f.cached)
		f.cachedBytes = 0
	}
	f.cached[key] = dir
	f.cachedBytes += dir.Footprint()
}
