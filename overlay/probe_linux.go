package overlay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/unionmount"
)

// A prober runs trials, each in a directory of its own under root.
type prober struct {
	ctx                 context.Context
	root                string
	userXattr, volatile bool
	leftovers           error // why something could not be removed
}

func probe(ctx context.Context, dir string) (Features, error) {
	if dir == "" {
		return Features{}, invalidf("no directory")
	}
	sweepProbes(ctx, dir)
	// With its last blocks the kernel drops features in silence, which would pass for a no.
	canStandIn, nearlyFull := inspectDisk(dir)
	if canStandIn && nearlyFull {
		f, err := probeStandIn(ctx, dir)
		if err == nil {
			return f, nil
		}
	}
	f, err := probeInPlace(ctx, dir)
	if canStandIn && (mountsys.IsDiskFull(err) || f.metFullDisk()) {
		return probeStandIn(ctx, dir)
	}
	return f, err
}

func probeInPlace(ctx context.Context, dir string) (Features, error) {
	root, err := newProbeDir(dir)
	if err != nil {
		return Features{}, err
	}
	defer root.Close()
	p := &prober{ctx: ctx, root: root.Name()}
	f := p.features()
	return f, errors.Join(ctx.Err(), p.leftovers, os.Remove(p.root))
}

// probePrefix begins the name of a probe's directory, which is locked while it is in use.
const probePrefix = ".overlay-probe-"

func newProbeDir(parent string) (*os.File, error) {
	for {
		path, err := os.MkdirTemp(parent, probePrefix)
		if err != nil {
			return nil, err
		}
		dir, err := lockProbeDir(path)
		// Another probe may have taken it for a leftover before it was locked.
		if !errors.Is(err, unix.EWOULDBLOCK) && !errors.Is(err, fs.ErrNotExist) {
			return dir, err
		}
	}
}

func lockProbeDir(path string) (*os.File, error) {
	dir, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	err = unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	if err == nil {
		_, err = os.Lstat(path) // the last holder may have removed it
	}
	if err != nil {
		dir.Close()
		return nil, err
	}
	return dir, nil
}

// sweepProbes removes what this user's killed probes have left in parent. What it
// cannot remove is no reason to withhold an answer.
func sweepProbes(ctx context.Context, parent string) {
	entries, _ := os.ReadDir(parent)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), probePrefix) {
			continue
		}
		dir, err := lockProbeDir(parent + "/" + entry.Name())
		if err != nil {
			continue
		}
		st, err := dirfd.Inode{FD: int(dir.Fd())}.Stat()
		if err == nil && int(st.Uid) == os.Geteuid() {
			_ = unmountAndRemove(ctx, dir.Name())
		}
		dir.Close()
	}
}

// unmountAndRemove never deletes through a mount.
func unmountAndRemove(ctx context.Context, dir string) error {
	if err := unionmount.Unmount(ctx, dir, unionmount.UnmountOptions{Recursive: true, Lazy: true}); err != nil {
		return err
	}
	return os.RemoveAll(dir)
}

// inspectDisk reports whether overlay can do on dir's filesystem all that it can on a
// tmpfs, and whether that filesystem is too full for trials.
func inspectDisk(dir string) (canStandIn, nearlyFull bool) {
	const neededBytes, neededFiles = 1 << 20, 64
	st, err := statfs(dir)
	if err != nil || st.Flags&unix.ST_RDONLY != 0 {
		return false, false
	}
	switch uint32(st.Type) {
	case unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC, unix.TMPFS_MAGIC:
		lacksBytes := st.Blocks > 0 && st.Bavail*uint64(st.Bsize) < neededBytes
		lacksFiles := st.Files > 0 && st.Ffree < neededFiles
		return true, lacksBytes || lacksFiles
	}
	return false, false
}

// probeStandIn answers for a full disk. The trials run on a tmpfs, and the disk is
// asked only what takes no room.
func probeStandIn(ctx context.Context, dir string) (Features, error) {
	var f Features
	err := mountsys.RunOnTmpfs(dir, func(tmpfs string) error {
		p := &prober{ctx: ctx, root: tmpfs}
		f = p.features()
		if f.Upper == nil && errors.Is(f.UserXattr, unix.EOPNOTSUPP) { // tmpfs has no user xattrs before Linux 6.6
			p.userXattr = true
			f.UserXattr = p.run(nil, (*trial).writable)
		}
		return errors.Join(ctx.Err(), p.leftovers)
	})
	if err != nil {
		// Not wrapped: a no to this is not a no to overlay.
		return Features{}, fmt.Errorf("%w, and no tmpfs could stand in: %s", unix.ENOSPC, err.Error())
	}
	f.DType = verdict(checkFileTypes(dir))
	f.Xattrs = verdict(checkHasXattrs(dir, "user"))
	if f.Xattrs != nil && !needsUserXattr() { // from anyone else, trusted ones just seem absent
		f.Xattrs = verdict(checkHasXattrs(dir, "trusted"))
	}
	if f.UserXattr == nil {
		f.UserXattr = verdict(checkHasXattrs(dir, "user"))
	}
	if f.FUSEFormat == formatAUFS && f.Whiteouts == nil && checkHasXattrs(dir, "user") == nil {
		f.FUSEFormat = formatOverlayUser
	}
	// These may have been refused only because it was a tmpfs.
	for _, answer := range []*error{&f.IDMap, &f.EscapedXattrs, &f.DataLowers} {
		if isNo(*answer) {
			*answer = wrap(unix.ENOSPC, "cannot be tried")
		}
	}
	return f, nil
}

// checkHasXattrs asks, without writing, whether dir's filesystem has xattrs in a namespace.
func checkHasXattrs(dir, namespace string) error {
	_, err := unix.Getxattr(dir, namespace+".overlay.probe", nil)
	if errors.Is(err, unix.ENODATA) {
		return nil
	}
	return wrap(err, "look for an xattr")
}

func (p *prober) features() Features {
	p.userXattr = needsUserXattr()
	f := Features{
		DType:     p.run(nil, (*trial).fileTypes),
		Xattrs:    p.run(nil, (*trial).xattrs),
		Whiteouts: p.run(nil, (*trial).whiteouts),
		Mount:     p.run(nil, (*trial).readOnly),
	}
	// Unmounting any other writable stack would flush the whole filesystem.
	volatile := p.run(f.Mount, (*trial).volatile)
	p.volatile = volatile == nil
	f.Upper = p.run(f.Mount, (*trial).writable)
	f.Volatile = cmp.Or(notTried(f.Upper), volatile)
	p.userXattr = false
	f.TrustedXattr = p.run(f.Upper, (*trial).opaque)
	p.userXattr = true
	f.UserXattr = p.run(f.Upper, (*trial).opaque)
	p.userXattr = needsUserXattr() || f.NeedsUserXattr()

	f.LowerdirPlus = p.run(f.Mount, (*trial).lowerdirPlus)
	f.EscapedXattrs = p.run(f.Mount, (*trial).escapedXattrs)
	f.IDMap = p.run(f.Mount, (*trial).idMap)
	f.DataLowers = p.run(f.Mount, (*trial).dataLowers)
	f.Metacopy = p.run(f.Upper, (*trial).metacopy)
	f.RedirectDir = p.run(f.Upper, (*trial).redirectDir)
	f.Index = p.run(f.Upper, (*trial).index)

	f.FUSE = fmt.Errorf("%w, since it is not known to be needed", errNotTried)
	if isNo(f.kernelOverlay()) {
		f.FUSE = p.run(nil, func(t *trial) (err error) {
			f.FUSEFormat, err = t.fuse()
			return err
		})
	}
	f.Defaults = readDefaults() // last, since mounting loads the module
	return f
}

// run returns the answer of one trial, which is tried only if the answer to its
// prerequisite is yes.
func (p *prober) run(prerequisite error, try func(*trial) error) error {
	if prerequisite != nil {
		return notTried(prerequisite)
	}
	t, err := p.newTrial()
	defer func() { p.leftovers = errors.Join(p.leftovers, t.remove()) }()
	if err != nil {
		return couldNotTell("prepare the trial", err)
	}
	err = try(t)
	if err == nil {
		return nil
	}
	// The trial's paths are gone by the time anyone reads the answer.
	var failure *unionmount.Error
	var pathErr *fs.PathError
	if errors.As(err, &failure) {
		failure.Path = filepath.Base(failure.Path)
	} else if errors.As(err, &pathErr) {
		pathErr.Path = filepath.Base(pathErr.Path)
	}
	return verdict(err)
}

// notTried returns the answer of a trial whose prerequisite has failed, or nil.
func notTried(prerequisite error) error {
	if prerequisite == nil {
		return nil
	}
	return fmt.Errorf("%w, since %w", errNotTried, couldNotTell("a prerequisite failed", prerequisite))
}

// couldNotTell keeps only the text of cause, since a no to one question is not a no to
// the next. A full disk stays recognizable.
func couldNotTell(what string, cause error) error {
	if mountsys.IsDiskFull(cause) {
		return wrap(cause, what)
	}
	return errors.New(what + ": " + cause.Error())
}

// verdict makes a refusal a no.
func verdict(err error) error {
	if err != nil && isRefusal(err) {
		return unsupported("", err)
	}
	return err
}

// isRefusal tells a trial that was refused, or showed the wrong thing, from one
// that broke down, as with a full or failing disk.
func isRefusal(err error) bool {
	var errno unix.Errno
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return false
	}
	if isNo(err) || !errors.As(err, &errno) {
		return true
	}
	return slices.Contains([]unix.Errno{
		unix.EINVAL, unix.EPERM, unix.EACCES, unix.ENODEV, unix.ENOSYS, unix.EOPNOTSUPP, unix.ENODATA, unix.EXDEV,
	}, errno)
}

func readDefaults() ModuleDefaults {
	var d ModuleDefaults
	for name, value := range map[string]*bool{
		"index": &d.Index, "metacopy": &d.Metacopy, "redirect_dir": &d.RedirectDir,
		"redirect_always_follow": &d.RedirectAlwaysFollow, "xino_auto": &d.XinoAuto, "nfs_export": &d.NFSExport,
	} {
		on, err := moduleParameter(name)
		if err != nil {
			return ModuleDefaults{Err: err}
		}
		*value = on
	}
	return d
}

func runningKernel() (Kernel, error) {
	var name unix.Utsname
	if err := unix.Uname(&name); err != nil {
		return Kernel{}, wrap(err, "uname")
	}
	filesystems, err := os.ReadFile("/proc/filesystems")
	if err != nil {
		return Kernel{}, err
	}
	// Until a policy is loaded, SELinux labels every process "kernel". Unlike
	// /sys/fs/selinux, both files can be seen from a container.
	label, _ := os.ReadFile("/proc/self/attr/current")
	return Kernel{
		Release: unix.ByteSliceToString(name.Release[:]),
		SELinux: strings.Contains(string(filesystems), "selinuxfs") && strings.Count(string(label), ":") >= 2,
	}, nil
}
