package aufsctl

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/procmounts"
)

const maintenanceFile = "/proc/fs/aufs/plink_maint"

// maxWalks bounds the walks of one flush. It is a count because a single walk
// of a large tree can outlast any reasonable timeout.
const maxWalks = 4

var errNewPlinks = fmt.Errorf("pseudo-links appear faster than they are flushed: %w", unix.EBUSY)

// Flush makes every pseudo-link real. From below the root it only checks that
// there is none, and fails with ErrNotRoot if there is.
//
// The walk runs outside maintenance mode, in which every other user of the
// mount gets EAGAIN. The mode is held just long enough to see that the walk
// covered all pseudo-links, and to drop them.
func (f *FS) Flush(ctx context.Context) error {
	dirs, err := f.openPlinkDirs()
	if err != nil {
		return err
	}
	defer dirs.close()
	for walks := 1; ; walks++ {
		plinks, err := f.listPlinks(dirs)
		if err != nil || len(plinks) == 0 {
			return err
		}
		inodes := liveInodes(plinks)
		if len(inodes) > 0 {
			if err := f.relinkWithoutSubmounts(ctx, inodes); err != nil {
				return err
			}
		}
		if err := f.drop(dirs, inodes); !errors.Is(err, errNewPlinks) || walks == maxWalks {
			return err
		}
	}
}

func (f *FS) relinkWithoutSubmounts(ctx context.Context, inodes map[uint64]bool) error {
	if !f.isRoot {
		return ErrNotRoot
	}
	clone, err := f.Clone()
	if err != nil {
		clone, err = f.cloneByBind()
	}
	if err == nil {
		defer clone.Close()
		return relink(ctx, clone.fd, f.path, inodes)
	}
	// An unbindable mount has no clones, but needs none while no name is covered.
	if !f.hasNoSubmounts() {
		return fmt.Errorf("cannot reach the names under its submounts: %w", err)
	}
	if err := relink(ctx, f.fd, f.path, inodes); err != nil || f.hasNoSubmounts() {
		return err
	}
	return fmt.Errorf("a mount appeared within %s during the flush: %w", f.path, unix.EAGAIN)
}

func (f *FS) hasNoSubmounts() bool {
	this, err := procmounts.Lookup(f.path)
	if err != nil {
		return false
	}
	mounts, err := procmounts.Under(f.path)
	return err == nil && len(mounts) > 0 && mounts[0].ID == this.ID
}

// FlushDetached is Flush for a Clone whose original has been unmounted. That has
// no entry in the mount table, so maintenance mode is out of reach, and the
// kernel will log that pseudo-links were not flushed although they were.
func (f *FS) FlushDetached(ctx context.Context) error {
	dirs, err := f.openPlinkDirs()
	if err != nil {
		return err
	}
	defer dirs.close()
	plinks, err := f.listPlinks(dirs)
	if err != nil || len(plinks) == 0 {
		return err
	}
	if err := relink(ctx, f.fd, f.path, liveInodes(plinks)); err != nil {
		return err
	}
	return f.removePlinks(plinks)
}

// drop forgets all pseudo-links, provided that each is stale or among relinked.
func (f *FS) drop(dirs plinkDirs, relinked map[uint64]bool) error {
	id, err := f.superblockID()
	if err != nil {
		return err
	}
	// The mode belongs to a thread: "clean" from another one hangs for good.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	// It ends at the last close, so no forked child may get the descriptor.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()

	fd, err := unix.Open(maintenanceFile, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return pathError("open", maintenanceFile, err)
	}
	defer unix.Close(fd)
	// No newline: it would overrun the kernel's buffer.
	if _, err := unix.Write(fd, []byte(id)); errors.Is(err, unix.EBUSY) {
		return ErrMaintenance
	} else if err != nil {
		return pathError("write", maintenanceFile, err)
	}
	plinks, err := f.listPlinks(dirs)
	if err != nil {
		return err
	}
	for inode := range liveInodes(plinks) {
		if !relinked[inode] {
			return errNewPlinks
		}
	}
	if _, err := unix.Write(fd, []byte("clean")); err != nil {
		return pathError("write", maintenanceFile, err)
	}
	return f.removePlinks(plinks)
}

// superblockID returns the mount's "si=" option.
func (f *FS) superblockID() (string, error) {
	info, err := procmounts.Lookup(f.path)
	if err != nil {
		return "", err
	}
	if unix.Mkdev(uint32(info.Major), uint32(info.Minor)) == f.dev {
		for option := range strings.SplitSeq(info.VFSOptions, ",") {
			if strings.HasPrefix(option, "si=") {
				return option, nil
			}
		}
	}
	return "", fmt.Errorf("the mount at %s changed during the flush: %w", f.path, unix.EAGAIN)
}

// plinkDirName holds, in the root of a writable branch, one hard link for each
// pseudo-link, named "<aufs inode>.<branch inode>".
const plinkDirName = ".wh..wh.plnk"

type plinkDir struct {
	fd     int
	branch int // index
}

type plinkDirs []plinkDir

func (dirs plinkDirs) close() {
	for _, dir := range dirs {
		unix.Close(dir.fd)
	}
}

func (f *FS) openPlinkDirs() (plinkDirs, error) {
	branches, err := f.Branches()
	if errors.Is(err, mountsys.ErrBranchName) && f.includesAllWritable(branches) {
		err = nil
	}
	if err != nil {
		return nil, err
	}
	var dirs plinkDirs
	for index, branch := range branches {
		if !branch.Writable {
			continue
		}
		root, err := f.openBranch(&branchRequest{id: branch.ID})
		if err != nil {
			dirs.close()
			return nil, err
		}
		fd, err := unix.Openat(root, plinkDirName, openDir|unix.O_NOFOLLOW, 0)
		unix.Close(root)
		switch {
		case err == nil:
			dirs = append(dirs, plinkDir{fd, index})
		case !errors.Is(err, unix.ENOENT): // as with noplink
			dirs.close()
			return nil, pathError("open", branch.Path+"/"+plinkDirName, err)
		}
	}
	return dirs, nil
}

type plink struct {
	dir  int // descriptor
	name string
	// inode is the file's aufs number, or 0 for a stale entry: one left by an
	// earlier mount, whose number now belongs to an unrelated file.
	inode uint64
}

func (f *FS) listPlinks(dirs plinkDirs) ([]plink, error) {
	var plinks []plink
	for _, dir := range dirs {
		entries, err := readDir(dir.fd)
		if err != nil {
			return nil, pathError("list pseudo-links of", f.path, err)
		}
		for _, entry := range entries {
			var inode, branchInode uint64
			if _, err := fmt.Sscanf(entry.Name, "%d.%d", &inode, &branchInode); err != nil {
				continue // not aufs's
			}
			// A pseudo-link pins its inode in memory, so this is exact.
			actual, err := f.branchInode(inode, dir.branch)
			if err != nil {
				return nil, err
			}
			if actual != branchInode {
				inode = 0
			}
			plinks = append(plinks, plink{dir.fd, entry.Name, inode})
		}
	}
	return plinks, nil
}

// liveInodes returns the aufs inode numbers of the entries that are not stale.
func liveInodes(plinks []plink) map[uint64]bool {
	inodes := make(map[uint64]bool)
	for _, p := range plinks {
		if p.inode != 0 {
			inodes[p.inode] = true
		}
	}
	return inodes
}

func (f *FS) removePlinks(plinks []plink) error {
	for _, p := range plinks {
		if err := unix.Unlinkat(p.dir, p.name, 0); err != nil && !errors.Is(err, unix.ENOENT) {
			return pathError("remove pseudo-link of", f.path, err)
		}
	}
	return nil
}
