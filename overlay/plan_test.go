package overlay

import (
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"strings"
	"testing"

	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/unionmount"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const defaults = "index=off,metacopy=off,redirect_dir=nofollow,"

func numbered(format string, n int) []string {
	names := make([]string, n)
	for i := range names {
		names[i] = fmt.Sprintf(format, i)
	}
	return names
}

func TestPlan(t *testing.T) {
	for name, tc := range map[string]struct {
		stack Stack
		flags uintptr
		data  string
	}{
		"writable": {
			Stack{Lowers: []string{"/a"}, Upper: "/u", Work: "/w"},
			0, defaults + "lowerdir=/a,upperdir=/u,workdir=/w",
		},
		"no upper, so nothing to index or sync": {
			Stack{Lowers: []string{"/a", "b"}, Volatile: true, Index: true},
			1, defaults + "lowerdir=/a:b",
		},
		"repeats": {
			Stack{Lowers: []string{"/a", "/b/", "//a/.", "/./b", "/x/../a"}},
			1, defaults + "lowerdir=/a:/b:/x/../a",
		},
		"separators": {
			Stack{Lowers: []string{`/a:b,c\d="e`}, Upper: "/u,seclabel", Work: "/w,context=x"},
			0, defaults + `lowerdir=/a\:b\,c\\d="e,upperdir=/u\,\seclabel,workdir=/w\,\context=x`,
		},
		"everything": {
			Stack{
				Lowers: []string{"/a"}, DataLowers: []string{"/d", "/e"}, Upper: "/u", Work: "/w",
				ReadOnly: true, NoSuid: true, NoDev: true, NoExec: true, Label: "u:r:t:s0:c1,c2",
				Volatile: true, Index: true, Metacopy: true, Xino: XinoAuto, Options: []string{"uuid=off"},
			},
			15, `context="u:r:t:s0:c1,c2",index=on,metacopy=on,redirect_dir=on,xino=auto,volatile,uuid=off,` +
				"lowerdir=/a::/d::/e,upperdir=/u,workdir=/w",
		},
	} {
		t.Run(name, func(t *testing.T) {
			calls, err := tc.stack.Plan("/t")
			assert.NilError(t, err)
			assert.DeepEqual(t, calls, []unionmount.Call{
				{Source: "overlay", Target: "/t", FSType: "overlay", Flags: tc.flags, Data: tc.data},
			})
		})
	}
}

func TestPlanFillsThePageExactly(t *testing.T) {
	const fixed = len(`context="l",` + defaults + "lowerdir=/a:/")
	s := Stack{Lowers: []string{"/a", "/" + strings.Repeat("b", 4095-fixed)}, Label: "l", PageSize: 4096}
	calls, err := s.Plan("/t")
	assert.NilError(t, err)
	assert.Equal(t, len(calls[0].Data), 4095)
	s.Lowers[1] += "b"
	calls, err = s.Plan("/t")
	assert.ErrorIs(t, err, unionmount.ErrDataTooLong)
	assert.Assert(t, calls == nil)
}

func TestPlanLimits(t *testing.T) {
	s := Stack{Lowers: numbered("/%d", MaxLowers), PageSize: 64 << 10}
	s.Lowers = append(s.Lowers, "/0", "/499")
	_, err := s.Plan("/t")
	assert.NilError(t, err)
	s.DataLowers = []string{"/data"}
	_, err = s.Plan("/t")
	assert.ErrorIs(t, err, unionmount.ErrTooManyLayers)

	spaces := Stack{Lowers: numbered("/%d"+strings.Repeat(" ", 200), 100), PageSize: 64 << 10}
	_, err = spaces.Plan("/t")
	assert.ErrorContains(t, err, "64 KiB")
}

func TestPlanRefuses(t *testing.T) {
	ids := []IDMap{{ContainerID: 0, HostID: 1000, Size: 1}}
	for want, change := range map[string]func(*Stack){
		"no Lowers":             func(s *Stack) { *s = Stack{} },
		`"" is empty`:           func(s *Stack) { s.Lowers = []string{"/a", ""} },
		"has a NUL":             func(s *Stack) { s.Upper = "/u\x00" },
		"Upper and Work":        func(s *Stack) { s.Work = "" },
		"UIDMap and GIDMap":     func(s *Stack) { s.UIDMap = ids },
		"need Mount":            func(s *Stack) { s.UIDMap, s.GIDMap = ids, ids },
		"RedirectDir \"on,x\"":  func(s *Stack) { s.RedirectDir = "on,x" },
		"Xino":                  func(s *Stack) { s.Xino = "yes" },
		"UserXattr rules out":   func(s *Stack) { s.UserXattr, s.Metacopy = true, true },
		"needs RedirectOn":      func(s *Stack) { s.Metacopy, s.RedirectDir = true, RedirectFollow },
		"FUSEProgram rules out": func(s *Stack) { s.FUSEProgram, s.Index = "x", true },
		"not one plain option":  func(s *Stack) { s.Options = []string{"uuid=on,lowerdir=/"} },
		"through a field":       func(s *Stack) { s.Options = []string{"lowerdir+=/"} },
		"label":                 func(s *Stack) { s.Label = `x",upperdir=/` },
		"page size":             func(s *Stack) { s.PageSize = -1 },
		"that the target cover": func(s *Stack) { *s = Stack{Lowers: []string{"/t/a"}} },
	} {
		s := Stack{Lowers: []string{"/a"}, Upper: "/u", Work: "/w"}
		change(&s)
		_, err := s.Plan("/t")
		assert.ErrorIs(t, err, fs.ErrInvalid, want)
		assert.ErrorContains(t, err, want)
	}
}

func TestKey(t *testing.T) {
	base := func() Stack { return Stack{Lowers: []string{"/a", "/b"}, Upper: "/u", Work: "/w"} }
	same := base()
	same.Lowers, same.Upper, same.PageSize = []string{"/a/", "/./b", "/a"}, "//u", 8192
	assert.Equal(t, same.Key(), base().Key())

	if cwd, err := os.Getwd(); runtime.GOOS != "windows" {
		assert.NilError(t, err)
		assert.Equal(t, Stack{Lowers: []string{"a"}}.Key(), Stack{Lowers: []string{cwd + "/a"}}.Key())
	}

	seen := map[string]int{base().Key(): -1}
	for i, change := range []func(*Stack){
		func(s *Stack) { s.Lowers = []string{"/b", "/a"} },
		func(s *Stack) { s.Lowers = []string{"/a:/b"} },
		func(s *Stack) { s.Lowers = []string{"/a"} },
		func(s *Stack) { s.Lowers, s.DataLowers = []string{"/a"}, []string{"/b"} },
		func(s *Stack) { s.Upper, s.Work = s.Work, s.Upper },
		func(s *Stack) { s.Upper, s.Work = "", "" },
		func(s *Stack) { s.Upper = "" },
		func(s *Stack) { s.Work = "" },
		func(s *Stack) { s.ReadOnly = true },
		func(s *Stack) { s.NoSuid = true },
		func(s *Stack) { s.NoDev = true },
		func(s *Stack) { s.NoExec = true },
		func(s *Stack) { s.NoAtime = true },
		func(s *Stack) { s.NoDirAtime = true },
		func(s *Stack) { s.StrictAtime = true },
		func(s *Stack) { s.Sync = true },
		func(s *Stack) { s.DirSync = true },
		func(s *Stack) { s.Label = "l" },
		func(s *Stack) { s.UserXattr = true },
		func(s *Stack) { s.Volatile = true },
		func(s *Stack) { s.Index = true },
		func(s *Stack) { s.Metacopy = true },
		func(s *Stack) { s.RedirectDir = RedirectOn },
		func(s *Stack) { s.RedirectDir = RedirectFollow },
		func(s *Stack) { s.Xino = XinoOn },
		func(s *Stack) { s.Options = []string{"uuid=off"} },
		func(s *Stack) {
			s.UIDMap, s.GIDMap = []IDMap{{ContainerID: 0, HostID: 1, Size: 1}}, []IDMap{{ContainerID: 0, HostID: 2, Size: 1}}
		},
		func(s *Stack) {
			s.UIDMap, s.GIDMap = []IDMap{{ContainerID: 0, HostID: 2, Size: 1}}, []IDMap{{ContainerID: 0, HostID: 1, Size: 1}}
		},
		func(s *Stack) { s.FUSEProgram = "fuse-overlayfs" },
	} {
		s := base()
		change(&s)
		other, taken := seen[s.Key()]
		assert.Assert(t, !taken, "changes %d and %d give one key", other, i)
		seen[s.Key()] = i
	}
}

func TestKeyComparesLabelsByMeaning(t *testing.T) {
	key := func(label string) string { return Stack{Lowers: []string{"/a"}, Label: label}.Key() }
	assert.Equal(t, key("u:r:t:s0:c345,c12"), key("u:r:t:s0:c12,c345"))
	assert.Assert(t, key("u:r:t:s0:c345,c12") != key("u:r:t:s0:c12,c346"))
}

func TestMissingFeature(t *testing.T) {
	all := Stack{Volatile: true, UserXattr: true, UIDMap: []IDMap{{ContainerID: 0, HostID: 1, Size: 1}}, DataLowers: []string{"/d"}}
	for v, want := range map[version]string{
		{4, 19}: "Volatile needs Linux 5.10, and this is 4.19", {5, 10}: "UserXattr", {5, 18}: "UIDMap",
		{6, 1}: "DataLowers needs", {6, 12}: "without Metacopy",
	} {
		assert.Check(t, is.Contains(missingFeature(all, v), want))
		assert.Equal(t, missingFeature(Stack{}, v), "")
	}
	assert.Equal(t, missingFeature(all, version{6, 16}), "")
}
