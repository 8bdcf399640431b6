package overlay

import (
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
)

// A fixture is a directory to build stacks in, and a route to mount them by.
type fixture struct {
	*testing.T
	dir, target string
	route       []route
}

// newFixture is for tests that mount the kernel's overlayfs.
func newFixture(t *testing.T) *fixture {
	t.Helper()
	if testenv.IsUserNS() {
		testenv.NeedKernel(t, testenv.UserXattr)
	}
	return newBareFixture(t)
}

func newBareFixture(t *testing.T) *fixture {
	t.Helper()
	testenv.NeedMount(t)
	f := &fixture{T: t, dir: testenv.TempDir(t), route: allRoutes()}
	f.target = f.mkdir("target")
	return f
}

func onEveryRoute(t *testing.T, test func(f *fixture)) {
	for name, route := range routes {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.route = route
			test(f)
		})
	}
}

// Features that only this package's tests ask for.
var (
	layersByPathDescriptor = testenv.Feature{Name: "layers as O_PATH descriptors", Major: 6, Minor: 15}
	dataLowersAlone        = testenv.Feature{Name: "data-only lowers without metacopy", Major: 6, Minor: 16}
	upperInsideLower       = testenv.Feature{Name: "an upper inside a lower", Major: 5, Minor: 13}
)

func (f *fixture) mkdir(name string) string {
	f.Helper()
	path := f.dir + "/" + name
	assert.NilError(f, os.MkdirAll(path, 0o755))
	return path
}

func (f *fixture) write(path, text string) {
	f.Helper()
	assert.NilError(f, os.WriteFile(path, []byte(text), 0o644))
}

func (f *fixture) read(path string) string {
	f.Helper()
	text, err := os.ReadFile(path)
	assert.NilError(f, err)
	return string(text)
}

func (f *fixture) list(dir string) string {
	f.Helper()
	entries, err := os.ReadDir(dir)
	assert.NilError(f, err)
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return strings.Join(names, " ")
}

// stack makes a writable stack whose directories' names begin with prefix.
// Layer i holds the files i and i+1, so that every neighbour's order shows.
func (f *fixture) stack(prefix string, depth int) Stack {
	f.Helper()
	s := Stack{Upper: f.mkdir(prefix + "u"), Work: f.mkdir(prefix + "w"), UserXattr: testenv.IsUserNS()}
	for i := range depth {
		lower := f.mkdir(prefix + strconv.Itoa(i))
		f.write(lower+"/"+strconv.Itoa(i), "hidden")
		f.write(lower+"/"+strconv.Itoa(i+1), strconv.Itoa(i))
		s.Lowers = append(s.Lowers, lower)
	}
	return s
}

func readOnly(s Stack) Stack {
	s.Upper, s.Work = "", ""
	return s
}

// expectLayers checks that the target shows a whole stack, in order.
func (f *fixture) expectLayers(depth int) {
	f.Helper()
	for i := range depth {
		assert.Equal(f, f.read(f.target+"/"+strconv.Itoa(i+1)), strconv.Itoa(i))
	}
	assert.Equal(f, len(strings.Fields(f.list(f.target))), depth+1)
}

func (f *fixture) try(s Stack) error {
	return publicError("mount", f.target, mount(f.Context(), s, f.target, f.route))
}

// mount checks on the way what holds for every mount.
func (f *fixture) mount(s Stack) {
	f.Helper()
	before := f.footprint()
	assert.NilError(f, f.try(s))
	before.Mounts++
	assert.Equal(f, f.footprint(), before)
	assert.NilError(f, s.Verify(f.Context(), f.target))
}

// fail returns the error of a mount that must fail and leave nothing behind.
func (f *fixture) fail(s Stack) error {
	f.Helper()
	before := f.footprint()
	err := f.try(s)
	assert.Assert(f, err != nil)
	assert.Equal(f, f.footprint(), before)
	return err
}

func (f *fixture) unmount() {
	f.Helper()
	assert.NilError(f, unionmount.Unmount(f.Context(), f.target, unionmount.UnmountOptions{}))
}

func (f *fixture) table() *procmounts.Info {
	f.Helper()
	info, err := procmounts.Lookup(f.target)
	assert.NilError(f, err)
	return info
}

type footprint struct {
	Mounts, Descriptors int
	Names, Cwd          string
}

func (f *fixture) footprint() footprint {
	f.Helper()
	mounts, err := mountinfo.GetMounts(nil) // containerd's parser, which fails on a line over 64 KiB
	assert.NilError(f, err)
	cwd, err := os.Readlink("/proc/self/cwd") // the user may be unable to walk that path
	assert.NilError(f, err)
	return footprint{len(mounts), len(strings.Fields(f.list(descriptorDir))), f.list(f.dir), cwd}
}

// orShort returns the size of a test's largest case.
func orShort(full, short int) int {
	if testing.Short() {
		return short
	}
	return full
}
