package hostmount

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

// Split returns options one to an element. The kernel gets them joined by commas,
// so a host's configuration may have several in one.
func Split(options []string) (split []string) {
	for _, option := range options {
		if strings.HasPrefix(option, "uidmap=") || strings.HasPrefix(option, "gidmap=") { // these stay with containerd
			split = append(split, option)
		} else if option != "" {
			split = append(split, strings.Split(option, ",")...)
		}
	}
	return split
}

// Settings returns a stack without directories that has a host's mount options, and
// what Features.Recommend asked for in base.
//
// The stock drivers leave metacopy and redirects to the kernel module's defaults,
// and their layers may be unreadable without them. So those hold here too, for the
// options that are not given.
func Settings(base overlay.Stack, defaults overlay.ModuleDefaults, options []string) (overlay.Stack, error) {
	options = Split(options)
	given := func(keys ...string) bool {
		return slices.ContainsFunc(options, func(option string) bool {
			key, _, _ := strings.Cut(strings.TrimSpace(option), "=")
			return slices.Contains(keys, key)
		})
	}
	if given("lowerdir", "lowerdir+", "datadir+", "upperdir", "workdir", "uidmap", "gidmap") {
		return overlay.Stack{}, fmt.Errorf("%q: directories and id maps are the driver's to set", options)
	}
	stack, err := overlay.ParseOptions(options)
	if err != nil {
		return overlay.Stack{}, err
	}
	stack.UserXattr, stack.FUSEProgram = stack.UserXattr || base.UserXattr, base.FUSEProgram
	if stack.UserXattr || stack.FUSEProgram != "" || defaults.Err != nil || given("redirect_dir") {
		return stack, nil
	}
	if defaults.Metacopy && !given("metacopy", "nfs_export") {
		stack.Metacopy = true
	}
	switch {
	case stack.Metacopy: // which brings its own redirects
	case defaults.RedirectDir:
		stack.RedirectDir = overlay.RedirectOn
	case defaults.RedirectAlwaysFollow:
		stack.RedirectDir = overlay.RedirectFollow
	}
	return stack, nil
}

// Try mounts two empty layers in the empty directory dir, to learn when a store
// opens whether containers will mount with settings. A full disk is no objection.
// The caller deletes dir.
func Try(ctx context.Context, dir string, settings overlay.Stack) error {
	settings.Lowers, settings.Upper, settings.Work = []string{dir + "/lower"}, dir+"/upper", dir+"/work"
	target := dir + "/mount"
	var err error
	for _, name := range []string{settings.Lowers[0], settings.Upper, settings.Work, target} {
		err = errors.Join(err, os.Mkdir(name, 0o700))
	}
	if err == nil {
		err = settings.Mount(ctx, target)
	}
	if errors.Is(err, syscall.ENOSPC) {
		return nil
	}
	if err != nil {
		return err
	}
	return unionmount.Unmount(ctx, target, unionmount.UnmountOptions{Lazy: true})
}

// RootID returns the host's id for the container's root.
func RootID(maps []whiteout.IDMap) uint32 {
	for _, m := range maps {
		if m.ContainerID == 0 {
			return m.HostID
		}
	}
	return 0
}

// Owner returns the user who owns dir. A host that cannot map a mount's ids gives
// a copy of the image to the container's owners, and passes the maps on all the
// same. A top layer whose Owner is the RootID is such a copy, and mapping it again
// would leave every file to nobody.
func Owner(dir string) (uint32, error) {
	info, err := os.Stat(dir)
	if err != nil {
		return 0, err
	}
	return info.Sys().(*syscall.Stat_t).Uid, nil
}
