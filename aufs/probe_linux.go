package aufs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/unionmount"
)

func supported() error {
	listed, err := isListed()
	if listed || err != nil {
		return err
	}
	// Naming a filesystem loads its module. With no branches, and on something
	// that is no directory, the mount cannot succeed.
	mountErr := unix.Mount("none", os.DevNull, "aufs", 0, "")
	listed, err = isListed()
	if listed || err != nil {
		return err
	}
	if errors.Is(mountErr, unix.ENODEV) || mountsys.IsMissing(unix.Access("/proc/modules", unix.F_OK)) {
		return errNoAUFS
	}
	return fmt.Errorf("aufs is not loaded, and this process cannot ask for it: %w", mountErr)
}

func isListed() (bool, error) {
	list, err := os.ReadFile("/proc/filesystems")
	return bytes.Contains(list, []byte("\taufs\n")), err
}

func probe(ctx context.Context, dir string) error {
	if dir == "" {
		return fmt.Errorf("no directory to probe: %w", unix.ENOENT)
	}
	if err := supported(); err != nil {
		return err
	}
	if err := unix.Access(dir, unix.W_OK); err != nil {
		return verdict(err)
	}
	// aufs takes any writable directory as an upper that it takes as a lower. As a lower,
	// dir needs no room, and the unmount does not flush its filesystem.
	return verdict(mountsys.RunOnTmpfs(dir, func(tmpfs string) error { return tryMount(ctx, tmpfs) }))
}

// tryMount writes through a stack whose bottom layer is the working directory.
func tryMount(ctx context.Context, scratch string) error {
	lower, merged := scratch+"/lower", scratch+"/merged"
	s := Stack{Lowers: []string{lower, "."}, Upper: scratch + "/upper"}
	err := errors.Join(os.Mkdir(lower, 0o700), os.Mkdir(s.Upper, 0o700), os.Mkdir(merged, 0o700),
		os.WriteFile(lower+"/changed", nil, 0o600), os.WriteFile(lower+"/removed", nil, 0o600))
	if err != nil {
		return err
	}
	if err := s.Mount(ctx, merged); err != nil {
		return err
	}
	return errors.Join(
		os.WriteFile(merged+"/changed", []byte("new"), 0o600),
		os.Remove(merged+"/removed"),
		unionmount.Unmount(ctx, merged, unionmount.UnmountOptions{IgnoreFlushError: true}),
	)
}

// verdict tells a refusal from an accident, such as a full disk.
func verdict(err error) error {
	for _, refusal := range []unix.Errno{unix.EINVAL, unix.EPERM, unix.EACCES, unix.EROFS} {
		if errors.Is(err, refusal) {
			return fmt.Errorf("%w: %w", errors.ErrUnsupported, err)
		}
	}
	return err
}
