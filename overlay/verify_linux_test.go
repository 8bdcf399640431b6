package overlay

import (
	"errors"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
)

func (f *fixture) expectMismatch(s Stack, what string) {
	f.Helper()
	assert.ErrorIs(f, s.Verify(f.Context(), f.target), unionmount.ErrMismatch, what)
}

// expectOnly checks that no stack near s passes for the mount of s.
func (f *fixture) expectOnly(s Stack) {
	f.Helper()
	other, last := f.mkdir("other"), len(s.Lowers)-1
	ids := []IDMap{{ContainerID: 0, HostID: 1, Size: 1}}
	for what, change := range map[string]func(s *Stack){
		"no top":         func(s *Stack) { s.Lowers = s.Lowers[1:] },
		"no bottom":      func(s *Stack) { s.Lowers = s.Lowers[:last] },
		"one more":       func(s *Stack) { s.Lowers = append(s.Lowers, other) },
		"other bottom":   func(s *Stack) { s.Lowers[last] = other },
		"missing bottom": func(s *Stack) { s.Lowers[last] = other + "/missing" },
		"swapped":        func(s *Stack) { s.Lowers[last], s.Lowers[last-1] = s.Lowers[last-1], s.Lowers[last] },
		"data only":      func(s *Stack) { s.Lowers, s.DataLowers, s.FUSEProgram = s.Lowers[:last], s.Lowers[last:], "" },
		"other upper":    func(s *Stack) { s.Upper = other },
		"other work":     func(s *Stack) { s.Work = other },
		"no upper":       func(s *Stack) { *s = readOnly(*s) },
		"read-only":      func(s *Stack) { s.ReadOnly = true },
		"noexec":         func(s *Stack) { s.NoExec = true },
		"userxattr":      func(s *Stack) { s.UserXattr = !s.UserXattr },
		"volatile":       func(s *Stack) { s.Volatile = true },
		"label":          func(s *Stack) { s.Label = "u:r:t:s0" },
		"index":          func(s *Stack) { s.Index, s.FUSEProgram = true, "" },
		"metacopy":       func(s *Stack) { s.Metacopy, s.UserXattr, s.FUSEProgram = true, false, "" },
		"redirects":      func(s *Stack) { s.RedirectDir, s.UserXattr, s.FUSEProgram = RedirectOn, false, "" },
		"option":         func(s *Stack) { s.Options, s.FUSEProgram = []string{"default_permissions"}, "" },
		"mapped":         func(s *Stack) { s.UIDMap, s.GIDMap, s.FUSEProgram = ids, ids, "" },
	} {
		near := s
		near.Lowers = slices.Clone(s.Lowers)
		change(&near)
		if what == "userxattr" && s.UserXattr && s.FUSEProgram == "" {
			continue // the upper's record sets it again
		}
		f.expectMismatch(near, what)
	}
	assert.NilError(f, s.Verify(f.Context(), f.target))
}

func TestVerifyPassesOnlyThisStack(t *testing.T) {
	onEveryRoute(t, func(f *fixture) {
		for _, depth := range []int{3, orShort(320, 25)} {
			s := f.stack(strings.Repeat("x", 200), depth)
			assert.ErrorIs(f, s.Verify(f.Context(), f.target), procmounts.ErrNotMounted)
			f.mount(s)
			f.expectOnly(s)

			bottom := s.Lowers[depth-1]
			assert.NilError(f, os.RemoveAll(bottom))
			f.expectMismatch(s, "deleted layer")
			assert.NilError(f, os.Mkdir(bottom, 0o755))
			f.expectMismatch(s, "replaced layer")
			f.unmount()
		}
	})
}

func TestVerifyNoticesAReplacedTop(t *testing.T) {
	onEveryRoute(t, func(f *fixture) {
		for i, s := range []Stack{f.stack("a", 2), readOnly(f.stack("b", 2))} {
			top := []string{s.Upper, s.Lowers[0]}[i]
			f.mount(s)
			assert.NilError(f, os.Rename(top, top+".old"))
			assert.NilError(f, os.Mkdir(top, 0o755))
			f.expectMismatch(s, top)
			f.unmount()
		}
	})
}

func TestVerifyOtherNames(t *testing.T) {
	f := newFixture(t)
	s := f.stack("l", 3)
	f.mount(s)
	assert.NilError(t, os.Symlink(".", f.dir+"/link"))
	s.Lowers[1] = f.dir + "/link/l1"
	f.expectOnly(s)
	s.Xino = XinoOn
	f.expectMismatch(s, "an option that the table does not show")
}

func TestVerifyLooksAtTheTopmostMount(t *testing.T) {
	f := newFixture(t)
	s := f.stack("l", 2)
	f.mkdir("l0/sub")
	f.mount(s)
	mounted := f.target

	f.target = f.mkdir("bind")
	assert.NilError(t, unix.Mount(mounted, f.target, "", unix.MS_BIND, ""))
	assert.NilError(t, s.Verify(t.Context(), f.target))
	assert.NilError(t, unix.Mount("", f.target, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""))
	f.expectMismatch(s, "remounted")
	assert.NilError(t, unix.Mount(mounted+"/sub", f.target, "", unix.MS_BIND, ""))
	f.expectMismatch(s, "subdirectory")

	f.target = mounted
	assert.NilError(t, unix.Mount(f.table().Source, mounted, "tmpfs", 0, ""))
	f.expectMismatch(s, "covered")
}

func TestVerifyMountsMadeElsewhere(t *testing.T) {
	f := newFixture(t)
	s := f.stack("a:b,c\\d e\\054,seclabel", 3)
	calls, err := s.Plan(f.target)
	assert.NilError(t, err)
	assert.NilError(t, calls[0].Do())
	f.expectLayers(3)
	f.expectOnly(s)
	f.unmount()

	// Relative names meant something else where they were mounted.
	f.Chdir(f.dir)
	s = readOnly(f.stack("l", 2))
	calls, err = Stack{Lowers: []string{"l0", "l1"}, UserXattr: s.UserXattr}.Plan(f.target)
	assert.NilError(t, err)
	assert.NilError(t, calls[0].Do())
	f.expectMismatch(s, "short names")
}

func TestVerifyInAnotherProcess(t *testing.T) {
	const dirEnv = "OVERLAY_TEST_DIR"
	prefix := strings.Repeat("x", 250)
	if dir := os.Getenv(dirEnv); dir != "" {
		f := &fixture{T: t, dir: dir, target: dir + "/target"}
		at := dir + "/" + prefix
		f.expectOnly(Stack{Lowers: numbered(at+"%d", 40), Upper: at + "u", Work: at + "w", UserXattr: testenv.IsUserNS()})
		return
	}
	onEveryRoute(t, func(f *fixture) {
		f.mount(f.stack(prefix, 40))
		cmd := exec.Command("/proc/self/exe", "-test.v", "-test.run=^TestVerifyInAnotherProcess$")
		cmd.Env = append(os.Environ(), dirEnv+"="+f.dir)
		out, err := cmd.CombinedOutput()
		assert.NilError(f, err, string(out))
		assert.Assert(f, strings.Contains(string(out), "--- PASS"), string(out))
	})
}

// A newer version must still know the mounts that an older one left running.
func TestSourceNeverChanges(t *testing.T) {
	p, err := newSpec(Stack{Lowers: []string{"/a", "/b"}, Upper: "/u", Work: "/w", Label: "l"}, "")
	assert.NilError(t, err)
	assert.Equal(t, p.source(), "overlay-1b0baf8f988a8696.b4bfcadde51b6f2c7ce5f336256c1b71")
}

// FuzzEscape checks that whatever a plan escapes, the table's parser reads back.
func FuzzEscape(f *testing.F) {
	f.Add(`/a:b\`, `,context=::`)
	f.Fuzz(func(t *testing.T, lower, data string) {
		if lower == "" || data == "" {
			return
		}
		got := splitLowers(escape(lower) + "::" + escape(data))
		assert.Assert(t, slices.Equal(got, []directory{{role: roleLower, name: lower}, {role: roleData, name: data}}), got)
	})
}

func TestVerifyNoticesAReplacedTopAcrossFilesystems(t *testing.T) {
	for _, xino := range []XinoMode{XinoOff, XinoOn} {
		f := newFixture(t)
		other := f.mkdir("other")
		testenv.Tmpfs(t, other, "")
		single, writable, mixed := readOnly(f.stack("a", 1)), f.stack("b", 2), readOnly(f.stack("c", 2))
		writable.Lowers, mixed.Lowers[1] = []string{other}, other
		for top, s := range map[string]Stack{single.Lowers[0]: single, writable.Upper: writable, mixed.Lowers[0]: mixed} {
			s.Xino = xino
			f.mount(s)
			assert.NilError(t, errors.Join(os.Rename(top, top+".old"), os.Mkdir(top, 0o755)))
			f.expectMismatch(s, top)
			f.unmount()
		}
	}
}

func TestVerifyNoticesAReplacedDataLower(t *testing.T) {
	testenv.NeedRoot(t)
	f := newFixture(t)
	s, data := f.stack("l", 2), f.mkdir("data")
	s.DataLowers, s.Metacopy = []string{data}, true
	if !testenv.KernelHas(t, testenv.DataLowers) {
		assert.ErrorIs(t, f.fail(s), errors.ErrUnsupported)
		return
	}
	f.mount(s)
	assert.NilError(t, errors.Join(os.Remove(data), os.Mkdir(data, 0o755)))
	f.expectMismatch(s, data)
}

// The table is simulated, since labels need a policy.
func TestVerifyComparesLabelsByMeaning(t *testing.T) {
	const written, shown = "u:r:t:s0:c345,c12", "u:r:t:s0:c12,c345"
	f := newFixture(t)
	s := f.stack("l", 2)
	f.mount(s)
	verifyAs := func(label, source string) error {
		info := f.table()
		info.Source, info.VFSOptions = source, info.VFSOptions+`,context="`+shown+`"`
		s.Label = label
		p, err := s.resolvePaths()
		assert.NilError(t, err)
		return p.verify(info, f.target)
	}
	s.Label = written
	p, err := s.resolvePaths()
	assert.NilError(t, err)
	current := p.source()
	for _, source := range []string{"overlay", current} {
		assert.NilError(t, verifyAs(written, source))
		assert.ErrorIs(t, verifyAs("u:r:t:s0:c12", source), unionmount.ErrMismatch)
		assert.ErrorIs(t, verifyAs("", source), unionmount.ErrMismatch)
	}
	assert.NilError(t, verifyAs(shown, current))
}
