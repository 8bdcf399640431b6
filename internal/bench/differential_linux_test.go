package main

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/pkg/archive"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/containerd/log"
	moby "github.com/moby/go-archive"
	"github.com/moby/go-archive/chrootarchive"
	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/whiteout"
)

// The differential test gives random stacks to containerd's unpacker, to moby's
// and to ours. Whatever either accepts we must accept, and where both show one
// tree we must show it too.
//
// A stack on which we differ is cut down until every word of it is needed, and one
// of the exceptions must then describe what is left. The entry at fault is taken
// out of the whole stack, which is tried again, so that a known difference does
// not hide an unknown one.

var (
	firstSeed = flag.Uint64("first-seed", 0, "the first seed of the differential test")
	seedCount = flag.Uint64("seeds", 500, "how many stacks the differential test tries")
)

func TestDifferential(t *testing.T) {
	l := newLab(t)
	count := *seedCount
	if testing.Short() {
		count /= 10
	}
	var accepted, agreed uint64
	excused := map[string]int{}
	for seed := *firstSeed; seed < *firstSeed+count; seed++ {
		for _, format := range []whiteout.Format{whiteout.Flat, whiteout.Overlay} {
			c := l.compare(randomScript(seed), format)
			if c.accepted() {
				accepted++
			}
			if c.agreed() {
				agreed++
			}
			for c.differs() {
				least := l.shrink(c)
				name := l.excuse(least)
				if name == "" {
					t.Errorf("seed %d: %v", seed, least)
					break
				}
				excused[name]++
				c = l.compare(withoutLastOf(c.script, least.script), format)
			}
		}
	}
	t.Logf("of %d stacks in two forms, a runtime accepted %d and both agreed on %d; exceptions: %v", count, accepted, agreed, excused)
	assert.Assert(t, agreed > count/2, "the runtimes agree on too few stacks for the test to mean much")
}

// A lab unpacks stacks in a tmpfs.
type lab struct {
	t   *testing.T
	dir string
}

func newLab(t *testing.T) lab {
	testenv.NeedRoot(t)
	// The outcome must not depend on which programs are installed.
	for _, name := range []string{"CONTAINERD_DISABLE_IGZIP", "CONTAINERD_DISABLE_PIGZ", "MOBY_DISABLE_PIGZ"} {
		t.Setenv(name, "1")
	}
	assert.NilError(t, log.SetLevel("error"))
	umask := unix.Umask(0o022)
	t.Cleanup(func() { unix.Umask(umask) })
	dir := testenv.TempDir(t)
	testenv.Tmpfs(t, dir, "mode=755")
	err := unix.Setxattr(dir, "user.probe", []byte("1"), 0)
	if errors.Is(err, unix.ENOTSUP) { // before Linux 6.6
		return lab{t, testenv.TempDir(t)}
	}
	return lab{t, dir}
}

// An applier is one project's way to apply a layer to the existing directory dir.
type applier func(dir string, layer []byte, format whiteout.Format, lowers []string) error

// ourApplier has the options with which a driver replaces either runtime's code.
func ourApplier(dir string, layer []byte, format whiteout.Format, lowers []string) error {
	opts := whiteout.ApplyOptions{SharedStore: true, Format: format, Lowers: lowers, Base: len(lowers) == 0, AllowLoss: whiteout.LossDevices}
	_, err := whiteout.Apply(ctx, dir, bytes.NewReader(layer), opts)
	return err
}

func containerdApplier(dir string, layer []byte, format whiteout.Format, lowers []string) error {
	plain, err := compression.DecompressStream(bytes.NewReader(layer))
	if err != nil {
		return err
	}
	defer plain.Close()
	var opts []containerd.ApplyOpt
	if format == whiteout.Overlay {
		opts = append(opts, containerd.WithConvertWhiteout(containerd.OverlayConvertWhiteout), containerd.WithParents(lowers))
	}
	_, err = containerd.Apply(ctx, dir, plain, opts...)
	return err
}

// mobyApplier unpacks in a chroot, as the daemon does. Nothing else keeps moby's
// code from following a layer's symlinks out of dir.
func mobyApplier(dir string, layer []byte, format whiteout.Format, _ []string) error {
	if format == whiteout.Flat {
		_, err := chrootarchive.ApplyLayer(dir, bytes.NewReader(layer))
		return err
	}
	opts := &moby.TarOptions{WhiteoutFormat: moby.OverlayWhiteoutFormat, BestEffortXattrs: true}
	return chrootarchive.Untar(bytes.NewReader(layer), dir, opts)
}

// An outcome is a tree, or the reason why there is none.
type outcome struct {
	tree layertest.Tree
	err  error
}

func (l lab) unpack(apply applier, tars [][]byte, format whiteout.Format) outcome {
	dir := l.dir + "/stack"
	defer func() { assert.NilError(l.t, os.RemoveAll(dir)) }()
	root := dir + "/root"
	assert.NilError(l.t, os.MkdirAll(root, 0o755))
	var lowers []string
	for i, layer := range tars {
		target := root
		if format == whiteout.Overlay {
			target = fmt.Sprint(dir, "/", i)
			assert.NilError(l.t, os.Mkdir(target, 0o755))
		}
		if err := apply(target, layer, format, lowers); err != nil {
			return outcome{err: err}
		}
		if format == whiteout.Overlay {
			lowers = slices.Insert(lowers, 0, target)
		}
	}
	if len(lowers) > 0 {
		assert.NilError(l.t, overlay.Stack{Lowers: lowers}.Mount(ctx, root))
		defer func() { assert.NilError(l.t, unix.Unmount(root, 0)) }()
	}
	return outcome{tree: l.read(root)}
}

// unreadable is the type of a name that is listed but cannot be looked up.
const unreadable = "unreadable"

// read is like layertest.Snapshot, which would fail the test on the runtimes' trees.
func (l lab) read(root string) layertest.Tree {
	tree := layertest.Tree{}
	firstNames := map[[2]uint64]string{}
	err := filepath.Walk(root, func(full string, _ fs.FileInfo, walkErr error) error {
		name := path.Join(".", strings.TrimPrefix(full, root))
		if walkErr != nil {
			tree[name] = layertest.File{Type: unreadable, Mode: "0644"}
			return nil
		}
		file, inode := layertest.ReadFile(l.t, full)
		if file.Type != "dir" {
			file.SameInode = firstNames[inode]
		}
		if file.SameInode == "" {
			firstNames[inode] = name
		}
		if time.Since(time.Unix(0, file.MTime)) < time.Hour {
			file.MTime = unsetTime
		}
		tree[name] = file
		return nil
	})
	assert.NilError(l.t, err)
	return tree
}

// unsetTime stands for a time that comes from the clock and not from a layer.
const unsetTime = 1

// A comparison is what the three made of one stack.
type comparison struct {
	script                 script
	format                 whiteout.Format
	ours, containerd, moby outcome
}

func (l lab) compare(s script, format whiteout.Format) comparison {
	tars := s.tars(l.t)
	return comparison{s, format, l.unpack(ourApplier, tars, format), l.unpack(containerdApplier, tars, format), l.unpack(mobyApplier, tars, format)}
}

func (c comparison) accepted() bool { return c.containerd.err == nil || c.moby.err == nil }

func (c comparison) agreed() bool {
	return c.containerd.err == nil && c.moby.err == nil && reflect.DeepEqual(c.containerd.tree, c.moby.tree)
}

func (c comparison) differs() bool {
	if c.ours.err != nil {
		return c.accepted()
	}
	return c.agreed() && len(differingPaths(c.ours.tree, c.moby.tree)) > 0
}

// differingPaths lets us choose any time where the runtime has set none.
func differingPaths(ours, theirs layertest.Tree) []string {
	all := maps.Clone(ours)
	maps.Copy(all, theirs)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(all)), func(name string) bool {
		file := ours[name]
		if theirs[name].MTime == unsetTime {
			file.MTime = unsetTime
		}
		return reflect.DeepEqual(file, theirs[name])
	})
}

func (c comparison) String() string {
	text := fmt.Sprintf("%v, %v", c.format, c.script)
	if c.ours.err != nil {
		return fmt.Sprintf("%s\n  unionkit:   %v\n  containerd: %v\n  moby:       %v", text, c.ours, c.containerd, c.moby)
	}
	return fmt.Sprintf("%s\n  unionkit: %v\n  runtimes: %v\n  differing: %v", text, c.ours, c.moby, differingPaths(c.ours.tree, c.moby.tree))
}

func (o outcome) String() string {
	if o.err != nil {
		return "refused: " + o.err.Error()
	}
	return o.tree.String()
}

// shrink takes entries and words out of the stack while we still differ in the same
// way: by refusing it, or by showing another tree.
func (l lab) shrink(c comparison) comparison {
	for _, s := range c.script.simplifications() {
		simpler := l.compare(s, c.format)
		if simpler.differs() && (simpler.ours.err == nil) == (c.ours.err == nil) {
			return l.shrink(simpler)
		}
	}
	return c
}

// withoutLastOf takes out of whole the entry that the last one of least came from.
// Shrinking keeps layers in their places and entries' names.
func withoutLastOf(whole, least script) script {
	for layer, entries := range slices.Backward(least) {
		if len(entries) == 0 {
			continue
		}
		name := strings.Fields(entries[len(entries)-1])[0]
		for index, entry := range slices.Backward(whole[layer]) {
			if strings.Fields(entry)[0] == name {
				return whole.without(layer, index)
			}
		}
	}
	return nil
}
