package overlay

import (
	"fmt"
	"io/fs"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"

	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/unionmount"
)

// randomStack returns a stack with any mixture of valid settings. Its directories
// come from newDir.
func randomStack(random *rand.Rand, newDir func() string) Stack {
	coin := func() bool { return random.IntN(2) == 0 }
	var s Stack
	for range 2 + random.IntN(5) {
		s.Lowers = append(s.Lowers, newDir())
	}
	if coin() {
		s.Upper, s.Work, s.Index, s.Volatile = newDir(), newDir(), coin(), coin()
	}
	for _, flag := range s.flagFields() {
		*flag.field = coin()
	}
	s.ReadOnly = s.ReadOnly || s.Upper == ""
	s.StrictAtime = s.StrictAtime && !s.NoAtime
	switch random.IntN(4) {
	case 0:
		s.UserXattr, s.Index = true, false
	case 1:
		s.RedirectDir, s.Metacopy = RedirectOn, coin()
	}
	if coin() {
		s.Options = []string{"default_permissions"}
	}
	return s
}

func randomName(random *rand.Rand, pieces ...string) string {
	name := ""
	for range random.IntN(4) {
		name += pieces[random.IntN(len(pieces))]
	}
	return name
}

var plainPieces = []string{"a", " ", "=", "\n", "\t", "054", "ro", "lowerdir=", "é", "\xff", "'", "#"}

func TestOptionsRoundTrip(t *testing.T) {
	for seed := range uint64(2000) {
		random, count := rand.New(rand.NewPCG(seed, 0)), 0
		newDir := func() string {
			count++
			return fmt.Sprintf("/%d%s", count, randomName(random, plainPieces...))
		}
		s := randomStack(random, newDir)
		s.Label = []string{"", "u:r:t:s0", "u:r:t:s0:c345,c12,c1"}[random.IntN(3)]
		s.Xino = []XinoMode{XinoDefault, XinoOff, XinoAuto, XinoOn}[random.IntN(4)]
		for i := range random.Uint32N(3) {
			s.DataLowers = append(s.DataLowers, newDir())
			s.UIDMap = append(s.UIDMap, IDMap{ContainerID: i * 10, HostID: 1000 + i*10, Size: 10})
			s.GIDMap = append(s.GIDMap, IDMap{ContainerID: i * 10, HostID: 4000000000 + i*10, Size: 5})
			s.Options = append(s.Options, "uuid=on")
		}
		list, err := s.MountOptions()
		assert.NilError(t, err, "seed %d", seed)
		parsed, err := ParseOptions(list)
		assert.NilError(t, err, "seed %d", seed)
		assert.Assert(t, reflect.DeepEqual(parsed, s), "seed %d: %q gives %+v", seed, list, parsed)
	}
}

func TestMountOptionsHaveNoPageBound(t *testing.T) {
	s := Stack{Lowers: numbered("/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots/%d/fs", MaxLowers)}
	list, err := s.MountOptions()
	assert.NilError(t, err)
	assert.Check(t, is.Contains(list, "lowerdir="+strings.Join(s.Lowers, ":")))
	s.Lowers = append(s.Lowers, "/more")
	_, err = s.MountOptions()
	assert.ErrorIs(t, err, unionmount.ErrTooManyLayers)
}

func TestMountOptionsRefuse(t *testing.T) {
	ids := []IDMap{{ContainerID: 0, HostID: 1000, Size: 10}}
	for want, change := range map[string]func(*Stack){
		`"/a:b"`:         func(s *Stack) { s.Lowers[0] = "/a:b" },
		`"/u:b"`:         func(s *Stack) { s.Upper = "/u:b" }, // containerd may make it a lower
		`"/w,ro"`:        func(s *Stack) { s.Work = "/w,ro" },
		`"/a\\"`:         func(s *Stack) { s.Lowers[0] = `/a\` },
		`"/a\""`:         func(s *Stack) { s.Lowers[0] = `/a"` },
		"absolute path":  func(s *Stack) { s.Lowers[0] = "a" },
		"/proc/self":     func(s *Stack) { s.Lowers[0] = "/proc/self/fd/3" },
		"bind mount":     func(s *Stack) { s.Lowers = nil },
		"one directory":  func(s *Stack) { s.Upper, s.Work = "", "" },
		"FUSEProgram":    func(s *Stack) { s.FUSEProgram = "x" },
		`"rbind"`:        func(s *Stack) { s.Options = []string{"rbind"} },
		"uidmap":         func(s *Stack) { s.Options = []string{"uidmap=0:1:1"} },
		"overlap":        func(s *Stack) { s.UIDMap, s.GIDMap = ids, append(ids, IDMap{ContainerID: 10, HostID: 1009, Size: 1}) },
		"highest id":     func(s *Stack) { s.UIDMap, s.GIDMap = ids, []IDMap{{ContainerID: 0, HostID: 1<<32 - 1, Size: 1}} },
		"option fsync":   func(s *Stack) { s.Volatile, s.Options = true, []string{"fsync=strict"} },
		"field Volatile": func(s *Stack) { s.Options = []string{"fsync=volatile"} },
		"StrictAtime":    func(s *Stack) { s.NoAtime, s.StrictAtime = true, true },
	} {
		s := Stack{Lowers: []string{"/a"}, Upper: "/u", Work: "/w"}
		change(&s)
		list, err := s.MountOptions()
		assert.ErrorIs(t, err, fs.ErrInvalid, want)
		assert.ErrorContains(t, err, want)
		assert.Assert(t, list == nil)
	}
}

func TestParseOptions(t *testing.T) {
	for text, want := range map[string]Stack{
		"": {},
		// containerd's overlay snapshotter, and podman's mountopt.
		"uidmap=0:1000:1,1:2000:5 gidmap=0:3000:6 workdir=/w upperdir=/u lowerdir=/b:/a index=off userxattr volatile": {
			Lowers: []string{"/b", "/a"}, Upper: "/u", Work: "/w", UserXattr: true, Volatile: true,
			UIDMap: []IDMap{{ContainerID: 0, HostID: 1000, Size: 1}, {ContainerID: 1, HostID: 2000, Size: 5}}, GIDMap: []IDMap{{ContainerID: 0, HostID: 3000, Size: 6}},
		},
		"nodev metacopy=on":                    {NoDev: true, Metacopy: true},
		"ro nosuid sync rw suid async noexec":  {NoExec: true},
		"defaults noatime strictatime":         {StrictAtime: true},
		"fsync=volatile redirect_dir=off":      {Volatile: true},
		"context=u:r:t:s0 nfs_export=on":       {Label: "u:r:t:s0", Index: true, Options: []string{"nfs_export=on"}},
		"nfs_export=on lowerdir=/a:/b":         {Lowers: []string{"/a", "/b"}, Options: []string{"nfs_export=on"}},
		"nodev fsync=0":                        {NoDev: true, Volatile: true},
		"volatile fsync=strict":                {Options: []string{"fsync=strict"}},
		"fsync=strict volatile":                {Volatile: true},
		"volatile fsync=1 nouserxattr":         {},
		"\tnodev\r \tlowerdir=/a\t":            {NoDev: true, Lowers: []string{"/a\t"}},
		"ro lowerdir=/a rw":                    {Lowers: []string{"/a"}},
		`lowerdir=/a\:b\,c\\054::/d::/e`:       {Lowers: []string{`/a:b,c\054`}, DataLowers: []string{"/d", "/e"}},
		"lowerdir+=/a:b,c datadir+=relative/d": {Lowers: []string{"/a:b,c"}, DataLowers: []string{"relative/d"}},
		// A mount table's, split at commas.
		`rw relatime rw seclabel context="u:r:t:s0:c1 c5 c9" lowerdir=/a\040\134\054:/b upperdir=/\134\134054 workdir=/w uuid=on`: {
			Lowers: []string{"/a ,", "/b"}, Upper: `/\054`, Work: "/w", Label: "u:r:t:s0:c1,c5,c9",
		},
	} {
		got, err := ParseOptions(strings.Split(text, " "))
		assert.NilError(t, err, text)
		assert.DeepEqual(t, got, want)
	}
}

func TestParseOptionsRefuses(t *testing.T) {
	for text, want := range map[string]string{
		"lowerdir=/a,ro":                    "unescaped comma",
		`lowerdir=/a\`:                      "middle of an escape",
		"lowerdir=":                         "empty",
		"lowerdir=/a:":                      "empty",
		"lowerdir=:/a":                      "empty",
		"lowerdir=/a:::/b":                  "data-only",
		"lowerdir=/a::/b:/c":                "after a data-only",
		"lowerdir=/a lowerdir=/b":           "twice",
		"lowerdir=/a lowerdir+=/b":          "mixed",
		"datadir+=/a":                       "no Lowers",
		"lowerdir=/a:17":                    "short name",
		"lowerdir+=/proc/self/fd/7":         "short name",
		"upperdir=/u":                       "Upper and Work",
		"uidmap=0:1:1":                      "UIDMap and GIDMap",
		"uidmap=0:1 gidmap=0:1:1":           "CONTAINER:HOST:SIZE",
		"uidmap=0:1:1:1 gidmap=0:1:1":       "CONTAINER:HOST:SIZE",
		"uidmap=0:1:0 gidmap=0:1:1":         "empty",
		"index=maybe":                       "malformed",
		"nodev,nosuid":                      "malformed",
		"xino=yes":                          "Xino",
		`context="u:r:t:s0:c1 nodev`:        "quote",
		"metacopy=on redirect_dir=nofollow": "contradicts",
		"userxattr metacopy=on":             "rules out",
		"rw rbind":                          "rbind",
		"rw idmapped":                       "idmapped",
	} {
		_, err := ParseOptions(strings.Split(text, " "))
		assert.ErrorIs(t, err, fs.ErrInvalid, text)
		assert.ErrorContains(t, err, want, text)
	}
}

// FuzzParseOptions checks that a list which is read and written again means the same.
func FuzzParseOptions(f *testing.F) {
	f.Add(`lowerdir=/a\040:/b::/c|upperdir=/u|workdir=/w|context="a|b"|noatime|metacopy=on|uidmap=0:1:2|gidmap=0:1:2`)
	f.Fuzz(func(t *testing.T, text string) {
		s, err := ParseOptions(strings.Split(text, "|"))
		if err != nil {
			return
		}
		list, err := s.MountOptions()
		if err != nil {
			return
		}
		again, err := ParseOptions(list)
		assert.NilError(t, err)
		assert.Equal(t, again.Key(), s.Key())
	})
}
