package aufs

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func mkdir(t *testing.T, dir string) string {
	t.Helper()
	assert.NilError(t, os.MkdirAll(dir, 0o755))
	return dir
}

// newStack makes a writable stack whose names are as long as Docker's.
func newStack(t *testing.T, depth int) (s Stack, target string) {
	dir := testenv.TempDir(t)
	for _, name := range names("/%064d", depth) {
		s.Lowers = append(s.Lowers, mkdir(t, dir+name))
	}
	s.Upper = mkdir(t, dir+"/upper")
	return s, mkdir(t, dir+"/target")
}

func specsOf(s Stack) []string {
	var specs []string
	if s.Upper != "" && !s.ReadOnly {
		specs = append(specs, s.Upper+"=rw")
	} else if s.Upper != "" {
		specs = append(specs, s.Upper+"=ro+wh")
	}
	for _, lower := range s.Lowers {
		if !slices.Contains(specs, lower+"=ro+wh") {
			specs = append(specs, lower+"=ro+wh")
		}
	}
	return specs
}

func openDescriptors(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	assert.NilError(t, err)
	return len(entries)
}

func TestRandomStacksOnTheFakeKernel(t *testing.T) {
	dir := testenv.TempDir(t)
	upper := mkdir(t, dir+"/upper")
	t.Chdir(dir) // relative names are short enough to fill the table before the page
	random := rand.New(rand.NewPCG(39107, 0))
	var pools [4][]string
	for i := range 150 {
		odd := []string{",", ":", "=", `"`, `\`, " ", "\n", ",context="}[i%8]
		pools[0] = append(pools[0], mkdir(t, fmt.Sprint(i)))
		pools[1] = append(pools[1], mkdir(t, fmt.Sprintf("%064d", i)))
		pools[2] = append(pools[2], mkdir(t, fmt.Sprint(i, odd, "x")))
		pools[3] = append(pools[3], mkdir(t, fmt.Sprint(i, strings.Repeat("n", 1+random.IntN(200)))))
	}
	descriptors := openDescriptors(t)
	flip := func() bool { return random.IntN(2) == 0 }
	for round := range testRounds(400) {
		k := newFakeKernel(t)
		k.pageSize, k.maxBranches = []int{4096, 4096, 400 + random.IntN(3696)}[round%3], 511
		s := Stack{PageSize: k.pageSize, ReadOnly: flip(), NoSuid: flip(), NoDev: flip(), NoExec: flip(), DirectIO: flip()}
		if flip() {
			s.Upper, s.Label = upper, label
		}
		absolute := s
		for range 1 + random.IntN(300) {
			name := pools[random.IntN(1+round%4)][random.IntN(150)]
			s.Lowers, absolute.Lowers = append(s.Lowers, name), append(absolute.Lowers, dir+"/"+name)
		}

		assert.NilError(t, s.mountWith(t.Context(), k, dir), "round %d", round)
		assert.Equal(t, len(k.mounts), 1)
		m := k.mounts[0]
		assert.Assert(t, slices.Equal(m.branches, specsOf(absolute)), "round %d: %q", round, m.branches)
		assert.Equal(t, m.label, s.Label)
		for flag, want := range map[uintptr]bool{
			unix.MS_RDONLY: s.ReadOnly || s.Upper == "", unix.MS_NOSUID: s.NoSuid, unix.MS_NODEV: s.NoDev, unix.MS_NOEXEC: s.NoExec,
		} {
			assert.Equal(t, m.flags&flag != 0, want)
		}
		assert.Equal(t, slices.Contains(m.options, "dio"), s.DirectIO)
		assertNoRoomLeft(t, k.calls, k.pageSize)
	}
	assert.Equal(t, openDescriptors(t), descriptors)
}

func testRounds(n int) int {
	if testing.Short() {
		return n / 20
	}
	return n
}

// assertNoRoomLeft checks that no call could have taken the next one's first branch.
func assertNoRoomLeft(t *testing.T, calls []unionmount.Call, pageSize int) {
	t.Helper()
	for i, call := range calls[:len(calls)-1] {
		next, _, _ := strings.Cut(calls[i+1].Data, ",")
		entries := strings.Count(call.Data, "append:")
		if i == 0 {
			next = strings.TrimPrefix(next, "append:")
			_, rest, _ := strings.Cut(call.Data, "br:")
			entries = 1 + strings.Count(rest, ":") + strings.Count(rest, ",")
		}
		assert.Assert(t, entries == 84 || len(call.Data)+1+len(next) >= pageSize, "call %d has room: %s", i, call.Data)
	}
}

func TestPlanForLargerPages(t *testing.T) {
	s, target := newStack(t, 126)
	for _, s.PageSize = range []int{16 << 10, 64 << 10} {
		k := newFakeKernel(t)
		k.pageSize = s.PageSize
		calls, err := s.Plan(target)
		assert.NilError(t, err)
		for _, call := range calls {
			assert.NilError(t, k.mount(call))
		}
		assert.DeepEqual(t, k.mounts[0].branches, specsOf(s))
		assertNoRoomLeft(t, calls, s.PageSize)
	}
}

func TestFailureLeavesOnlyEarlierMounts(t *testing.T) {
	s, target := newStack(t, 100)
	for name, c := range map[string]struct {
		arrange func(k *fakeKernel, s *Stack, cancel func())
		want    error
		path    string
	}{
		"missing lower": {func(_ *fakeKernel, s *Stack, _ func()) { s.Lowers[90] = target + "/no" }, unix.ENOENT, target + "/no"},
		"not a folder":  {func(_ *fakeKernel, s *Stack, _ func()) { s.Lowers[90] = os.DevNull }, unix.ENOTDIR, os.DevNull},
		"first call":    {func(_ *fakeKernel, s *Stack, _ func()) { s.Lowers[0] = mkdir(t, s.Upper+"/in") }, unix.EINVAL, s.Upper + "/in"},
		"last call":     {func(_ *fakeKernel, s *Stack, _ func()) { s.Lowers[99] = mkdir(t, s.Upper+"/in") }, unix.EINVAL, s.Upper + "/in"},
		"too deep": {func(_ *fakeKernel, s *Stack, _ func()) {
			more, _ := newStack(t, 27)
			s.Lowers = append(s.Lowers, more.Lowers...)
		}, unionmount.ErrTooManyLayers, target},
		"cancelled": {func(k *fakeKernel, _ *Stack, cancel func()) {
			k.afterCall = func(int) error { cancel(); return nil }
		}, context.Canceled, target},
	} {
		t.Run(name, func(t *testing.T) {
			k, earlier := newFakeKernel(t), new(fakeMount)
			k.push(earlier)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			s := Stack{Lowers: slices.Clone(s.Lowers), Upper: s.Upper}
			c.arrange(k, &s, cancel)
			err := s.mountWith(ctx, k, target)
			assert.ErrorIs(t, err, c.want)
			assert.Equal(t, pathAtFault(t, err), c.path)
			assert.Assert(t, slices.Equal(k.mounts, []*fakeMount{earlier}))
		})
	}
}

func TestHalfBuiltMountRemovedFromOutside(t *testing.T) {
	s, target := newStack(t, 100)
	k, earlier := newFakeKernel(t), new(fakeMount)
	k.push(earlier)
	k.afterCall = func(calls int) error {
		if calls == 2 {
			return k.detach(target)
		}
		return nil
	}
	assert.ErrorIs(t, s.mountWith(t.Context(), k, target), errDisplaced)
	assert.Assert(t, slices.Equal(k.mounts, []*fakeMount{earlier}))
}

func TestAutoOptionsFollowTheKernel(t *testing.T) {
	s, target := newStack(t, 1)
	xinos := make(map[string]bool)
	for lacks, want := range map[string]string{"": "dirperm1 acl", "acl": "dirperm1", "dirperm1": "acl", "acl dirperm1": ""} {
		k := newFakeKernel(t)
		k.lacks = strings.Fields(lacks)
		assert.NilError(t, s.mountWith(t.Context(), k, target))
		options := k.mounts[0].options
		assert.Equal(t, strings.Join(options[1:], " "), want)
		assert.Assert(t, strings.HasPrefix(options[0], "xino=/") && !xinos[options[0]])
		xinos[options[0]] = true
	}
	k := newFakeKernel(t)
	k.lacks, s.DirPerm1 = []string{"dirperm1"}, On
	assert.ErrorIs(t, s.mountWith(t.Context(), k, target), unix.EINVAL)
}

func TestMissingOptionIsUnsupportedAndNamed(t *testing.T) {
	s, target := newStack(t, 2)
	s.ACL, s.DirPerm1 = On, On
	for _, option := range []string{"acl", "dirperm1"} {
		k := newFakeKernel(t)
		k.lacks = []string{option}
		err := s.mountWith(t.Context(), k, target)
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorContains(t, err, "no "+option+" option")
		assert.Equal(t, len(k.mounts), 0)
	}
	s.Lowers[0] = mkdir(t, s.Lowers[1]+"/overlapping")
	err := s.mountWith(t.Context(), newFakeKernel(t), target)
	assert.ErrorIs(t, err, unix.EINVAL)
	assert.Assert(t, !errors.Is(err, errors.ErrUnsupported), err)
}

// missingOption relies on this, which is the same for every filesystem.
func TestMountOnAFileOnlyChecksTheOptions(t *testing.T) {
	testenv.NeedMount(t)
	assert.ErrorIs(t, unionmount.Call{Target: os.DevNull, FSType: "tmpfs", Data: "mode=700"}.Do(), unix.ENOTDIR)
	assert.ErrorIs(t, unionmount.Call{Target: os.DevNull, FSType: "tmpfs", Data: "dirperm1"}.Do(), unix.EINVAL)
}

func TestErrorsHaveOneType(t *testing.T) {
	s, target := newStack(t, 1)
	_, branchesErr := Branches(target)
	errs := []error{branchesErr, s.Verify(t.Context(), target), Flush(t.Context(), target, FlushOptions{}), Probe(t.Context(), "")}
	for _, bad := range []Stack{
		{},
		{Lowers: []string{""}},
		{Upper: s.Upper, Label: `"`},
		{Upper: s.Upper, PageSize: -1},
		{Upper: s.Upper, Xino: strings.Repeat("x", 1<<16)},
	} {
		_, planErr := bad.Plan(target)
		errs = append(errs, planErr, bad.Mount(t.Context(), target))
	}
	for _, err := range errs {
		var failure *unionmount.Error
		assert.Assert(t, errors.As(err, &failure), err)
	}
}

func TestLabelsAreComparedByMeaning(t *testing.T) {
	shown := &procmounts.Info{FSType: "aufs", Root: "/", Options: "rw", VFSOptions: `rw,context="u:r:t:s0:c1.c3,c345",si=1`}
	given := Stack{Upper: "/u", Label: "u:r:t:s0:c345,c3,c2,c1"}
	assert.Equal(t, given.compareOptions(shown), "")
	assert.Equal(t, given.Key(), Stack{Upper: "/u", Label: "u:r:t:s0:c1.c3,c345"}.Key())
}

func TestXinoGoesWhereAUFSAcceptsIt(t *testing.T) {
	dir := testenv.TempDir(t)
	good, readOnly, ramfs := mkdir(t, dir+"/good"), mkdir(t, dir+"/ro"), mkdir(t, dir+"/ramfs")
	testenv.Tmpfs(t, good, "")
	testenv.Tmpfs(t, readOnly, "ro")
	assert.NilError(t, unix.Mount("", ramfs, "ramfs", 0, ""))
	bad := []string{dir + "/missing", readOnly, ramfs, mkdir(t, good+"/a,b")}
	_, err := newXinoName(bad...)
	assert.ErrorContains(t, err, "set Stack.Xino")
	name, err := newXinoName(append(bad, good)...)
	assert.NilError(t, err)
	assert.Assert(t, strings.HasPrefix(name, good+"/.xino"))
}

func TestVerifyOfOtherFilesystems(t *testing.T) {
	s, target := newStack(t, 1)
	assert.ErrorIs(t, s.Verify(t.Context(), target), procmounts.ErrNotMounted)
	testenv.Tmpfs(t, target, "")
	assert.ErrorIs(t, s.Verify(t.Context(), target), unionmount.ErrMismatch)
	_, err := Branches(target)
	assert.ErrorIs(t, err, unionmount.ErrMismatch)
	assert.ErrorIs(t, Flush(t.Context(), target, FlushOptions{}), unionmount.ErrMismatch)
}

func TestVerifyComparesLabels(t *testing.T) {
	for shown, want := range map[string]string{"": "", ",context=u:r:t:s0": "u:r:t:s0", `,context="` + label + `"`: label} {
		info := &procmounts.Info{FSType: "aufs", Root: "/", Options: "rw", VFSOptions: "rw" + shown + ",si=1"}
		assert.Equal(t, Stack{Upper: "/u", Label: want}.compareOptions(info), "")
		assert.Assert(t, Stack{Upper: "/u", Label: "other"}.compareOptions(info) != "")
	}
}

func TestProbesAgreeWithMount(t *testing.T) {
	testenv.NeedRoot(t)
	dir := testenv.TempDir(t)
	s, target := newStack(t, 1)
	answers := []error{Supported(), Probe(t.Context(), dir), s.Mount(t.Context(), target)}
	for _, answer := range answers {
		if testenv.HasAUFS(t) {
			assert.NilError(t, answer)
		} else {
			assert.ErrorIs(t, answer, errors.ErrUnsupported)
		}
	}
	assertEntries(t, dir, 0)
}

func assertEntries(t *testing.T, dir string, want int) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	assert.NilError(t, err)
	assert.Equal(t, len(entries), want)
}

func TestProbeSaysNoInAUserNamespace(t *testing.T) {
	if !testenv.InUserNS(t) {
		return
	}
	dir := testenv.TempDir(t)
	assert.ErrorIs(t, Probe(t.Context(), dir), errors.ErrUnsupported)
	assertEntries(t, dir, 0)
}

func TestUpperIsMountedOnce(t *testing.T) {
	s, target := newStack(t, 1)
	k := newFakeKernel(t)
	assert.NilError(t, s.mountWith(t.Context(), k, target))
	for _, other := range []Stack{s, {Lowers: []string{s.Upper, s.Lowers[0]}}} {
		ctx, cancel := context.WithCancel(t.Context())
		k.onUppers = cancel // so that it does not wait
		err := other.mountWith(ctx, k, target)
		assert.ErrorIs(t, err, unix.EBUSY)
		assert.Equal(t, pathAtFault(t, err), s.Upper)
	}
	assert.NilError(t, k.detach(target))
	assert.NilError(t, s.mountWith(t.Context(), k, target))
}

func TestRecordsAreObeyedAndWritten(t *testing.T) {
	for want, text := range map[string]string{"fuse-overlayfs": "2 AUFS fuse\n", "format Overlay": "2 Overlay\n", "unfinished": ""} {
		s, target := newStack(t, 2)
		for _, dir := range []string{s.Lowers[0], s.Upper} {
			assert.NilError(t, os.WriteFile(dir+"/"+record.File, []byte(text), 0o644))
			err := s.mountWith(t.Context(), newFakeKernel(t), target)
			assert.ErrorContains(t, err, want)
			assert.Equal(t, pathAtFault(t, err), dir)
			assert.NilError(t, os.Remove(dir+"/"+record.File))
		}
	}
	s, target := newStack(t, 2)
	k := newFakeKernel(t)
	k.maxBranches = 1
	assert.ErrorIs(t, s.mountWith(t.Context(), k, target), unix.ENOSPC)
	assertEntries(t, s.Upper, 0)
	assert.NilError(t, s.mountWith(t.Context(), newFakeKernel(t), target))
	r, err := record.ReadPath(s.Upper)
	assert.NilError(t, err)
	assert.Assert(t, r.Format == record.AUFS && r.OnLowers && !r.Begun.IsZero(), r)

	assert.NilError(t, os.WriteFile(s.Upper+"/"+record.File, []byte("2 AUFS shared\n"), 0o644))
	assert.NilError(t, errors.Join(os.WriteFile(s.Upper+"/file", nil, 0o644), os.Link(s.Upper+"/file", target+"/other name")))
	assert.ErrorContains(t, s.mountWith(t.Context(), newFakeKernel(t), target), "shares its files")
}
