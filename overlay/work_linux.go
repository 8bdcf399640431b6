package overlay

import (
	"golang.org/x/sys/unix"
)

// What the kernel makes in Work.
const (
	scratchDir     = "/work"
	volatileMarker = "/work/incompat/volatile"
	indexDir       = "/index"
)

// A workState remembers what Work held before a mount. The kernel writes there
// before it has checked the lowers, and does not tidy up if it then fails: even
// a volatile marker stays, and would refuse the corrected mount.
type workState struct {
	path       string // empty if there is no Work
	hadScratch bool
	mayIndex   bool // the mount may make an index that was not there
	mayMark    bool // the mount may leave a volatile marker
}

func (m *mounter) inspectWork() error {
	if m.stack.Upper == "" {
		return nil
	}
	work := m.dirs[1]
	path := work.name
	if len(path+volatileMarker+"/dirty") >= unix.PathMax {
		fd, err := m.open(work)
		if err != nil {
			return newError("mount", work.path, err)
		}
		path = descriptorPath(fd)
	}
	m.work = workState{
		path:       path,
		hadScratch: exists(path + scratchDir),
		mayIndex:   m.stack.Index && !exists(path+indexDir),
		mayMark:    m.stack.Volatile,
	}
	// Otherwise the kernel will refuse, and the marker is looked for then. But
	// fuse-overlayfs would delete it, and so would restore.
	if m.work.hadScratch && (m.stack.Volatile || m.stack.FUSEProgram != "") {
		return m.checkMarker()
	}
	return nil
}

func (m *mounter) checkMarker() error {
	if m.work.path != "" && exists(m.work.path+volatileMarker) {
		return newError("mount", m.dirs[1].name+volatileMarker, because(ErrVolatileMarker, unix.EINVAL))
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
	if w.mayIndex {
		_ = unix.Rmdir(w.path + indexDir)
	}
	if !w.hadScratch {
		_ = unix.Rmdir(w.path + scratchDir)
	}
}
