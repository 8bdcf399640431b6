package aufs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
)

// linked is a mounted stack in whose lower a, b and d/c are one file. Tests
// must not read b or d/c before they unmount: that alone would link them.
type linked struct {
	Stack
	t      *testing.T
	target string
}

func newLinked(t *testing.T, prepare ...func(lower string)) linked {
	s, target := realStack(t, 1)
	lower := s.Lowers[0]
	write(t, lower+"/a", "old")
	assert.NilError(t, errors.Join(os.Link(lower+"/a", lower+"/b"), os.Link(lower+"/a", mkdir(t, lower+"/d")+"/c")))
	for _, f := range prepare {
		f(lower)
	}
	assert.NilError(t, s.Mount(t.Context(), target))
	return linked{s, t, target}
}

func (l linked) unmountWith(opts unionmount.UnmountOptions) error {
	return unionmount.Unmount(l.t.Context(), l.target, opts)
}

// assertOthers checks what a new mount shows under the other names.
func (l linked) assertOthers(want string) {
	l.t.Helper()
	assertMounted(l.t, l.target, false)
	assert.NilError(l.t, l.Mount(l.t.Context(), l.target))
	assertFile(l.t, l.target+"/b", want)
	assertFile(l.t, l.target+"/d/c", want)
}

func (l linked) bind(path string, flags uintptr) string {
	l.t.Helper()
	bind := mkdir(l.t, l.target+"-bind")
	assert.NilError(l.t, unix.Mount(l.target+path, bind, "", unix.MS_BIND, ""))
	assert.NilError(l.t, unix.Mount("", bind, "", unix.MS_BIND|unix.MS_REMOUNT|flags, ""))
	return bind
}

func lstat(t *testing.T, path string) (st unix.Stat_t) {
	t.Helper()
	assert.NilError(t, unix.Lstat(path, &st), path)
	return st
}

func TestRealUnmountKeepsHardLinks(t *testing.T) {
	for name, after := range map[string]func(l linked){
		"plain":        func(linked) {},
		"name deleted": func(l linked) { assert.NilError(l.t, os.Remove(l.target+"/a")) },
		"name too long": func(l linked) {
			write(l.t, l.Lowers[0]+"/d/"+strings.Repeat("n", 250), "")
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLinked(t)
			write(t, l.target+"/a", "new")
			after(l)
			unmount(t, l.target)
			assertEntries(t, l.Upper+"/.wh..wh.plnk", 0)
			l.assertOthers("new")
		})
	}
}

func TestRealFlushKeepsAttributesAndReachesUnderSubmounts(t *testing.T) {
	netRaw := []byte{1, 0, 0, 2, 0, 0x20, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}
	l := newLinked(t, func(lower string) {
		assert.NilError(t, errors.Join(os.Symlink("a", lower+"/link"), os.Link(lower+"/link", lower+"/d/link"),
			unix.Mkfifo(lower+"/fifo", 0o644), os.Link(lower+"/fifo", lower+"/d/fifo"),
			os.Chtimes(lower+"/d", time.Time{}, time.Unix(1e9, 0))))
	})
	write(t, l.target+"/a", "new")
	assert.NilError(t, errors.Join(os.Lchown(l.target+"/link", 7, 7), os.Chmod(l.target+"/fifo", 0o600),
		unix.Chmod(l.target+"/a", 0o6755), unix.Setxattr(l.target+"/a", "security.capability", netRaw, 0),
		os.Chtimes(l.Upper+"/a", time.Time{}, time.Unix(1e9, 123456789))))
	testenv.Tmpfs(t, l.target+"/d", "")

	assert.NilError(t, Flush(t.Context(), l.target, FlushOptions{}))
	for name, other := range map[string]string{"/b": "/a", "/d/c": "/a", "/d/link": "/link", "/d/fifo": "/fifo"} {
		assert.Equal(t, lstat(t, l.Upper+name).Ino, lstat(t, l.Upper+other).Ino)
	}
	st := lstat(t, l.Upper+"/d/c")
	assert.Assert(t, st.Nlink == 3 && st.Mode&0o7777 == 0o6755 && st.Mtim.Nsec == 123456789, "%+v", st)
	size, err := unix.Getxattr(l.Upper+"/d/c", "security.capability", nil)
	assert.NilError(t, err)
	assert.Equal(t, size, len(netRaw))
	assert.Assert(t, lstat(t, l.Upper+"/d").Mtim.Sec == 1e9)

	// aufs refuses writes to a file with capabilities.
	assert.NilError(t, unix.Removexattr(l.Upper+"/a", "security.capability"))
	write(t, l.target+"/a", "newer")
	assert.NilError(t, l.unmountWith(unionmount.UnmountOptions{Recursive: true}))
	l.assertOthers("newer")
}

func TestRealStaleEntriesMisleadNoFlush(t *testing.T) {
	l := newLinked(t, func(lower string) { write(t, lower+"/unrelated", "") })
	write(t, l.target+"/a", "new")
	inode := lstat(t, l.target+"/a").Ino
	assert.NilError(t, unix.Unmount(l.target, 0))
	assertEntries(t, l.Upper+"/.wh..wh.plnk", 1)

	assert.NilError(t, l.Mount(t.Context(), l.target))
	assert.Equal(t, lstat(t, l.target+"/unrelated").Ino, inode, "the test needs the number to be reused")
	unmount(t, l.target)
	_, err := os.Lstat(l.Upper + "/unrelated")
	assert.ErrorIs(t, err, os.ErrNotExist)
	assertEntries(t, l.Upper+"/.wh..wh.plnk", 0)
	l.assertOthers("old") // which is why Unmount flushes
}

func TestRealWriteBetweenTwoAttempts(t *testing.T) {
	l := newLinked(t, func(lower string) {
		write(t, lower+"/x", "")
		assert.NilError(t, os.Link(lower+"/x", lower+"/y"))
	})
	user, err := os.Create(l.target + "/x")
	assert.NilError(t, err)
	done := make(chan error)
	go func() { done <- l.unmountWith(unionmount.UnmountOptions{Timeout: time.Minute}) }()
	for { // until the first attempt has flushed and left maintenance mode
		entries, err := os.ReadDir(l.Upper + "/.wh..wh.plnk")
		assert.NilError(t, err)
		if len(entries) == 0 && os.WriteFile(l.target+"/a", []byte("new"), 0o644) == nil {
			break
		}
	}
	assert.NilError(t, errors.Join(user.Close(), <-done))
	l.assertOthers("new")
}

// Every write that succeeds must survive, wherever it falls among the flush and
// the unmount. Forks, which could inherit maintenance mode, run throughout.
func TestRealWritersAndForksRaceWithUnmount(t *testing.T) {
	const files = 30
	s, target := realStack(t, 1)
	for _, name := range names("/%d", files) {
		write(t, s.Lowers[0]+name, "old")
		assert.NilError(t, os.Link(s.Lowers[0]+name, s.Lowers[0]+name+"-other"))
	}
	ctx, stop := context.WithCancel(t.Context())
	var forker sync.WaitGroup
	defer forker.Wait()
	defer stop()
	forker.Add(1)
	go func() {
		defer forker.Done()
		for ctx.Err() == nil {
			assert.Check(t, exec.Command("true").Run())
		}
	}()
	for round := range 40 {
		s.Upper = mkdir(t, fmt.Sprint(target, "-upper", round))
		assert.NilError(t, s.Mount(ctx, target))
		written := make(chan string, files)
		go func() {
			defer close(written)
			for i, name := range names("/%d", files) {
				if f, err := os.OpenFile(target+name, os.O_WRONLY, 0); err == nil {
					_, err = f.WriteString("new")
					assert.Check(t, errors.Join(err, f.Close()))
					written <- name
				}
				time.Sleep(time.Duration(i*round) * 20 * time.Microsecond)
			}
		}()
		assert.NilError(t, unionmount.Unmount(ctx, target, unionmount.UnmountOptions{Timeout: time.Minute}))
		for name := range written {
			assertFile(t, s.Upper+name+"-other", "new")
		}
	}
}

func TestRealBinds(t *testing.T) {
	t.Run("of the root, unmounted last", func(t *testing.T) {
		l := newLinked(t)
		bind := l.bind("", 0)
		unmount(t, l.target)
		write(t, bind+"/a", "new")
		unmount(t, bind)
		l.assertOthers("new")
	})
	for name, c := range map[string]struct {
		path  string
		flags uintptr
	}{"of a subdirectory": {"/d", 0}, "read-only": {"", unix.MS_RDONLY}} {
		t.Run(name+", unmounted first", func(t *testing.T) {
			l := newLinked(t)
			bind := l.bind(c.path, c.flags)
			write(t, l.target+"/a", "new")
			assert.ErrorIs(t, Flush(t.Context(), bind, FlushOptions{}), unionmount.ErrNotFlushed)
			unmount(t, bind)
			unmount(t, l.target)
			l.assertOthers("new")
		})
	}
	t.Run("of a subdirectory, unmounted last", func(t *testing.T) {
		l := newLinked(t)
		bind := l.bind("/d", 0)
		unmount(t, l.target)
		write(t, bind+"/c", "new")
		assert.ErrorIs(t, unionmount.Unmount(t.Context(), bind, unionmount.UnmountOptions{}), unionmount.ErrNotFlushed)
		assertMounted(t, bind, true)
		assert.NilError(t, unionmount.Unmount(t.Context(), bind, unionmount.UnmountOptions{IgnoreFlushError: true}))
		assertMounted(t, bind, false)
		assertEntries(t, l.Upper+"/.wh..wh.plnk", 1)
	})
}

func TestRealLazyUnmount(t *testing.T) {
	l := newLinked(t)
	lazy := unionmount.UnmountOptions{Lazy: true, Timeout: -1}
	user, err := os.Open(l.target)
	assert.NilError(t, err)
	write(t, l.target+"/a", "new")
	assert.ErrorIs(t, l.unmountWith(lazy), unix.EBUSY)
	parent := strings.TrimSuffix(l.target, "/target")
	assert.ErrorIs(t, unionmount.Unmount(t.Context(), parent, lazy), unix.EBUSY, "with the mount that it is on")
	assertMounted(t, l.target, true)

	told := lazy
	told.DetachBusyAUFS = true
	assert.NilError(t, errors.Join(l.unmountWith(told), user.Close()))
	l.ReadOnly = true
	l.assertOthers("new")

	user, err = os.Open(l.target)
	assert.NilError(t, err)
	assert.NilError(t, errors.Join(l.unmountWith(lazy), user.Close()))
}

func TestRealSomeoneElsesMaintenance(t *testing.T) {
	l := newLinked(t)
	write(t, l.target+"/a", "new")
	info, err := procmounts.Lookup(l.target)
	assert.NilError(t, err)
	_, id, _ := strings.Cut(info.VFSOptions, "si=")
	id, _, _ = strings.Cut(id, ",")
	entered, leave, left := make(chan error), make(chan struct{}), make(chan struct{})
	defer func() { <-left }() // before the cleanup unmounts
	go func() {
		defer close(left)
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		f, err := os.OpenFile("/proc/fs/aufs/plink_maint", os.O_WRONLY, 0)
		if err == nil {
			defer f.Close()
			_, err = f.WriteString("si=" + id)
		}
		entered <- err
		<-leave
	}()
	assert.Check(t, <-entered)

	assert.Check(t, errors.Is(Flush(t.Context(), l.target, FlushOptions{Timeout: -1}), unix.EBUSY))
	// Unmounting now would hang for good.
	err = l.unmountWith(unionmount.UnmountOptions{Timeout: time.Millisecond, Lazy: true, IgnoreFlushError: true, DetachBusyAUFS: true})
	assert.Check(t, errors.Is(err, unix.EBUSY), "%v", err)

	time.AfterFunc(20*time.Millisecond, func() { close(leave) })
	assert.NilError(t, l.unmountWith(unionmount.UnmountOptions{Timeout: time.Minute}))
	l.assertOthers("new")
}

// Each last Put enters maintenance mode, in which the others' lookups fail.
func TestRealManagerBesideItsOwnFlushes(t *testing.T) {
	s, target := realStack(t, 1)
	m := unionmount.NewManager(unionmount.ManagerOptions{Unmount: unionmount.UnmountOptions{Timeout: time.Minute}})
	const users, rounds = 3, 30
	for _, name := range names("/%d", users*rounds) {
		write(t, s.Lowers[0]+name, "old")
		assert.NilError(t, os.Link(s.Lowers[0]+name, s.Lowers[0]+name+"-other"))
	}
	var running sync.WaitGroup
	for batch := range slices.Chunk(names("/%d", users*rounds), rounds) {
		running.Add(1)
		go func() {
			defer running.Done()
			for i, name := range batch {
				assert.Check(t, m.Get(t.Context(), target, s))
				assert.Check(t, os.WriteFile(target+name, []byte("new"), 0o644))
				assert.Check(t, m.Put(t.Context(), target))
				time.Sleep(time.Duration(i) * time.Millisecond)
			}
		}()
	}
	running.Wait()
	for _, name := range names("/%d", users*rounds) {
		assertFile(t, s.Upper+name+"-other", "new")
	}
}

func TestAuplinkIsRetriedAndItsStderrReported(t *testing.T) {
	dir := testenv.TempDir(t)
	t.Chdir(dir)
	mkdir(t, "-v")
	for _, c := range []struct {
		statuses string
		runs     int
		want     string
	}{
		{"22 16 22 0", 4, ""},
		{"22 13", 2, "exit status 13: run 2"},
	} {
		script := fmt.Sprintf("#!/bin/sh\necho \"$@\" >>runs\nn=$(wc -l <runs)\necho run $n >&2\nset -- 0 %s\nshift $n\nexit $1\n", c.statuses)
		assert.NilError(t, os.WriteFile("auplink", []byte(script), 0o755))
		write(t, "runs", "")
		err := Flush(t.Context(), "-v", FlushOptions{Auplink: dir + "/auplink", Timeout: time.Minute})
		if c.want == "" {
			assert.NilError(t, err)
		} else {
			assert.ErrorContains(t, err, c.want)
		}
		assertFile(t, "runs", strings.Repeat(dir+"/-v flush\n", c.runs))
	}
	assert.ErrorIs(t, Flush(t.Context(), dir, FlushOptions{Auplink: "no-such-auplink"}), exec.ErrNotFound)
}

func TestRealUnmountFlushesAfterACancellation(t *testing.T) {
	l := newLinked(t)
	write(t, l.target+"/a", "new")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	assert.NilError(t, unionmount.Unmount(ctx, l.target, unionmount.UnmountOptions{}))
	l.assertOthers("new")
}

func TestRealUnbindableMountIsFlushed(t *testing.T) {
	l := newLinked(t)
	write(t, l.target+"/a", "new")
	assert.NilError(t, errors.Join(unix.Mount("", l.target, "", unix.MS_UNBINDABLE, ""), unix.Mount("x", l.target+"/d", "tmpfs", 0, "")))
	assert.ErrorIs(t, Flush(t.Context(), l.target, FlushOptions{}), unionmount.ErrNotFlushed, "d/c is out of reach")
	assert.NilError(t, l.unmountWith(unionmount.UnmountOptions{Recursive: true}))
	l.assertOthers("new")
}

func TestRealBranchTooLongToReportIsFlushed(t *testing.T) {
	l := newLinked(t)
	unmount(t, l.target)
	long := mkdir(t, l.Upper+"-long"+strings.Repeat("/"+strings.Repeat(" ", 240), 5))
	l.Lowers = append([]string{long}, l.Lowers...)
	assert.NilError(t, l.Mount(t.Context(), l.target))
	write(t, l.target+"/a", "new")
	assert.ErrorIs(t, l.Verify(t.Context(), l.target), unix.ENAMETOOLONG)
	unmount(t, l.target)
	l.assertOthers("new")
}
