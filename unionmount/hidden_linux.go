package unionmount

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/procmounts"
)

// A held mount that is no longer the topmost at its path has either been unmounted
// or is hidden: covered by another mount, or moved along with a renamed parent. A
// hidden one still uses its upper directory, so the manager must tell which.
//
// statmount answers that directly. Without it the mount is looked for in the
// table by its id and device. The next mount can get both, so a listed mount
// counts as ours unless it can be seen to be another.

var errHidden = fmt.Errorf("still mounted, but another mount covers it or it has been moved: %w", unix.EBUSY)

// owns reports whether top, at path, is the mount that e was given.
func (e *entry) owns(ctx context.Context, path string, top mountsys.Point) bool {
	if !top.SameMount(e.mount) {
		return false
	}
	// Before Linux 6.8 a replacement can get the same id and device. The root's
	// inode number then tells overlays apart, but in aufs it is always 2.
	if top.Unique || top.Ino > 2 || e.stack == nil {
		return true
	}
	return !errors.Is(e.stack.Verify(ctx, path), ErrMismatch)
}

// checkGone returns nil only if e's mount, which is not the topmost at its path,
// is known to have been unmounted.
func (m *Manager) checkGone(ctx context.Context, e *entry) error {
	if !e.mount.IsRoot {
		return nil
	}
	_, err := e.mount.Magic()
	switch {
	case err == nil:
		return errHidden
	case errors.Is(err, unix.ENOENT):
		return nil
	case e.mount.TableID == 0:
		return fmt.Errorf("cannot tell whether it was unmounted or only hidden: %w", dirfd.ErrUnknownMount)
	}
	// A mount that has gone stays gone, so an old table can prove that too.
	table := m.table.Load()
	if table != nil && table.readAt.After(e.seenAt) && !e.mayBeIn(ctx, table) {
		return nil
	}
	// A successor that is unmounted just after a read cannot be examined.
	const reads = 3
	for range reads {
		table, err = m.table.refresh()
		if err != nil {
			return fmt.Errorf("cannot tell whether it was unmounted or only hidden: %w", err)
		}
		if !e.mayBeIn(ctx, table) {
			return nil
		}
	}
	return errHidden
}

func (e *entry) mayBeIn(ctx context.Context, table *tableSnapshot) bool {
	listed := table.byID[int(e.mount.TableID)]
	if listed == nil || !mayHaveDevice(listed, e.mount.Dev) {
		return false
	}
	top, err := topMount(listed.Mountpoint)
	return err != nil || top.TableID != e.mount.TableID || e.owns(ctx, listed.Mountpoint, top)
}

// mayHaveDevice reports whether m may be the mount of a file on dev.
func mayHaveDevice(m *procmounts.Info, dev uint64) bool {
	// On btrfs a file's device is not the one in the table.
	return dev == 0 || m.FSType == "btrfs" || dev == unix.Mkdev(uint32(m.Major), uint32(m.Minor))
}
