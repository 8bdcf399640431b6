package overlay

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/mounterr"
	"github.com/unionkit/unionkit/internal/mountsys"
)

// A mounter holds the state of one call of Mount.
type mounter struct {
	*spec
	routes         []route
	source, target string
	work           workState
	fds            map[string]int // open directories, by directory.name
}

func mount(ctx context.Context, s Stack, target string, routes []route) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	p, target, err := s.resolve(target)
	if err != nil {
		return err
	}
	if p.stack.PageSize > os.Getpagesize() {
		p.stack.PageSize = 0
	}
	m := &mounter{spec: p, routes: routes, source: p.source() + p.dataDigest(target), target: target}
	defer m.close()
	if err := m.stabilizeTarget(); err != nil {
		return err
	}
	if err := m.inspectWork(); err != nil {
		return err
	}
	if err := m.mountEachLowerOnce(ctx); err != nil {
		m.work.restore()
		return m.diagnose(err)
	}
	if err := m.checkGranted(); err != nil {
		err = errors.Join(err, m.unmount())
		m.work.restore()
		return mountError(target, err)
	}
	return nil
}

// stabilizeTarget makes sure that m.target will lead to the new mount, which may
// have to be checked and undone. A descriptor's name would lead beneath it, and a
// path with ".." may pass through a directory that the mount hides.
func (m *mounter) stabilizeTarget() error {
	if !mountsys.PathWithin(m.target, "/proc") && !mountsys.PathWithin(m.target, "/dev/fd") && !strings.Contains(m.target, "/..") {
		return nil
	}
	want, err := identifyPath(m.target)
	if err != nil {
		return mountError(m.target, err)
	}
	// A descriptor's directory may have no name from here, and is then used as it is.
	resolved, err := mountsys.Resolve(m.target)
	if err != nil {
		return nil
	}
	found, err := identifyPath(resolved)
	if err == nil && found == want {
		m.target = resolved
	}
	return nil
}

// resolve returns s and target with absolute paths.
func (s Stack) resolve(target string) (*spec, string, error) {
	p, err := s.resolvePaths()
	if err != nil {
		return nil, "", err
	}
	if err := checkPath(target); err != nil {
		return nil, "", err
	}
	target, err = mountsys.AbsPath(target)
	return p, target, err
}

// mountEachLowerOnce mounts the stack without the lowers that repeat another
// under a different name. Looking up every layer first would add a fifth to the
// cost of a mount, so that is done only after the kernel has answered ELOOP, or
// where the kernel cannot be asked.
func (m *mounter) mountEachLowerOnce(ctx context.Context) error {
	var firstErr error
	if m.stack.FUSEProgram == "" && len(m.lowers()) <= MaxLowers {
		firstErr = m.attempt(ctx)
		if !errors.Is(firstErr, unix.ELOOP) {
			return firstErr
		}
		m.work.restore()
	}
	before := len(m.dirs)
	var missing *fs.PathError
	if errors.As(m.dropAliases(""), &missing) {
		return mountError(missing.Path, missing.Err)
	}
	if firstErr != nil && len(m.dirs) == before {
		return firstErr
	}
	if err := m.checkDepth(); err != nil {
		return err
	}
	return m.attempt(ctx)
}

func (m *mounter) attempt(ctx context.Context) error {
	switch {
	case m.stack.FUSEProgram != "":
		return m.mountFUSE(ctx)
	case len(m.stack.UIDMap) > 0 || m.needsFiller():
		return m.mountWithAuxiliaries()
	}
	return m.mountByAnyRoute()
}

func (m *mounter) close() {
	for _, fd := range m.fds {
		unix.Close(fd)
	}
}

// open returns a descriptor of dir that lasts as long as m.
func (m *mounter) open(dir directory) (int, error) {
	fd, isOpen := m.fds[dir.name]
	if isOpen {
		return fd, nil
	}
	fd, err := openDir(dir.name)
	if err == nil {
		m.hold(dir.name, fd)
	}
	return fd, err
}

// hold keeps fd open until m is closed.
func (m *mounter) hold(name string, fd int) {
	if m.fds == nil {
		m.fds = map[string]int{}
	}
	m.fds[name] = fd
}

// unmount undoes this mount alone. It is lazy, so that a process that has
// opened the mount in the meantime cannot keep it in place.
func (m *mounter) unmount() error {
	return wrap(unix.Unmount(m.target, unix.MNT_DETACH), "undo the mount")
}

// mountError names the path at fault.
func mountError(path string, err error) error { return mounterr.At("mount", path, err) }
