package overlay

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/procmounts"
)

// A mounter holds the state of one call of Mount.
type mounter struct {
	*spec
	routes         []route
	source, target string
	work           workState
	upper          *mountsys.Upper // nil if there is none
	hasNotedLowers bool
	fds            map[string]int // open directories, by directory.name
	cleanups       []func()
}

func mount(ctx context.Context, s Stack, target string, routes []route) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	p, target, err := s.resolve(target)
	if err != nil {
		return err
	}
	m := &mounter{spec: p, routes: routes, target: target}
	defer m.close()
	if err := m.stabilizeTarget(); err != nil {
		return err
	}
	if err := m.prepare(ctx); err != nil {
		return err
	}
	if m.stack.PageSize > os.Getpagesize() {
		m.stack.PageSize = 0
	}
	m.source = m.spec.source() + m.dataDigest(target)
	if err := m.mountEachLowerOnce(ctx); err != nil {
		m.undoPreparation()
		return m.diagnose(err)
	}
	if err := m.checkGranted(); err != nil {
		err = errors.Join(err, m.unmount())
		m.undoPreparation()
		return mountError(target, err)
	}
	return nil
}

// prepare completes the stack from its records, refuses what the kernel would mount
// although it cannot work, and stamps the upper. None of it depends on the depth.
func (m *mounter) prepare(ctx context.Context) error {
	records, err := m.openRecords(ctx)
	if err != nil {
		return err
	}
	m.spec, err = m.completed(records)
	if err != nil {
		return err
	}
	if err := m.checkRecords(ctx, records); err != nil {
		return err
	}
	if err := m.checkMountable(); err != nil {
		return err
	}
	seesTrustedXattrs := records.upper.Format == record.Overlay || records.lower.Format == record.Overlay
	if m.stack.FUSEProgram == "" && !m.stack.UserXattr && !seesTrustedXattrs && needsUserXattr() {
		return unsupported("in a user namespace overlay cannot use trusted xattrs, and would bring back deleted files; "+
			"set UserXattr", unix.EPERM)
	}
	if records.lower.Mounted && !m.isUpper(records.lower.directory) {
		if err := m.checkLowerUnused(ctx, records.lower.directory); err != nil {
			return err
		}
	}
	if m.upper == nil {
		return nil
	}
	return m.prepareUpper(ctx, records)
}

func (m *mounter) openRecords(ctx context.Context) (stackRecords, error) {
	if m.stack.Upper == "" {
		return m.readRecords(recordedDir{})
	}
	upper, err := mountsys.OpenUpper(ctx, m.dirs[0].name)
	if err != nil {
		return stackRecords{}, mountError(m.dirs[0].path, err)
	}
	m.upper = upper
	m.cleanups = append(m.cleanups, upper.Close)
	return m.readRecords(recordedDir{m.dirs[0], upper.Record})
}

// isUpper reports whether a lower is the stack's own upper, which will be ErrOverlap.
func (m *mounter) isUpper(lower directory) bool {
	if m.upper == nil {
		return false
	}
	upperID, upperErr := identifyAt(m.upper.FD, "")
	lowerID, lowerErr := identifyPath(lower.name)
	return upperErr == nil && lowerErr == nil && upperID == lowerID
}

func (m *mounter) prepareUpper(ctx context.Context, records stackRecords) error {
	if err := m.inspectWork(); err != nil {
		return err
	}
	if err := m.checkUpperUnused(ctx); err != nil {
		return err
	}
	// The kernel refuses a Work with a marker, and diagnose then finds it. Look
	// first only where it would be deleted: by restore, or by fuse-overlayfs.
	if m.work.hadScratch && (m.stack.Volatile || m.stack.FUSEProgram != "") {
		if err := m.checkMarker(); err != nil {
			return err
		}
	}
	if m.stack.ReadOnly {
		return nil
	}
	if err := m.checkCopyUp(); err != nil {
		return mountError(m.stack.Work, err)
	}
	if err := m.upper.Stamp(m.stamp(records, m.upper.IsNew())); err != nil {
		return mountError(m.stack.Upper, err)
	}
	return nil
}

func (m *mounter) undoPreparation() {
	m.work.restore()
	if m.hasNotedLowers {
		mountsys.ForgetLowers(m.work.path)
	}
	if m.upper != nil {
		m.upper.Unstamp()
	}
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
	for _, cleanup := range m.cleanups {
		cleanup()
	}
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
func mountError(path string, err error) error { return failureAt("mount", path, err) }

// checkGranted compares the new mount with the request. The kernel falls back to
// read-only, or turns a feature off, with only a line in its log.
func (m *mounter) checkGranted() error {
	if !m.stack.ReadOnly {
		st, err := statfs(m.target)
		if err != nil {
			return wrap(err, "check that the mount is writable")
		}
		if st.Flags&unix.ST_RDONLY != 0 {
			return m.explainReadOnly()
		}
	}
	if !slices.ContainsFunc(m.options, mayBeDropped) {
		return nil
	}
	info, err := procmounts.Lookup(m.target)
	if err != nil {
		return err
	}
	shown, err := parseTableOptions(info.VFSOptions)
	if err != nil {
		return err
	}
	for _, o := range m.options {
		if !mayBeDropped(o) {
			continue
		}
		switch shown.effective(o.key) {
		case "":
			return fmt.Errorf("cannot tell whether the kernel granted %s without %s; mount /sys", o, parameterDir)
		case "off", "nofollow":
			return unsupported(o.String()+" needs xattrs or file handles, which a layer's filesystem lacks", ErrDowngraded)
		}
	}
	return nil
}

// explainReadOnly finds out why the kernel could not make its directory in Work, by
// trying the same.
func (m *mounter) explainReadOnly() error {
	dir, err := os.MkdirTemp(m.work.path, "")
	if err == nil {
		_ = unix.Rmdir(dir) // at worst an empty directory stays
		return fmt.Errorf("%w: it is read-only, since the kernel could not clear %s; empty it", ErrDowngraded, m.stack.Work)
	}
	return fmt.Errorf("%w: it is read-only, since the kernel could not write in %s: %w", ErrDowngraded, m.stack.Work, errors.Unwrap(err))
}

// mayBeDropped reports whether o turns on a feature that the kernel may turn off again.
func mayBeDropped(o option) bool {
	switch o.key {
	case "index", "metacopy", "nfs_export", "redirect_dir":
		return o.value == "on" || o.value == "follow"
	}
	return false
}

// effective returns the setting of a mount's feature. The mount table leaves out
// one that equals the module's default; if that cannot be read, the result is "".
func (l optionList) effective(feature string) string {
	if l.value(feature) != "" {
		return l.value(feature)
	}
	on, err := moduleParameter(feature)
	if err != nil {
		return ""
	}
	if feature == "redirect_dir" && !on {
		follows, _ := moduleParameter("redirect_always_follow")
		if follows {
			return string(RedirectFollow)
		}
	}
	return onOff(on)
}

const parameterDir = "/sys/module/overlay/parameters"

func moduleParameter(name string) (bool, error) {
	text, err := os.ReadFile(parameterDir + "/" + name)
	return strings.HasPrefix(string(text), "Y"), err
}
