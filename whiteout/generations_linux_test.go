package whiteout_test

// This file has the test where options meet. A real mount is edited at random, under random
// options, over several generations. What every reader and writer makes of the layers, under
// random options of its own, must be what the mount showed.

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"path"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/whiteout"
)

func TestRandomGenerations(t *testing.T) {
	testenv.NeedMount(t)
	for name, count := range map[string]uint64{"zero options": seeds(10), "random options": seeds(40)} {
		for seed := range count {
			t.Run(fmt.Sprint(name, "/", seed), func(t *testing.T) {
				h := &history{t: t, random: rand.New(rand.NewPCG(seed, 3)), allZero: name == "zero options"}
				h.start()
				for generation := range 4 {
					if !h.advance(generation == 3) {
						return
					}
				}
				h.checkPromote()
			})
		}
	}
}

// history is one run of the test.
type history struct {
	t       *testing.T
	random  *rand.Rand
	allZero bool // every option that can be left at zero is

	live  *stack           // its lowest layer is a host's directory
	trees []layertest.Tree // what live.lowers[i:] show, with the container's ids
	mount overlay.Stack    // the options of every mount
	// replicas have applied each generation's Diff, in each format.
	replicas []*stack
	// hasApplied says that some of the live layers come from a tar.
	hasApplied bool
}

// maybe decides whether an option is set.
func (h *history) maybe() bool { return !h.allZero && h.random.IntN(2) == 0 }

func pick[T any](h *history, choices ...T) T {
	if h.allZero {
		return choices[0]
	}
	return choices[h.random.IntN(len(choices))]
}

func (h *history) isFUSE() bool     { return h.mount.FUSEProgram != "" }
func (h *history) isIDMapped() bool { return len(h.mount.UIDMap) > 0 }

func (h *history) start() {
	format := pick(h, usable(layeredFormats[:2])...)
	switch kind := pick(h, 0, 0, 0, 0, 1, 2); {
	case kind == 1 && testenv.IsRoot() && unix.Access("/dev/fuse", unix.W_OK) == nil:
		format, h.mount.FUSEProgram = pick(h, layeredFormats...), testenv.NeedProgram(h.t, "fuse-overlayfs")
	case kind == 2 && testenv.IsRoot() && testenv.KernelHas(h.t, testenv.IDMappedLowers):
		h.mount.UIDMap, h.mount.GIDMap = hostIDs, hostIDs
	}
	if format == whiteout.OverlayUser && !h.isFUSE() {
		testenv.NeedKernel(h.t, testenv.UserXattr)
	}
	if format == whiteout.Overlay && !h.isFUSE() {
		h.mount.Metacopy = h.maybe()
		h.mount.RedirectDir = pick(h, overlay.RedirectOff, overlay.RedirectOn)
	}
	h.t.Logf("%v %+v", format, h.mount)

	base := historyBase
	if h.isFUSE() { // which shows hard links differently from one mount to the next
		base = strings.NewReplacer(" hard=a/a/a", "", " hard=c", "").Replace(base)
	}
	h.live = newStackInMemory(h.t, format)
	assert.NilError(h.t, os.Chmod(h.live.dir, 0o700)) // as a store must be
	host := h.live.sibling(whiteout.Flat)
	host.push(base)
	h.live.lowers, h.trees = host.lowers, []layertest.Tree{host.tree()}
	for _, format := range usable(allFormats) {
		if format != whiteout.OverlayUser || testenv.KernelHas(h.t, testenv.UserXattr) {
			h.replicas = append(h.replicas, h.live.sibling(format))
			h.replicas[len(h.replicas)-1].push(base)
		}
	}
}

// formatOver returns the Format to give for a layer over these lowers.
func (h *history) formatOver(lowers []string) whiteout.Format {
	if len(lowers) <= 1 || h.maybe() { // the host's directory has no record
		return h.live.format
	}
	return 0
}

// advance adds a generation. It reports false if the index has made that unreadable.
func (h *history) advance(isLast bool) bool {
	upper := h.live.newPath()
	opts := whiteout.ApplyOptions{Format: h.formatOver(h.live.lowers), Lowers: h.live.lowers, UIDMap: h.mount.UIDMap, GIDMap: h.mount.GIDMap}
	opts.IDMappedLowers = h.isIDMapped() && len(opts.Lowers) == 1
	assert.NilError(h.t, whiteout.NewUpper(h.t.Context(), upper, opts))
	mount := h.mount
	mount.Lowers, mount.Upper, mount.Work = h.live.lowers, upper, h.live.newDir()
	if !h.isFUSE() {
		mount.Volatile = h.maybe() && testenv.KernelHas(h.t, testenv.Volatile)
		mount.Xino = pick(h, overlay.XinoDefault, overlay.XinoOff, overlay.XinoOn)
		mount.Index = isLast && h.live.format == whiteout.Overlay && h.maybe() // such an upper cannot be a lower
	}
	edit := editor{t: h.t, random: h.random, noLinks: h.isFUSE()}
	if h.isIDMapped() {
		edit.firstID = int(hostIDs[0].HostID)
	}
	h.live.mountWith(mount, func(target string) {
		for range 12 {
			edit.change(target)
		}
	})
	// A new mount, since inode numbers within one can join separate files.
	if mount.Volatile {
		assert.NilError(h.t, os.RemoveAll(mount.Work+"/work/incompat"))
	}
	h.live.lowers, h.trees = append([]string{upper}, h.live.lowers...), append([]layertest.Tree{h.look(mount)}, h.trees...)

	_, err := whiteout.Changes(h.t.Context(), upper, whiteout.DiffOptions{Lowers: mount.Lowers})
	if mount.Index && errors.Is(err, whiteout.ErrHiddenLinks) {
		return false
	}
	h.checkWholeStack()
	for _, replica := range h.replicas {
		h.checkReplica(replica)
	}
	top := 1 + h.random.IntN(len(h.live.lowers)-1)
	h.checkChanges(top)
	squashed, merged := h.checkSquash(top), h.checkMerge(top)
	switch roll := h.random.IntN(6); {
	case roll == 0 || h.isIDMapped(): // whose upper holds host ids
		h.replace(top, squashed)
		h.hasApplied = true
	case roll == 1:
		h.replace(top, merged)
	}
	return true
}

// replace has one layer take the place of the topmost so many, which are removed.
func (h *history) replace(top int, layer string) {
	h.t.Logf("%s replaces %v", layer, h.live.lowers[:top])
	for _, dir := range h.live.lowers[:top] {
		assert.NilError(h.t, whiteout.Remove(h.t.Context(), dir))
	}
	h.live.lowers = append([]string{layer}, h.live.lowers[top:]...)
	h.trees = append(h.trees[:1], h.trees[top:]...)
}

// look returns what a mount shows, with the container's ids.
func (h *history) look(mount overlay.Stack) (tree layertest.Tree) {
	h.live.mountWith(mount, func(target string) { tree = layertest.Snapshot(h.t, target) })
	for name, file := range tree {
		if h.isIDMapped() {
			file.UID, file.GID = file.UID-hostIDs[0].HostID, file.GID-hostIDs[0].HostID
		}
		if h.isFUSE() {
			file.SameInode = ""
		}
		tree[name] = file
	}
	return tree
}

func (h *history) assertShown(got layertest.Tree) {
	h.t.Helper()
	assertSameTree(h.t, got, h.trees[0])
}

// write returns the tar that a reader makes under random options, and its DiffID.
func (h *history) write(write stackWriter, layers, lowers []string) (layer []byte, diffID string, _ error) {
	opts := whiteout.DiffOptions{
		Format: pick(h, 0, h.live.format), Lowers: lowers, SkipUnchanged: h.maybe(), Digest: h.maybe(), BlobDigest: h.maybe(),
		Compression: pick(h, whiteout.Uncompressed, whiteout.Uncompressed, whiteout.Gzip, whiteout.Zstd), Workers: pick(h, 0, 1, 3),
		MaxModTime: pick(h, time.Time{}, time.Now().Add(time.Hour)), Filter: pick[whiteout.Filter](h, nil, keepAll),
	}
	h.t.Logf("%v over %v: %+v", layers, lowers, opts)
	var out bytes.Buffer
	result, err := write(h.t.Context(), &out, layers, opts)
	if err == nil && opts.BlobDigest {
		assert.Equal(h.t, result.BlobDigest, fmt.Sprintf("sha256:%x", sha256.Sum256(out.Bytes())))
	}
	return out.Bytes(), result.Digest, err
}

func keepAll(*tar.Header) (bool, error) { return true, nil }

// apply adds random options, and holds the directory against its recipe.
func (h *history) apply(dir string, layer []byte, diffID string, opts whiteout.ApplyOptions) {
	h.t.Helper()
	opts.WantDigest, opts.Digest, opts.NoSync, opts.Strict = diffID, h.maybe(), h.maybe(), h.maybe()
	opts.ApplyRoot, opts.Workers, opts.Filter = h.maybe(), pick(h, 0, 1, 3), pick[whiteout.Filter](h, nil, keepAll)
	var recipe, back bytes.Buffer
	if opts.Format != whiteout.Flat && (h.allZero || h.maybe()) { // Verify has no other way
		opts.Recipe = &recipe
	}
	result, err := whiteout.Apply(h.t.Context(), dir, bytes.NewReader(layer), opts)
	assert.NilError(h.t, err)
	assert.Equal(h.t, len(result.Losses)+len(result.Irregularities), 0)
	if opts.Recipe == nil {
		return
	}
	damage, err := whiteout.Verify(h.t.Context(), dir, bytes.NewReader(recipe.Bytes()), opts)
	assert.NilError(h.t, err)
	assert.Assert(h.t, damage == nil, "%v", damage)
	assert.NilError(h.t, whiteout.Reassemble(h.t.Context(), &back, dir, &recipe))
	assert.Assert(h.t, result.Digest == "" || result.Digest == fmt.Sprintf("sha256:%x", sha256.Sum256(back.Bytes())))
}

func (h *history) checkWholeStack() {
	fsys, err := whiteout.OpenStack(h.live.lowers, whiteout.StackOptions{Format: pick(h, 0, h.live.format)})
	assert.NilError(h.t, err)
	defer fsys.Close()
	got := snapshotFS(h.t, fsys)
	for name, file := range got { // it shows the ids that are stored
		file.UID, file.GID = file.UID%hostIDs[0].HostID, file.GID%hostIDs[0].HostID
		got[name] = file
	}
	assertSameTree(h.t, got, withoutHardLinks(h.trees[0]))

	top := pick(h, len(h.live.lowers), 1)
	exported, diffID, err := h.write(whiteout.Export, h.live.lowers[:top], h.live.lowers[top:])
	assert.NilError(h.t, err)
	flat := h.live.newPath()
	h.apply(flat, exported, diffID, whiteout.ApplyOptions{Format: whiteout.Flat})
	h.assertShown(layertest.Snapshot(h.t, flat))
}

// squash writes the topmost so many layers, without their lowers if that can be.
func (h *history) squash(write stackWriter, top int) (layer []byte, diffID string) {
	layers, lowers := h.live.lowers[:top], h.live.lowers[top:]
	if h.allZero || h.maybe() {
		layer, diffID, err := h.write(write, layers, nil)
		if !errors.Is(err, whiteout.ErrNeedsLowers) {
			assert.NilError(h.t, err)
			return layer, diffID
		}
		assert.Assert(h.t, usesLowers(h.t, layers) || errors.Is(err, whiteout.ErrHiddenLinks), err)
	}
	layer, diffID, err := h.write(write, layers, lowers)
	assert.NilError(h.t, err)
	return layer, diffID
}

func (h *history) checkReplica(replica *stack) {
	layer, diffID := h.squash(diffOfFirst, 1)
	opts := whiteout.ApplyOptions{Format: pick(h, 0, replica.format), Lowers: replica.lowers}
	dir := replica.newPath()
	if replica.format == whiteout.Flat {
		dir, opts.Format = replica.lowers[0], whiteout.Flat
	}
	h.apply(dir, layer, diffID, opts)
	replica.lowers = append([]string{dir}, replica.lowers...)
	h.assertShown(replica.tree())
}

// checkOver looks at a layer over the live ones that it does not stand for.
func (h *history) checkOver(layer string, top int) {
	h.t.Helper()
	mount := h.mount
	mount.Lowers = append([]string{layer}, h.live.lowers[top:]...)
	h.assertShown(h.look(mount))
}

func (h *history) checkSquash(top int) (applied string) {
	layer, diffID := h.squash(whiteout.Squash, top)
	applied, lowers := h.live.newPath(), h.live.lowers[top:]
	h.apply(applied, layer, diffID, whiteout.ApplyOptions{Format: h.formatOver(lowers), Lowers: lowers})
	h.checkOver(applied, top)
	return applied
}

func (h *history) checkMerge(top int) (merged string) {
	if h.isIDMapped() {
		return "" // no mount takes a lower with host ids beside those that it maps
	}
	merged, layers := h.live.newPath(), h.live.lowers[:top]
	opts := whiteout.ConvertOptions{From: pick(h, 0, h.live.format), NoSync: h.maybe(), Lowers: pick(h, nil, h.live.lowers[top:])}
	err := whiteout.Merge(h.t.Context(), merged, layers, opts)
	if opts.Lowers == nil && errors.Is(err, whiteout.ErrNeedsLowers) {
		assert.Assert(h.t, usesLowers(h.t, layers) || errors.Is(err, whiteout.ErrHiddenLinks), err)
		opts.Lowers = h.live.lowers[top:]
		err = whiteout.Merge(h.t.Context(), merged, layers, opts)
	}
	h.t.Logf("merged %v: %+v", layers, opts)
	assert.NilError(h.t, err)
	h.checkOver(merged, top)
	return merged
}

// checkChanges wants every path listed that differs, and under SkipUnchanged few others.
func (h *history) checkChanges(top int) {
	before, after := withoutHardLinks(h.trees[top]), withoutHardLinks(h.trees[0])
	opts := whiteout.DiffOptions{Lowers: h.live.lowers[top:], SkipUnchanged: h.maybe()}
	result, err := whiteout.SquashChanges(h.t.Context(), h.live.lowers[:top], opts)
	assert.NilError(h.t, err)
	h.t.Log(result.Changes)
	listed := map[string]bool{".": true}
	for _, change := range result.Changes {
		_, existed := before[change.Path]
		_, exists := after[change.Path]
		assert.Assert(h.t, existed == (change.Kind != whiteout.Added) && exists == (change.Kind != whiteout.Deleted), "%v", change)
		assert.Assert(h.t, listed[path.Dir(change.Path)], "%v", change)
		listed[change.Path] = true
	}
	for _, name := range slices.Concat(slices.Collect(maps.Keys(before)), slices.Collect(maps.Keys(after))) {
		hasParent := after[path.Dir(name)].Type == "dir"
		assert.Assert(h.t, listed[name] || !hasParent || reflect.DeepEqual(before[name], after[name]), "%s is not listed", name)
	}
}

// checkPromote has the host make a file of its own first.
func (h *history) checkPromote() {
	last := len(h.live.lowers) - 1
	host := h.live.lowers[last]
	assert.NilError(h.t, os.WriteFile(host+"/b/mine", nil, 0o600))
	assert.NilError(h.t, os.Rename(host+"/b/mine", host+"/mine"))
	opts := whiteout.PromoteOptions{Overwrite: h.hasApplied || h.maybe()}
	result, err := whiteout.Promote(h.t.Context(), host, h.live.lowers[:last], opts)
	if errors.Is(err, whiteout.ErrConflict) {
		for _, conflict := range result.Changes {
			// The host has changed b, and may have deleted what the layers have there or beside it.
			isDoubtful := conflict.Kind == whiteout.Added && (path.Dir(conflict.Path) == "." || path.Dir(conflict.Path) == "b")
			assert.Assert(h.t, conflict.Path == "b" || isDoubtful, err)
		}
		_, err = whiteout.Promote(h.t.Context(), host, h.live.lowers[:last], whiteout.PromoteOptions{Overwrite: true})
	}
	assert.NilError(h.t, err)
	assert.NilError(h.t, os.Remove(host+"/mine"))

	got, want := layertest.Snapshot(h.t, host), h.trees[0]
	assertEqualTrees(h.t, withoutHardLinks(withoutDirTimes(got)), withoutHardLinks(withoutDirTimes(want)))
	// A copy-up parts a file from its other names, but one that changes nothing is left out.
	isLinked := func(tree layertest.Tree, a, b string) bool { return firstName(tree, a) == firstName(tree, b) }
	for a := range want {
		for b := range want {
			assert.Assert(h.t, isLinked(got, a, b) == isLinked(want, a, b) || isLinked(got, a, b) && isLinked(h.trees[last], a, b), "%s and %s", a, b)
		}
	}
}

func firstName(tree layertest.Tree, name string) string {
	if tree[name].SameInode != "" {
		return tree[name].SameInode
	}
	return name
}

func diffOfFirst(ctx context.Context, w io.Writer, dirs []string, opts whiteout.DiffOptions) (whiteout.DiffResult, error) {
	return whiteout.Diff(ctx, w, dirs[0], opts)
}

// editor changes a tree at random.
type editor struct {
	t       *testing.T
	random  *rand.Rand
	firstID int
	noLinks bool
}

// path stays clear of symlinks, which could lead out of the mount.
func (e editor) path(root string) string {
	path := root
	for range 1 + e.random.IntN(3) {
		path += "/" + string(rune('a'+e.random.IntN(4)))
		if info, err := os.Lstat(path); err != nil || !info.IsDir() {
			break
		}
	}
	return path
}

func (e editor) change(root string) {
	path, other, n := e.path(root), e.path(root), e.random.IntN(100)
	info, err := os.Lstat(path)
	isAbsent, isFile := err != nil, err == nil && info.Mode().IsRegular()
	followable := isFile || err == nil && info.IsDir()
	var what string
	switch roll := e.random.IntN(18); {
	case roll < 4:
		what, err = "rename", unix.Rename(path, other)
	case roll < 5:
		what, err = "remove", os.RemoveAll(path)
	case roll < 6:
		what, err = "replace", errors.Join(os.RemoveAll(path), os.Mkdir(path, 0o750))
	case roll < 7 && !e.noLinks:
		what, err = "link", unix.Link(path, other)
	case roll < 8:
		what, err = "symlink", unix.Symlink(fmt.Sprint(n), path)
	case roll < 9 && testenv.IsRoot():
		what, err = "chown", os.Lchown(path, e.firstID+n, e.firstID+n)
	case roll < 10 && followable:
		what, err = "chmod", unix.Chmod(path, uint32(0o700|e.random.IntN(0o10000)))
	case roll < 11:
		what, err = "setxattr", unix.Lsetxattr(path, "user.n", []byte(strings.Repeat("v", n%3)), 0)
	case roll < 12:
		what, err = "exchange", unix.Renameat2(unix.AT_FDCWD, path, unix.AT_FDCWD, other, unix.RENAME_EXCHANGE)
	case roll < 13 && isFile:
		what, err = "open", must(os.OpenFile(path, os.O_WRONLY, 0)).Close()
	case roll < 14 && isFile:
		what, err = "truncate", os.Truncate(path, int64(n*n*20))
	case roll < 15 && followable:
		what, err = "touch", os.Chtimes(path, time.Time{}, time.Unix(int64(n%3), 0))
	case roll < 15:
		what, err = "mkfifo", unix.Mkfifo(path, 0o600)
	case isAbsent || isFile:
		what, err = "write", os.WriteFile(path, []byte(fmt.Sprint(n)), 0o640)
	}
	if e.firstID != 0 { // as the container's root would have made it
		var st unix.Stat_t
		if unix.Lstat(path, &st) == nil && st.Uid == 0 {
			assert.NilError(e.t, os.Lchown(path, e.firstID, e.firstID))
		}
	}
	if err == nil && what != "" { // many fail, harmlessly
		e.t.Log(what, path[len(root):], other[len(root):])
	}
}
