package overlay

import (
	"errors"
	"io/fs"
	"os"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/testenv"
)

func (f *fixture) setRecord(dir string, r record.Record) {
	f.Helper()
	file, err := os.Open(dir)
	assert.NilError(f, err)
	defer file.Close()
	assert.NilError(f, record.Write(int(file.Fd()), r))
}

func (f *fixture) record(dir string) record.Record {
	f.Helper()
	r, err := record.ReadPath(dir)
	assert.NilError(f, err)
	return r
}

func TestStackFindsItsUserXattr(t *testing.T) {
	testenv.NeedKernel(t, testenv.UserXattr)
	for _, recorded := range []int{0, 2} {
		f := newFixture(t)
		explicit := f.stack("l", 3)
		f.write(f.mkdir("l2/build")+"/key", "secret")
		assert.NilError(t, unix.Setxattr(f.mkdir("l1/build"), "user.overlay.opaque", []byte("y"), 0))
		f.setRecord(explicit.Lowers[recorded], record.Record{Format: record.OverlayUser})
		plain := explicit
		explicit.UserXattr, plain.UserXattr = true, false

		options, err := plain.MountOptions()
		assert.NilError(t, err)
		assert.Check(t, is.Contains(options, "userxattr"))
		assert.Equal(t, plain.Key(), explicit.Key())
		f.mount(plain)
		assert.Equal(t, f.list(f.target+"/build"), "")
		assert.NilError(t, explicit.Verify(t.Context(), f.target))
		assert.Equal(t, plain.Key(), explicit.Key())
		assert.Equal(t, f.record(plain.Upper).Format, record.OverlayUser)
	}
}

func TestRecordsThatRuleOutAMount(t *testing.T) {
	testenv.NeedRoot(t)
	ids := []IDMap{{HostID: 1000, Size: 10}}
	const upper, top, middle = -1, 0, 1
	for want, tc := range map[string]struct {
		layer  int
		record record.Record
		change func(*Stack)
	}{
		"format AUFS":        {top, record.Record{Format: record.AUFS}, nil},
		"calls for":          {top, record.Record{Format: record.Overlay}, func(s *Stack) { s.UserXattr = true }},
		"rules out Metacopy": {top, record.Record{Format: record.OverlayUser}, func(s *Stack) { s.Metacopy = true }},
		"unfinished":         {top, record.Record{Format: record.Overlay, Unfinished: true}, nil},
		"apply it again":     {upper, record.Record{Format: record.Overlay, Unfinished: true}, nil},
		"fuse-overlayfs has": {middle, record.Record{Format: record.Overlay, Own: record.FUSE}, nil},
		"holds host ids for": {upper, record.Record{Format: record.Overlay, UIDMap: ids, GIDMap: ids}, func(s *Stack) { *s = mapped(*s) }},
	} {
		f := newFixture(t)
		s := f.stack("l", 3)
		path := append([]string{s.Upper}, s.Lowers...)[tc.layer+1]
		f.setRecord(path, tc.record)
		if tc.layer == middle {
			f.setRecord(s.Lowers[top], record.Record{Format: record.Overlay, Below: tc.record.Own})
		}
		if tc.change != nil {
			tc.change(&s)
		}
		_, listErr := s.MountOptions()
		for _, err := range []error{f.fail(s), listErr} {
			expectFault(t, err, path)
			assert.ErrorContains(t, err, want)
		}
	}
}

func TestSharedFilesAreNeverWritten(t *testing.T) {
	f := newFixture(t)
	s := f.stack("l", 1)
	shared := record.Record{Format: s.format(), Shared: true}
	f.setRecord(s.Upper, shared)
	f.write(f.mkdir("source")+"/file", "data")
	assert.NilError(t, os.Link(f.dir+"/source/file", s.Upper+"/file"))
	assert.ErrorContains(t, f.fail(s), "shares its files")

	s.ReadOnly = true
	f.mount(s)
	f.unmount()
	assert.DeepEqual(t, f.record(s.Upper), shared)

	s.ReadOnly = false
	assert.NilError(t, os.RemoveAll(f.dir+"/source"))
	f.mount(s)
	assert.Assert(t, !f.record(s.Upper).Shared)
}

func TestFeatureBindsOnlyLayersThatUsedIt(t *testing.T) {
	testenv.NeedRoot(t)
	for want, use := range map[string]func(root string) error{
		"Metacopy":    func(root string) error { return os.Chmod(root+"/1", 0o600) },
		"RedirectDir": func(root string) error { return os.Rename(root+"/dir", root+"/moved") },
	} {
		f := newFixture(t)
		plain := f.stack("l", 1)
		f.mkdir("l0/dir")
		featured := plain
		featured.Metacopy = true
		for _, s := range []Stack{featured, plain} {
			f.mount(s)
			f.unmount()
		}
		f.mount(featured)
		assert.NilError(t, use(f.target))
		f.unmount()
		assert.ErrorContains(t, f.fail(plain), want)

		// The trait passes to each later upper, and so is noticed at any depth.
		for _, name := range []string{"second", "third"} {
			featured.Lowers = append([]string{featured.Upper}, featured.Lowers...)
			featured.Upper = f.mkdir(name)
			f.mount(featured)
			f.unmount()
		}
		expectFault(t, f.fail(Stack{Lowers: featured.Lowers}), plain.Upper, fs.ErrInvalid)
	}
}

func TestStampClaimsOnlyWhatIsKnown(t *testing.T) {
	f := newFixture(t)
	s, start := f.stack("l", 1), record.Now()
	wrong := s
	wrong.Options = []string{"nonsense"}
	assert.ErrorIs(t, f.fail(wrong), unix.EINVAL)
	assert.Assert(t, !f.record(s.Upper).Exists())

	f.mount(s)
	f.unmount()
	first := f.record(s.Upper)
	assert.Assert(t, !first.Begun.Before(start))
	assert.DeepEqual(t, first, record.Record{Format: s.format(), OnLowers: true, Mounted: true, Begun: first.Begun})
	f.mount(s)
	f.unmount()
	assert.DeepEqual(t, f.record(s.Upper), first)

	old := f.stack("old", 0)
	f.write(old.Upper+"/file", "from an earlier release")
	f.mount(old)
	assert.DeepEqual(t, f.record(old.Upper), record.Record{Format: s.format(), Mounted: true})
}

func TestUpperRemembersItsIDMaps(t *testing.T) {
	testenv.NeedRoot(t)
	testenv.NeedKernel(t, testenv.IDMappedLowers)
	f := newFixture(t)
	plain := f.stack("l", 1)
	for _, s := range []Stack{mapped(plain), plain} {
		f.mount(s)
		assert.Equal(t, f.owner(f.target+"/1"), [2]uint32{100000, 200000})
		f.unmount()
	}
	assert.DeepEqual(t, f.record(plain.Upper).UIDMap, mapped(plain).UIDMap)
	assert.Assert(t, f.record(plain.Upper).IDMappedLowers)

	overShifted := f.stack("s", 1)
	f.setRecord(overShifted.Lowers[0], record.Record{Format: record.Overlay, UIDMap: mapped(plain).UIDMap, GIDMap: mapped(plain).GIDMap})
	f.mount(overShifted)
	assert.DeepEqual(t, f.record(overShifted.Upper).GIDMap, mapped(plain).GIDMap)
	assert.Assert(t, !f.record(overShifted.Upper).IDMappedLowers)
}

func TestDamagedRecordIsRefused(t *testing.T) {
	f := newFixture(t)
	s := f.stack("l", 1)
	for text, want := range map[string]error{"2 nonsense\n": fs.ErrInvalid, "3 Overlay\n": errors.ErrUnsupported} {
		f.write(s.Lowers[0]+"/"+record.File, text)
		expectFault(t, f.fail(s), s.Lowers[0], want)
	}
}
