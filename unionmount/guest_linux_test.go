package unionmount

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
)

// The kernel answers an unmount of the caller's root by making that filesystem
// read-only, so this test runs only in a virtual machine.
func TestRootIsRefusedWithoutProc(t *testing.T) {
	if os.Getenv("UNIONKIT_GUEST") == "" {
		testenv.Skip(t, "guest", "run it with internal/vmtest")
	}
	if !testenv.Alone(t) {
		return
	}
	dir := scratch(t)
	tmpfs(t, "root", dir)
	tmpfs(t, "inner", dir+"/inner")
	t.Chdir("/")
	assert.NilError(t, unix.Chroot(dir))
	defer func() { assert.Check(t, unix.Chroot(".")) }()

	assertRefused := func(want error) {
		for _, path := range []string{"/", "/..", "/inner/.."} {
			for _, opts := range []UnmountOptions{{}, {Lazy: true}, {Recursive: true}} {
				assert.ErrorIs(t, Unmount(t.Context(), path, opts), want, "%s, %+v", path, opts)
			}
			m := NewManager(ManagerOptions{})
			assert.ErrorIs(t, m.Put(t.Context(), path), want)
			assert.ErrorIs(t, m.Cleanup(t.Context(), path), want)
		}
	}
	assertRefused(errProcessRoot)
	testenv.DenySyscalls(t, unix.SYS_STATX, unix.SYS_OPENAT2, unix.SYS_NAME_TO_HANDLE_AT, unix.SYS_STATMOUNT)
	assertRefused(errors.ErrUnsupported) // an old kernel cannot tell what is mounted
	assert.NilError(t, os.Mkdir("/still-writable", 0o755))
}
