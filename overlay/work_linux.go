package overlay

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
)

// What the kernel makes in Work.
const (
	scratchDir     = "/work"
	volatileMarker = "/work/incompat/volatile"
	indexDir       = "/index"
)

// A workState remembers what Work held before a mount. The kernel writes there
// before it has checked the lowers, and does not clean up if it then fails. Even
// a volatile marker stays, and would make the next mount fail.
type workState struct {
	path       string // empty if there is no Work
	hadScratch bool
	mayIndex   bool // the mount may make an index that was not there
	mayMark    bool // the mount may leave a volatile marker
	mayFill    bool // the mount may make fuseFiller

	// With an index the kernel ties Upper to the top lower by an xattr. These
	// are empty unless the mount may be the one to do so.
	upper, origin string
}

func (m *mounter) inspectWork() error {
	if m.stack.Upper == "" {
		return nil
	}
	path, err := m.usablePath(m.dirs[1])
	if err != nil {
		return err
	}
	m.work = workState{
		path:       path,
		hadScratch: exists(path + scratchDir),
		mayIndex:   m.stack.Index && !exists(path+indexDir),
		mayMark:    m.stack.Volatile,
		mayFill:    m.stack.FUSEProgram != "" && len(m.lowers()) == 0 && !exists(path+fuseFiller),
	}
	if m.stack.Index {
		if err := m.inspectOrigin(); err != nil {
			return err
		}
	}
	// The kernel refuses a Work with a marker, and diagnose then finds it. Look
	// first only where it would be deleted: by restore, or by fuse-overlayfs.
	if m.work.hadScratch && (m.stack.Volatile || m.stack.FUSEProgram != "") {
		return m.checkMarker()
	}
	return nil
}

// usablePath returns a name of dir that leaves room for what the kernel makes in it.
func (m *mounter) usablePath(dir directory) (string, error) {
	if len(dir.name+volatileMarker+"/dirty") < unix.PathMax {
		return dir.name, nil
	}
	fd, err := m.open(dir)
	if err != nil {
		return "", mountError(dir.path, err)
	}
	return dirfd.Path(fd), nil
}

func (m *mounter) inspectOrigin() error {
	upper, err := m.usablePath(m.dirs[0])
	if err != nil {
		return err
	}
	origin := "trusted.overlay.origin"
	if m.stack.UserXattr {
		origin = "user.overlay.origin"
	}
	if _, err := unix.Getxattr(upper, origin, nil); errors.Is(err, unix.ENODATA) {
		m.work.upper, m.work.origin = upper, origin
	}
	return nil
}

func (m *mounter) checkMarker() error {
	if m.work.path != "" && exists(m.work.path+volatileMarker) {
		return mountError(m.dirs[1].name+volatileMarker, withCause(ErrVolatileMarker, unix.EINVAL))
	}
	return nil
}

func exists(path string) bool {
	var st unix.Stat_t
	return unix.Lstat(path, &st) == nil
}

// restore removes what a failed mount has made, by name and never recursively.
// How much of it exists depends on how far the kernel got.
func (w workState) restore() {
	if w.path == "" {
		return
	}
	if w.mayMark {
		_ = unix.Unlink(w.path + volatileMarker + "/dirty")
		_ = unix.Rmdir(w.path + volatileMarker)
		_ = unix.Rmdir(w.path + scratchDir + "/incompat")
	}
	if w.origin != "" {
		_ = unix.Removexattr(w.upper, w.origin)
	}
	if w.mayIndex {
		_ = unix.Rmdir(w.path + indexDir)
	}
	if w.mayFill {
		_ = unix.Rmdir(w.path + fuseFiller)
	}
	if !w.hadScratch {
		_ = unix.Rmdir(w.path + scratchDir)
	}
}
