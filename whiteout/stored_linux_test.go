package whiteout_test

import (
	"bytes"
	"encoding/json"
	"maps"
	"os"
	"slices"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/whiteout"
)

// storedDir holds layer directories and tars as a release wrote them. They are a
// promise: add to them, but never change them.
const storedDir = "testdata/stored/"

func readStored(t *testing.T, name string) (tree layertest.Tree) {
	text, err := os.ReadFile(storedDir + name + ".json")
	assert.NilError(t, err)
	assert.NilError(t, json.Unmarshal(text, &tree))
	return tree
}

// restore makes a directory from its description, since git holds neither
// devices nor xattrs.
func restore(t *testing.T, dir string, tree layertest.Tree) {
	names := slices.Sorted(maps.Keys(tree))
	slices.SortStableFunc(names, func(a, b string) int { return len(tree[a].SameInode) - len(tree[b].SameInode) })
	for _, name := range names {
		switch file, path := tree[name], dir+"/"+name; {
		case file.SameInode != "":
			assert.NilError(t, os.Link(dir+"/"+file.SameInode, path))
		case file.Type == "dir":
			assert.NilError(t, os.MkdirAll(path, 0o755))
		case file.Type == "symlink":
			assert.NilError(t, os.Symlink(file.Link, path))
		case file.Type == "char" && file.Dev == "0:0":
			assert.NilError(t, unix.Mknod(path, unix.S_IFCHR, 0))
		default:
			assert.NilError(t, os.WriteFile(path, []byte(file.Data), 0o644))
		}
	}
	for name, file := range tree {
		path := dir + "/" + name
		for key, value := range file.Xattrs {
			assert.NilError(t, unix.Lsetxattr(path, key, []byte(value), 0))
		}
		if mode, _ := strconv.ParseUint(file.Mode, 8, 32); file.Type != "symlink" {
			assert.NilError(t, unix.Chmod(path, uint32(mode)))
		}
		mtime := unix.NsecToTimespec(file.MTime)
		assert.NilError(t, unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{mtime, mtime}, unix.AT_SYMLINK_NOFOLLOW))
	}
	assert.DeepEqual(t, layertest.Snapshot(t, dir), tree)
}

func TestStoredLayers(t *testing.T) {
	eachFormat(t, layeredFormats, func(t *testing.T, s *stack) {
		want := readStored(t, "v1/merged")
		fromTars := s.sibling(whiteout.Flat)
		for _, name := range []string{"0", "1"} {
			dir := s.newDir()
			restore(t, dir, readStored(t, "v1/"+s.format.String()+"-"+name))
			layer, err := os.ReadFile(storedDir + "v1/" + name + ".tar")
			assert.NilError(t, err)
			// With Lowers, the whiteout that hides nothing would be left out.
			assert.DeepEqual(t, s.diff(dir, whiteout.DiffOptions{}), layer)
			s.lowers = append([]string{dir}, s.lowers...)
			_, err = fromTars.apply(layer)
			assert.NilError(t, err)
		}
		assert.DeepEqual(t, fromTars.tree(), want)
		if s.format == whiteout.OverlayUser && !kernelAtLeast(t, "6.7") { // which first shows escaped xattrs
			delete(want["etc/note"].Xattrs, "user.overlay.note")
		}
		assert.DeepEqual(t, s.tree(), want)
	})
}

// Version 2 has the same layers with records, so that no call is told their format.
func TestStoredRecords(t *testing.T) {
	eachFormat(t, layeredFormats, func(t *testing.T, s *stack) {
		for _, name := range []string{"0", "1", "upper"} {
			s.lowers = append([]string{s.newDir()}, s.lowers...)
			restore(t, s.lowers[0], readStored(t, "v2/"+s.format.String()+"-"+name))
		}
		upper := must(record.ReadPath(s.lowers[0]))
		assert.Assert(t, upper.OnLowers && upper.Begun.Year() == 2026, upper)
		var exported bytes.Buffer
		must(whiteout.Export(t.Context(), &exported, s.lowers, whiteout.DiffOptions{}))
		flat := s.sibling(whiteout.Flat)
		must(flat.apply(exported.Bytes()))
		assertEqualTrees(t, flat.tree(), readStored(t, "v1/merged"))
	})
}
