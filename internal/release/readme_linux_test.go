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

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func runAndCommit(ctx context.Context, dir string, layers []io.Reader, run func(root string) error, out io.Writer) error {
	features, err := overlay.Probe(ctx, dir)
	if err != nil {
		return err
	}
	name, stack, err := features.Recommend() // what works for this user, kernel and filesystem
	if err != nil {
		return err
	}
	format, err := whiteout.ParseFormat(name)
	if err != nil {
		return err
	}
	for i, layer := range layers {
		unpacked := fmt.Sprint(dir, "/", i)
		opts := whiteout.ApplyOptions{Format: format, Lowers: stack.Lowers, Base: i == 0}
		if _, err := whiteout.Apply(ctx, unpacked, layer, opts); err != nil {
			return err
		}
		stack.Lowers = append([]string{unpacked}, stack.Lowers...) // topmost first
	}
	root := dir + "/root"
	stack.Upper, stack.Work = dir+"/upper", dir+"/work"
	if err := errors.Join(os.Mkdir(stack.Upper, 0o755), os.Mkdir(stack.Work, 0o700), os.Mkdir(root, 0o755)); err != nil {
		return err
	}
	if err := stack.Mount(ctx, root); err != nil {
		return err
	}
	if err := errors.Join(run(root), unionmount.Unmount(ctx, root, unionmount.UnmountOptions{})); err != nil {
		return err
	}
	_, err = whiteout.Diff(ctx, out, stack.Upper, whiteout.DiffOptions{Format: format, Lowers: stack.Lowers, FUSE: stack.FUSEProgram != ""})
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

func TestREADMECodeWorksAsRoot(t *testing.T) {
	testenv.NeedRoot(t)
	runREADMECode(t)
}

func TestREADMECodeWorksInAUserNamespace(t *testing.T) {
	testenv.NeedKernel(t, testenv.UserXattr)
	if testenv.InUserNS(t) {
		runREADMECode(t)
	}
}

func runREADMECode(t *testing.T) {
	layers := []io.Reader{bytes.NewReader(layertest.Tar(t, "old", "kept")), bytes.NewReader(layertest.Tar(t, "etc/"))}
	rename := func(root string) error { return os.Rename(root+"/old", root+"/etc/new") }
	var out bytes.Buffer
	assert.NilError(t, runAndCommit(t.Context(), testenv.TempDir(t), layers, rename, &out))
	assert.DeepEqual(t, layertest.Names(t, out.Bytes()), []string{".wh.old", "etc/", "etc/new"})
}
