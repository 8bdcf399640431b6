package overlay

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	mobymount "github.com/moby/sys/mount"
	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
)

// parseTable reads the mount on the target back from the kernel.
func (f *fixture) parseTable() (Stack, error) {
	info := f.table()
	return ParseOptions(strings.Split(info.Options+","+info.VFSOptions, ","))
}

// realStack returns a random stack that this user can mount on this kernel.
func (f *fixture) realStack(seed uint64, pieces ...string) Stack {
	random, count := rand.New(rand.NewPCG(seed, 1)), 0
	s := randomStack(random, func() string {
		count++
		return f.mkdir(fmt.Sprintf("%d-%d%s", seed, count, randomName(random, pieces...)))
	})
	s.Volatile = s.Volatile && testenv.KernelHas(f, testenv.Volatile)
	s.UserXattr = s.UserXattr && testenv.KernelHas(f, testenv.UserXattr)
	if testenv.IsUserNS() {
		s.UserXattr, s.Index, s.Metacopy, s.RedirectDir = true, false, false, RedirectOff
	}
	return s
}

// expectTableShows checks that the mount table reads back as s.
func (f *fixture) expectTableShows(s Stack) {
	f.Helper()
	parsed, err := f.parseTable()
	assert.NilError(f, err)
	// The table leaves out the module's defaults, and has no word for strictatime.
	defaults := readDefaults()
	assert.NilError(f, defaults.Err)
	if defaults.Index {
		parsed.Index = s.Index
	}
	if defaults.Metacopy || defaults.RedirectDir {
		parsed.Metacopy, parsed.RedirectDir = s.Metacopy, s.RedirectDir
	}
	parsed.StrictAtime = !parsed.NoAtime && !strings.Contains(f.table().Options, "relatime")
	parsed.Xino = s.Xino // older kernels show "off" where the module says "auto"
	assert.DeepEqual(f, parsed, s)
}

func TestMountTableRoundTrip(t *testing.T) {
	for _, route := range []string{"best", "append"} {
		f := newFixture(t)
		f.route = routes[route]
		for seed := range uint64(20) {
			s := f.realStack(seed, append(plainPieces, `\`, ",", ":", `\054`, ",context=")...)
			f.mount(s)
			f.expectTableShows(s)
			f.unmount()
		}
	}
}

// The table then says "ro" for the mount and "rw" for its filesystem.
func TestTableOfAReadOnlyBindIsReadOnly(t *testing.T) {
	f := newFixture(t)
	s := f.stack("l", 2)
	f.mount(s)
	assert.NilError(t, unix.Mount("", f.target, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))
	s.ReadOnly = true
	f.expectTableShows(s)
}

func TestMountOptionsMountThroughAnotherProgram(t *testing.T) {
	f := newFixture(t)
	for seed := range uint64(20) {
		s := f.realStack(seed, plainPieces...)
		list, err := s.MountOptions()
		assert.NilError(t, err)
		assert.NilError(t, mobymount.Mount("overlay", f.target, "overlay", strings.Join(list, ",")), "%q", list)
		f.expectTableShows(s)
		assert.NilError(t, s.Verify(t.Context(), f.target))
		f.unmount()
	}
}

func TestShortNamesInTheTableAreRefused(t *testing.T) {
	f := newFixture(t)
	f.route = routes["numbers"]
	f.mount(f.stack(strings.Repeat("x", 200), 30))
	_, err := f.parseTable()
	assert.ErrorContains(t, err, "short name")
}

func TestAtimeAndSyncFlags(t *testing.T) {
	const all = unix.ST_NOATIME | unix.ST_NODIRATIME | unix.ST_RELATIME | unix.ST_SYNCHRONOUS
	onEveryRoute(t, func(f *fixture) {
		plain := f.stack("l", 1)
		s := plain
		for want, field := range map[int64]*bool{
			unix.ST_NOATIME:                        &s.NoAtime,
			unix.ST_NODIRATIME | unix.ST_RELATIME:  &s.NoDirAtime,
			0:                                      &s.StrictAtime,
			unix.ST_SYNCHRONOUS | unix.ST_RELATIME: &s.Sync,
			unix.ST_RELATIME:                       &s.DirSync,
		} {
			*field = true
			f.mount(plain)
			f.expectMismatch(s, "a flag that the mount lacks")
			f.unmount()
			f.mount(s)
			f.expectMismatch(plain, "a flag that the stack lacks")
			var st unix.Statfs_t
			assert.NilError(f, unix.Statfs(f.target, &st))
			assert.Equal(f, int64(st.Flags)&all, want) //nolint:unconvert // 32 bits on some systems
			assert.Equal(f, strings.Contains(f.table().VFSOptions, "dirsync"), s.DirSync)
			f.unmount()
			*field = false
		}
		f.mount(plain)
		assert.NilError(f, unix.Mount("", f.target, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_NOATIME, ""))
		assert.NilError(f, plain.Verify(f.Context(), f.target))
	})
}

func TestUpperWithoutLowers(t *testing.T) {
	onEveryRoute(t, func(f *fixture) {
		s := f.stack("l", 0)
		s.Index = true // which must not tie Upper to the first mount's filler
		f.write(f.target+"/covered", "")
		for _, want := range []string{"", "new"} {
			f.mount(s)
			assert.Equal(f, f.list(f.target), want)
			f.write(f.target+"/new", "data")
			f.expectMismatch(Stack{Lowers: []string{s.Upper}, UserXattr: s.UserXattr}, "its upper as a lower")
			f.unmount()
		}
		assert.Equal(f, f.read(s.Upper+"/new"), "data")

		calls, err := s.Plan(f.target)
		assert.NilError(f, err)
		for _, call := range calls {
			assert.NilError(f, call.Do())
		}
		assert.Equal(f, f.list(f.target), "new")
		assert.NilError(f, s.Verify(f.Context(), f.target))
	})
}

func TestNewerOptionIsAskedForAndReadBack(t *testing.T) {
	f := newFixture(t)
	s := f.stack("l", 2)
	s.Options = []string{"fsync=strict"}
	if err := f.try(s); err != nil { // the kernel's own refusal, if it is too old
		assert.ErrorIs(t, err, unix.EINVAL)
		return
	}
	f.expectTableShows(s)
}
