package whiteout_test

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

// The tests in this file take the kernel as the oracle for all that reads a stack.

// stackWriter is Export or Squash.
type stackWriter func(context.Context, io.Writer, []string, whiteout.DiffOptions) (whiteout.DiffResult, error)

// layers returns the stack's directories, of which a Flat stack has one.
func (s *stack) layers() []string {
	if s.format == whiteout.Flat {
		return s.lowers[:1]
	}
	return s.lowers
}

func (s *stack) written(write stackWriter, layers []string, opts whiteout.DiffOptions) []byte {
	s.t.Helper()
	var out bytes.Buffer
	opts.Format = s.format
	_, err := write(s.t.Context(), &out, layers, opts)
	assert.NilError(s.t, err)
	return out.Bytes()
}

func (s *stack) openFS() *whiteout.StackFS {
	s.t.Helper()
	fsys, err := whiteout.OpenStack(s.layers(), whiteout.StackOptions{Format: s.format})
	assert.NilError(s.t, err)
	s.t.Cleanup(func() { assert.Check(s.t, fsys.Close()) })
	return fsys
}

// snapshotFS is layertest.Snapshot for a StackFS, which does not show hard links.
func snapshotFS(t *testing.T, fsys *whiteout.StackFS) layertest.Tree {
	t.Helper()
	types := map[fs.FileMode]string{
		0: "file", fs.ModeDir: "dir", fs.ModeSymlink: "symlink", fs.ModeNamedPipe: "fifo", fs.ModeSocket: "socket",
		fs.ModeDevice: "block", fs.ModeDevice | fs.ModeCharDevice: "char",
	}
	tree := layertest.Tree{}
	assert.NilError(t, fs.WalkDir(fsys, ".", func(name string, _ fs.DirEntry, err error) error {
		assert.NilError(t, err)
		info, err := fsys.Lstat(name)
		assert.NilError(t, err)
		h := info.Sys().(*tar.Header)
		file := layertest.File{
			Type: types[info.Mode().Type()], Mode: fmt.Sprintf("%04o", h.Mode), UID: uint32(h.Uid), GID: uint32(h.Gid),
			MTime: info.ModTime().UnixNano(), Xattrs: map[string]string{},
		}
		for key, value := range h.PAXRecords {
			file.Xattrs[strings.TrimPrefix(key, "SCHILY.xattr.")] = value
		}
		switch file.Type {
		case "file":
			var data []byte
			data, err = fs.ReadFile(fsys, name)
			file.SHA256 = fmt.Sprintf("%x", sha256.Sum256(data))
			if len(data) < 64 {
				file.Data = string(data)
			}
		case "symlink":
			file.Link, err = fsys.ReadLink(name)
		case "char", "block":
			file.Dev = fmt.Sprintf("%d:%d", h.Devmajor, h.Devminor)
		}
		tree[name] = file
		return err
	}))
	return tree
}

func withoutHardLinks(tree layertest.Tree) layertest.Tree {
	tree = maps.Clone(tree)
	for name, file := range tree {
		file.SameInode = ""
		tree[name] = file
	}
	return tree
}

// asMounted takes out the escaped xattrs that this kernel's overlay would hide.
func (s *stack) asMounted(tree layertest.Tree) layertest.Tree {
	prefix := map[whiteout.Format]string{whiteout.Overlay: "trusted.overlay.", whiteout.OverlayUser: "user.overlay."}[s.format]
	if prefix != "" && !testenv.KernelHas(s.t, testenv.EscapedXattrs) {
		for _, file := range tree {
			maps.DeleteFunc(file.Xattrs, func(name, _ string) bool { return strings.HasPrefix(name, prefix) })
		}
	}
	return tree
}

// checkReaders compares OpenStack, Export and Squash with a mount of the stack.
func checkReaders(t *testing.T, s *stack) {
	t.Helper()
	want := s.tree()
	assertEqualTrees(t, s.asMounted(snapshotFS(t, s.openFS())), withoutHardLinks(want))

	exported := s.written(whiteout.Export, s.layers(), whiteout.DiffOptions{})
	assert.Equal(t, len(slices.DeleteFunc(layertest.Names(t, exported), func(name string) bool { return name == "./" })), len(want)-1)
	flat := s.sibling(whiteout.Flat)
	_, err := flat.apply(exported)
	assert.NilError(t, err)
	assertSameTree(t, s.asMounted(flat.tree()), want)

	if s.format == whiteout.AUFS && s.blind {
		// Where aufs shows what such a layer has deleted, Squash must not bring that back.
		asWritten := must(whiteout.OpenStack(s.lowers, whiteout.StackOptions{Format: s.format, FUSE: true}))
		defer asWritten.Close()
		if snapshotFS(t, asWritten).String() != withoutHardLinks(want).String() {
			return
		}
	}
	for top := 1; top <= len(s.lowers) && s.format != whiteout.Flat; top++ {
		lowers := s.lowers[top:]
		checkSquash(t, s, top, whiteout.DiffOptions{Lowers: lowers}, want)
		checkSquash(t, s, top, whiteout.DiffOptions{Lowers: lowers, SkipUnchanged: true}, want)
		// What aufs makes of a layer that was unpacked without its lowers depends on them.
		if len(lowers) > 0 && (s.format != whiteout.AUFS || !s.blind) {
			checkSquash(t, s, top, whiteout.DiffOptions{}, want)
		}
	}
}

func checkSquash(t *testing.T, s *stack, top int, opts whiteout.DiffOptions, want layertest.Tree) {
	t.Helper()
	var layer bytes.Buffer
	opts.Format = s.format
	_, err := whiteout.Squash(t.Context(), &layer, s.lowers[:top], opts)
	if len(opts.Lowers) == 0 && errors.Is(err, whiteout.ErrNeedsLowers) {
		assert.Assert(t, usesLowers(t, s.lowers[:top]), err)
		return
	}
	assert.NilError(t, err)
	names := layertest.Names(t, layer.Bytes())
	t.Logf("the top %d over %d, SkipUnchanged=%v: %v", top, len(opts.Lowers), opts.SkipUnchanged, names)
	assert.Equal(t, len(slices.Compact(slices.Sorted(slices.Values(names)))), len(names), "a name is repeated")

	squashed := s.sibling(s.format)
	squashed.lowers, squashed.mountOptions = s.lowers[top:], s.mountOptions
	_, err = squashed.apply(layer.Bytes())
	assert.NilError(t, err)
	got := squashed.tree()
	if len(opts.Lowers) == 0 && top < len(s.lowers) {
		got["."] = want["."] // a root that went back to 0755 cannot be told from one that never left it
	}
	assertSameTree(t, got, want)
}

// usesLowers reports whether any layer has a renamed directory or a metacopy file.
func usesLowers(t *testing.T, layers []string) bool {
	for _, tree := range snapshotAll(t, layers) {
		for _, file := range tree {
			_, isMetacopy := file.Xattrs["trusted.overlay.metacopy"]
			if isMetacopy || file.Xattrs["trusted.overlay.redirect"] != "" {
				return true
			}
		}
	}
	return false
}

func TestReadersShowLayerCasesAsMounted(t *testing.T) {
	for _, c := range layertest.Cases(t) {
		if c.Error != nil || testing.Short() && len(c.Layers) < 3 {
			continue
		}
		t.Run(c.Name, func(t *testing.T) {
			formats := slices.DeleteFunc(slices.Clone(allFormats), func(f whiteout.Format) bool { return isRefusedBy(c, f) })
			eachMountable(t, formats, func(t *testing.T, s *stack) {
				if !testenv.IsRoot() {
					s.opts.AllowLoss = anyLoss
				}
				for _, layer := range c.Layers {
					_, err := s.apply(layer)
					assert.NilError(t, err)
				}
				checkReaders(t, s)
			})
		})
	}
}

// eachMountable is eachFormat with stacks in memory.
func eachMountable(t *testing.T, formats []whiteout.Format, test func(t *testing.T, s *stack)) {
	eachFormat(t, formats, func(t *testing.T, s *stack) {
		if s.format == whiteout.OverlayUser {
			testenv.NeedKernel(t, testenv.UserXattr)
		}
		test(t, newStackInMemory(t, s.format))
	})
}

func TestReadersShowRandomStacksAsMounted(t *testing.T) {
	for seed := range seeds(20) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			eachMountable(t, allFormats, func(t *testing.T, s *stack) {
				r := rand.New(rand.NewPCG(seed, 11))
				s.push("a/")
				// Without lowers a layer keeps whiteouts that hide nothing, and aufs shows its quirks.
				s.blind = seed%2 == 1
				for range 4 {
					entries := layertest.RandomEntries(r, testenv.IsRoot())
					t.Log(strings.Join(entries, ", "))
					_, err := s.apply(layertest.Tar(t, entries...))
					assert.Assert(t, err == nil || errors.Is(err, whiteout.ErrDamaged) || errors.Is(err, whiteout.ErrNeedsLowers), err)
				}
				checkReaders(t, s)
			})
		})
	}
}

const historyBase = "a/a/a data=1, a/a/b hard=a/a/a, a/b data=2 x:user.k=v, a/c/c data=3, b/a/b data=4, b/b hard=a/a/a, b/c link=../a, c data=5, d/d hard=c"

// copyTree copies a directory with all its attributes and hard links.
func copyTree(t *testing.T, s *stack, dir string) *stack {
	t.Helper()
	copied := s.sibling(whiteout.Flat)
	_, err := copied.apply(copied.written(whiteout.Export, []string{dir}, whiteout.DiffOptions{}))
	assert.NilError(t, err)
	assertSameTree(t, copied.tree(), layertest.Snapshot(t, dir))
	return copied
}

// checkTreeDiff applies the difference between two trees to the old one, both in
// place and as a layer, and returns it.
func checkTreeDiff(t *testing.T, s *stack, newer, older string) []byte {
	t.Helper()
	want := layertest.Snapshot(t, newer)
	flat := copyTree(t, s, older)
	layer := flat.diff(newer, whiteout.DiffOptions{Lowers: []string{older}})
	t.Log(describeTar(t, layer))

	layered := s.sibling(whiteout.AUFS)
	layered.lowers = []string{older}
	for _, result := range []*stack{flat, layered} {
		_, err := result.apply(layer)
		assert.NilError(t, err)
		assertSameTree(t, result.tree(), want)
	}
	assert.Equal(t, describeTar(t, flat.diff(newer, whiteout.DiffOptions{Lowers: flat.layers()})), "")
	return layer
}

func TestTreeDiffReproducesRandomChanges(t *testing.T) {
	testenv.NeedMount(t)
	for seed := range seeds(100) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 13))
			s := newStackInMemory(t, whiteout.Flat)
			s.push(historyBase)
			newer := s.lowers[0]
			for range 2 {
				older := copyTree(t, s, newer).lowers[0]
				for range 1 + r.IntN(12) {
					editor{t: t, random: r}.change(newer)
				}
				checkTreeDiff(t, s, newer, older)
				checkTreeDiff(t, s, older, newer)
			}
		})
	}
}

// The files are all alike, so that only their hard links differ.
func TestTreeDiffReproducesRandomHardLinks(t *testing.T) {
	testenv.NeedMount(t)
	parent := newStackInMemory(t, whiteout.Flat)
	for seed := range seeds(100) {
		r := rand.New(rand.NewPCG(seed, 14))
		var trees [2]string
		for i := range trees {
			s := parent.sibling(whiteout.Flat)
			var names, entries []string
			for _, name := range []string{"a", "b/a", "b/b", "c", "d/a"} {
				switch roll := r.IntN(8); {
				case roll == 0:
					continue
				case roll < 4 && len(names) > 0:
					entries = append(entries, name+" hard="+names[r.IntN(len(names))])
				default:
					entries = append(entries, name+" data=same")
				}
				names = append(names, name)
			}
			t.Log(entries)
			s.push(strings.Join(entries, ","))
			trees[i] = s.lowers[0]
		}
		checkTreeDiff(t, parent, trees[0], trees[1])
	}
}

// This is how containerd compares snapshots that are not one layer apart.
func TestTreeDiffBetweenMounts(t *testing.T) {
	for seed := range seeds(20) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			eachMountable(t, []whiteout.Format{whiteout.Overlay, whiteout.OverlayUser}, func(t *testing.T, s *stack) {
				r := rand.New(rand.NewPCG(seed, 15))
				s.push(historyBase)
				var mounts [2]string
				for i := range mounts {
					for range 2 {
						_, err := s.apply(layertest.Tar(t, layertest.RandomEntries(r, testenv.IsRoot())...))
						assert.Assert(t, err == nil || errors.Is(err, whiteout.ErrDamaged), err)
					}
					mounts[i] = s.mount("", "")
					defer unmount(t, mounts[i])
				}
				flat := copyTree(t, s, mounts[0])
				_, err := flat.apply(flat.diff(mounts[1], whiteout.DiffOptions{Lowers: mounts[:1]}))
				assert.NilError(t, err)
				assertSameTree(t, flat.tree(), layertest.Snapshot(t, mounts[1]))
			})
		})
	}
}

func TestReadersShowWhatFUSEOverlayfsShows(t *testing.T) {
	testenv.NeedRoot(t)
	testenv.NeedProgram(t, "fuse-overlayfs")
	s := newStack(t, whiteout.Overlay)
	s.push("d/old, edited, gone, kept/a, kept/b, remade/old")
	// An unprivileged fuse-overlayfs writes whiteouts and markers as aufs does.
	files := s.sibling(whiteout.AUFS)
	files.lowers = s.lowers
	assert.NilError(t, unix.Removexattr(s.lowers[0], record.TrustedXattr))
	files.push("kept/.wh.a, remade/.wh..wh..opq, remade/new")
	s.lowers = files.lowers
	upper, target := s.newDir(), s.newDir()
	shell(t, s.dir, fmt.Sprintf("fuse-overlayfs -o lowerdir=%s,upperdir=%s,workdir=%s %s", strings.Join(s.lowers, ":"), upper, s.newDir(), target))
	defer unmount(t, target)
	shell(t, target, "rm -r d gone; mkdir d; printf 1 >>edited")
	const want = "d/, edited data=1, kept/, kept/b, remade/, remade/new"
	assert.Equal(t, strings.Join(layertest.List(t, target+"/kept"), " ")+strings.Join(layertest.List(t, target+"/remade"), " "), "bnew")
	layers := append([]string{upper}, s.lowers...)

	fsys, err := whiteout.OpenStack(layers, whiteout.StackOptions{Format: s.format, FUSE: true})
	assert.NilError(t, err)
	defer fsys.Close()
	assert.Equal(t, snapshotFS(t, fsys).String(), want)
	_, err = fsys.Stat("kept/a")
	assert.ErrorIs(t, err, os.ErrNotExist)
	assert.Equal(t, describeTar(t, s.written(whiteout.Export, layers, whiteout.DiffOptions{FUSE: true})), strings.Replace(want, " data=1", "", 1))
	assert.Equal(t, describeTar(t, s.written(whiteout.Squash, layers[:2], whiteout.DiffOptions{FUSE: true, Lowers: layers[2:]})),
		".wh.gone, d/, d/.wh..wh..opq, edited, kept/, kept/.wh.a, remade/, remade/.wh..wh..opq, remade/new")
}
