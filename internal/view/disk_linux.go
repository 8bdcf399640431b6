package view

// This file gets from a location to its inode, and explains what goes wrong on the way.

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// at calls use with the inode at a location.
func (v *View) at(l location, use func(dirfd.Inode) error) error {
	if l.name == "" || v.opts.Lazy && !l.dir.isDeep() {
		return v.inodeAt(v.layers[l.dir.layer].path + l.path()).WithShortName(use)
	}
	dir, err := v.openPart(l.dir)
	if err != nil {
		return err
	}
	defer dir.release()
	return use(dirfd.Inode{FD: dir.fd, Name: l.name})
}

func (v *View) inodeAt(path string) dirfd.Inode {
	if path[0] == '/' {
		return dirfd.Inode{FD: unix.AT_FDCWD, Name: path}
	}
	return dirfd.Inode{FD: v.workDir, Name: path}
}

// errorAt says where an error happened. It returns nil for nil.
func (v *View) errorAt(l location, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("in %s: %w", v.layers[l.dir.layer].path, layer.EntryError(l.path(), WithRemedy(asChanged(err))))
}

// signsOfChange are the errors of a name that is gone, or has become a symlink, a file,
// a socket or a device, or that a server has removed.
var signsOfChange = []unix.Errno{unix.ENOENT, unix.ELOOP, unix.ENOTDIR, unix.ENXIO, unix.ENODEV, unix.ESTALE}

// asChanged relies on the View's asking only for what it has seen.
func asChanged(err error) error {
	var errno unix.Errno
	if errors.Is(err, layer.ErrChanged) || errors.Is(err, errors.ErrUnsupported) || !errors.As(err, &errno) {
		return err
	}
	if slices.Contains(signsOfChange, errno) {
		return fmt.Errorf("%w: %w", layer.ErrChanged, err)
	}
	return err
}

// WithRemedy tells an ordinary user how to read a file whose mode denies it.
func WithRemedy(err error) error {
	if !errors.Is(err, unix.EACCES) || errors.Is(err, errNeedsNamespace) || os.Geteuid() == 0 {
		return err
	}
	return fmt.Errorf("%w; %w", err, errNeedsNamespace)
}

var errNeedsNamespace = errors.New(`reading changes no mode, so run as root of a user namespace that maps the owner, as "unshare -r" does`)

// stat returns the status of what is at a location, if anything is.
func (v *View) stat(l location) (st unix.Stat_t, exists bool, err error) {
	err = v.at(l, func(inode dirfd.Inode) (err error) {
		st, err = v.statInode(inode, l.dir.layer)
		exists = err == nil
		if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENAMETOOLONG) {
			return nil
		}
		return err
	})
	if exists {
		return st, true, nil
	}
	if err := v.confirmAbsence(l.dir.layer); err != nil {
		return st, false, err
	}
	return st, false, v.errorAt(l, err)
}

// statInode refuses a mount point: the kernel would show what the mount covers, which
// cannot be reached from here.
func (v *View) statInode(inode dirfd.Inode, index int) (unix.Stat_t, error) {
	if v.entersMounts() {
		return inode.Stat()
	}
	l := &v.layers[index]
	st, err := l.mount.StatWithin(inode)
	if err != nil || !l.onFUSE || st.Mode&unix.S_IFMT != unix.S_IFDIR {
		return st, err
	}
	// The kernel may have cached a time that a copy-up has changed since. Without
	// statx, the stale time at worst makes a walk fail.
	const flags = unix.AT_STATX_FORCE_SYNC | unix.AT_SYMLINK_NOFOLLOW | unix.AT_EMPTY_PATH
	_ = dirfd.RetryEINTR(func() error {
		return unix.Statx(inode.FD, inode.Name, flags, unix.STATX_BASIC_STATS, new(unix.Statx_t))
	})
	return l.mount.StatWithin(inode)
}

// confirmAbsence makes sure that what a layer lacks is not missing because the layer is.
func (v *View) confirmAbsence(index int) error {
	if !v.opts.LongLived {
		return nil
	}
	return v.checkLayer(index)
}

// CheckUnmodified returns ErrChanged if the topmost part of a directory has gained or
// lost a name since it was looked up, or has been replaced.
func (v *View) CheckUnmodified(dir *File) error {
	if v.opts.Live {
		return nil
	}
	return v.errorAt(dir.location, v.at(dir.location, func(inode dirfd.Inode) error {
		st, err := v.statInode(inode, dir.Identity.Layer)
		if err == nil && (dirfd.IDOf(&st) != idOf(&dir.Info) || !inode.ModTime(&st).Equal(dir.ModTime)) {
			return layer.ErrModified
		}
		return err
	}))
}

// withListing calls use with a part that is open for reading its names.
func (v *View) withListing(p part, use func(fd int) error) error {
	dir := v.openDirs.acquire(func(open part) bool { return open == p })
	if dir != nil {
		defer dir.release()
		if dir.unread.CompareAndSwap(true, false) {
			return use(dir.fd)
		}
	}
	return v.at(location{p, "."}, func(inode dirfd.Inode) error {
		fd, err := dirfd.OpenQuietly(inode.FD, inode.Name, unix.O_DIRECTORY)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		return use(fd)
	})
}

// isDeep reports whether a directory is better reached from its open parent. The
// kernel takes a step for each component of a path, so going down a chain by full
// paths takes time quadratic in its length.
func (p layerPath) isDeep() bool {
	const depth = 64
	return strings.Count(p.path, "/") >= depth
}

// openDirs holds the parts that were used last.
type openDirs struct {
	mu   sync.Mutex
	dirs []*openDir // the most recently used comes last
}

// openDir is a descriptor of a part.
type openDir struct {
	part   part
	fd     int
	unread atomic.Bool  // the descriptor can list the directory, once
	users  atomic.Int32 // openDirs counts as one
}

func (d *openDir) release() {
	if d.users.Add(-1) == 0 {
		unix.Close(d.fd)
	}
}

// acquire returns the latest directory that matches, or nil. The caller must release it.
func (o *openDirs) acquire(matches func(part) bool) *openDir {
	o.mu.Lock()
	defer o.mu.Unlock()
	for i, dir := range slices.Backward(o.dirs) {
		if !matches(dir.part) {
			continue
		}
		if i < len(o.dirs)-1 {
			o.dirs = append(slices.Delete(o.dirs, i, i+1), dir)
		}
		dir.users.Add(1)
		return dir
	}
	return nil
}

func (o *openDirs) closeAll() {
	for _, dir := range o.dirs {
		dir.release()
	}
	o.dirs = nil
}

// keepOpen takes over a descriptor of p. The caller must release the result.
func (v *View) keepOpen(p part, fd int) *openDir {
	limit := 16
	if v.opts.Lazy && v.opts.Format != layer.AUFS {
		limit = 2 // its lookups go down one layer at a time
	}
	o := &v.openDirs
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.dirs) == limit {
		o.dirs[0].release()
		o.dirs = slices.Delete(o.dirs, 0, 1)
	}
	dir := &openDir{part: p, fd: fd}
	dir.users.Store(2)
	o.dirs = append(o.dirs, dir)
	return dir
}

// openPart returns an open part, which the caller must release. Its path may by
// now lead elsewhere, even out of the layer, so it checks what it has opened.
func (v *View) openPart(p part) (*openDir, error) {
	dir := v.openDirs.acquire(func(open part) bool { return open == p })
	if dir != nil {
		return dir, nil
	}
	fd, err := v.openLayerPath(p.layerPath)
	if err != nil {
		return nil, err
	}
	st, err := dirfd.Inode{FD: fd}.Stat()
	if err == nil && dirfd.IDOf(&st) != p.id {
		err = layer.ErrChanged
	}
	if err != nil {
		unix.Close(fd)
		return nil, err
	}
	return v.keepOpen(p, fd), nil
}

func (v *View) openLayerPath(p layerPath) (fd int, err error) {
	const flags = unix.O_PATH | unix.O_DIRECTORY
	if p.isDeep() {
		parentPath, name := layer.Split(p.path)
		parent := v.openDirs.acquire(func(open part) bool { return open.layerPath == layerPath{p.layer, parentPath} })
		if parent != nil {
			defer parent.release()
			return dirfd.Open(parent.fd, name, flags, 0)
		}
	}
	err = v.inodeAt(v.layers[p.layer].path + p.path).WithShortName(func(inode dirfd.Inode) (err error) {
		fd, err = dirfd.Open(inode.FD, inode.Name, flags, 0)
		return err
	})
	return fd, err
}
