package overlay

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/unionmount"
)

func newFUSEFixture(t *testing.T) *fixture {
	t.Helper()
	testenv.NeedProgram(t, "fuse-overlayfs")
	if err := unix.Access("/dev/fuse", unix.R_OK|unix.W_OK); err != nil {
		testenv.Skip(t, "fuse", err.Error())
	}
	assert.NilError(t, exec.Command("true").Run()) // the first child opens descriptors that stay
	return newBareFixture(t)
}

func TestFUSE(t *testing.T) {
	f := newFUSEFixture(t)
	deep := orShort(MaxLowers, 20)
	whole := f.stack("a,b=c\\d \"\n"+strings.Repeat("x", 200), deep)
	whole.FUSEProgram, whole.NoSuid = "fuse-overlayfs", true
	whole.Lowers[1] += ":colon"
	assert.NilError(t, os.Rename(strings.TrimSuffix(whole.Lowers[1], ":colon"), whole.Lowers[1]))
	for _, depth := range []int{1, deep} {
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
	expectFault(t, f.fail(whole), whole.Upper, fs.ErrInvalid)
}

func TestFUSEFailures(t *testing.T) {
	f := newFUSEFixture(t)
	s := f.stack("l", 2)
	s.FUSEProgram = "no-such-program"
	assert.ErrorIs(t, f.fail(s), exec.ErrNotFound)
	s.FUSEProgram = f.script("echo no luck >&2; exit 1")
	assert.ErrorContains(t, f.fail(s), "no luck")
	s.FUSEProgram = f.script("exit 0")
	assert.ErrorIs(t, f.fail(s), unix.ENOTCONN)
	s.FUSEProgram = f.script(`fuse-overlayfs "$@"; exit 1`)
	assert.ErrorContains(t, f.fail(s), "exit status 1")
	s.FUSEProgram = f.script("exec sleep 600")
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	before := f.footprint()
	expectFault(t, s.Mount(ctx, f.target), f.target, context.DeadlineExceeded)
	assert.Equal(t, f.footprint(), before)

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

func (f *fixture) script(body string) string {
	path := f.dir + "/program"
	assert.NilError(f, os.WriteFile(path, []byte("#!/bin/sh\n"+body), 0o755))
	return path
}

func TestFUSEOffersNoConnectionWithoutLibfuse(t *testing.T) {
	f := newFUSEFixture(t)
	s := f.stack("l", 2)
	s.FUSEProgram = f.script(`test "$1" = --version && echo "fuse-overlayfs: version 2.0.0" || touch "$0.offered"`)
	assert.ErrorIs(t, f.fail(s), errors.ErrUnsupported)
	assert.Assert(t, !exists(s.FUSEProgram+".offered"))
}

func TestFUSEThroughWrappers(t *testing.T) {
	f := newFUSEFixture(t)
	s := f.stack("l", 2)
	s.Sync, s.DirSync = true, true
	for _, wrapper := range []string{
		`exec fuse-overlayfs -o noacl "$@"`,
		`(sleep 0.1; exec fuse-overlayfs -f "$@") 2>/dev/null &`,
		`exec unshare -m fuse-overlayfs "$@"`,
	} {
		s.FUSEProgram = f.script(wrapper)
		f.mount(s)
		assert.Check(t, is.Contains(f.table().Source, sourcePrefix), wrapper)
		assert.Check(t, is.Contains(f.table().VFSOptions, "sync,dirsync"), wrapper)
		f.expectLayers(2)
		f.unmount()
	}
}

func TestFUSEFlagsReachEveryPeer(t *testing.T) {
	f := newFUSEFixture(t)
	shared, peer := f.mkdir("shared"), f.mkdir("peer")
	testenv.Tmpfs(t, shared, "")
	assert.NilError(t, unix.Mount("", shared, "", unix.MS_SHARED, ""))
	assert.NilError(t, unix.Mount(shared, peer, "", unix.MS_BIND, ""))
	f.target = f.mkdir("shared/target")
	s := f.stack("l", 1)
	s.FUSEProgram = fuseProgram
	for _, flag := range s.flagFields() {
		*flag.field = true
		assert.NilError(t, s.Mount(t.Context(), f.target))
		assert.NilError(t, s.Verify(t.Context(), peer+"/target"), flag.name)
		info := f.table()
		assert.Equal(t, strings.Contains(info.Options+info.VFSOptions, flag.name), flag.name != "strictatime", flag.name)
		f.unmount()
		assert.Equal(t, f.list(peer), "target")
		*flag.field = false
	}
}

// Without a policy the kernel refuses every label, which shows that it got one.
func TestFUSELabelIsNeverDropped(t *testing.T) {
	f := newFUSEFixture(t)
	s := f.stack("l", 1)
	s.FUSEProgram, s.Label = f.script(`exec fuse-overlayfs "$@"`), "system_u:object_r:container_file_t:s0:c345,c12"
	if err := f.try(s); err != nil {
		assert.ErrorIs(t, err, unix.EINVAL)
		return
	}
	assert.Check(t, is.Contains(f.table().VFSOptions, "s0:c12,c345"))
}

func TestFUSEUpperWithoutLowers(t *testing.T) {
	f := newFUSEFixture(t)
	s := f.stack("l", 0)
	s.FUSEProgram = f.script("exit 1")
	assert.ErrorContains(t, f.fail(s), "exit status 1")
	assert.Equal(t, f.list(s.Work), "")
	s.FUSEProgram = fuseProgram
	for _, want := range []string{"", "new"} {
		f.mount(s)
		assert.Equal(t, f.list(f.target), want)
		f.write(f.target+"/new", "data")
		f.unmount()
	}
}

func TestFUSEMapsIDsInEveryLayer(t *testing.T) {
	testenv.NeedRoot(t)
	f := newFUSEFixture(t)
	s := mapped(f.stack("l", 2))
	s.FUSEProgram = fuseProgram
	assert.NilError(t, os.Chown(s.Lowers[0]+"/1", 6, 7))
	f.mount(s)
	assert.Equal(t, f.owner(f.target), [2]uint32{100000, 200000})
	assert.Equal(t, f.owner(f.target+"/1"), [2]uint32{300001, 200007})
	f.write(f.target+"/1", "changed")
	assert.NilError(t, os.Chown(f.target+"/2", 100003, 200004))
	other := s
	other.UIDMap = s.GIDMap
	f.expectMismatch(other, "other map")
	f.unmount()
	assert.Equal(t, f.owner(s.Upper+"/1"), [2]uint32{6, 7})
	assert.Equal(t, f.owner(s.Upper+"/2"), [2]uint32{3, 4})

	s.UIDMap = []IDMap{{ContainerID: 0, HostID: 1, Size: 10}, {ContainerID: 5, HostID: 100, Size: 10}}
	assert.ErrorIs(t, f.fail(s), fs.ErrInvalid)
}

func TestFUSERefusesAnUpperWithHostIDs(t *testing.T) {
	testenv.NeedRoot(t)
	f := newFUSEFixture(t)
	s := mapped(f.stack("l", 1))
	s.FUSEProgram = fuseProgram
	assert.NilError(t, os.Chown(s.Upper, 100000, 200000))
	expectFault(t, f.fail(s), s.Upper, errMapsUpperTwice)
	assert.Equal(t, f.list(s.Upper), "")

	f.setRecord(s.Upper, record.Record{Format: record.Overlay, UIDMap: s.UIDMap, GIDMap: s.GIDMap, IDMappedLowers: true})
	s.UIDMap, s.GIDMap = nil, nil
	expectFault(t, f.fail(s), s.Upper, errMapsUpperTwice)
}

func TestFUSEFilesInheritNothingFromWork(t *testing.T) {
	testenv.NeedRoot(t)
	f := newFUSEFixture(t)
	s := f.stack("l", 1)
	s.FUSEProgram = fuseProgram
	// The owner, user 1234, the group, the mask and others may do everything.
	const acl = "\x02\x00\x00\x00" + "\x01\x00\x07\x00\xff\xff\xff\xff" + "\x02\x00\x07\x00\xd2\x04\x00\x00" +
		"\x04\x00\x07\x00\xff\xff\xff\xff" + "\x10\x00\x07\x00\xff\xff\xff\xff" + "\x20\x00\x07\x00\xff\xff\xff\xff"
	assert.NilError(t, unix.Setxattr(s.Work, "system.posix_acl_default", []byte(acl), 0))
	assert.NilError(t, errors.Join(os.Chown(s.Work, 0, 77), unix.Chmod(s.Work, 0o2770)))
	f.mount(s)
	for _, name := range []string{"/1", "/new"} {
		f.write(f.target+name, "data")
		_, err := unix.Getxattr(s.Upper+name, "system.posix_acl_access", nil)
		assert.ErrorIs(t, err, unix.ENODATA)
		assert.Equal(t, f.owner(s.Upper+name), [2]uint32{0, 0})
	}
}

func TestFUSEUpperIsMountedOnce(t *testing.T) {
	f := newFUSEFixture(t)
	s := f.stack("l", 1)
	s.FUSEProgram, s.Options = fuseProgram, []string{"noacl"}
	f.mount(s)
	f.expectInUse(s)
	for _, dir := range []string{s.Upper, s.Work, s.Lowers[0]} {
		file, err := os.Open(dir)
		assert.NilError(t, err)
		claimed, err := record.IsClaimed(int(file.Fd()))
		assert.NilError(t, errors.Join(err, file.Close()))
		assert.Assert(t, claimed, dir)
	}
	f.unmount()
	f.mount(s)
	assert.Equal(t, f.list(f.target), "0 1")
}

func TestFUSERefusesMarksThatItWouldMisread(t *testing.T) {
	f := newFUSEFixture(t)
	s := f.stack("l", 3)
	s.FUSEProgram = fuseProgram
	f.setRecord(s.Lowers[0], record.Record{Format: record.AUFS, Below: record.ForeignMarks})
	f.setRecord(s.Lowers[1], record.Record{Format: record.AUFS, Own: record.ForeignMarks})
	expectFault(t, f.fail(s), s.Lowers[1], fs.ErrInvalid)
}

func TestManagerReplacesADeadFUSEMount(t *testing.T) {
	f := newFUSEFixture(t)
	s := f.stack("l", 1)
	s.FUSEProgram = fuseProgram
	cutConnection := func() {
		busy, err := os.Open(f.target)
		assert.NilError(t, err)
		assert.ErrorIs(t, unix.Unmount(f.target, unix.MNT_FORCE), unix.EBUSY)
		busy.Close()
	}
	manager := unionmount.NewManager(unionmount.ManagerOptions{})
	for range 2 {
		assert.NilError(t, manager.Get(t.Context(), f.target, s))
		f.expectLayers(1)
		cutConnection()
	}

	restarted := unionmount.NewManager(unionmount.ManagerOptions{})
	assert.ErrorIs(t, restarted.Get(t.Context(), f.target, readOnly(s)), unionmount.ErrMismatch)
	assert.NilError(t, restarted.Get(t.Context(), f.target, s))
	f.expectLayers(1)
	assert.NilError(t, restarted.Put(t.Context(), f.target))
	assert.Equal(t, f.list(f.target), "")
}
