package testenv

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"
)

// TempDir returns a directory that can hold layers, upper directories and
// mount points. Where the test can mount it is a mount of its own, and
// whatever the test leaves mounted under it goes when the test ends.
func TempDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "unionkit")
	assert.NilError(t, err)
	dir, err = filepath.EvalSymlinks(dir)
	assert.NilError(t, err)
	assert.NilError(t, os.Chmod(dir, 0o755))
	t.Cleanup(func() { removeAll(t, dir) })
	if !IsRoot() && !IsUserNS() {
		return dir
	}
	var backing unix.Statfs_t
	assert.NilError(t, unix.Statfs(dir, &backing))
	if backing.Type == unix.OVERLAYFS_SUPER_MAGIC { // which cannot be an upper
		Tmpfs(t, dir, "mode=755")
		return dir
	}
	assert.NilError(t, unix.Mount(dir, dir, "", unix.MS_BIND, ""))
	t.Cleanup(func() { detach(dir) })
	return dir
}

// Tmpfs mounts a tmpfs on dir until the test ends.
func Tmpfs(t testing.TB, dir, options string) {
	t.Helper()
	NeedMount(t)
	assert.NilError(t, unix.Mount("tmpfs", dir, "tmpfs", 0, options))
	t.Cleanup(func() { detach(dir) })
}

func detach(dir string) {
	for err := error(nil); err == nil; {
		err = unix.Unmount(dir, unix.MNT_DETACH)
	}
}

func removeAll(t testing.TB, dir string) {
	if os.RemoveAll(dir) == nil {
		return
	}
	// Layers hold directories that deny their owner access.
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			_ = os.Chmod(path, 0o700)
		}
		return nil
	})
	assert.Check(t, os.RemoveAll(dir))
}

// FillDisk takes every free block of the filesystem that holds dir, and returns the
// file that has them.
func FillDisk(t testing.TB, dir string) string {
	t.Helper()
	file, err := os.CreateTemp(dir, "filler")
	assert.NilError(t, err)
	defer file.Close()
	for end, step := int64(0), int64(1<<30); step >= 512; {
		err := unix.Fallocate(int(file.Fd()), 0, end, step)
		if err == nil {
			end += step
			continue
		}
		assert.ErrorIs(t, err, unix.ENOSPC)
		step /= 2
	}
	return file.Name()
}
