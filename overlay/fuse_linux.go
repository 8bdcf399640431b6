package overlay

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/unionmount"
)

// We make the mount and hand fuse-overlayfs the connection, so that the source, the
// label and the flags are ours to choose.

const fuseType = "fuse." + fuseProgram

// fuseFiller, in Work, is the empty lower of a stack that has none.
const fuseFiller = "/empty"

func (m *mounter) mountFUSE(ctx context.Context) error {
	program, err := exec.LookPath(m.stack.FUSEProgram)
	if err != nil {
		return unsupported("FUSEProgram cannot be run", err)
	}
	if err := m.checkFUSE(); err != nil {
		return err
	}
	if lacksLibfuse(ctx, program) {
		return unsupported("FUSEProgram must be a fuse-overlayfs that is built on libfuse, as version 1 is", errors.ErrUnsupported)
	}
	if m.upper != nil {
		if err := m.makePlainScratchDir(); err != nil {
			return mountError(m.stack.Work, err)
		}
	}
	return m.handOverConnection(ctx, program)
}

// makePlainScratchDir makes the directory in which fuse-overlayfs creates every file,
// and strips it of what the files would inherit, as the kernel does with its own.
func (m *mounter) makePlainScratchDir() error {
	path := m.work.path + scratchDir
	if err := os.Mkdir(path, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if err := os.Chmod(path, 0o700); err != nil { // without setgid
		return err
	}
	return dirfd.Inode{FD: unix.AT_FDCWD, Name: path}.RemoveXattr("system.posix_acl_default")
}

// lacksLibfuse reports whether program gives a version of its own and none of
// libfuse. Such a build must not be offered a connection: it would resolve
// /dev/fd/N to /dev/fuse, and mount on that.
func lacksLibfuse(ctx context.Context, program string) bool {
	cmd := exec.CommandContext(ctx, program, "--version")
	cmd.WaitDelay = time.Second
	said, _ := cmd.Output() // a wrapper script need not know the flag
	return bytes.Contains(said, []byte("fuse-overlayfs: version")) && !bytes.Contains(said, []byte("FUSE library version"))
}

func (m *mounter) handOverConnection(ctx context.Context, program string) error {
	cmd := exec.CommandContext(ctx, program)
	defer func() { closeAll(cmd.ExtraFiles) }()
	if err := m.addFUSEOptions(cmd); err != nil {
		return err
	}
	// os.OpenFile would add the device to Go's poller, and make it non-blocking.
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return unsupported("open /dev/fuse", err)
	}
	if err != nil {
		return wrap(err, "open /dev/fuse")
	}
	device := os.NewFile(uintptr(fd), "/dev/fuse")
	cmd.Args = append(cmd.Args, "/dev/fd/"+strconv.Itoa(passFile(cmd, device)))
	if err := m.mountConnection(fd); err != nil {
		return err
	}
	err = startDaemon(cmd)
	device.Close() // so that the mount fails, and does not hang, if nobody serves it
	if err == nil {
		err = checkServed(m.target)
	}
	if err == nil {
		return nil
	}
	return errors.Join(err, ctx.Err(), m.unmount())
}

func (m *mounter) mountConnection(device int) error {
	data, err := unionmount.NewData(unionmount.DataOptions{Label: m.stack.Label})
	if err != nil {
		return err
	}
	err = data.Add(fmt.Sprintf("fd=%d,rootmode=%o,user_id=%d,group_id=%d,default_permissions,allow_other",
		device, unix.S_IFDIR, os.Geteuid(), os.Getegid()))
	if err != nil {
		return err
	}
	// The daemon would not tell Verify of a deleted layer, so the source is taken
	// again now that it includes the directories' identities.
	call := unionmount.Call{Source: m.spec.source(), Target: m.target, FSType: fuseType, Data: data.String()}
	call.Flags = m.flags | flagNoAtime // as fuse-overlayfs does; the kernel lets strictatime override it
	return call.Do()
}

// checkFUSE makes the checks that the kernel's overlayfs makes and fuse-overlayfs
// does not. It also refuses paths that descriptors do not help with, since the
// program turns them back into paths.
func (m *mounter) checkFUSE() error {
	path, cause := m.findFault(unix.EINVAL)
	if cause != nil {
		return mountError(path, cause)
	}
	target, err := m.realPath(directory{name: m.target})
	if err != nil {
		return mountError(m.target, err)
	}
	for _, dir := range m.dirs {
		path, err := m.realPath(dir)
		switch {
		case err != nil:
			return mountError(dir.path, err)
		case mountsys.PathWithin(path, target):
			return mountError(dir.path, invalidf("fuse-overlayfs cannot be mounted over its own directories"))
		case dir.role == roleUpper && strings.Contains(path, ":"):
			return mountError(dir.path, invalidf("fuse-overlayfs would split an upper directory at its colon"))
		}
	}
	if err := checkIDMaps(m.stack); err != nil {
		return err
	}
	return m.checkUpperOwner()
}

// checkUpperOwner recognizes, without a record, an upper that was made for the kernel's id maps.
func (m *mounter) checkUpperOwner() error {
	if m.upper == nil || len(m.stack.UIDMap) == 0 {
		return nil
	}
	st, err := dirfd.Inode{FD: m.upper.FD}.Stat()
	isContainerID := func(r IDMap) bool { return st.Uid >= r.ContainerID && st.Uid-r.ContainerID < r.Size }
	if err == nil && !slices.ContainsFunc(m.stack.UIDMap, isContainerID) {
		return mountError(m.stack.Upper, errMapsUpperTwice)
	}
	return err
}

func (m *mounter) realPath(dir directory) (string, error) {
	fd, err := m.open(dir)
	if err != nil {
		return "", err
	}
	path, err := os.Readlink(dirfd.Path(fd))
	if errors.Is(err, fs.ErrNotExist) {
		return "", errNoProc
	}
	return path, err
}

// addFUSEOptions names every directory by a descriptor that cmd inherits, so that
// no path can be taken for an option.
func (m *mounter) addFUSEOptions(cmd *exec.Cmd) error {
	dirs := m.dirs
	if len(m.lowers()) == 0 {
		// Making it anew proves that it is empty.
		filler := m.work.path + fuseFiller
		_ = unix.Rmdir(filler)
		if err := os.Mkdir(filler, 0o755); err != nil {
			return err
		}
		dirs = append(slices.Clone(dirs), directory{role: roleLower, path: filler, name: filler})
	}
	options := []option{{key: "allow_other"}}
	for _, text := range m.stack.Options {
		options = append(options, parseOption(text))
	}
	var lowers []string
	for _, dir := range dirs {
		file, err := openClaimed(dir)
		if err != nil {
			return mountError(dir.path, err)
		}
		name := dirfd.Path(passFile(cmd, file))
		if dir.role.isLower() {
			lowers = append(lowers, name)
		} else {
			options = append(options, keyValue(dir.role.key(), name))
		}
	}
	options = append(options, keyValue("lowerdir", strings.Join(lowers, ":")))
	if m.stack.Volatile {
		options = append(options, keyValue("fsync", "0"))
	}
	if len(m.stack.UIDMap) > 0 {
		// Each range is the stored id, the id shown, and a count.
		options = append(options,
			keyValue("uidmapping", joinIDMap(m.stack.UIDMap, ":")),
			keyValue("gidmapping", joinIDMap(m.stack.GIDMap, ":")))
	}
	cmd.Args = append(cmd.Args, "-o", string(appendOptions(nil, options)))
	return nil
}

// openClaimed opens a directory for the daemon, which inherits a claim on it with the
// descriptor. No mount table shows what fuse-overlayfs uses.
func openClaimed(dir directory) (*os.File, error) {
	fd, err := mountsys.OpenLayer(dir.name)
	if err != nil {
		return nil, err
	}
	claim := record.AsUpper
	if dir.role.isLower() {
		claim = record.AsLower
	}
	if err := claim.Take(fd); err != nil {
		unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), dir.name), nil
}

// passFile returns the number under which cmd will have file.
func passFile(cmd *exec.Cmd, file *os.File) int {
	cmd.ExtraFiles = append(cmd.ExtraFiles, file)
	return unix.Stderr + len(cmd.ExtraFiles)
}

// startDaemon returns when the program has put itself in the background.
func startDaemon(cmd *exec.Cmd) error {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	cmd.WaitDelay = time.Second // for a daemon that keeps its standard error
	if err := cmd.Run(); err != nil && !errors.Is(err, exec.ErrWaitDelay) {
		return fmt.Errorf("%s said %q: %w", cmd.Path, bytes.TrimSpace(stderr.Bytes()), err)
	}
	return nil
}

func checkServed(target string) error {
	_, err := statfs(target)
	return wrap(err, "fuse-overlayfs does not answer")
}

func closeAll(files []*os.File) {
	for _, file := range files {
		file.Close()
	}
}
