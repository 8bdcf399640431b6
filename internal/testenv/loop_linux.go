package testenv

import (
	"bytes"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"
)

// DiskFilesystems are the types that [LoopDir] is used with.
var DiskFilesystems = []string{"ext4", "xfs", "btrfs"}

// loopImageSize is above the 300 MB that mkfs.xfs demands. The image is sparse.
const loopImageSize = 1 << 30

// LoopDir returns an empty directory on a fresh filesystem of 1 GiB, which lasts
// until the test ends. The directory's parent is the mount point. The test is
// skipped without root, or without the program mkfs.TYPE.
func LoopDir(t testing.TB, fsType string, mkfsOptions ...string) string {
	t.Helper()
	NeedRoot(t)
	mkfs := NeedProgram(t, "mkfs."+fsType)
	scratch := TempDir(t)
	image := filepath.Join(scratch, "image")
	assert.NilError(t, os.WriteFile(image, nil, 0o600))
	assert.NilError(t, os.Truncate(image, loopImageSize))
	out, err := exec.Command(mkfs, slices.Concat([]string{"-q"}, mkfsOptions, []string{image})...).CombinedOutput()
	assert.NilError(t, err, "%s", out)

	mountPoint := mountImage(t, fsType, image, "loop")

	// The root of ext4 is not empty: it has lost+found.
	dir := filepath.Join(mountPoint, "dir")
	assert.NilError(t, os.Mkdir(dir, 0o755))
	assert.NilError(t, os.Chmod(dir, 0o755))
	return dir
}

// mountImage mounts beside the image, until the test ends. mount(8) loads the
// filesystem's module, and frees the loop device at the unmount.
func mountImage(t testing.TB, fsType, image, options string) (mountPoint string) {
	t.Helper()
	mountPoint = filepath.Join(filepath.Dir(image), fsType)
	assert.NilError(t, os.Mkdir(mountPoint, 0o755))
	out, err := exec.Command("mount", "-t", fsType, "-o", options, image, mountPoint).CombinedOutput()
	if err != nil && !hasFilesystem(t, fsType) {
		Skip(t, fsType, "not in /proc/filesystems")
	}
	assert.NilError(t, err, "%s", out)
	t.Cleanup(func() { detach(mountPoint) })
	return mountPoint
}

// CutPower returns what a power cut would leave of a [LoopDir], which is a copy of what has
// reached its device. It unmounts the original, since btrfs takes the two for one.
func CutPower(t testing.TB, dir string) string {
	t.Helper()
	mountPoint := filepath.Dir(dir)
	copied := CopyDisk(t, dir)
	assert.NilError(t, unix.Unmount(mountPoint, 0))
	return copied()
}

// CopyDisk is the first half of CutPower, for a caller who goes on writing. The function
// that it returns mounts the copy.
func CopyDisk(t testing.TB, dir string) (mount func() string) {
	t.Helper()
	mountPoint, image := filepath.Dir(dir), filepath.Join(TempDir(t), "image")
	copySparse(t, image, filepath.Join(filepath.Dir(mountPoint), "image"))
	return func() string {
		fsType, options := filepath.Base(mountPoint), "loop"
		if fsType == "xfs" {
			options += ",nouuid"
		}
		return filepath.Join(mountImage(t, fsType, image, options), filepath.Base(dir))
	}
}

// copySparse is written out because a guest's cp fills the holes.
func copySparse(t testing.TB, to, from string) {
	t.Helper()
	source, err := os.Open(from)
	assert.NilError(t, err)
	defer source.Close()
	target, err := os.Create(to)
	assert.NilError(t, err)
	defer target.Close()
	assert.NilError(t, target.Truncate(loopImageSize))
	for end := int64(0); ; {
		start, err := source.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return
		}
		assert.NilError(t, err)
		end, err = source.Seek(start, unix.SEEK_HOLE)
		assert.NilError(t, err)
		_, err = io.Copy(io.NewOffsetWriter(target, start), io.NewSectionReader(source, start, end-start))
		assert.NilError(t, err)
	}
}

// CommitJournal puts the names in a [LoopDir] on the disk, but not the data of its files,
// as any program does that flushes a new file.
func CommitJournal(t testing.TB, dir string) {
	t.Helper()
	other, err := os.CreateTemp(filepath.Dir(dir), "other")
	assert.NilError(t, err)
	assert.NilError(t, errors.Join(other.Sync(), other.Close()))
}

func hasFilesystem(t testing.TB, fsType string) bool {
	t.Helper()
	filesystems, err := os.ReadFile("/proc/filesystems")
	assert.NilError(t, err)
	return bytes.Contains(filesystems, []byte("\t"+fsType+"\n"))
}
