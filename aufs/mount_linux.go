package aufs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/aufsctl"
	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
)

// kernel is what mounting asks of Linux. Most kernels lack aufs, so tests have
// a second implementation.
type kernel interface {
	mount(unionmount.Call) error
	top(target string) (mountsys.Point, error)
	detach(target string) error
	// uppers returns the writable branches of all mounts.
	uppers(ctx context.Context) ([]string, error)
}

type linux struct{}

func (linux) mount(call unionmount.Call) error          { return call.Do() }
func (linux) top(target string) (mountsys.Point, error) { return mountsys.StatPoint(target) }
func (linux) detach(target string) error                { return unix.Unmount(target, unix.MNT_DETACH) }

func (linux) uppers(ctx context.Context) (uppers []string, _ error) {
	mounts, err := procmounts.All()
	if err != nil {
		return nil, err
	}
	err = mountsys.EachAUFSBranch(ctx, mounts, func(_ string, branch mountsys.AUFSBranch) {
		if branch.Writable {
			uppers = append(uppers, branch.Path)
		}
	})
	return uppers, err
}

func (s Stack) mount(ctx context.Context, target string) error {
	return s.mountWith(ctx, linux{}, target)
}

func (s Stack) mountWith(ctx context.Context, k kernel, target string) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	// A remount of "." would find the filesystem beneath the new mount.
	resolved, err := mountsys.Resolve(target)
	if err != nil {
		return errnoOf(err)
	}
	if resolved == "/" {
		return fmt.Errorf("it is this process's root directory: %w", unix.EINVAL)
	}
	list, err := distinct(s, identify)
	if err != nil {
		return err
	}
	named, descriptors, err := nameByDescriptor(list)
	defer closeAll(descriptors)
	if err != nil {
		return err
	}
	s.PageSize = min(cmp.Or(s.PageSize, os.Getpagesize()), os.Getpagesize())
	if s.Xino == "" {
		s.Xino, err = newXinoName("/dev/shm", "/run", os.TempDir(), "/dev")
		if err != nil {
			return err
		}
	}
	return withLayers(ctx, k, list, func() error {
		appends, err := s.mountFirst(k, resolved, named)
		if err == nil {
			err = appendOrUnmount(ctx, k, resolved, appends)
		}
		return explain(err, resolved, list)
	})
}

var errNeedsProc = fmt.Errorf("a path with ',', ':' or '=' needs /proc to be mounted: %w", errors.ErrUnsupported)

func identify(dir string) (dirfd.ID, error) {
	var st unix.Stat_t
	err := unix.Stat(dir, &st)
	if err == nil && st.Mode&unix.S_IFMT != unix.S_IFDIR {
		err = unix.ENOTDIR
	}
	if err != nil {
		return dirfd.ID{}, mountError(dir, err)
	}
	return dirfd.IDOf(&st), nil
}

// nameByDescriptor replaces each path that has a separator by the name of a
// descriptor, which must stay open until the branch has been added.
func nameByDescriptor(list []Branch) (named []Branch, descriptors []int, err error) {
	for _, b := range list {
		if strings.ContainsAny(b.Path, separators) {
			fd, err := dirfd.OpenPath(unix.AT_FDCWD, b.Path)
			if err != nil {
				return nil, descriptors, mountError(b.Path, err)
			}
			descriptors = append(descriptors, fd)
			name := dirfd.Path(fd)
			if !mountsys.IsSymlink(name) {
				return nil, descriptors, mountError(b.Path, errNeedsProc)
			}
			b.Path = name
		}
		named = append(named, b)
	}
	return named, descriptors, nil
}

func closeAll(descriptors []int) {
	for _, fd := range descriptors {
		unix.Close(fd)
	}
}

// newXinoName returns a name that no other mount uses, in the first of dirs that
// aufs accepts. aufs creates the file exclusively and unlinks it, again for each
// branch, so mounts that share a name fail at random.
func newXinoName(dirs ...string) (string, error) {
	for _, dir := range dirs {
		var st unix.Statfs_t
		if unix.Statfs(dir, &st) != nil || unix.Access(dir, unix.W_OK) != nil || strings.Contains(dir, ",") {
			continue
		}
		if st.Type == unix.TMPFS_MAGIC || st.Type == unix.EXT4_SUPER_MAGIC {
			// Not crypto/rand, which can block for minutes after an old kernel boots.
			return fmt.Sprintf("%s/.xino-%016x", dir, rand.Uint64()), nil
		}
	}
	return "", fmt.Errorf("none of %q is a writable tmpfs or ext4; set Stack.Xino", dirs)
}

// mountFirst makes the first call and returns the rest. The attempt is itself
// the probe for the Auto options, which a kernel that lacks them answers with
// EINVAL; so there is no answer to cache, and the usual case costs nothing.
func (s Stack) mountFirst(k kernel, target string, list []Branch) ([]unionmount.Call, error) {
	var err error
	for _, variant := range s.variants() {
		var calls []unionmount.Call
		calls, err = variant.plan(target, list)
		if err != nil {
			return nil, err
		}
		err = k.mount(calls[0])
		if !errors.Is(err, unix.EINVAL) {
			return calls[1:], err
		}
	}
	option := s.missingOption(k, list[len(list)-1])
	if option != "" {
		return nil, mountError(target, fmt.Errorf("this kernel's aufs has no %s option: %w: %w", option, errors.ErrUnsupported, unix.EINVAL))
	}
	return nil, err
}

// missingOption names an option that s demands and the kernel lacks, if it can
// find one. It mounts a single read-only branch on a file. That attaches nothing:
// it fails with ENOTDIR if aufs takes the options, and with EINVAL if not.
func (s Stack) missingOption(k kernel, b Branch) string {
	b.Writable = false
	try := func(trial Stack) error {
		trial.Xino, trial.PageSize = s.Xino, s.PageSize
		calls, err := trial.plan(os.DevNull, []Branch{b})
		if err != nil {
			return err
		}
		return k.mount(calls[0])
	}
	switch {
	case s.ACL != On && s.DirPerm1 != On, !errors.Is(try(Stack{}), unix.ENOTDIR):
		return ""
	case s.ACL == On && errors.Is(try(Stack{ACL: On}), unix.EINVAL):
		return "acl"
	case s.DirPerm1 == On && errors.Is(try(Stack{DirPerm1: On}), unix.EINVAL):
		return "dirperm1"
	}
	return ""
}

// variants returns s with each Auto decided, best first.
func (s Stack) variants() []Stack {
	choices := func(t Toggle) []Toggle {
		if t == Auto {
			return []Toggle{On, Off}
		}
		return []Toggle{t}
	}
	var variants []Stack
	for _, acl := range choices(s.ACL) {
		for _, dirPerm1 := range choices(s.DirPerm1) {
			variant := s
			variant.ACL, variant.DirPerm1 = acl, dirPerm1
			variants = append(variants, variant)
		}
	}
	return variants
}

var errDisplaced = fmt.Errorf("the half-built mount was removed or covered by someone else: %w", unix.EBUSY)

// appendOrUnmount completes the mount that has just been made on target.
func appendOrUnmount(ctx context.Context, k kernel, target string, appends []unionmount.Call) error {
	if len(appends) == 0 {
		return nil
	}
	ours, err := k.top(target)
	for _, call := range appends {
		err = cmp.Or(err, ctx.Err())
		if err != nil {
			err = mountError(target, err)
			break
		}
		err = k.mount(call)
		// Another filesystem would have ignored the call, and is not ours to remove.
		now, statErr := k.top(target)
		if statErr == nil && !now.SameMount(ours) {
			return mountError(target, errDisplaced)
		}
		if err != nil {
			break
		}
	}
	if err == nil {
		return nil
	}
	// Lazily, since not even a visitor may keep half a stack in place.
	if detachErr := k.detach(target); detachErr != nil {
		return errors.Join(err, &unionmount.Error{Op: "unmount", Path: target, Err: detachErr})
	}
	return err
}

// explain adds the likely cause to a failed call, for which aufs gives only an
// errno; its reason goes to the kernel log.
func explain(err error, target string, list []Branch) error {
	var failure *unionmount.Error
	if !errors.As(err, &failure) {
		return err
	}
	if failure.Op == "remount" && (errors.Is(failure, unix.ENOENT) || errors.Is(failure, unix.EINVAL)) {
		path := coveredBranch(list, target)
		if path != "" {
			failure.Path = path
			failure.Err = fmt.Errorf("the target covers this layer before it can be appended: %w", unix.EINVAL)
			return err
		}
	}
	switch {
	case errors.Is(failure, errors.ErrUnsupported): // which says what is missing
	case errors.Is(failure, unix.ENOSPC) && failure.Op == "remount" && len(list) > fewestMaxBranches:
		failure.Err = fmt.Errorf("%w for this kernel (%d): %w", unionmount.ErrTooManyLayers, len(list), failure.Err)
	case errors.Is(failure, unix.EINVAL):
		path, reason := refusedBranch(list)
		failure.Path = cmp.Or(path, target)
		failure.Err = fmt.Errorf("%s: %w", cmp.Or(reason, "the kernel log has the reason"), failure.Err)
	}
	return err
}

// coveredBranch returns the lowest branch at or below target, if there is one.
func coveredBranch(list []Branch, target string) string {
	for _, b := range slices.Backward(list) {
		resolved, err := mountsys.Resolve(b.Path)
		if err == nil && mountsys.PathWithin(resolved, target) {
			return b.Path
		}
	}
	return ""
}

func refusedBranch(list []Branch) (path, reason string) {
	var earlier []string
	for _, b := range list {
		resolved, err := mountsys.Resolve(b.Path)
		if err != nil {
			return b.Path, errnoOf(err).Error()
		}
		var st unix.Statfs_t
		if unix.Statfs(b.Path, &st) == nil { // a relative path may lead beneath a mount
			switch uint32(st.Type) {
			case aufsctl.Magic, unix.OVERLAYFS_SUPER_MAGIC, unix.RAMFS_MAGIC, unix.PROC_SUPER_MAGIC, unix.SYSFS_MAGIC:
				return b.Path, "aufs takes no branch on this filesystem"
			}
		}
		for _, other := range earlier {
			if mountsys.PathWithin(resolved, other) || mountsys.PathWithin(other, resolved) {
				return b.Path, "it overlaps the branch " + other
			}
		}
		earlier = append(earlier, resolved)
	}
	return "", ""
}

// errnoOf strips a path from err, for errors that name it themselves.
func errnoOf(err error) error {
	var errno unix.Errno
	if errors.As(err, &errno) {
		return errno
	}
	return err
}

// withLayers calls mount if the branches can be mounted, with the upper stamped.
func withLayers(ctx context.Context, k kernel, list []Branch, mount func() error) error {
	if !list[0].Writable {
		if _, err := checkLowers(ctx, k, list); err != nil {
			return err
		}
		return mount()
	}
	below, err := checkLowers(ctx, k, list[1:])
	if err != nil {
		return err
	}
	path := list[0].Path
	upper, err := mountsys.OpenUpper(ctx, path)
	if err != nil {
		return mountError(path, err)
	}
	defer upper.Close()
	if err := checkUpper(ctx, k, path, upper); err != nil {
		return mountError(path, err)
	}
	stamp := record.Record{Format: record.AUFS, OnLowers: len(list) > 1, Below: below.Traits()}
	if upper.IsNew() && !upper.Record.Exists() { // it will get the lowers' kind of ids
		stamp.UIDMap, stamp.GIDMap = below.UIDMap, below.GIDMap
	}
	if err := upper.Stamp(stamp); err != nil {
		return mountError(path, err)
	}
	err = mount()
	if err != nil {
		upper.Unstamp()
	}
	return err
}

func checkUpper(ctx context.Context, k kernel, path string, upper *mountsys.Upper) error {
	if err := checkRecord(upper.Record); err != nil {
		return err
	}
	if upper.Record.Shared {
		if err := mountsys.CheckUnshared(ctx, path); err != nil {
			return err
		}
	}
	if upper.IsNew() {
		return nil
	}
	return awaitUnused(ctx, k, path)
}

// checkLowers returns the topmost lower's record, which speaks for all.
func checkLowers(ctx context.Context, k kernel, lowers []Branch) (top record.Record, err error) {
	for i, lower := range lowers {
		r, err := mountsys.ReadRecord(lower.Path)
		if err == nil {
			err = checkRecord(r)
		}
		if err == nil && r.Mounted {
			err = awaitUnused(ctx, k, lower.Path)
		}
		if err != nil {
			return top, mountError(lower.Path, err)
		}
		if i == 0 {
			top = r
		}
		if r.Below&record.FUSE == 0 {
			break
		}
	}
	return top, nil
}

func checkRecord(r record.Record) error {
	switch {
	case r.Own&record.FUSE != 0:
		return invalid("fuse-overlayfs has written it, with whiteouts that aufs ignores; convert it")
	case r.Exists() && r.Format != record.AUFS:
		return invalid("it has the format " + string(r.Format) + ", whose whiteouts aufs ignores; convert it, or use package overlay")
	}
	return nil
}

// awaitUnused fails with EBUSY if dir stays the upper of a mount. aufs itself lets any
// number of mounts write to one directory.
func awaitUnused(ctx context.Context, k kernel, dir string) error {
	id, err := identify(dir)
	if err != nil {
		return err
	}
	isDir := func(upper string) bool {
		upperID, err := identify(upper)
		return err == nil && upperID == id
	}
	var listErr error
	err = mountsys.AwaitUnused(ctx, func() bool {
		var uppers []string
		uppers, listErr = k.uppers(ctx)
		return slices.ContainsFunc(uppers, isDir)
	})
	return errors.Join(err, listErr)
}
