package view_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/internal/view"
)

// What a view shows is compared with real mounts in package whiteout. These tests
// are about what it costs.

func TestMain(m *testing.M) { testenv.Main(m) }

// makeLayers makes a directory for each list of paths. One that ends in a slash is
// a directory, and may be followed by "=" and a redirect.
func makeLayers(t *testing.T, layers ...string) (dirs []string) {
	store := testenv.TempDir(t)
	for i, paths := range layers {
		dir := fmt.Sprint(store, "/", i)
		assert.NilError(t, os.Mkdir(dir, 0o755))
		for _, word := range strings.Fields(paths) {
			path, redirect, renamed := strings.Cut(word, "=")
			assert.NilError(t, os.MkdirAll(filepath.Dir(dir+"/"+path), 0o755))
			if renamed {
				assert.NilError(t, unix.Setxattr(dir+"/"+path, "user.overlay.redirect", []byte(redirect), 0))
			} else if !strings.HasSuffix(path, "/") {
				assert.NilError(t, os.WriteFile(dir+"/"+path, nil, 0o644))
			}
		}
		dirs = append(dirs, dir)
	}
	return dirs
}

func open(ctx context.Context, t *testing.T, opts view.Options) (*view.View, *view.File) {
	opts.Format = layer.OverlayUser
	stack, err := view.Open(ctx, opts)
	assert.NilError(t, err)
	t.Cleanup(stack.Close)
	root, err := stack.Root(0)
	assert.NilError(t, err)
	return stack, root
}

func names(t *testing.T, stack *view.View, root *view.File, path string) (found []string) {
	dir, err := stack.LookupPath(root, path)
	assert.Check(t, err)
	assert.Check(t, stack.Each(dir, func(name string, _ *view.File) error {
		found = append(found, name)
		return nil
	}))
	return found
}

func TestLowersAreReadOnlyWhenNeeded(t *testing.T) {
	layers := makeLayers(t, "d/e/top", "d/e/middle", "d/=/nowhere")
	before := len(layertest.List(t, "/proc/self/fd"))
	stack, root := open(t.Context(), t, view.Options{Layers: layers, Lazy: true})
	for _, path := range []string{"d/e/top", "d/e/middle"} {
		file, err := stack.LookupPath(root, path)
		assert.NilError(t, err)
		assert.Assert(t, file != nil)
	}
	assert.Equal(t, len(layertest.List(t, "/proc/self/fd")), before)

	dir, err := stack.LookupPath(root, "d/e")
	assert.NilError(t, err)
	for range 2 { // an error must not pass for the end of the directory
		_, err = stack.Lookup(dir, "absent")
		assert.ErrorIs(t, err, layer.ErrNeedsLowers)
	}
}

func TestLayerPathsMayBeRelativeOrSymlinks(t *testing.T) {
	for _, lazy := range []bool{false, true} {
		layers := makeLayers(t, "d/a", "d/b")
		t.Chdir(filepath.Dir(layers[0]))
		assert.NilError(t, os.Symlink(layers[1], "link"))
		stack, root := open(t.Context(), t, view.Options{Layers: []string{"0", "link"}, Lazy: lazy})
		t.Chdir("/")
		assert.DeepEqual(t, names(t, stack, root, "d"), []string{"a", "b"})
	}
}

// Each layer's two redirects both lead through both of the next layer's.
func TestNestedRedirectsAreResolvedOnceAndConcurrently(t *testing.T) {
	const count = 40
	layers := make([]string, count)
	for i := range layers {
		layers[i] = fmt.Sprintf("a/=/a/b a/b/=/a/b a/b/%d", i)
	}
	layers[count-1] = "a/b/b/last"
	for _, lazy := range []bool{false, true} {
		stack, root := open(t.Context(), t, view.Options{Layers: makeLayers(t, layers...), Lazy: lazy, LongLived: true})
		var group sync.WaitGroup
		for range 4 {
			group.Add(1)
			go func() {
				defer group.Done()
				assert.Check(t, len(names(t, stack, root, "a/b")) == count)
			}()
		}
		group.Wait()
	}
}

func TestMemoryIsBounded(t *testing.T) {
	limits, err := layer.WithDefaults(layer.Limits{IndexBytes: 5000})
	assert.NilError(t, err)
	layers := makeLayers(t, "f")
	for i := range 50 {
		dir := fmt.Sprint(layers[0], "/", i/10)
		assert.NilError(t, os.MkdirAll(dir, 0o755))
		assert.NilError(t, os.Link(layers[0]+"/f", fmt.Sprint(dir, "/", i)))
	}
	stack, root := open(t.Context(), t, view.Options{Layers: layers, Budget: &layer.Budget{Limits: limits}})
	for range 10 { // a listing's memory is given back
		assert.Equal(t, len(names(t, stack, root, "0")), 10)
	}
	_, err = stack.FindHardLinks(root)
	assert.ErrorIs(t, err, layer.ErrLimit)
}

func TestEndedContextStopsAListing(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	stack, root := open(ctx, t, view.Options{Layers: makeLayers(t, "a b")})
	err := stack.Each(root, func(name string, _ *view.File) error {
		assert.Equal(t, name, "a")
		cancel()
		return nil
	})
	assert.ErrorIs(t, err, context.Canceled)
}
