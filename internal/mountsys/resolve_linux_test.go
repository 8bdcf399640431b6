package mountsys

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
)

func TestResolve(t *testing.T) {
	dir := testenv.TempDir(t)
	t.Chdir(dir)
	assert.NilError(t, os.MkdirAll("a/b/c", 0o755))
	for name, to := range map[string]string{"rel": "a/b", "abs": dir + "/rel/c", "loop": "loop", "dangling": "nothing"} {
		assert.NilError(t, os.Symlink(to, name))
	}
	for path, want := range map[string]string{
		".": "", "a//b/./": "a/b", "rel": "a/b", "rel/..": "a", "abs/": "a/b/c", dir + "/abs/../c": "a/b/c",
	} {
		got, err := Resolve(path)
		assert.NilError(t, err)
		assert.Equal(t, got, filepath.Join(dir, want))
	}
	for path, want := range map[string]error{"": unix.ENOENT, "dangling": unix.ENOENT, "missing/..": unix.ENOENT, "loop": unix.ELOOP} {
		_, err := Resolve(path)
		assert.ErrorIs(t, err, want)
	}
	for path, want := range map[string]string{"rel/gone/too/": "a/b/gone/too", "gone": "gone", "abs": "a/b/c"} {
		got, err := ResolveExisting(path)
		assert.NilError(t, err)
		assert.Equal(t, got, filepath.Join(dir, want))
	}
}
