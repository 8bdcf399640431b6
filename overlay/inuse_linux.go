package overlay

// This file keeps an upper directory to one mount at a time.

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/internal/record"
)

// checkUpperUnused refuses an Upper or a Work that another mount is writing to. It
// asks nothing about those that have never been used.
func (m *mounter) checkUpperUnused(ctx context.Context) error {
	if !m.upper.IsNew() || m.work.hadScratch {
		if err := m.awaitUnused(ctx, m.dirs[0], m.upper.FD); err != nil {
			return err
		}
	}
	if !m.work.hadScratch || m.upper.Record.Mounted {
		return nil
	}
	// Work may have served another upper.
	return m.awaitUnused(ctx, m.dirs[1], m.work.fd)
}

// checkLowerUnused refuses a lower that is the upper of a live mount.
func (m *mounter) checkLowerUnused(ctx context.Context, lower directory) error {
	fd, err := mountsys.OpenLayer(lower.name)
	if err != nil {
		return mountError(lower.path, err)
	}
	// The question takes the kernel's lock for a moment, which another question, or a
	// mount with an index, would take for a live mount's.
	release := func() {
		record.Asking.Drop(fd)
		unix.Close(fd)
	}
	if m.stack.Index {
		m.cleanups = append(m.cleanups, release)
	} else {
		defer release()
	}
	_ = mountsys.ClaimAlone(ctx, fd, record.Asking) // without it, a wrong answer is only asked again
	return m.awaitUnused(ctx, lower, fd)
}

func (m *mounter) awaitUnused(ctx context.Context, dir directory, fd int) error {
	err := mountsys.AwaitUnused(ctx, func() bool {
		claimed, _ := record.AsUpper.IsHeld(fd) // where locks fail, nobody has one
		return claimed || m.isLockedByKernel(dir, fd)
	})
	if err != nil {
		return mountError(dir.path, err)
	}
	return nil
}

// isLockedByKernel reports whether dir is the upper or work directory of an overlay,
// in whatever namespace. The kernel locks both, but heeds the lock only for a mount
// with an index. This one cannot succeed, since its upper is its own work directory.
func (m *mounter) isLockedByKernel(dir directory, fd int) bool {
	const longestName = 1 << 10 // three of them must fit a page
	name := dir.name
	if len(name) > longestName || escape(name) != name {
		name = dirfd.Path(fd)
	}
	err := unix.Mount(fsType, m.target, fsType, 0, "index=on,lowerdir="+name+",upperdir="+name+",workdir="+name)
	return errors.Is(err, unix.EBUSY)
}
