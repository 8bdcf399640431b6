package dirfd

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func open(t testing.TB, path string) int {
	t.Helper()
	fd, err := OpenRoot(path, unix.O_RDONLY)
	assert.NilError(t, err)
	t.Cleanup(func() { unix.Close(fd) })
	return fd
}

func touch(t testing.TB, paths ...string) {
	t.Helper()
	for _, path := range paths {
		assert.NilError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		assert.NilError(t, os.WriteFile(path, nil, 0o644))
	}
}

// onEachKernel runs a test with each way of learning a file's mount.
func onEachKernel(t *testing.T, test func(*testing.T)) {
	for name, denied := range map[string][]uint32{
		"statx":   nil,
		"handles": {unix.SYS_STATX, unix.SYS_OPENAT2},
		"proc":    {unix.SYS_STATX, unix.SYS_OPENAT2, unix.SYS_NAME_TO_HANDLE_AT},
	} {
		t.Run(name, func(t *testing.T) {
			if testenv.Alone(t) {
				testenv.DenySyscalls(t, denied...)
				test(t)
			}
		})
	}
}

func TestMountsAreLeftAlone(t *testing.T) {
	onEachKernel(t, func(t *testing.T) {
		t.Chdir(testenv.TempDir(t))
		touch(t, "source/sub/kept", "tmpfs/a/point/hidden", "bind/a/point/hidden", "file/a/point")
		testenv.Tmpfs(t, "tmpfs/a/point", "mode=500")
		touch(t, "tmpfs/a/point/sub/kept")
		assert.NilError(t, unix.Mount("source", "bind/a/point", "", unix.MS_BIND, ""))
		assert.NilError(t, unix.Mount("source/sub/kept", "file/a/point", "", unix.MS_BIND, ""))
		root := open(t, ".")
		mount, err := MountOf(Inode{FD: root})
		assert.NilError(t, err)

		for _, name := range []string{"tmpfs", "bind", "file"} {
			for path, want := range map[string]bool{name + "/a": true, name + "/a/point": false} {
				contained, err := mount.Contains(Inode{root, path})
				assert.NilError(t, err)
				assert.Equal(t, contained, want, path)
				_, contained, err = mount.Stat(Inode{root, path})
				assert.NilError(t, err)
				assert.Equal(t, contained, want, path)
			}
			_, inodes, err := Usage(t.Context(), open(t, name))
			assert.NilError(t, err)
			assert.Equal(t, inodes, int64(2))
			err = RemoveAll(t.Context(), root, root, name)
			assert.ErrorIs(t, err, unix.EBUSY)
			assert.ErrorContains(t, err, name+"/a/point")
			assert.ErrorIs(t, Clear(t.Context(), root, open(t, name)), unix.EBUSY)
		}
		for _, point := range []string{"tmpfs/a/point", "bind/a/point"} {
			assert.ErrorIs(t, Clear(t.Context(), root, open(t, point)), unix.EBUSY)
			assert.ErrorIs(t, RemoveAll(t.Context(), root, open(t, point+"/sub"), "kept"), unix.EBUSY)
			assert.NilError(t, unix.Access(point+"/sub/kept", unix.F_OK))
		}
		st, err := Inode{root, "tmpfs/a/point"}.Stat()
		assert.NilError(t, err)
		assert.Equal(t, st.Mode&0o777, uint32(0o500))
	})
}

func TestUnknownMountIsAnError(t *testing.T) {
	if !testenv.Alone(t) {
		return
	}
	dir := testenv.TempDir(t)
	touch(t, dir+"/a/kept")
	testenv.DenySyscalls(t, unix.SYS_STATX, unix.SYS_OPENAT2, unix.SYS_NAME_TO_HANDLE_AT)
	testenv.HideProc(t)
	root := open(t, dir)
	assert.ErrorIs(t, RemoveAll(t.Context(), root, root, "a"), errors.ErrUnsupported)
	assert.NilError(t, unix.Access(dir+"/a/kept", unix.F_OK))
	_, _, err := Usage(t.Context(), root)
	assert.ErrorIs(t, err, ErrUnknownMount)
}

func TestMountStatAgreesWithStat(t *testing.T) {
	dir := testenv.TempDir(t)
	assert.NilError(t, os.WriteFile(dir+"/file", []byte("data"), 0o640))
	for _, inode := range []Inode{{open(t, dir), "file"}, {open(t, dir), ""}, {unix.AT_FDCWD, "/dev/zero"}} {
		mount, err := MountOf(inode)
		assert.NilError(t, err)
		got, contained, err := mount.Stat(inode)
		assert.NilError(t, err)
		assert.Assert(t, contained)
		var want unix.Stat_t
		assert.NilError(t, unix.Fstatat(inode.FD, inode.Name, &want, unix.AT_EMPTY_PATH))
		if got.Ino != want.Ino || got.Dev != want.Dev || got.Rdev != want.Rdev || got.Mode != want.Mode ||
			got.Nlink != want.Nlink || got.Size != want.Size || got.Blocks != want.Blocks || got.Mtim != want.Mtim {
			t.Errorf("%v: got %+v, want %+v", inode, got, want)
		}
	}
}

// makeComb makes a chain of directories with the given mode, each with a file
// and an empty directory beside the next. It returns the number of inodes.
func makeComb(t *testing.T, path string, depth int, mode uint32) int64 {
	t.Helper()
	assert.NilError(t, os.Mkdir(path, 0o700))
	dir, err := OpenRoot(path, unix.O_RDONLY)
	assert.NilError(t, err)
	for range depth {
		assert.NilError(t, unix.Mknodat(dir, "file", unix.S_IFREG, 0))
		assert.NilError(t, unix.Mkdirat(dir, "empty", mode))
		assert.NilError(t, unix.Mkdirat(dir, "next", 0o700))
		next, err := OpenDir(dir, "next")
		assert.NilError(t, err)
		assert.NilError(t, unix.Fchmod(dir, mode))
		unix.Close(dir)
		dir = next
	}
	unix.Close(dir)
	return int64(1 + 3*depth)
}

// leaveDescriptors takes all but a few descriptors until the test ends.
func leaveDescriptors(t *testing.T, spare int) {
	var limit unix.Rlimit
	assert.NilError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	assert.NilError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 64, Max: limit.Max}))
	var taken []int
	for {
		fd, err := unix.Dup(0)
		if err != nil {
			break
		}
		taken = append(taken, fd)
	}
	for _, fd := range taken[:spare] {
		unix.Close(fd)
	}
	t.Cleanup(func() {
		for _, fd := range taken[spare:] {
			unix.Close(fd)
		}
		assert.Check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	})
}

func TestAnyDepthAndModeWithFewDescriptors(t *testing.T) {
	if !testenv.Unprivileged(t) {
		return
	}
	for _, mode := range []uint32{0, 0o400, 0o100, 0o555, 0o755} {
		t.Run(fmt.Sprintf("%04o", mode), func(t *testing.T) {
			dir := testenv.TempDir(t)
			depth := 2 * openLevels
			if (mode == 0 || mode == 0o555) && !testing.Short() {
				depth = 1200 // longer than PATH_MAX
			}
			want := makeComb(t, dir+"/tree", depth, mode)
			root := open(t, dir)
			leaveDescriptors(t, 4)
			_, inodes, err := Usage(t.Context(), root)
			if mode&0o500 == 0o500 {
				assert.NilError(t, err)
				assert.Equal(t, inodes, want+1)
			} else {
				assert.ErrorIs(t, err, unix.EACCES)
			}
			st, err := Inode{root, "tree"}.Stat()
			assert.NilError(t, err)
			assert.Equal(t, st.Mode&0o7777, mode)

			open(t, dir) // which leaves three
			assert.NilError(t, RemoveAll(t.Context(), root, root, "tree"))
			assert.ErrorIs(t, unix.Access(dir+"/tree", unix.F_OK), unix.ENOENT)
		})
	}
}

func TestWideTree(t *testing.T) {
	dir := testenv.TempDir(t)
	files := 3000 // more than one listing holds
	if testing.Short() {
		files = 400
	}
	for i := range files / 2 {
		touch(t, fmt.Sprintf("%s/flat/%d", dir, i), fmt.Sprintf("%s/%d/%d/%d", dir, i%10, i%100, i))
	}
	outside := testenv.TempDir(t)
	touch(t, outside+"/kept")
	assert.NilError(t, os.Symlink(outside, dir+"/link"))
	root := open(t, dir)
	_, inodes, err := Usage(t.Context(), root)
	assert.NilError(t, err)
	assert.Equal(t, inodes, int64(files+100+10+3))

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	assert.ErrorIs(t, Clear(ended, root, root), context.Canceled)
	assert.NilError(t, Clear(t.Context(), root, root))
	names, err := List(root)
	assert.NilError(t, err)
	assert.Equal(t, len(names), 0)
	assert.NilError(t, unix.Access(outside+"/kept", unix.F_OK))
}

func TestClimbingNoticesAMovedDirectory(t *testing.T) {
	dir := testenv.TempDir(t)
	touch(t, dir+"/a/b/file")
	a, _, err := openLevel(open(t, dir), "a", 0)
	assert.NilError(t, err)
	b, _, err := openLevel(a.fd, "b", 0)
	assert.NilError(t, err)
	defer b.close()
	a.close()
	assert.NilError(t, os.Rename(dir+"/a/b", dir+"/b"))
	assert.ErrorIs(t, a.reopenFrom(b), errMoved)
}

func TestLongPathsAreCutAtAnySlash(t *testing.T) {
	dir := testenv.TempDir(t)
	touch(t, dir+"/etc/file")
	want, err := Inode{FD: unix.AT_FDCWD, Name: dir + "/etc"}.Stat()
	assert.NilError(t, err)
	root := open(t, dir)
	// With doubled slashes, what follows a cut could pass for an absolute path.
	for _, start := range []string{"./", ".//", ".///"} {
		for _, end := range []string{"etc", "etc" + strings.Repeat("/", unix.PathMax)} {
			path := start + strings.Repeat(".//", unix.PathMax) + end
			err := Inode{FD: root, Name: path}.WithShortName(func(short Inode) error {
				found, err := short.Stat()
				assert.Equal(t, IDOf(&found), IDOf(&want))
				return err
			})
			assert.NilError(t, err)
		}
	}
	err = Inode{FD: root, Name: strings.Repeat("x", unix.PathMax)}.WithShortName(func(Inode) error { return nil })
	assert.ErrorIs(t, err, unix.ENAMETOOLONG)
}
