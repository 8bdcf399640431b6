package procmounts

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func scratch(t testing.TB) string {
	testenv.NeedMount(t)
	return testenv.TempDir(t)
}

func mount(t testing.TB, source, dir, fsType string, flags uintptr, data string) {
	t.Helper()
	_ = os.MkdirAll(dir, 0o755) // a file or a dead mount is fine too
	assert.NilError(t, unix.Mount(source, dir, fsType, flags, data))
}

func tmpfs(t testing.TB, source, dir string) {
	t.Helper()
	mount(t, source, dir, "tmpfs", 0, "")
}

// bothUnders runs check on the kernel's best way to list and on the table.
func bothUnders(t *testing.T, check func(t *testing.T, under func(string) ([]*Info, error))) {
	t.Run("best", func(t *testing.T) { check(t, Under) })
	t.Run("table", func(t *testing.T) {
		check(t, func(dir string) ([]*Info, error) { return underInTable(dir, readTable) })
	})
}

func sources(mounts []*Info) []string {
	var list []string
	for _, m := range mounts {
		list = append(list, m.Source)
	}
	return list
}

// A situation mounts something on dir and says what Lookup must find there.
type situation func(t *testing.T, dir string) (fsType, source string)

var situations = map[string]situation{
	"plain": func(t *testing.T, dir string) (string, string) {
		tmpfs(t, "a b\\#", dir)
		return "tmpfs", "a b\\#"
	},
	"every flag": func(t *testing.T, dir string) (string, string) {
		mount(t, "s", dir, "tmpfs", unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC|unix.MS_NOATIME|
			unix.MS_NODIRATIME|unix.MS_NOSYMFOLLOW|unix.MS_SYNCHRONOUS|unix.MS_DIRSYNC|unix.MS_LAZYTIME, "size=4k")
		return "tmpfs", "s"
	},
	"unbindable with strict atime": func(t *testing.T, dir string) (string, string) {
		mount(t, "none", dir, "ramfs", unix.MS_STRICTATIME, "")
		mount(t, "", dir, "", unix.MS_UNBINDABLE, "")
		return "ramfs", "none" // Linux 5.10 shows no other source for it
	},
	"stacked": func(t *testing.T, dir string) (string, string) {
		tmpfs(t, "bottom", dir)
		tmpfs(t, "top", dir)
		return "tmpfs", "top"
	},
	"covering a later line": func(t *testing.T, dir string) (string, string) {
		tmpfs(t, "moved", dir+"-old")
		tmpfs(t, "covered", dir)
		mount(t, dir+"-old", dir, "", unix.MS_MOVE, "")
		return "tmpfs", "moved"
	},
	"shared slave bind": func(t *testing.T, dir string) (string, string) {
		tmpfs(t, "s", dir+"-source")
		mount(t, "", dir+"-source", "", unix.MS_SHARED, "")
		mount(t, dir+"-source", dir, "", unix.MS_BIND, "")
		mount(t, "", dir, "", unix.MS_SLAVE, "")
		mount(t, "", dir, "", unix.MS_SHARED, "")
		return "tmpfs", "s"
	},
	"deleted file": func(t *testing.T, dir string) (string, string) {
		tmpfs(t, "s", dir+"-source")
		assert.NilError(t, os.WriteFile(dir+"-source/f", nil, 0o644))
		assert.NilError(t, os.WriteFile(dir, nil, 0o644))
		mount(t, dir+"-source/f", dir, "", unix.MS_BIND, "")
		assert.NilError(t, os.Remove(dir+"-source/f"))
		return "tmpfs", "s"
	},
	"deleted directory": func(t *testing.T, dir string) (string, string) {
		tmpfs(t, "s", dir+"-source")
		assert.NilError(t, os.Mkdir(dir+"-source/d", 0o755))
		mount(t, dir+"-source/d", dir, "", unix.MS_BIND, "")
		assert.NilError(t, os.Remove(dir+"-source/d"))
		return "tmpfs", "s"
	},
	"options over a page": func(t *testing.T, dir string) (string, string) {
		if testenv.IsUserNS() {
			testenv.NeedKernel(t, testenv.UserXattr)
		}
		var lowers []string
		for i := range 8 { // spaces grow fourfold in the table
			lowers = append(lowers, fmt.Sprint(dir, "-", i, strings.Repeat(" ", 200)))
			assert.NilError(t, os.Mkdir(lowers[i], 0o755))
		}
		mount(t, "s", dir, "overlay", 0, "lowerdir="+strings.Join(lowers, ":"))
		return "overlay", "s"
	},
	"stalled FUSE": func(t *testing.T, dir string) (string, string) {
		assert.NilError(t, os.Mkdir(dir, 0o755))
		testenv.StalledFUSE(t, dir, 0)
		return "fuse.stalled", "stalled"
	},
	"dead FUSE": func(t *testing.T, dir string) (string, string) {
		assert.NilError(t, os.Mkdir(dir, 0o755))
		assert.NilError(t, testenv.StalledFUSE(t, dir, 0).Close())
		return "fuse.stalled", "stalled"
	},
	"another user's FUSE": func(t *testing.T, dir string) (string, string) {
		testenv.NeedRoot(t)
		assert.NilError(t, os.Mkdir(dir, 0o755))
		testenv.StalledFUSE(t, dir, 1000)
		return "fuse.stalled", "stalled"
	},
}

func TestEveryMethodSeesEverySituation(t *testing.T) {
	for name, arrange := range situations {
		t.Run(name, func(t *testing.T) {
			parent := scratch(t)
			dir := parent + "/a b\t\n (deleted)"
			fsType, source := arrange(t, dir)
			assert.NilError(t, os.Symlink(dir, parent+"/link"))
			t.Chdir(parent)

			want, err := lookupInTable(dir, readTable)
			assert.NilError(t, err)
			assert.DeepEqual(t, []string{want.Mountpoint, want.FSType, want.Source}, []string{dir, fsType, source})
			for _, spelling := range []string{dir, "link", parent + "//./link"} {
				mounted, err := Mounted(spelling)
				assert.NilError(t, err)
				assert.Assert(t, mounted)
				got, err := Lookup(spelling)
				assert.NilError(t, err)
				assert.DeepEqual(t, got, want)
				mounts, err := Under(spelling)
				assert.NilError(t, err)
				assert.DeepEqual(t, mounts[0], want)
			}
		})
	}
}

func TestEmptySource(t *testing.T) {
	dir := scratch(t)
	tmpfs(t, "", dir)
	want, err := lookupInTable(dir, readTable)
	assert.NilError(t, err)
	assert.Equal(t, want.FSType, "tmpfs")
	got, err := Lookup(dir)
	assert.NilError(t, err)
	assert.DeepEqual(t, got, want)
}

func TestNotMounted(t *testing.T) {
	dir := scratch(t)
	tmpfs(t, "hidden", dir+"/cover/sub")
	tmpfs(t, "cover", dir+"/cover")
	assert.NilError(t, os.Mkdir(dir+"/cover/sub", 0o755))

	mounted, err := Mounted(dir + "/cover/sub")
	assert.NilError(t, err)
	assert.Assert(t, !mounted)
	_, err = Lookup(dir + "/cover/sub")
	assert.ErrorIs(t, err, ErrNotMounted)

	_, err = Mounted(dir + "/missing")
	assert.ErrorIs(t, err, fs.ErrNotExist)
	_, err = Lookup(dir + "/missing")
	assert.ErrorIs(t, err, fs.ErrNotExist)
	assert.ErrorIs(t, err, ErrNotMounted)

	bothUnders(t, func(t *testing.T, under func(string) ([]*Info, error)) {
		for _, path := range []string{dir + "/cover/sub", dir + "/missing"} {
			mounts, err := under(path)
			assert.NilError(t, err)
			assert.Equal(t, len(mounts), 0)
		}
	})
}

func TestUnderIsInUnmountingOrder(t *testing.T) {
	bothUnders(t, func(t *testing.T, under func(string) ([]*Info, error)) {
		dir := scratch(t) + "/d"
		paths := []string{"/moved", "/a/b/c", "/a/b", "/a/b/c", "/a/b", "/x", "", "/a", "/a/deep/er"}
		for i, path := range paths {
			tmpfs(t, fmt.Sprint(i), dir+path)
			if path == "/x" { // makes the oldest mount a child of a newer one
				mount(t, dir+"/moved", dir+"/x/in", "", unix.MS_MOVE, "")
			}
		}
		tmpfs(t, "neighbour", dir+"2")

		mounts, err := under(dir)
		assert.NilError(t, err)
		assert.Equal(t, len(mounts), len(paths))
		for _, m := range mounts {
			top, err := Lookup(m.Mountpoint)
			assert.NilError(t, err)
			assert.Equal(t, top.Source, m.Source, "order %v", sources(mounts))
			assert.NilError(t, unix.Unmount(m.Mountpoint, 0))
		}
	})
}

func TestWholeTable(t *testing.T) {
	dir := scratch(t)
	for i := range 1100 { // more than one batch of listmount
		tmpfs(t, "s", fmt.Sprint(dir, "/", i))
	}
	want, err := mountinfo.GetMounts(nil)
	assert.NilError(t, err)
	got, err := All()
	assert.NilError(t, err)
	assert.Assert(t, slices.EqualFunc(got, want, func(a, b *Info) bool { return *a == *b }))

	everything, err := Under("/")
	assert.NilError(t, err)
	assert.Equal(t, len(everything), len(want))
	mounts, err := Under(dir)
	assert.NilError(t, err)
	assert.Equal(t, len(mounts), 1101)
}

// A silent fall back to the table would pass every other test.
func TestStatmountIsUsed(t *testing.T) {
	dir := scratch(t)
	var (
		name         unix.Utsname
		major, minor int
	)
	assert.NilError(t, unix.Uname(&name))
	_, err := fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &major, &minor)
	assert.NilError(t, err)
	if _, err := mountsys.Listmount(0); major*100+minor < 613 || err == unix.ENOSYS || err == unix.EPERM { //nolint:errorlint // a bare errno
		testenv.Skip(t, "statmount", "needs Linux 6.13, and no seccomp filter against it")
	}
	point, err := mountsys.StatPoint(dir)
	assert.NilError(t, err)
	info, err := infoByStatmount(point.ID)
	assert.NilError(t, err)
	mounts, err := underByListmount(dir)
	assert.NilError(t, err)
	assert.DeepEqual(t, mounts, []*Info{info})
}

func TestTornTableIsReadAgain(t *testing.T) {
	dir := scratch(t)
	tmpfs(t, "parent", dir+"/p")
	tmpfs(t, "child", dir+"/p/c")
	for name, call := range map[string]func(tableReader) error{
		"Lookup":      func(r tableReader) error { _, err := lookupInTable(dir+"/p", r); return err },
		"Under":       func(r tableReader) error { _, err := underInTable(dir+"/p", r); return err },
		"Under above": func(r tableReader) error { _, err := underInTable(dir, r); return err },
		"All":         func(r tableReader) error { _, err := allInTable(r); return err },
	} {
		for torn, want := range map[int]error{maxReads - 1: nil, maxReads: unix.EAGAIN} {
			reads := 0
			err := call(func() ([]*Info, error) {
				table, err := readTable()
				reads++
				return slices.DeleteFunc(table, func(m *Info) bool { return reads <= torn && m.Source == "parent" }), err
			})
			assert.ErrorIs(t, err, want, name)
			assert.Equal(t, reads, maxReads, name)
		}
	}
}

func TestStableMountsShowOnceDuringChurn(t *testing.T) {
	dir := scratch(t)
	ctx, stop := context.WithCancel(t.Context())
	var churning sync.WaitGroup
	defer churning.Wait()
	defer stop()
	for i := range 20 {
		tmpfs(t, "stable", fmt.Sprint(dir, "/stable", i))
	}
	for i := range 3 {
		path := fmt.Sprint(dir, "/churn", i)
		assert.NilError(t, os.Mkdir(path, 0o755))
		churning.Add(1)
		go func() {
			defer churning.Done()
			for ctx.Err() == nil {
				assert.Check(t, unix.Mount("churn", path, "tmpfs", 0, ""))
				assert.Check(t, unix.Unmount(path, unix.MNT_DETACH))
			}
		}()
	}
	bothUnders(t, func(t *testing.T, under func(string) ([]*Info, error)) {
		for range 100 {
			mounts, err := under(dir)
			assert.NilError(t, err)
			assert.Equal(t, strings.Count(strings.Join(sources(mounts), " "), "stable"), 20)
			if info, err := Lookup(dir + "/churn0"); err == nil {
				assert.Equal(t, info.Mountpoint, dir+"/churn0")
			} else {
				assert.ErrorIs(t, err, ErrNotMounted)
			}
		}
	})
}

func TestMissingTableIsNotAMissingPath(t *testing.T) {
	if !testenv.Alone(t) {
		return
	}
	dir := testenv.TempDir(t)
	testenv.DenySyscalls(t, unix.SYS_STATMOUNT)
	testenv.HideProc(t)
	_, lookupErr := Lookup(dir)
	_, underErr := Under(dir)
	_, allErr := All()
	for _, err := range []error{lookupErr, underErr, allErr} {
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.Assert(t, !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, ErrNotMounted), err)
	}
}

func TestStatmountIsTrustedOnlyWhenComplete(t *testing.T) {
	const linux613 = neverEmpty | mountsys.Source
	for name, c := range map[string]struct {
		mount         mountsys.MountStat
		selinux, want bool
	}{
		"6.8":                    {mountsys.MountStat{Filled: neverEmpty}, false, false},
		"6.13":                   {mountsys.MountStat{Filled: linux613}, false, true},
		"6.13 may omit a label":  {mountsys.MountStat{Filled: linux613}, true, false},
		"6.13 with options":      {mountsys.MountStat{Filled: linux613 | mountsys.Options, Options: "seclabel"}, true, true},
		"6.15 with empty source": {mountsys.MountStat{Filled: neverEmpty | mountsys.Supported, Supported: allFields}, true, true},
	} {
		assert.Equal(t, isComplete(&c.mount, func() bool { return c.selinux }), c.want, name)
	}
}
