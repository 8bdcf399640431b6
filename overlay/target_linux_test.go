package overlay

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/dirfd"
)

func TestLineLimitCountsTheResolvedTarget(t *testing.T) {
	f := newFixture(t)
	long := f.mkdir("long" + strings.Repeat("/"+strings.Repeat(" ", 250), 8))
	f.target = f.dir + "/link"
	assert.NilError(t, os.Symlink(long, f.target))
	f.mount(f.stack(strings.Repeat("x", 120), MaxLowers)) // which checks the table's lines
	f.expectLayers(MaxLowers)
}

func TestTargetNamedByDescriptor(t *testing.T) {
	onEveryRoute(t, func(f *fixture) {
		s, parent := f.stack("l", 2), f.mkdir("parent")
		assert.NilError(f, unix.Mount("parent", parent, "tmpfs", 0, ""))
		f.target = f.mkdir("parent/target")
		assert.NilError(f, unix.Mount("", parent, "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
		dir, err := os.Open(f.target)
		assert.NilError(f, err)
		defer dir.Close()
		assert.NilError(f, mount(f.Context(), s, dirfd.Path(int(dir.Fd())), f.route))
		f.expectLayers(2)
		f.write(f.target+"/new", "")
	})
}

func TestDowngradeIsUndoneWhateverTheTargetsName(t *testing.T) {
	onEveryRoute(t, func(f *fixture) {
		s, target := f.stack("l", 1), f.target
		f.mkdir("lw/work/a/b/c/d") // too deep for the kernel to clear, so it mounts read-only
		dir, err := os.Open(target)
		assert.NilError(f, err)
		defer dir.Close()
		for _, f.target = range []string{dirfd.Path(int(dir.Fd())), f.mkdir("target/hidden") + "/.."} {
			assert.ErrorIs(f, f.fail(s), ErrDowngraded)
		}
	})
}
