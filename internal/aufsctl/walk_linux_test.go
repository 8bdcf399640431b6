package aufsctl

import (
	"context"
	"encoding/binary"
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/procmounts"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// The walk needs no aufs: on any filesystem inotify shows what it touches.
func TestWalkTouchesOnlyListedInodesUnderSubmounts(t *testing.T) {
	for name, clone := range map[string]func(*FS) (*FS, error){"open_tree": (*FS).Clone, "bind": (*FS).cloneByBind} {
		t.Run(name, func(t *testing.T) {
			testenv.NeedMount(t)
			dir, temp := testenv.TempDir(t), testenv.TempDir(t)
			t.Setenv("TMPDIR", temp)
			t.Chdir(dir)
			assert.NilError(t, errors.Join(os.Mkdir("sub", 0o755), os.WriteFile("sub/listed", nil, 0o644),
				os.WriteFile("sub/other", nil, 0o644), os.Symlink("other", "sub/link")))
			inodes := make(map[uint64]bool)
			for _, path := range []string{"sub/listed", "sub/link"} {
				var st unix.Stat_t
				assert.NilError(t, unix.Lstat(path, &st))
				inodes[st.Ino] = true
			}
			touched := watchAccess(t, "sub")
			testenv.Tmpfs(t, dir+"/sub", "")

			fd, err := unix.Open(dir, openDir, 0)
			assert.NilError(t, err)
			defer unix.Close(fd)
			bare, err := clone(&FS{fd: fd, path: dir})
			assert.NilError(t, err)
			defer bare.Close()
			mounts, err := procmounts.Under(temp)
			assert.NilError(t, err)
			assert.Equal(t, len(mounts), 1)

			assert.NilError(t, relink(t.Context(), bare.fd, dir, inodes))
			assert.DeepEqual(t, touched(), map[string]bool{"listed": true, "link": true})

			ctx, cancel := context.WithCancel(t.Context())
			cancel()
			assert.ErrorIs(t, relink(ctx, bare.fd, dir, inodes), context.Canceled)
		})
	}
}

// watchAccess reports the names in dir whose atime has been set.
func watchAccess(t *testing.T, dir string) func() map[string]bool {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	assert.NilError(t, err)
	t.Cleanup(func() { unix.Close(fd) })
	_, err = unix.InotifyAddWatch(fd, dir, unix.IN_ACCESS|unix.IN_ATTRIB|unix.IN_MODIFY)
	assert.NilError(t, err)
	return func() map[string]bool {
		buf := make([]byte, 4096)
		n, err := unix.Read(fd, buf)
		assert.NilError(t, err)
		names := make(map[string]bool)
		for buf = buf[:n]; len(buf) > 0; {
			end := unix.SizeofInotifyEvent + int(binary.NativeEndian.Uint32(buf[12:]))
			if name := unix.ByteSliceToString(buf[unix.SizeofInotifyEvent:end]); name != "" {
				names[name] = true
			}
			buf = buf[end:]
		}
		return names
	}
}
