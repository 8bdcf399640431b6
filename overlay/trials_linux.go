package overlay

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/unionmount"
)

const trialText = "data"

// A trial is a small stack. Its top layer holds file and dir/file, and its
// bottom layer is empty.
type trial struct {
	ctx                      context.Context
	dir, top, bottom, target string
	stack                    Stack
	routes                   []route
	mounted                  bool
}

func (p *prober) newTrial() (*trial, error) {
	dir := p.root + "/trial"
	t := &trial{ctx: p.ctx, dir: dir, top: dir + "/lower", bottom: dir + "/bottom", target: dir + "/overlay", routes: allRoutes()}
	t.stack = Stack{Lowers: []string{t.top, t.bottom}, Upper: dir + "/upper", Work: dir + "/work"}
	t.stack.UserXattr, t.stack.Volatile = p.userXattr, p.volatile
	for _, path := range []string{dir, t.top, t.top + "/dir", t.bottom, t.target, t.stack.Upper, t.stack.Work} {
		if err := os.Mkdir(path, 0o755); err != nil {
			return t, err
		}
	}
	for _, path := range []string{t.top + "/file", t.top + "/dir/file"} {
		if err := os.WriteFile(path, []byte(trialText), 0o644); err != nil {
			return t, err
		}
	}
	return t, nil
}

// remove never deletes through a mount.
func (t *trial) remove() error {
	if t.mounted {
		// Lazy, for a process that was forked while a file was open.
		if err := unionmount.Unmount(t.ctx, t.target, unionmount.UnmountOptions{Lazy: true}); err != nil {
			return err
		}
	}
	return os.RemoveAll(t.dir)
}

func (t *trial) mount() error {
	err := mount(t.ctx, t.stack, t.target, t.routes)
	t.mounted = err == nil
	return err
}

func (t *trial) mountLowers() error {
	t.stack.Upper, t.stack.Work = "", ""
	return t.mount()
}

// xattr returns the full name of one of overlay's attributes.
func (t *trial) xattr(name string) string {
	if t.stack.UserXattr {
		return "user.overlay." + name
	}
	return "trusted.overlay." + name
}

func setXattr(path, name, value string) error {
	return wrap(unix.Setxattr(path, name, []byte(value), 0), "set "+name)
}

func expectXattr(path, name string) error {
	_, err := unix.Getxattr(path, name, nil)
	return wrap(err, "look for "+name)
}

func expectText(path, want string) error {
	text, err := os.ReadFile(path)
	if err == nil && string(text) != want {
		return fmt.Errorf("a file reads %q in place of %q", text, want)
	}
	return err
}

func expectGone(path string) error {
	_, err := os.Lstat(path)
	if err == nil {
		return errors.New("a deleted file still shows")
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// inOrder stops at the first step that fails.
func inOrder(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func (t *trial) fileTypes() error { return checkFileTypes(t.top) }

func checkFileTypes(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	// os.ReadDir would hide a missing type by asking for it.
	typed := true
	err = dirfd.Each(int(dir.Fd()), func(entry dirfd.Entry) { typed = typed && entry.Type != unix.DT_UNKNOWN })
	if err == nil && !typed {
		return errors.New("listings give no file types")
	}
	return err
}

func (t *trial) xattrs() error {
	if setXattr(t.top, "trusted.overlay.opaque", "y") == nil {
		return nil
	}
	return setXattr(t.top, "user.overlay.opaque", "y")
}

func (t *trial) whiteouts() error {
	if err := unix.Mknod(t.top+"/whiteout", unix.S_IFCHR, 0); err != nil {
		return wrap(err, "make a 0:0 device")
	}
	err := unix.Renameat2(unix.AT_FDCWD, t.top+"/file", unix.AT_FDCWD, t.top+"/moved", unix.RENAME_WHITEOUT)
	return wrap(err, "rename with RENAME_WHITEOUT")
}

func (t *trial) readOnly() error {
	return inOrder(t.mountLowers, func() error { return expectText(t.target+"/file", trialText) })
}

func (t *trial) writable() error {
	return inOrder(
		t.mount,
		func() error { return os.WriteFile(t.target+"/file", []byte("new"), 0o644) },
		func() error { return expectText(t.stack.Upper+"/file", "new") },
		func() error { return os.Remove(t.target + "/file") },
		func() error { return expectGone(t.target + "/file") },
	)
}

func (t *trial) opaque() error {
	return inOrder(
		func() error { return setXattr(t.bottom, t.xattr("opaque"), "y") }, // for a clearer reason
		t.mount,
		func() error { return os.RemoveAll(t.target + "/dir") },
		func() error { return os.Mkdir(t.target+"/dir", 0o755) },
		func() error { return expectXattr(t.stack.Upper+"/dir", t.xattr("opaque")) },
		func() error { return expectGone(t.target + "/dir/file") },
	)
}

func (t *trial) lowerdirPlus() error {
	t.routes = []route{(*mounter).mountByAppending}
	return t.readOnly()
}

func (t *trial) escapedXattrs() error {
	return inOrder(
		func() error { return setXattr(t.top+"/file", t.xattr("overlay.probe"), "y") },
		t.mountLowers,
		func() error { return expectXattr(t.target+"/file", t.xattr("probe")) },
	)
}

func (t *trial) idMap() error {
	var stored, shown unix.Stat_t
	if err := unix.Stat(t.top+"/file", &stored); err != nil {
		return err
	}
	t.stack.UIDMap = []IDMap{{ContainerID: stored.Uid, HostID: stored.Uid + 1, Size: 1}}
	t.stack.GIDMap = []IDMap{{ContainerID: stored.Gid, HostID: stored.Gid + 1, Size: 1}}
	err := inOrder(t.mountLowers, func() error { return unix.Stat(t.target+"/file", &shown) })
	if err == nil && (shown.Uid != stored.Uid+1 || shown.Gid != stored.Gid+1) {
		return errors.New("owners are not mapped")
	}
	return err
}

func (t *trial) dataLowers() error {
	const blob = "blob" // as long as trialText
	t.stack.Lowers, t.stack.DataLowers = []string{t.top}, []string{t.bottom}
	t.stack.Metacopy = !t.stack.UserXattr
	return inOrder(
		func() error { return os.WriteFile(t.bottom+"/blob", []byte(blob), 0o644) },
		func() error { return setXattr(t.top+"/file", t.xattr("metacopy"), "") },
		func() error { return setXattr(t.top+"/file", t.xattr("redirect"), "/blob") },
		t.mountLowers,
		func() error { return expectText(t.target+"/file", blob) },
		func() error { return expectGone(t.target + "/blob") },
	)
}

func (t *trial) volatile() error {
	t.stack.Volatile = true
	return inOrder(t.mount, func() error {
		if !exists(t.stack.Work + volatileMarker) {
			return errors.New("the kernel ignores the option")
		}
		return nil
	})
}

func (t *trial) metacopy() error {
	t.stack.Metacopy = true
	return inOrder(
		t.mount,
		func() error { return os.Chmod(t.target+"/file", 0o600) },
		func() error { return expectXattr(t.stack.Upper+"/file", t.xattr("metacopy")) },
		func() error { return expectText(t.target+"/file", trialText) },
	)
}

func (t *trial) redirectDir() error {
	t.stack.RedirectDir = RedirectOn
	return inOrder(
		t.mount,
		func() error { return wrap(unix.Rename(t.target+"/dir", t.target+"/moved"), "rename") },
		func() error { return expectText(t.target+"/moved/file", trialText) },
	)
}

func (t *trial) index() error {
	t.stack.Index = true
	return inOrder(
		func() error { return os.Link(t.top+"/file", t.top+"/link") },
		t.mount,
		func() error { return os.WriteFile(t.target+"/file", []byte("new"), 0o644) },
		func() error { return expectText(t.target+"/link", "new") },
	)
}

// fuse returns the layer format that suits fuse-overlayfs here. It prefers the one
// that the kernel will be able to mount after an upgrade.
func (t *trial) fuse() (format string, err error) {
	t.stack.FUSEProgram, t.stack.UserXattr, t.stack.Volatile = fuseProgram, true, true
	t.stack.Lowers = []string{t.bottom, t.top}
	if err := os.Mkdir(t.bottom+"/dir", 0o755); err != nil {
		return "", err
	}
	format = formatOverlayUser
	err = inOrder(
		func() error { return unix.Mknod(t.bottom+"/file", unix.S_IFCHR, 0) },
		func() error { return setXattr(t.bottom+"/dir", t.xattr("opaque"), "y") },
	)
	if err != nil && isRefusal(err) {
		format = formatAUFS
		_ = unix.Unlink(t.bottom + "/file") // if only the xattr was refused
		err = errors.Join(os.WriteFile(t.bottom+"/.wh.file", nil, 0o644), os.WriteFile(t.bottom+"/dir/.wh..wh..opq", nil, 0o644))
	}
	if err != nil {
		return "", err
	}
	return format, inOrder(
		t.mount,
		func() error { return expectGone(t.target + "/file") },
		func() error { return expectGone(t.target + "/dir/file") },
		func() error { return os.Remove(t.target + "/dir") },
		func() error { return expectGone(t.target + "/dir") },
	)
}
