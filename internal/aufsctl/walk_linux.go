package aufsctl

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
)

// Clone opens the same directory through a mount of its own, which is attached
// nowhere and has no submounts. It needs Linux 5.2.
func (f *FS) Clone() (*FS, error) {
	tree, err := unix.OpenTree(f.fd, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH)
	if err != nil {
		return nil, pathError("clone", f.path, err)
	}
	defer unix.Close(tree)
	return f.reopen(tree, ".")
}

// cloneByBind is Clone for older kernels.
func (f *FS) cloneByBind() (*FS, error) {
	dir, err := os.MkdirTemp("", "unionkit-flush")
	if err != nil {
		return nil, err
	}
	defer unix.Rmdir(dir) //nolint:errcheck // at worst an empty directory stays
	if err := unix.Mount(f.path, dir, "", unix.MS_BIND, ""); err != nil {
		return nil, pathError("bind", f.path, err)
	}
	clone, err := f.reopen(unix.AT_FDCWD, dir)
	if detachErr := unix.Unmount(dir, unix.MNT_DETACH); detachErr != nil && err == nil {
		clone.Close()
		return nil, pathError("detach", dir, detachErr)
	}
	return clone, err
}

func (f *FS) reopen(dir int, name string) (*FS, error) {
	fd, err := unix.Openat(dir, name, openDir, 0)
	if err != nil {
		return nil, pathError("open a clone of", f.path, err)
	}
	clone := *f
	clone.fd = fd
	return &clone, nil
}

// relink makes aufs copy up every name below dir that has one of the given
// inode numbers, which it does by linking to the copy that exists.
func relink(ctx context.Context, dir int, path string, inodes map[uint64]bool) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	entries, err := readDir(dir)
	if err != nil && !isOutOfReach(err) {
		return pathError("list", path, err)
	}
	for _, entry := range entries {
		// For the common types the listing tells enough.
		if entry.Type == unix.DT_REG && !inodes[entry.Ino] {
			continue
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		isDir := entry.Type == unix.DT_DIR
		if !isDir {
			isDir, err = relinkName(dir, entry.Name, inodes)
			if err != nil && !isOutOfReach(err) {
				return pathError("link", path+"/"+entry.Name, err)
			}
		}
		if isDir {
			if err := relinkSubdir(ctx, dir, entry.Name, path+"/"+entry.Name, inodes); err != nil {
				return err
			}
		}
	}
	return nil
}

func relinkSubdir(ctx context.Context, parent int, name, path string, inodes map[uint64]bool) error {
	dir, err := unix.Openat(parent, name, openDir|unix.O_NOFOLLOW, 0)
	if isOutOfReach(err) {
		return nil
	}
	if err != nil {
		return pathError("open", path, err)
	}
	defer unix.Close(dir)
	return relink(ctx, dir, path, inodes)
}

func relinkName(dir int, name string, inodes map[uint64]bool) (isDir bool, err error) {
	var st unix.Stat_t
	if err := unix.Fstatat(dir, name, &st, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return false, err
	}
	isDir = st.Mode&unix.S_IFMT == unix.S_IFDIR
	if isDir || !inodes[st.Ino] {
		return isDir, nil
	}
	// Rewriting atime alone is the one change that costs nothing else: chown
	// clears setuid bits, and rewriting mtime cuts it to seconds.
	times := []unix.Timespec{st.Atim, {Nsec: unix.UTIME_OMIT}}
	return false, unix.UtimesNanoAt(dir, name, times, unix.AT_SYMLINK_NOFOLLOW)
}

// isOutOfReach reports whether a listed name has been removed or replaced since,
// or is too long for aufs to look up. Neither can show old data.
func isOutOfReach(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) ||
		errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENAMETOOLONG)
}

// readDir lists dir from its start. os.ReadDir would hide the inode numbers,
// and fails on a directory with a name that aufs cannot look up.
func readDir(dir int) (entries []dirfd.Entry, err error) {
	err = dirfd.Each(dir, func(entry dirfd.Entry) { entries = append(entries, entry) })
	return entries, err
}
