package overlay

import (
	"errors"
	"os"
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
	testenv.NeedKernel(t, testenv.IDMappedLowers)
	onEveryRoute(t, func(f *fixture) {
		deep := orShort(250, 25)
		whole := mapped(f.stack(strings.Repeat("x", 200), deep))
		assert.NilError(f, os.Chown(whole.Lowers[0]+"/1", 6, 7))
		for _, depth := range []int{1, deep} {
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
	testenv.NeedKernel(t, testenv.IDMappedLowers)
	onEveryRoute(t, func(f *fixture) {
		s := mapped(f.stack("l", 2))
		s.Options = []string{"nonsense"}
		assert.ErrorIs(f, f.fail(s), unix.EINVAL)
		s.Options = nil

		ramfs := f.mkdir("ramfs")
		assert.NilError(f, unix.Mount("ramfs", ramfs, "ramfs", 0, ""))
		s.Lowers = append(s.Lowers, ramfs)
		expectFault(f, f.fail(s), ramfs, errors.ErrUnsupported, unix.EINVAL)

		s.UIDMap = []IDMap{{ContainerID: 0, HostID: 1, Size: 10}, {ContainerID: 5, HostID: 100, Size: 10}}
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
		if !testenv.KernelHas(f, testenv.DataLowers) {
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

// Each feature either mounts, or is refused as unsupported and by its name.
func TestMissingFeatureIsNamed(t *testing.T) {
	testenv.NeedRoot(t)
	onEveryRoute(t, func(f *fixture) {
		for name, tc := range map[string]struct {
			since testenv.Feature
			ask   func(*Stack)
		}{
			"Volatile":         {testenv.Volatile, func(s *Stack) { s.Volatile = true }},
			"UserXattr":        {testenv.UserXattr, func(s *Stack) { s.UserXattr = true }},
			"UIDMap":           {testenv.IDMappedLowers, func(s *Stack) { *s = mapped(*s) }},
			"DataLowers needs": {testenv.DataLowers, func(s *Stack) { s.DataLowers, s.Metacopy = []string{f.mkdir("data")}, true }},
			"DataLowers":       {dataLowersAlone, func(s *Stack) { s.DataLowers = []string{f.mkdir("data")} }},
		} {
			s := f.stack(name, 2)
			tc.ask(&s)
			err := f.try(s)
			if err == nil {
				f.unmount()
				continue
			}
			assert.Assert(f, !testenv.KernelHas(f, tc.since), "%s: %v", name, err)
			assert.ErrorIs(f, err, errors.ErrUnsupported)
			assert.ErrorContains(f, err, name)
		}
	})
}

func TestIDMapsWithoutTheSystemCall(t *testing.T) {
	testenv.NeedRoot(t)
	if !testenv.Alone(t) {
		return
	}
	f := newFixture(t)
	testenv.DenySyscalls(t, unix.SYS_MOUNT_SETATTR)
	err := f.fail(mapped(f.stack("l", 2)))
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, "UIDMap")
}

func TestReadOnlyStackCanBeExported(t *testing.T) {
	testenv.NeedRoot(t)
	onEveryRoute(t, func(f *fixture) {
		s := f.stack("l", 2)
		s.Options = []string{"nfs_export=on"}
		assert.ErrorContains(f, f.fail(s), "needs Index")
		f.mount(readOnly(s))
		_, _, err := unix.NameToHandleAt(unix.AT_FDCWD, f.target+"/1", 0)
		assert.NilError(f, err)
	})
}

func TestWithoutProc(t *testing.T) {
	if !testenv.Alone(t) {
		return
	}
	f := newFixture(t)
	shallow, deep := f.stack("s", 2), f.stack(strings.Repeat("x", 200), 30)
	testenv.HideProc(t)
	f.route = routes["numbers"]
	err := f.try(deep)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, "/proc")
	assert.Equal(t, f.list(f.target), "")

	assert.NilError(t, shallow.Mount(t.Context(), f.target))
	assert.Assert(t, deep.Verify(t.Context(), f.target) != nil)
	f.expectLayers(2)
}

// A feature that the kernel has dropped looks like one that is on by default.
func TestDowngradeWithoutSysIsNotTakenForSuccess(t *testing.T) {
	testenv.NeedRoot(t)
	f := newFixture(t)
	assert.NilError(t, unix.Mount("ramfs", f.mkdir("ramfs"), "ramfs", 0, ""))
	s := f.stack("ramfs/", 1)
	s.Index = true
	assert.ErrorIs(t, f.fail(s), errors.ErrUnsupported)
	testenv.Tmpfs(t, parameterDir, "")
	assert.ErrorContains(t, f.fail(s), "index=on")
}
