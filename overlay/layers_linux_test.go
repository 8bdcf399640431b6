package overlay

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
)

func (f *fixture) owner(path string) [2]uint32 {
	f.Helper()
	var st unix.Stat_t
	assert.NilError(f, unix.Lstat(path, &st))
	return [2]uint32{st.Uid, st.Gid}
}

func mapped(s Stack) Stack {
	s.UIDMap = []IDMap{{ContainerID: 0, HostID: 100000, Size: 5}, {ContainerID: 5, HostID: 300000, Size: 5}}
	s.GIDMap = []IDMap{{ContainerID: 0, HostID: 200000, Size: 10}}
	return s
}

func TestIDMappedLowers(t *testing.T) {
	testenv.NeedRoot(t)
	onEveryRoute(t, func(f *fixture) {
		whole := mapped(f.stack(strings.Repeat("x", 200), 250))
		assert.NilError(f, os.Chown(whole.Lowers[0]+"/1", 6, 7))
		for _, depth := range []int{1, 250} {
			s := whole
			s.Lowers = s.Lowers[:depth]
			for _, s := range []Stack{readOnly(s), s} {
				f.mount(s)
				f.expectLayers(depth)
				assert.Equal(f, f.owner(f.target+"/0"), [2]uint32{100000, 200000})
				assert.Equal(f, f.owner(f.target+"/1"), [2]uint32{300001, 200007})
				s.UIDMap = s.GIDMap
				f.expectMismatch(s, "other map")
				f.unmount()
			}
		}
		f.mount(whole)
		f.write(f.target+"/1", "changed")
		assert.Equal(f, f.owner(whole.Upper+"/1"), [2]uint32{300001, 200007})
		assert.Equal(f, f.owner(whole.Lowers[0]+"/1"), [2]uint32{6, 7})
		_, err := unix.Wait4(-1, nil, unix.WNOHANG|unix.WALL, nil)
		assert.ErrorIs(f, err, unix.ECHILD)
	})
}

func TestIDMapFailures(t *testing.T) {
	testenv.NeedRoot(t)
	onEveryRoute(t, func(f *fixture) {
		s := mapped(f.stack("l", 2))
		s.Options = []string{"nonsense"}
		assert.ErrorIs(f, f.fail(s), unix.EINVAL)
		s.Options = nil

		ramfs := f.mkdir("ramfs")
		assert.NilError(f, unix.Mount("ramfs", ramfs, "ramfs", 0, ""))
		s.Lowers = append(s.Lowers, ramfs)
		expectFault(f, f.fail(s), ramfs, errors.ErrUnsupported, unix.EINVAL)

		s.UIDMap = []IDMap{{0, 1, 10}, {5, 100, 10}}
		assert.ErrorContains(f, f.fail(s), "uid map")
	})
}

func TestDataLowers(t *testing.T) {
	testenv.NeedRoot(t)
	onEveryRoute(t, func(f *fixture) {
		s := f.stack("l", 1)
		s.Metacopy, s.DataLowers = true, []string{f.mkdir("empty"), f.mkdir("da:ta")}
		f.write(s.DataLowers[1]+"/blob", "x")
		assert.NilError(f, unix.Setxattr(s.Lowers[0]+"/1", "trusted.overlay.metacopy", nil, 0))
		assert.NilError(f, unix.Setxattr(s.Lowers[0]+"/1", "trusted.overlay.redirect", []byte("/blob"), 0))
		if !hasLinux6(f, 5) {
			assert.ErrorIs(f, f.fail(s), errors.ErrUnsupported)
			return
		}
		for _, s := range []Stack{s, readOnly(s), mapped(s)} {
			f.mount(s)
			assert.Equal(f, f.list(f.target), "0 1")
			assert.Equal(f, f.read(f.target+"/1"), "x")
			f.unmount()
		}
	})
}

func newFUSEFixture(t *testing.T) *fixture {
	t.Helper()
	testenv.NeedProgram(t, "fuse-overlayfs")
	if err := unix.Access("/dev/fuse", unix.R_OK|unix.W_OK); err != nil {
		testenv.Skip(t, "fuse", err.Error())
	}
	return newFixture(t)
}

func TestFUSE(t *testing.T) {
	f := newFUSEFixture(t)
	whole := f.stack("a,b=c\\d \"\n"+strings.Repeat("x", 200), MaxLowers)
	whole.FUSEProgram, whole.NoSuid = "fuse-overlayfs", true
	whole.Lowers[1] += ":colon"
	assert.NilError(t, os.Rename(strings.TrimSuffix(whole.Lowers[1], ":colon"), whole.Lowers[1]))
	assert.NilError(t, exec.Command("true").Run()) // the first child opens descriptors that stay
	for _, depth := range []int{1, MaxLowers} {
		s := whole
		s.Lowers = s.Lowers[:depth]
		f.mount(readOnly(s))
		f.expectLayers(depth)
		assert.ErrorIs(t, os.Mkdir(f.target+"/new", 0o755), unix.EROFS)
		f.unmount()
	}
	f.mount(whole)
	f.expectOnly(whole)
	f.write(f.target+"/1", "changed")
	assert.NilError(t, os.Remove(f.target+"/2"))
	assert.NilError(t, os.RemoveAll(whole.Lowers[9]))
	assert.NilError(t, os.Mkdir(whole.Lowers[9], 0o755))
	f.expectMismatch(whole, "replaced layer")
	f.unmount()
	assert.Equal(t, f.read(whole.Upper+"/1"), "changed")

	whole.FUSEProgram = ""
	f.mount(whole)
	assert.Assert(t, !exists(f.target+"/2"))
}

func TestFUSEFailures(t *testing.T) {
	f := newFUSEFixture(t)
	s := f.stack("l", 2)
	script := func(body string) string {
		path := f.dir + "/program"
		assert.NilError(t, os.WriteFile(path, []byte("#!/bin/sh\n"+body), 0o755))
		return path
	}
	assert.NilError(t, exec.Command("true").Run())
	s.FUSEProgram = "no-such-program"
	assert.ErrorIs(t, f.fail(s), exec.ErrNotFound)
	s.FUSEProgram = script("echo no luck >&2; exit 1")
	assert.ErrorContains(t, f.fail(s), "no luck")
	s.FUSEProgram = script("exit 0")
	assert.ErrorIs(t, f.fail(s), unix.ENOTCONN)

	s.FUSEProgram = "fuse-overlayfs"
	bad := s
	bad.Upper = f.mkdir("up:per")
	expectFault(t, f.fail(bad), bad.Upper, fs.ErrInvalid)
	bad = s
	bad.Lowers = []string{f.target}
	expectFault(t, f.fail(bad), f.target, fs.ErrInvalid)
	bad.Lowers = []string{s.Upper}
	expectFault(t, f.fail(bad), s.Upper, ErrOverlap)

	// A forced unmount cuts the connection, as the daemon's death does.
	f.mount(s)
	busy, err := os.Open(f.target)
	assert.NilError(t, err)
	defer busy.Close()
	assert.ErrorIs(t, unix.Unmount(f.target, unix.MNT_FORCE), unix.EBUSY)
	f.expectMismatch(s, "dead")
}
