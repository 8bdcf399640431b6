package whiteout_test

import (
	"bytes"
	"fmt"
	"os"
	"path"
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

func TestMain(m *testing.M) { testenv.Main(m) }

const anyLoss = whiteout.LossOwners | whiteout.LossDevices | whiteout.LossXattrs

var (
	layeredFormats = []whiteout.Format{whiteout.Overlay, whiteout.OverlayUser, whiteout.AUFS}
	allFormats     = append(slices.Clone(layeredFormats), whiteout.Flat)
)

// usable leaves out the format that only the real root can write.
func usable(formats []whiteout.Format) []whiteout.Format {
	return slices.DeleteFunc(slices.Clone(formats), func(f whiteout.Format) bool { return f == whiteout.Overlay && !testenv.IsRoot() })
}

func eachFormat(t *testing.T, formats []whiteout.Format, test func(t *testing.T, s *stack)) {
	for _, format := range formats {
		t.Run(format.String(), func(t *testing.T) {
			if testenv.NeedMount(t); format == whiteout.Overlay {
				testenv.NeedRoot(t)
			}
			test(t, newStack(t, format))
		})
	}
}

// stack is a growing pile of applied layers.
type stack struct {
	t       testing.TB
	format  whiteout.Format
	dir     string
	lowers  []string // topmost first
	blind   bool     // apply with neither Lowers nor Base
	ownRoot bool     // apply without ApplyRoot
	opts    whiteout.ApplyOptions
	names   int
	// mountOptions are those that tree mounts with.
	mountOptions string
}

func newStack(t testing.TB, format whiteout.Format) *stack {
	return &stack{t: t, format: format, dir: testenv.TempDir(t)}
}

// newStackInMemory spares tests with many mounts the syncs of a disk, where tmpfs
// has user xattrs.
func newStackInMemory(t testing.TB, format whiteout.Format) *stack {
	s := newStack(t, format)
	if kernelAtLeast(t, "6.6") {
		testenv.Tmpfs(t, s.dir, "mode=755")
	}
	return s
}

// sibling returns an empty stack in the same temporary directory.
func (s *stack) sibling(format whiteout.Format) *stack {
	return &stack{t: s.t, format: format, dir: s.newDir()}
}

func (s *stack) newPath() string {
	s.names++
	return fmt.Sprintf("%s/%d", s.dir, s.names)
}

func (s *stack) newDir() string {
	dir := s.newPath()
	assert.NilError(s.t, os.Mkdir(dir, 0o755))
	return dir
}

// options are those for the next layer.
func (s *stack) options() whiteout.ApplyOptions {
	opts := s.opts
	opts.Format, opts.SharedStore, opts.GuessParents, opts.ApplyRoot = s.format, true, s.blind, !s.ownRoot
	if !s.blind {
		opts.Lowers, opts.Base = s.lowers, len(s.lowers) == 0
	}
	return opts
}

func (s *stack) apply(layer []byte) (whiteout.ApplyResult, error) {
	dir, opts := s.newPath(), s.options()
	if s.format == whiteout.Flat {
		dir = s.dir + "/flat"
	}
	result, err := whiteout.Apply(s.t.Context(), dir, bytes.NewReader(layer), opts)
	if err == nil {
		s.lowers = append([]string{dir}, s.lowers...)
	}
	return result, err
}

// push applies a layer whose entries are separated by commas.
func (s *stack) push(entries string) whiteout.ApplyResult {
	s.t.Helper()
	result, err := s.apply(tarOf(s.t, entries))
	assert.NilError(s.t, err)
	return result
}

func tarOf(t testing.TB, entries string) []byte {
	return layertest.Tar(t, strings.FieldsFunc(entries, func(c rune) bool { return c == ',' })...)
}

// tree returns the merged view, through the kernel unless that lacks aufs.
func (s *stack) tree() layertest.Tree {
	s.t.Helper()
	switch {
	case s.format == whiteout.Flat:
		return layertest.Snapshot(s.t, s.lowers[0])
	case s.format == whiteout.AUFS && !hasAUFS():
		return mergeAsAUFS(s.t, s.lowers)
	}
	target := s.mount("", s.mountOptions)
	defer unmount(s.t, target)
	return layertest.Snapshot(s.t, target)
}

// mount uses the bare system call, so that these tests rest on the kernel alone.
func (s *stack) mount(upper, options string) string {
	s.t.Helper()
	target, fsType := s.newDir(), "overlay"
	data := "lowerdir=" + strings.Join(append(slices.Clone(s.lowers), s.newDir()), ":")
	if upper != "" {
		data += ",upperdir=" + upper + ",workdir=" + s.newDir()
	}
	switch s.format {
	case whiteout.OverlayUser:
		testenv.NeedKernel(s.t, testenv.UserXattr)
		data += ",userxattr"
	case whiteout.AUFS:
		if upper != "" {
			upper += "=rw:"
		}
		fsType, data = "aufs", "br:"+upper+strings.Join(s.lowers, "=ro+wh:")+"=ro+wh,acl,xino="+target+".xino"
	}
	assert.NilError(s.t, unix.Mount(fsType, target, fsType, 0, data+options), data+options)
	return target
}

func withoutRecord(names []string) []string {
	return slices.DeleteFunc(names, func(name string) bool { return name == record.File })
}

func unmount(t testing.TB, target string) { assert.NilError(t, unix.Unmount(target, 0)) }

func hasAUFS() bool {
	_, err := os.Stat("/sys/fs/aufs")
	return err == nil && testenv.IsRoot()
}

func needAUFS(t *testing.T) {
	if !hasAUFS() {
		testenv.Skip(t, "aufs", "the kernel has no aufs that this user can mount")
	}
}

// mergeAsAUFS shows branches as aufs does, quirks included: a marker in a root is
// ignored, directories merge across a file, the lowest of several markers wins,
// and some contents are errors.
func mergeAsAUFS(t testing.TB, branches []string) layertest.Tree {
	tree, firstNames := layertest.Tree{}, map[[2]uint64]string{}
	var merge func(dir string, branches []string)
	merge = func(dir string, branches []string) {
		var names []string
		for _, branch := range branches {
			names = append(names, layertest.List(t, branch+"/"+dir)...)
		}
		slices.Sort(names)
		for _, name := range slices.Compact(names) {
			if strings.HasPrefix(name, ".wh.") {
				continue
			}
			assert.Assert(t, len(name) <= 242, "aufs cannot look up %s", name)
			name = path.Join(dir, name)
			holders := aufsLookup(t, branches, name)
			if len(holders) == 0 {
				continue
			}
			file, inode := layertest.ReadFile(t, holders[0]+"/"+name)
			if file.SameInode = firstNames[inode]; file.SameInode == "" {
				firstNames[inode] = name
			}
			if tree[name] = file; file.Type == "dir" {
				merge(name, holders)
			}
		}
	}
	tree["."], _ = layertest.ReadFile(t, branches[0])
	merge(".", branches)
	return tree
}

func aufsLookup(t testing.TB, branches []string, name string) (holders []string) {
	var toLowestMarker []string
	for _, branch := range branches {
		info, err := os.Lstat(branch + "/" + name)
		if mark, markErr := os.Lstat(path.Join(branch, path.Dir(name), ".wh."+path.Base(name))); markErr == nil {
			assert.Assert(t, err != nil && mark.Mode().IsRegular(), "aufs fails on the whiteout of %s", name)
			break
		}
		if err != nil || len(holders) > 0 && !info.IsDir() {
			continue
		}
		if holders = append(holders, branch); !info.IsDir() {
			break
		}
		if _, err := os.Lstat(branch + "/" + name + "/.wh..wh..opq"); err == nil {
			toLowestMarker = holders
		}
	}
	if toLowestMarker != nil {
		return toLowestMarker
	}
	return holders
}

// kernelAtLeast is for behaviour that only the version can tell apart from a fault.
func kernelAtLeast(t testing.TB, version string) bool {
	var uname unix.Utsname
	assert.NilError(t, unix.Uname(&uname))
	parse := func(release string) []int {
		numbers := make([]int, 2)
		_, err := fmt.Sscanf(release, "%d.%d", &numbers[0], &numbers[1])
		assert.NilError(t, err)
		return numbers
	}
	return slices.Compare(parse(unix.ByteSliceToString(uname.Release[:])), parse(version)) >= 0
}
