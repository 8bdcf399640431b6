package release

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func runAndCommit(ctx context.Context, dir string, layers []io.Reader, stack overlay.Stack, run func(root string) error, out io.Writer) error {
	opts := whiteout.ApplyOptions{Format: whiteout.OverlayUser, Base: true}
	for i, layer := range layers {
		unpacked := fmt.Sprint(dir, "/", i)
		if _, err := whiteout.Apply(ctx, unpacked, layer, opts); err != nil {
			return err
		}
		opts = whiteout.ApplyOptions{Lowers: append([]string{unpacked}, opts.Lowers...)} // topmost first
	}
	root := dir + "/root"
	stack.Lowers, stack.Upper, stack.Work = opts.Lowers, dir+"/upper", dir+"/work"
	if err := errors.Join(whiteout.NewUpper(ctx, stack.Upper, opts), os.Mkdir(stack.Work, 0o700), os.Mkdir(root, 0o700)); err != nil {
		return err
	}
	if err := stack.Mount(ctx, root); err != nil {
		return err
	}
	if err := errors.Join(run(root), unionmount.Unmount(ctx, root, unionmount.UnmountOptions{})); err != nil {
		return err
	}
	_, err := whiteout.Diff(ctx, out, stack.Upper, whiteout.DiffOptions{})
	return err
}

func TestREADMEShowsThisCode(t *testing.T) {
	readme, err := os.ReadFile(root + "/README.md")
	assert.NilError(t, err)
	source, err := os.ReadFile("readme_linux_test.go")
	assert.NilError(t, err)
	_, code, _ := strings.Cut(string(readme), "```go\n")
	code, _, _ = strings.Cut(code, "```")
	assert.Assert(t, strings.HasPrefix(code, "func runAndCommit(") && strings.Contains(string(source), code), code)
}

func TestREADMECodeWorks(t *testing.T) {
	for _, user := range []string{"root", "rootless"} {
		for _, program := range []string{"kernel", "fuse-overlayfs"} {
			t.Run(user+" "+program, func(t *testing.T) {
				testenv.NeedKernel(t, testenv.UserXattr)
				if user == "root" {
					testenv.NeedRoot(t)
				} else if !testenv.InUserNSWithIDs(t, 1) { // which can open /dev/fuse, whatever its mode
					return
				}
				var stack overlay.Stack
				if program != "kernel" {
					testenv.NeedFUSE(t)
					stack.FUSEProgram = testenv.NeedProgram(t, program)
				}
				runREADMECode(t, stack)
			})
		}
	}
}

func runREADMECode(t *testing.T, stack overlay.Stack) {
	defer unix.Umask(unix.Umask(0o077))
	layers := []io.Reader{
		bytes.NewReader(layertest.Tar(t, "old", "kept", "key", "secrets/key", "cache/old")),
		bytes.NewReader(layertest.Tar(t, ".wh.key", "etc/", "secrets/.wh..wh..opq")),
	}
	run := func(root string) error {
		assert.Equal(t, layertest.Snapshot(t, root).String(), "cache/, cache/old, etc/, kept, old, secrets/")
		return errors.Join(os.Rename(root+"/old", root+"/etc/new"), os.RemoveAll(root+"/cache"), os.Mkdir(root+"/cache", 0o755))
	}
	var out bytes.Buffer
	assert.NilError(t, runAndCommit(t.Context(), testenv.TempDir(t), layers, stack, run, &out))
	assert.DeepEqual(t, layertest.Names(t, out.Bytes()), []string{".wh.old", "cache/", "cache/.wh..wh..opq", "etc/", "etc/new"})
}
