package aufs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
)

func realStack(t *testing.T, depth int) (s Stack, target string) {
	testenv.NeedAUFS(t)
	return newStack(t, depth)
}

func write(t *testing.T, path, data string) {
	t.Helper()
	assert.NilError(t, os.WriteFile(path, []byte(data), 0o644))
}

func assertFile(t *testing.T, path, want string) {
	t.Helper()
	data, err := os.ReadFile(path)
	assert.NilError(t, err)
	assert.Equal(t, string(data), want, path)
}

func unmount(t *testing.T, target string) {
	t.Helper()
	assert.NilError(t, unionmount.Unmount(t.Context(), target, unionmount.UnmountOptions{}))
}

func assertMounted(t *testing.T, target string, want bool) {
	t.Helper()
	mounted, err := procmounts.Mounted(target)
	assert.NilError(t, err)
	assert.Equal(t, mounted, want)
}

func assertShows(t *testing.T, s Stack, target string) {
	t.Helper()
	list, err := Branches(target)
	assert.NilError(t, err)
	var specs []string
	for _, b := range list {
		assert.Assert(t, b.Whiteouts)
		specs = append(specs, b.spec())
	}
	assert.DeepEqual(t, specs, specsOf(s))
	assert.NilError(t, s.Verify(t.Context(), target))
}

func TestRealDepths(t *testing.T) {
	for _, depth := range []int{1, 85, 126} {
		t.Run(fmt.Sprint(depth), func(t *testing.T) {
			s, target := realStack(t, depth)
			for i, lower := range s.Lowers {
				write(t, lower+"/shared", fmt.Sprint(i))
				write(t, fmt.Sprint(lower, "/own", i), "")
				write(t, fmt.Sprint(lower, "/.wh.deleted", i+1), "")
				if i > 0 {
					write(t, fmt.Sprint(lower, "/deleted", i), "")
				}
			}
			assert.NilError(t, s.Mount(t.Context(), target))
			assertShows(t, s, target)
			assertEntries(t, target, depth+1)
			assertFile(t, target+"/shared", "0")
			write(t, target+"/shared", "new")
			unmount(t, target)
			assertFile(t, s.Upper+"/shared", "new")
		})
	}
}

// Short names fit 85 and more branches in a page, which crashes the kernel.
func TestRealUpperIsMountedOnce(t *testing.T) {
	s, target := realStack(t, 1)
	s.Upper = mkdir(t, s.Upper+"/odd name=rw")
	second := mkdir(t, target+"2")
	assert.NilError(t, s.Mount(t.Context(), target))
	shown, err := os.ReadDir(target)
	assert.NilError(t, err)
	assert.Equal(t, len(shown), 0, "the record shows")
	snapshot := Stack{Lowers: []string{s.Upper, s.Lowers[0]}}
	for _, other := range []Stack{s, snapshot} {
		assert.ErrorIs(t, other.Mount(t.Context(), second), unix.EBUSY)
		assertMounted(t, second, false)
	}
	write(t, target+"/file", "data")
	unmount(t, target)
	for _, other := range []Stack{s, snapshot} {
		assert.NilError(t, other.Mount(t.Context(), second))
		assertFile(t, second+"/file", "data")
		unmount(t, second)
	}
}

func TestRealShortAndOddNames(t *testing.T) {
	for _, format := range []string{"%d", "%d,:=", "%d \t\n\\\"é"} {
		s, target := realStack(t, 0)
		t.Chdir(filepath.Dir(target))
		s.Upper = mkdir(t, fmt.Sprintf(format, 999))
		absolute := Stack{Upper: filepath.Join(target, "..", s.Upper)}
		for _, name := range names(format, 126) {
			s.Lowers = append(s.Lowers, mkdir(t, name))
			absolute.Lowers = append(absolute.Lowers, filepath.Join(target, "..", name))
		}
		assert.NilError(t, os.Symlink(s.Lowers[100], "alias"))
		s.Lowers = append(s.Lowers, "alias", s.Lowers[0])
		assert.NilError(t, s.Mount(t.Context(), "target"))
		assertShows(t, absolute, target)
		assert.NilError(t, s.Verify(t.Context(), target))
		unmount(t, target)
	}
}

func TestRealRollback(t *testing.T) {
	s, target := realStack(t, 127)
	assert.NilError(t, unix.Mount("earlier", target, "tmpfs", 0, ""))
	ramfs := mkdir(t, target+"-ramfs")
	assert.NilError(t, unix.Mount("", ramfs, "ramfs", 0, ""))
	nested := mkdir(t, s.Lowers[0]+"/nested")
	for _, c := range []struct {
		lowers []string
		want   error
		path   string
	}{
		{s.Lowers, unionmount.ErrTooManyLayers, target},
		{append(s.Lowers[:100:100], nested), unix.EINVAL, nested},
		{append(s.Lowers[:100:100], ramfs), unix.EINVAL, ramfs},
		{[]string{ramfs}, unix.EINVAL, ramfs},
	} {
		err := Stack{Lowers: c.lowers, Upper: s.Upper}.Mount(t.Context(), target)
		assert.ErrorIs(t, err, c.want)
		assert.Equal(t, pathAtFault(t, err), c.path)
		mounts, err := procmounts.Under(target)
		assert.NilError(t, err)
		assert.Equal(t, len(mounts), 1)
		assert.Equal(t, mounts[0].Source, "earlier")
	}
	answer := Probe(t.Context(), ramfs)
	assert.ErrorIs(t, answer, errors.ErrUnsupported)
	assert.ErrorContains(t, answer, "no branch on this filesystem")
	assertEntries(t, ramfs, 0)
}

func TestRealParallelMounts(t *testing.T) {
	base, target := realStack(t, 60)
	var mounters sync.WaitGroup
	for i := range 8 {
		s, target := Stack{Lowers: base.Lowers}, mkdir(t, fmt.Sprint(target, i))
		if i%2 == 0 {
			s.Upper = mkdir(t, fmt.Sprint(base.Upper, i))
		}
		mounters.Add(1)
		go func() {
			defer mounters.Done()
			for range 25 {
				assert.Check(t, s.Mount(t.Context(), target))
				assert.Check(t, unionmount.Unmount(t.Context(), target, unionmount.UnmountOptions{}))
			}
		}()
	}
	mounters.Wait()
}

// Each later mount of an upper asks all other mounts for theirs, while those come and go.
func TestRealRestartsBesideUnmounts(t *testing.T) {
	testenv.NeedAUFS(t)
	results := make(chan error)
	const containers = 8
	for range containers {
		s, target := realStack(t, 2)
		go func() {
			var err error
			for round := 0; round < 20 && err == nil; round++ {
				err = errors.Join(s.Mount(t.Context(), target), unionmount.Unmount(t.Context(), target, unionmount.UnmountOptions{}))
			}
			results <- err
		}()
	}
	for range containers {
		assert.Check(t, <-results)
	}
}

func TestRealRemountsKeepFlagsAndOptions(t *testing.T) {
	s, target := realStack(t, 100)
	s.ReadOnly, s.NoSuid, s.NoDev, s.NoExec, s.DirectIO = true, true, true, true, true
	assert.NilError(t, s.Mount(t.Context(), target))
	info, err := procmounts.Lookup(target)
	assert.NilError(t, err)
	options := strings.Split(info.Options+","+info.VFSOptions, ",")
	for _, option := range []string{"ro", "nosuid", "nodev", "noexec", "dio", "dirperm1", "acl"} {
		assert.Assert(t, slices.Contains(options, option), "no %s in %s", option, options)
	}
	assert.ErrorIs(t, os.Mkdir(target+"/new", 0o755), unix.EROFS)
	assertShows(t, s, target)
	unmount(t, target)
	assertEntries(t, s.Upper, 0)
}

func TestRealVerifyRejectsEveryDifference(t *testing.T) {
	s, target := realStack(t, 60)
	calls, err := s.Plan(target)
	assert.NilError(t, err)
	assert.NilError(t, calls[0].Do())
	assert.ErrorIs(t, s.Verify(t.Context(), target), unionmount.ErrMismatch, "half a stack")
	for _, call := range calls[1:] {
		assert.NilError(t, call.Do())
	}
	assert.NilError(t, s.Verify(t.Context(), target))

	for name, change := range map[string]func(*Stack){
		"fewer":     func(s *Stack) { s.Lowers = s.Lowers[:59] },
		"order":     func(s *Stack) { s.Lowers[58], s.Lowers[59] = s.Lowers[59], s.Lowers[58] },
		"missing":   func(s *Stack) { s.Lowers[3] += "-missing" },
		"upper":     func(s *Stack) { s.Upper = mkdir(t, s.Upper+"2") },
		"read-only": func(s *Stack) { s.ReadOnly = true },
		"nosuid":    func(s *Stack) { s.NoSuid = true },
		"dio":       func(s *Stack) { s.DirectIO = true },
		"acl":       func(s *Stack) { s.ACL = Off },
		"dirperm1":  func(s *Stack) { s.DirPerm1 = On },
		"label":     func(s *Stack) { s.Label = label },
	} {
		other := Stack{Lowers: slices.Clone(s.Lowers), Upper: s.Upper}
		change(&other)
		assert.ErrorIs(t, other.Verify(t.Context(), target), unionmount.ErrMismatch, name)
	}
	bind := mkdir(t, target+"-bind")
	assert.NilError(t, unix.Mount(mkdir(t, target+"/sub"), bind, "", unix.MS_BIND, ""))
	assert.ErrorIs(t, s.Verify(t.Context(), bind), unionmount.ErrMismatch)

	assert.NilError(t, unix.Mount("", target, "", unix.MS_REMOUNT, "mod:"+s.Lowers[5]+"=ro"))
	assert.ErrorContains(t, s.Verify(t.Context(), target), "branch 6")
}

// The replacement gets the same id, device and inode as the mount before it.
func TestRealPutLeavesAReplacement(t *testing.T) {
	s, target := realStack(t, 2)
	m := unionmount.NewManager(unionmount.ManagerOptions{})
	assert.NilError(t, m.Get(t.Context(), target, s))
	unmount(t, target)
	other := Stack{Lowers: s.Lowers[1:]}
	assert.NilError(t, other.Mount(t.Context(), target))
	assert.NilError(t, m.Put(t.Context(), target))
	assertShows(t, other, target)
}

func TestRealProbeCannotTell(t *testing.T) {
	_, target := realStack(t, 0)
	answer := Probe(t.Context(), target+"/missing")
	assert.ErrorIs(t, answer, fs.ErrNotExist)
	assert.Assert(t, !errors.Is(answer, errors.ErrUnsupported))
}

func TestRealCoveredLayerIsNamed(t *testing.T) {
	s, target := realStack(t, 90)
	covered := mkdir(t, target+"/layer")
	s.Lowers = append(s.Lowers, covered)
	err := s.Mount(t.Context(), target)
	assert.ErrorIs(t, err, unix.EINVAL)
	assert.ErrorContains(t, err, covered+": the target covers")
	assertMounted(t, target, false)
}

func TestRealOptionTrialsAttachNothing(t *testing.T) {
	testenv.NeedAUFS(t)
	s, target := newStack(t, 2)
	err := unionmount.Call{Target: os.DevNull, FSType: "aufs", Flags: unix.MS_RDONLY, Data: "br:" + s.Lowers[0] + "=ro+wh"}.Do()
	assert.ErrorIs(t, err, unix.ENOTDIR)

	s.DirPerm1 = On
	s.Lowers[0] = mkdir(t, s.Lowers[1]+"/overlapping")
	err = s.Mount(t.Context(), target)
	assert.ErrorContains(t, err, "overlaps")
	assert.Assert(t, !errors.Is(err, errors.ErrUnsupported), err)
}
