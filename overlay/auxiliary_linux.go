package overlay

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/mountsys"
)

var errNoDetached = errors.New("cannot make a detached mount")

// mountWithAuxiliaries mounts a stack that needs auxiliary mounts made first:
// idmapped views of its lowers, or an empty tmpfs as a filler. Overlay takes
// private copies of them, so they can be removed as soon as it is mounted.
func (m *mounter) mountWithAuxiliaries() error {
	original := m.dirs
	defer func() { m.dirs = original }() // diagnose needs the real names
	m.dirs = slices.Clone(original)
	views, err := m.mapLowers()
	if errors.Is(err, unix.ENOSYS) {
		return mountError(m.target, unsupported("UIDMap and GIDMap need the mount calls of Linux 5.19", unix.ENOSYS))
	}
	if err != nil {
		return err
	}
	// From Linux 6.15 auxiliary mounts need not be attached. Then nobody else sees
	// them, and not even a killed process leaves them behind.
	if !hasOldParser() {
		err := m.mountOnDetached()
		if !errors.Is(err, unix.EINVAL) && !errors.Is(err, errNoDetached) {
			return err
		}
		m.work.restore()
	}
	return m.mountOnAttached(views)
}

// mapLowers replaces each lower by a detached, idmapped view of it, if the stack
// has id maps.
func (m *mounter) mapLowers() ([]int, error) {
	if len(m.stack.UIDMap) == 0 || len(m.lowers()) == 0 {
		return nil, nil
	}
	if err := m.noteLowers(); err != nil {
		return nil, err
	}
	namespace, err := mountsys.NewUserNamespace(idMapText(m.stack.UIDMap), idMapText(m.stack.GIDMap))
	if err != nil {
		return nil, err
	}
	defer namespace.Close()
	attr := &unix.MountAttr{
		Attr_set:    unix.MOUNT_ATTR_IDMAP | unix.MOUNT_ATTR_RDONLY,
		Propagation: unix.MS_PRIVATE,
		Userns_fd:   uint64(namespace.Fd()),
	}
	lowers := m.lowers()
	views := make([]int, len(lowers))
	for i, dir := range lowers {
		views[i], err = cloneMount(dir.name)
		if err == nil {
			lowers[i].name = dirfd.Path(views[i])
			m.hold(lowers[i].name, views[i])
			err = unix.MountSetattr(views[i], "", unix.AT_EMPTY_PATH, attr)
		}
		if errors.Is(err, unix.EINVAL) {
			err = unsupported("its filesystem has no idmapped mounts", err)
		}
		if err != nil {
			return nil, mountError(dir.path, wrap(err, "map ids"))
		}
	}
	return views, nil
}

func cloneMount(path string) (int, error) {
	fd, err := openDir(path)
	if err != nil {
		return -1, err
	}
	defer unix.Close(fd)
	return unix.OpenTree(fd, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH)
}

func (m *mounter) mountOnDetached() error {
	if !m.needsFiller() {
		return m.mountByAnyRoute()
	}
	tmpfs, err := mountsys.OpenFS("tmpfs")
	if err != nil {
		return errNoDetached
	}
	defer tmpfs.Close()
	if tmpfs.Create() != nil {
		return errNoDetached
	}
	fd, err := tmpfs.Mount(unix.MOUNT_ATTR_RDONLY)
	if err != nil {
		return errNoDetached
	}
	m.hold(dirfd.Path(fd), fd)
	return m.mountOnFiller(dirfd.Path(fd))
}

func (m *mounter) mountOnFiller(name string) error {
	original := m.dirs
	defer func() { m.dirs = original }()
	m.dirs = append(m.dirs, directory{role: roleLower, path: m.target, name: name})
	return m.mountByAnyRoute()
}

// mountOnAttached attaches the auxiliary mounts to a temporary tmpfs.
func (m *mounter) mountOnAttached(views []int) error {
	staging, err := m.newStagingMount()
	if err != nil {
		return err
	}
	defer removeStagingMount(staging)
	for i, view := range views {
		mountPoint := filepath.Join(staging, strconv.Itoa(i))
		if err := os.Mkdir(mountPoint, 0o700); err != nil {
			return err
		}
		if err := mountsys.Attach(view, mountPoint); err != nil {
			return wrap(err, "attach an idmapped lower")
		}
	}
	if !m.needsFiller() {
		return m.mountByAnyRoute()
	}
	filler := filepath.Join(staging, "empty")
	if err := os.Mkdir(filler, 0o755); err != nil {
		return err
	}
	return m.mountOnFiller(filler)
}

// newStagingMount mounts a private tmpfs on a temporary directory, and returns
// its path. That is beside the target if possible, where a driver's cleanup will
// find the mount if this process is killed.
func (m *mounter) newStagingMount() (string, error) {
	staging, err := makeTempDir(m.target + "/..")
	if err != nil {
		staging, err = makeTempDir(os.TempDir())
	}
	if err != nil {
		return "", wrap(err, "make a temporary mount point")
	}
	err = unix.Mount("tmpfs", staging, "tmpfs", 0, "mode=700")
	if err == nil {
		err = unix.Mount("", staging, "", unix.MS_PRIVATE, "")
	}
	if err != nil {
		removeStagingMount(staging)
	}
	return staging, wrap(err, "make a temporary mount")
}

// makeTempDir returns a path without symlinks or "..", since the way through the
// target may lead elsewhere once that is covered.
func makeTempDir(parent string) (string, error) {
	parent, err := mountsys.Resolve(parent)
	if err != nil {
		return "", err
	}
	return os.MkdirTemp(parent, ".overlay-")
}

// removeStagingMount can fail only if someone else has removed it already.
func removeStagingMount(staging string) {
	_ = unix.Unmount(staging, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	_ = unix.Rmdir(staging)
}
