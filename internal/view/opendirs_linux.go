package view

import (
	"errors"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// openDirLimit returns how many directories a View keeps open between calls.
func openDirLimit(opts Options) int {
	if opts.Guarded || opts.Format == layer.AUFS {
		return 16
	}
	return 2 // plain overlay lookups go down one layer at a time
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
	limit int

	mu   sync.Mutex
	dirs []*openDir // the most recently used comes last
}

// openDir is an O_PATH descriptor of a part.
type openDir struct {
	part  part
	fd    int
	users int // openDirs counts as one
}

// acquire returns the latest directory that matches, or nil. The caller must release it.
func (o *openDirs) acquire(matches func(part) bool) *openDir {
	o.mu.Lock()
	defer o.mu.Unlock()
	for i, dir := range slices.Backward(o.dirs) {
		if matches(dir.part) {
			o.dirs = append(slices.Delete(o.dirs, i, i+1), dir)
			dir.users++
			return dir
		}
	}
	return nil
}

// acquireAt is acquire for the directory at a path in a layer.
func (o *openDirs) acquireAt(p layerPath) *openDir {
	return o.acquire(func(open part) bool { return open.layerPath == p })
}

// keep takes over a descriptor of p. The caller must release the result.
func (o *openDirs) keep(p part, fd int) *openDir {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.dirs) == o.limit {
		o.dirs[0].drop()
		o.dirs = slices.Delete(o.dirs, 0, 1)
	}
	dir := &openDir{part: p, fd: fd, users: 2}
	o.dirs = append(o.dirs, dir)
	return dir
}

func (o *openDirs) release(dir *openDir) {
	o.mu.Lock()
	defer o.mu.Unlock()
	dir.drop()
}

func (d *openDir) drop() {
	d.users--
	if d.users == 0 {
		unix.Close(d.fd)
	}
}

func (o *openDirs) closeAll() {
	for _, dir := range o.dirs {
		dir.drop()
	}
	o.dirs = nil
}

// openPart returns an open part, which the caller must release. Its path may by
// now lead elsewhere, even out of the layer, so it checks what it has opened.
func (v *View) openPart(p part) (*openDir, error) {
	dir := v.openDirs.acquire(func(open part) bool { return open == p })
	if dir != nil {
		return dir, nil
	}
	fd, err := v.openLayerPath(p.layerPath)
	if v.guard != nil && errors.Is(err, unix.EACCES) {
		fd, err = v.openDenied(p.layerPath)
	}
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
	return v.openDirs.keep(p, fd), nil
}

func (v *View) openLayerPath(p layerPath) (fd int, err error) {
	const flags = unix.O_PATH | unix.O_DIRECTORY
	if p.isDeep() {
		parentPath, name := layer.Split(p.path)
		parent := v.openDirs.acquireAt(layerPath{p.layer, parentPath})
		if parent != nil {
			defer v.openDirs.release(parent)
			return dirfd.Open(parent.fd, name, flags, 0)
		}
	}
	err = v.inodeAt(v.paths[p.layer] + p.path).WithShortName(func(inode dirfd.Inode) (err error) {
		fd, err = dirfd.Open(inode.FD, inode.Name, flags, 0)
		return err
	})
	return fd, err
}
