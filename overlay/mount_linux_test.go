package overlay

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
)

func TestEveryDepthAndName(t *testing.T) {
	long := strings.Repeat("x", 200)
	for name, tc := range map[string]struct {
		prefix string
		depths []int
	}{
		"short":          {"l", []int{1, 2, 128, MaxLowers}},
		"long":           {long, []int{1, 17, 18, 19, MaxLowers}},
		"over 255":       {long + "/" + long, []int{1, 9, MaxLowers}},
		"a page each":    {strings.Repeat(long+"/", 19), []int{1, 30}},
		"separators":     {"a:b::c,d=e\\f\"g h\ni\t\\054\\", []int{1, 2, 100}},
		"options":        {`a,ro,seclabel,context=b,upperdir=c,"`, []int{1, 2}},
		"wide in table":  {strings.Repeat(` ,\`, 60), []int{2, 150}},
		"escapes to 255": {strings.Repeat(`\`, 150), []int{2, 40}},
	} {
		tc.depths = slices.DeleteFunc(tc.depths, func(depth int) bool { return depth > orShort(MaxLowers, 40) })
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			whole := f.stack(tc.prefix, slices.Max(tc.depths))
			for route := range routes {
				t.Run(route, func(t *testing.T) {
					f := &fixture{t, f.dir, f.target, routes[route]}
					for _, depth := range tc.depths {
						s := whole
						s.Lowers = s.Lowers[:depth]
						f.mount(s)
						f.expectLayers(depth)
						f.write(f.target+"/new", "data")
						f.unmount()
						assert.NilError(t, os.Remove(s.Upper+"/new"))

						f.mount(readOnly(s))
						f.expectLayers(depth)
						assert.ErrorIs(t, os.Mkdir(f.target+"/new", 0o755), unix.EROFS)
						f.unmount()
					}
				})
			}
		})
	}
}

// The routes must really differ, or the other tests would prove only one.
func TestRoutesShowInTheTable(t *testing.T) {
	f := newFixture(t)
	shown := func(s Stack, route string) string {
		f.route = routes[route]
		f.mount(s)
		defer f.unmount()
		return f.table().VFSOptions
	}
	shallow, deep := f.stack("s", 2), f.stack(strings.Repeat("d", 100-len(f.dir)), MaxLowers)
	assert.Check(t, is.Contains(shown(shallow, "best"), "lowerdir="+strings.Join(shallow.Lowers, ":")))
	assert.Check(t, is.Regexp(`lowerdir=/[^,]*(:\d+){400,},upperdir=`+deep.Upper, shown(deep, "mount(2) alone")))
	if !testenv.KernelHas(t, testenv.LowerdirPlus) {
		return
	}
	assert.Check(t, is.Contains(shown(shallow, "append"), "lowerdir+="+shallow.Lowers[1]))
	assert.Check(t, is.Contains(shown(deep, "best"), "lowerdir+="+strings.Join(deep.Lowers, ",lowerdir+=")))
	long := f.stack(strings.Repeat("l", 250), 2)
	assert.Check(t, is.Contains(shown(long, "append as 6.7"), "lowerdir+=/proc/self/fd/"))
	if testenv.KernelHas(t, layersByPathDescriptor) {
		assert.Check(t, is.Contains(shown(long, "append"), "lowerdir+="+long.Lowers[1]))
	}
}

// A descriptor shows in the table by its resolved path, not by the name given.
func TestLineLimitSeesThroughSymlinks(t *testing.T) {
	f := newFixture(t)
	far := strings.Repeat(strings.Repeat("x", 200)+"/", 10)
	s := f.stack(far, 50)
	link := f.dir + "/" + strings.Repeat("l", 255)
	assert.NilError(t, os.Symlink(far, link))
	for i := range s.Lowers {
		s.Lowers[i] = link + "/" + strconv.Itoa(i)
	}
	f.mount(s)
	f.expectLayers(50)
}

func TestPathsOverPathMax(t *testing.T) {
	onEveryRoute(t, func(f *fixture) {
		// A link to "." makes a path as long as one likes.
		step := strings.Repeat("s", 250)
		assert.NilError(f, os.Symlink(".", f.dir+"/"+step))
		far := f.dir + strings.Repeat("/"+step, 20)
		s := f.stack("l", 2)
		s.Lowers[1], s.Upper, s.Work = far+"/l1", far+"/lu", far+"/lw"
		f.mount(s)
		f.expectLayers(2)
	})
}

func TestRepeatedLowerKeepsItsTopmostPlace(t *testing.T) {
	onEveryRoute(t, func(f *fixture) {
		s := f.stack("l", 2)
		link, bind := f.dir+"/link", f.mkdir("bind")
		assert.NilError(f, os.Symlink(s.Lowers[0], link))
		assert.NilError(f, unix.Mount(s.Lowers[0], bind, "", unix.MS_BIND, ""))
		s.Lowers = append(s.Lowers, bind, s.Lowers[0])
		for i := range MaxLowers { // repeats do not count towards the limit
			s.Lowers = append(s.Lowers, link+strings.Repeat("/../l0", i%50)+strings.Repeat("/../l1", i/50))
		}
		f.mount(s)
		f.expectLayers(2)
		f.unmount()
		f.mount(Stack{Lowers: []string{link, bind}, UserXattr: s.UserXattr})
		f.expectLayers(1)
	})
}

func TestSingleLowerHidesWhiteoutsAndTheTarget(t *testing.T) {
	onEveryRoute(t, func(f *fixture) {
		s := readOnly(f.stack("l", 1))
		assert.NilError(f, unix.Mknod(s.Lowers[0]+"/gone", unix.S_IFCHR, 0))
		assert.NilError(f, os.Chmod(s.Lowers[0], 0o751))
		f.write(f.target+"/covered", "")
		f.mount(s)
		assert.Equal(f, f.list(f.target), "0 1")
		root, err := os.Stat(f.target)
		assert.NilError(f, err)
		assert.Equal(f, root.Mode().Perm(), fs.FileMode(0o751))
		f.unmount()

		calls, err := s.Plan(f.target)
		assert.NilError(f, err)
		for _, call := range calls {
			assert.NilError(f, call.Do())
		}
		assert.Equal(f, f.list(f.target), "0 1")
		assert.NilError(f, s.Verify(f.Context(), f.target))
		f.unmount()
		assert.Equal(f, f.list(f.target), "covered")
	})
}

func TestRelativePathsAndLinkedTarget(t *testing.T) {
	onEveryRoute(t, func(f *fixture) {
		s := f.stack("l", 60)
		f.Chdir(f.dir)
		assert.NilError(f, os.Symlink("target", "link"))
		relative := Stack{Lowers: numbered("l%d", 60), Upper: "lu", Work: "./lw", UserXattr: s.UserXattr}
		f.target = "link"
		f.mount(relative)
		f.expectLayers(60)
		assert.NilError(f, s.Verify(f.Context(), f.dir+"/target"))
	})
}

func TestMountOverItsOwnLower(t *testing.T) {
	onEveryRoute(t, func(f *fixture) {
		s := f.stack("l", 2)
		f.target = s.Lowers[1]
		f.mount(s)
		f.expectLayers(2)
	})
}

func TestFlags(t *testing.T) {
	onEveryRoute(t, func(f *fixture) {
		s := f.stack("l", 1)
		for flag, field := range map[int64]*bool{
			unix.ST_RDONLY: &s.ReadOnly, unix.ST_NOSUID: &s.NoSuid, unix.ST_NODEV: &s.NoDev, unix.ST_NOEXEC: &s.NoExec,
		} {
			*field = true
			f.mount(s)
			*field = false
			var st unix.Statfs_t
			assert.NilError(f, unix.Statfs(f.target, &st))
			assert.Equal(f, int64(st.Flags)&15, flag) //nolint:unconvert // 32 bits on some systems
			f.unmount()
		}
	})
}

func TestFeaturesAreOffUnlessAskedFor(t *testing.T) {
	testenv.NeedRoot(t)
	onEveryRoute(t, func(f *fixture) {
		for _, on := range []bool{false, true} {
			s := f.stack(onOff(on), 1)
			f.mkdir(onOff(on) + "0/dir")
			assert.NilError(f, os.Link(s.Lowers[0]+"/0", s.Lowers[0]+"/link"))
			s.Index, s.Metacopy, s.Xino, s.Options = on, on, XinoOn, []string{"default_permissions"}
			f.mount(s)
			assert.Check(f, is.Contains(f.table().VFSOptions, "default_permissions"))

			assert.Equal(f, unix.Rename(f.target+"/dir", f.target+"/moved") == nil, on)
			assert.NilError(f, os.Chmod(f.target+"/1", 0o600))
			assert.Equal(f, f.read(s.Upper+"/1") == "\x00", on)
			f.write(f.target+"/0", "changed")
			assert.Equal(f, f.read(f.target+"/link") == "changed", on)
			f.unmount()
		}
	})
}

func TestRedirectsAreFollowedOnlyIfAskedFor(t *testing.T) {
	testenv.NeedRoot(t)
	f := newFixture(t)
	s := f.stack("l", 2)
	f.write(f.mkdir("l1/old")+"/file", "data")
	assert.NilError(t, unix.Setxattr(f.mkdir("l0/new"), "trusted.overlay.redirect", []byte("old"), 0))
	for _, s := range []Stack{s, readOnly(s)} {
		f.mount(s)
		_, err := os.Stat(f.target + "/new/file")
		assert.ErrorIs(t, err, unix.EPERM)
		f.unmount()
		s.RedirectDir = RedirectFollow
		f.mount(s)
		assert.Equal(t, f.read(f.target+"/new/file"), "data")
		f.unmount()
	}
}

func TestInUserNamespace(t *testing.T) {
	if !testenv.InUserNS(t) {
		return
	}
	onEveryRoute(t, func(f *fixture) {
		s := f.stack(strings.Repeat("x", 250), 30)
		f.mount(s)
		f.expectLayers(30)
		f.unmount()
		s.Lowers = s.Lowers[:1]
		f.mount(readOnly(s))
		f.expectLayers(1)
	})
}

func TestMountsInTheCallingThreadsNamespace(t *testing.T) {
	onEveryRoute(t, func(f *fixture) {
		s := f.stack(strings.Repeat("x", 200), 30)
		var inside error
		var inOwnNamespace func(done chan struct{})
		inOwnNamespace = func(done chan struct{}) {
			runtime.LockOSThread()
			if unix.Gettid() == unix.Getpid() { // the main thread would keep the namespace
				defer runtime.UnlockOSThread()
				next := make(chan struct{})
				go inOwnNamespace(next)
				<-next
			} else if inside = unix.Unshare(unix.CLONE_NEWNS); inside == nil {
				inside = errors.Join(f.try(s), s.Verify(f.Context(), f.target))
			}
			close(done)
		}
		done := make(chan struct{})
		go inOwnNamespace(done)
		<-done
		assert.NilError(f, inside)
		assert.ErrorIs(f, s.Verify(f.Context(), f.target), procmounts.ErrNotMounted)
	})
}

func TestParallelMounts(t *testing.T) {
	onEveryRoute(t, func(f *fixture) {
		whole := readOnly(f.stack(strings.Repeat("x", 200), 32))
		var wg sync.WaitGroup
		for i := range whole.Lowers {
			s, target := whole, f.mkdir("target"+strconv.Itoa(i))
			s.Lowers = s.Lowers[i:]
			wg.Add(1)
			go func() {
				defer wg.Done()
				assert.Check(f, mount(f.Context(), s, target, f.route))
				entries, err := os.ReadDir(target)
				assert.Check(f, err)
				assert.Check(f, is.Len(entries, len(s.Lowers)+1))
			}()
		}
		wg.Wait()
	})
}

// expectFault checks that err blames path and matches every one of causes.
func expectFault(t testing.TB, err error, path string, causes ...error) {
	t.Helper()
	var failure *unionmount.Error
	assert.Assert(t, errors.As(err, &failure), err)
	assert.Equal(t, failure.Path, path, err)
	for _, cause := range causes {
		assert.ErrorIs(t, err, cause)
	}
}

func TestErrorsNameTheirCause(t *testing.T) {
	onEveryRoute(t, func(f *fixture) {
		good := f.stack("l", 2)
		good.Volatile = testenv.KernelHas(f, testenv.Volatile)
		missing, file, elsewhere := f.dir+"/missing", good.Lowers[0]+"/0", f.mkdir("tmpfs")
		testenv.Tmpfs(f, elsewhere, "")
		bound := f.mkdir("bound")
		assert.NilError(f, unix.Mount(bound, bound, "", unix.MS_BIND, ""))
		inLower, inUpper := f.mkdir("l0/sub"), f.mkdir("lu/sub")
		check := func(change func(s *Stack), path string, causes ...error) {
			f.Helper()
			s := good
			change(&s)
			expectFault(f, f.fail(s), path, causes...)
			assert.Equal(f, f.list(good.Work), "")
		}
		check(func(s *Stack) { s.Lowers = []string{s.Lowers[0], missing} }, missing, fs.ErrNotExist)
		check(func(s *Stack) { s.Upper = missing }, missing, fs.ErrNotExist)
		check(func(s *Stack) { s.Work = missing }, missing, fs.ErrNotExist)
		check(func(s *Stack) { s.Lowers = []string{f.target + "/x"} }, f.target+"/x", fs.ErrNotExist)
		check(func(s *Stack) { s.Lowers = []string{file} }, file, unix.ENOTDIR)
		check(func(s *Stack) { s.Work = elsewhere }, elsewhere, ErrDifferentMounts, unix.EINVAL)
		check(func(s *Stack) { s.Work = bound }, bound, ErrDifferentMounts, unix.EINVAL)
		check(func(s *Stack) { s.Work = inUpper }, inUpper, ErrOverlap, unix.EINVAL)
		check(func(s *Stack) { s.Lowers = []string{s.Upper} }, good.Upper, ErrOverlap, unix.ELOOP)
		check(func(s *Stack) { s.Lowers = []string{inLower, s.Lowers[0]} }, inLower, ErrOverlap, unix.ELOOP)
		check(func(s *Stack) { s.Options = []string{"nonsense"} }, f.target, unix.EINVAL)
		check(func(s *Stack) { *s = Stack{} }, f.target, fs.ErrInvalid)

		target := f.target
		f.target = missing
		check(func(*Stack) {}, missing, fs.ErrNotExist)
		check(func(s *Stack) { *s = Stack{Lowers: s.Lowers[:1], UserXattr: s.UserXattr} }, missing, fs.ErrNotExist)
		f.target = file
		check(func(*Stack) {}, file, unix.ENOTDIR)
		f.target = target
		f.mount(good)
	})
}

func TestTooManyLayers(t *testing.T) {
	f := newFixture(t)
	expectFault(t, f.fail(f.stack("l", MaxLowers+1)), f.target, unionmount.ErrTooManyLayers)
}

func TestCancelled(t *testing.T) {
	f := newFixture(t)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	assert.ErrorIs(t, f.stack("l", 1).Mount(ctx, f.target), context.Canceled)
	assert.Equal(t, f.list(f.target), "")
}

func TestErrorCarriesTheKernelsMessage(t *testing.T) {
	f := newFixture(t)
	s := f.stack("l", 1)
	s.Options = []string{"nonsense=1"}
	var failure *unionmount.Error
	assert.Assert(t, errors.As(f.fail(s), &failure))
	if testenv.KernelHas(t, testenv.LowerdirPlus) || failure.Message != "" {
		assert.Check(t, is.Contains(failure.Message, "nonsense"))
	} else {
		assert.ErrorContains(t, failure, "kernel's log")
	}
}

func TestFailureKeepsAnEarlierMount(t *testing.T) {
	onEveryRoute(t, func(f *fixture) {
		s := f.stack("l", 2)
		f.mount(s)
		nested := Stack{Lowers: s.Lowers, Upper: f.mkdir("target/u"), Work: f.mkdir("target/w"), UserXattr: s.UserXattr}
		assert.ErrorContains(f, f.fail(nested), "itself on an overlay")
		assert.NilError(f, s.Verify(f.Context(), f.target))
	})
}

func TestVolatileMarker(t *testing.T) {
	testenv.NeedKernel(t, testenv.Volatile)
	onEveryRoute(t, func(f *fixture) {
		s := f.stack("l", 1)
		s.Volatile = true
		f.mount(s)
		f.unmount()
		marker := s.Work + "/work/incompat/volatile"
		for _, s.Volatile = range []bool{true, false} {
			expectFault(f, f.fail(s), marker, ErrVolatileMarker, unix.EINVAL)
		}
		assert.NilError(f, os.RemoveAll(marker))
		f.mount(s)
	})
}

func TestDowngradesAreUndone(t *testing.T) {
	testenv.NeedRoot(t)
	onEveryRoute(t, func(f *fixture) {
		// ramfs has neither xattrs nor file handles.
		assert.NilError(f, unix.Mount("ramfs", f.mkdir("ramfs"), "ramfs", 0, ""))
		s := f.stack("ramfs/", 1)
		s.Index = true
		assert.ErrorIs(f, f.fail(s), ErrDowngraded)
		s.Index, s.Metacopy = false, true
		assert.ErrorIs(f, f.fail(s), ErrDowngraded)

		// The kernel cannot clear so deep a scratch directory, and mounts read-only.
		s = f.stack("l", 1)
		f.mkdir("lw/work/a/b/c/d")
		err := f.fail(s)
		assert.ErrorIs(f, err, ErrDowngraded)
		assert.ErrorContains(f, err, "read-only")
	})
}

func TestFullDiskIsNamed(t *testing.T) {
	f := newFixture(t)
	testenv.Tmpfs(t, f.mkdir("full"), "nr_inodes=30")
	s := f.stack("full/", 1)
	for i := 0; os.Mkdir(f.dir+"/full/filler"+strconv.Itoa(i), 0o755) == nil; i++ {
		assert.Assert(t, i < 30)
	}
	assert.ErrorIs(t, f.fail(s), unix.ENOSPC)
}

// Without a policy the kernel refuses every label, which shows that it got one.
func TestLabelIsNeverDropped(t *testing.T) {
	onEveryRoute(t, func(f *fixture) {
		for _, label := range []string{"s0:c1,c2", "s0:" + strings.Repeat("c1,", 100) + "c2"} {
			s := f.stack(`"`, 2)
			s.Label = "system_u:object_r:container_file_t:" + label
			if err := f.try(s); err != nil {
				assert.ErrorIs(f, err, unix.EINVAL)
				continue
			}
			assert.Check(f, is.Contains(f.table().VFSOptions, `context="system_u:`))
			f.unmount()
		}
	})
}

func TestUpperAndWorkMustAllowRenames(t *testing.T) {
	for fsType, separate := range map[string]func(dir string) *exec.Cmd{
		"btrfs": func(dir string) *exec.Cmd {
			return exec.Command("sh", "-c", `rmdir "$0" && btrfs subvolume create "$0"`, dir)
		},
		"xfs": func(dir string) *exec.Cmd { return exec.Command("xfs_io", "-c", "chproj 7", "-c", "chattr +P", dir) },
	} {
		t.Run(fsType, func(t *testing.T) {
			f := &fixture{T: t, dir: testenv.LoopDir(t, fsType), route: allRoutes()}
			f.target = f.mkdir("target")
			s := f.stack("l", 1)
			assert.NilError(t, separate(s.Upper).Run())
			expectFault(t, f.fail(s), s.Work, ErrDifferentMounts)

			assert.NilError(t, separate(f.mkdir("both")).Run())
			f.mount(f.stack("both/", 1))
			f.write(f.target+"/1", "copied up")
		})
	}
}

func TestPlainStackIsRefusedInAUserNamespace(t *testing.T) {
	if !testenv.InUserNS(t) {
		return
	}
	f := newFixture(t)
	s := f.stack("l", 2)
	s.UserXattr = false
	assert.ErrorContains(t, f.fail(s), "set UserXattr")
	assert.ErrorContains(t, f.fail(readOnly(s)), "set UserXattr")

	s.UserXattr, s.Index = true, true
	assert.ErrorContains(t, f.fail(s), "rules out Index")
}

func TestLowerWithALockedMountIsNamed(t *testing.T) {
	if !testenv.InUserNS(t) {
		return
	}
	f := newFixture(t)
	s := f.stack("l", 1)
	s.Lowers = append(s.Lowers, "/dev") // with the mounts that this namespace was born with
	mounts, err := procmounts.Under("/dev")
	assert.NilError(t, err)
	if len(mounts) < 2 {
		s.Lowers[1] = "/"
	}
	err = f.fail(s)
	expectFault(t, err, s.Lowers[1], unix.EINVAL)
	assert.ErrorContains(t, err, "has a mount at")
}

func TestThirdNestedOverlayIsNamed(t *testing.T) {
	f := newFixture(t)
	testenv.Tmpfs(t, f.mkdir("flat"), "")
	s := readOnly(f.stack("flat/", 2))
	for _, name := range []string{"first", "second"} {
		f.target = f.mkdir(name)
		f.mount(s)
		s.Lowers = []string{f.target, f.mkdir("flat/" + name)}
	}
	f.target = f.mkdir("third")
	err := f.fail(s)
	expectFault(t, err, s.Lowers[0], unix.EINVAL)
	assert.ErrorContains(t, err, "no third")
}
