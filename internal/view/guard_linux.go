package view

import (
	"errors"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// guard is the state of a guarded View.
type guard struct {
	mounts []dirfd.Mount // of each layer's root

	// modes is held for writing while a mode is not the file's own, and for
	// reading by every other system call.
	modes sync.RWMutex
}

// openDenied opens a directory below one that denies its owner access. Each step
// then takes two changes of mode, so a walk that is on its way up goes through "..".
// The caller checks where that has led.
func (v *View) openDenied(p layerPath) (int, error) {
	child := v.openDirs.acquire(func(open part) bool {
		parentPath, _ := layer.Split(open.path)
		return open.path != "" && p == layerPath{open.layer, parentPath}
	})
	if child == nil {
		return v.openStepwise(p)
	}
	defer v.openDirs.release(child)
	return v.guard.openDir(child.fd, "..")
}

// openStepwise goes down to a directory from the nearest open one above it.
func (v *View) openStepwise(p layerPath) (int, error) {
	if p.path == "" {
		root := v.inodeAt(v.paths[p.layer])
		return dirfd.Open(root.FD, root.Name, unix.O_PATH|unix.O_DIRECTORY, 0)
	}
	parentPath, name := layer.Split(p.path)
	above := layerPath{p.layer, parentPath}
	kept := v.openDirs.acquireAt(above)
	if kept != nil {
		defer v.openDirs.release(kept)
		return v.guard.openDir(kept.fd, name)
	}
	parent, err := v.openStepwise(above)
	if err != nil {
		return -1, err
	}
	defer unix.Close(parent)
	return v.guard.openDir(parent, name)
}

func (g *guard) openDir(dir int, name string) (int, error) {
	fd := -1
	err := g.retry(dirfd.Inode{FD: dir, Name: name}, needsLookup, func(inode dirfd.Inode) (err error) {
		fd, err = dirfd.Open(inode.FD, inode.Name, unix.O_PATH|unix.O_DIRECTORY, 0)
		return err
	})
	if err != nil && fd >= 0 { // a mode could not be restored
		unix.Close(fd)
	}
	return fd, err
}

func (v *View) atGuarded(l location, need access, use func(dirfd.Inode) error) error {
	if l.name == "" {
		return v.guard.retry(v.inodeAt(v.paths[l.dir.layer]), need, use)
	}
	dir, err := v.openPart(l.dir)
	if err != nil {
		return err
	}
	defer v.openDirs.release(dir)
	return v.guard.retry(dirfd.Inode{FD: dir.fd, Name: l.name}, need, use)
}

// retry calls use, and if that is denied access, calls it again with the owner's
// permission added to the inode's directory and, if it needs reading, to the inode.
func (g *guard) retry(inode dirfd.Inode, need access, use func(dirfd.Inode) error) error {
	g.modes.RLock()
	err := use(inode)
	g.modes.RUnlock()
	if !errors.Is(err, unix.EACCES) {
		return err
	}
	g.modes.Lock()
	defer g.modes.Unlock()
	inDirectory := func() error {
		if need == needsLookup {
			return use(inode)
		}
		pinned, err := dirfd.Open(inode.FD, inode.Name, unix.O_PATH, 0)
		if err != nil {
			return err
		}
		defer unix.Close(pinned)
		return withPermission(pinned, func() error { return use(inode) })
	}
	isLayerRoot := inode.Name[len(inode.Name)-1] == '/'
	if isLayerRoot {
		return inDirectory()
	}
	return withPermission(inode.FD, inDirectory)
}

// withPermission runs work while the owner may read the file or directory that the
// O_PATH descriptor is of. If the caller is not the owner, it changes nothing.
func withPermission(fd int, work func() error) error {
	st, err := dirfd.Inode{FD: fd}.Stat()
	if err != nil {
		return err
	}
	needed := dirfd.OwnerReadBits(st.Mode)
	mode := st.Mode & 0o7777
	if mode&needed == needed || st.Uid != uint32(os.Geteuid()) || dirfd.ChmodDropsSetgid(mode, st.Gid) {
		return work()
	}
	path := dirfd.Path(fd) // fchmod refuses O_PATH descriptors
	if err := unix.Chmod(path, mode|needed); err != nil {
		return os.NewSyscallError("chmod", err)
	}
	err = work()
	return errors.Join(err, os.NewSyscallError("chmod", unix.Chmod(path, mode)))
}
