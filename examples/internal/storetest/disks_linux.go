package storetest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
)

// TempDir returns a directory for a store. It is a tmpfs if that can hold any layer,
// since each unmount of an overlay flushes the whole filesystem of its upper.
func TempDir(t testing.TB) string {
	testenv.NeedRoot(t)
	dir := testenv.TempDir(t)
	if testenv.KernelHas(t, testenv.TmpfsUserXattrs) {
		testenv.Tmpfs(t, dir, "mode=755,size=4g")
	}
	return dir
}

// What the stores in the adapters' testdata show, in the words of layertest.Tree.
// Release 4d6fd6f wrote each from these two layers, and a container called "plain":
//
//	d/, d/old, gone, kept data=1 uid=5, usr/, usr/lib/, lib link=usr/lib
//	d/, d/.wh..wh..opq, d/new data=2, .wh.gone, lib/x data=3
const (
	ReleasedImage     = "d/, d/new data=2, kept data=1 uid=5, lib link=usr/lib, usr/, usr/lib/, usr/lib/x data=3"
	ReleasedContainer = "d/, kept data=1 uid=5, lib link=usr/lib, note data=4, usr/, usr/lib/, usr/lib/x data=3"
)

// Released unpacks the package's stored store, and returns its directory.
func Released(t *testing.T) string {
	dir := TempDir(t)
	run(t, testenv.NeedProgram(t, "tar"), "-xpzf", "testdata/store-4d6fd6f.tar.gz", "--xattrs", "--xattrs-include=*", "--numeric-owner", "-C", dir)
	return dir
}

// CutPower returns what a power cut would leave of a testenv.LoopDir, at the worst
// moment: when the names of new files have reached the disk, and their data has not.
func CutPower(t *testing.T, dir string) string {
	testenv.CommitJournal(t, dir)
	return testenv.CopyDisk(t, dir)()
}

// Fill takes all the space of a filesystem with files in dir.
func Fill(t *testing.T, dir string) {
	for i, size := 0, int64(1<<30); ; i++ {
		file, err := os.Create(fmt.Sprint(dir, "/fill", i))
		if errors.Is(err, unix.ENOSPC) {
			return
		}
		assert.NilError(t, err)
		var end int64
		for size >= 1024 {
			if err = unix.Fallocate(int(file.Fd()), 0, end, size); err == nil {
				end += size
			} else {
				assert.ErrorIs(t, err, unix.ENOSPC)
				size /= 2
			}
		}
		assert.NilError(t, file.Close())
		if end == 0 && os.Mkdir(file.Name()+".d", 0o700) != nil {
			return
		}
		size = 1024
	}
}

// AssertFreed checks that most of a testenv.LoopDir's filesystem is free.
func AssertFreed(t *testing.T, dir string) {
	t.Helper()
	// XFS frees in the background, and has caught up once a large request is granted.
	file, err := os.CreateTemp(filepath.Dir(dir), "room")
	assert.NilError(t, err)
	defer file.Close()
	assert.NilError(t, unix.Syncfs(int(file.Fd())))
	assert.NilError(t, unix.Fallocate(int(file.Fd()), 0, 0, 500<<20))
}

// QuotaDir is a testenv.LoopDir on XFS with project quotas.
func QuotaDir(t *testing.T) string {
	dir := testenv.LoopDir(t, "xfs")
	disk := filepath.Dir(dir)
	run(t, "umount", disk)
	out, err := exec.Command("mount", "-o", "loop,prjquota", disk+"/../image", disk).CombinedOutput()
	if _, statErr := os.Stat("/proc/fs/xfs/xqm"); statErr != nil {
		testenv.Skip(t, "quota", "this kernel's XFS has no quotas")
	}
	assert.NilError(t, err, "%s", out)
	return dir
}
