package overlay

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/internal/testenv"
)

// expectAnswers probes dir. Every answer is yes but those listed as no or as
// unknown, and those that may be anything.
func (f *fixture) expectAnswers(dir, no, unknown, anything string) Features {
	f.Helper()
	before, names := f.footprint(), f.list(dir)
	features, err := Probe(f.Context(), dir)
	assert.NilError(f, err)
	assert.Equal(f, f.footprint(), before)
	assert.Equal(f, f.list(dir), names)
	if runningVersion()[0] == 6 && runningVersion()[1] == 6 {
		anything += " LowerdirPlus" // backported part way through that series
	}
	fields := reflect.ValueOf(features)
	for i := range fields.NumField() {
		name := fields.Type().Field(i).Name
		if name == "FUSE" || fields.Field(i).Kind() != reflect.Interface {
			continue // see expectRecommended
		}
		answer, _ := fields.Field(i).Interface().(error)
		listed := func(list string) bool { return strings.Contains(" "+list+" ", " "+name+" ") }
		switch {
		case listed(anything):
		case listed(unknown):
			assert.Check(f, answer != nil && !isNo(answer), "%s should be unknown: %v", name, answer)
		case listed(no):
			assert.Check(f, isNo(answer), "%s should be no: %v", name, answer)
		default:
			assert.Check(f, answer, name)
		}
	}
	return features
}

// tooNew lists the features that this kernel is too old for.
func tooNew(t testing.TB) string {
	var names []string
	for name, feature := range map[string]testenv.Feature{
		"Volatile": testenv.Volatile, "UserXattr": testenv.UserXattr, "IDMap": testenv.IDMappedLowers,
		"DataLowers": testenv.DataLowers, "LowerdirPlus": testenv.LowerdirPlus, "EscapedXattrs": testenv.EscapedXattrs,
	} {
		if !testenv.KernelHas(t, feature) {
			names = append(names, name)
		}
	}
	return strings.Join(names, " ")
}

// mayVary lists the answers that depend on more than the kernel's version.
func (f *fixture) mayVary() string {
	st, err := statfs(f.dir)
	assert.NilError(f, err)
	if st.Type == unix.TMPFS_MAGIC && !testenv.KernelHas(f, testenv.TmpfsUserXattrs) {
		return "UserXattr IDMap"
	}
	return ""
}

const (
	needUpper = "TrustedXattr UserXattr Volatile Metacopy RedirectDir Index"
	needMount = needUpper + " Upper LowerdirPlus EscapedXattrs IDMap DataLowers"
)

func TestProbeAsRoot(t *testing.T) {
	testenv.NeedRoot(t)
	f := newFixture(t)
	features := f.expectAnswers(f.dir, tooNew(t), "", f.mayVary())
	assert.Assert(t, !features.NeedsUserXattr())
	f.expectRecommended(features, "Overlay", Stack{})
	assert.NilError(t, features.Defaults.Err)
	assert.Equal(t, features.Defaults.RedirectAlwaysFollow,
		f.read("/sys/module/overlay/parameters/redirect_always_follow") == "Y\n")
}

func TestProbeInUserNamespace(t *testing.T) {
	if !testenv.InUserNS(t) {
		return
	}
	f := newFixture(t)
	no := tooNew(t) + " TrustedXattr Metacopy RedirectDir Index IDMap"
	if !testenv.KernelHas(t, dataLowersAlone) {
		no += " DataLowers"
	}
	features := f.expectAnswers(f.dir, no, "", "")
	assert.Assert(t, features.NeedsUserXattr())
	f.expectRecommended(features, "OverlayUser", Stack{UserXattr: true})
}

func TestProbeWithoutPrivilege(t *testing.T) {
	if !testenv.Unprivileged(t) {
		return
	}
	f := &fixture{T: t, dir: testenv.TempDir(t)}
	no := "Mount"
	if !testenv.KernelHas(t, testenv.UnprivilegedWhiteouts) {
		no += " Whiteouts"
	}
	features := f.expectAnswers(f.dir, no, needMount, "")
	assert.ErrorIs(t, features.Mount, unix.EPERM)
	_, _, err := features.Recommend()
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, "fuse-overlayfs")
}

func TestProbeOnPoorFilesystems(t *testing.T) {
	testenv.NeedRoot(t)
	f := newFixture(t)
	ramfs := f.mkdir("ramfs")
	assert.NilError(t, unix.Mount("ramfs", ramfs, "ramfs", 0, ""))
	f.expectAnswers(ramfs, tooNew(t)+" Xattrs Whiteouts TrustedXattr UserXattr EscapedXattrs "+
		"Metacopy RedirectDir Index IDMap DataLowers", "", "")

	f.mount(f.stack("l", 1))
	features := f.expectAnswers(f.target, tooNew(t)+" Upper Whiteouts", needUpper, "Xattrs IDMap")
	assert.ErrorContains(t, features.Upper, "itself on an overlay")
}

func (f *fixture) expectSameAnswersWhenFull(dir string, fill func()) {
	f.Helper()
	want, err := Probe(f.Context(), dir)
	assert.NilError(f, err)
	fill()
	before, names := f.footprint(), f.list(dir)
	got, err := Probe(f.Context(), dir)
	assert.NilError(f, err)
	assert.Equal(f, f.footprint(), before)
	assert.Equal(f, f.list(dir), names)
	for name, answer := range got.answers() {
		wanted := *want.answers()[name]
		same := (*answer == nil) == (wanted == nil) && isNo(*answer) == isNo(wanted)
		mayLack := slices.Contains([]string{"IDMap", "EscapedXattrs", "DataLowers"}, name)
		assert.Check(f, same || mayLack && errors.Is(*answer, unix.ENOSPC), "%s is %v, and was %v", name, *answer, wanted)
	}
	assert.Equal(f, got.FUSEFormat, want.FUSEFormat)
}

func TestProbeOnAFullDisk(t *testing.T) {
	for _, fsType := range testenv.DiskFilesystems[:orShort(3, 1)] {
		t.Run(fsType, func(t *testing.T) {
			dir := testenv.LoopDir(t, fsType)
			newFixture(t).expectSameAnswersWhenFull(dir, func() { testenv.FillDisk(t, dir) })
		})
	}
}

func TestProbeWithoutInodesInUserNamespace(t *testing.T) {
	if !testenv.InUserNS(t) {
		return
	}
	f := newFixture(t)
	testenv.Tmpfs(t, f.target, "size=8m,nr_inodes=200")
	f.expectSameAnswersWhenFull(f.target, func() {
		for i := 0; os.Mkdir(fmt.Sprint(f.target, "/", i), 0o755) == nil; i++ {
			assert.Assert(t, i < 200)
		}
	})
}

func TestProbeClearsOnlyDeadProbes(t *testing.T) {
	f := newFixture(t)
	store := f.mkdir("store")
	live, err := newProbeDir(store)
	assert.NilError(t, err)
	defer live.Close()
	killed, err := (&prober{ctx: t.Context(), root: f.mkdir("store/" + probePrefix + "1"), userXattr: testenv.IsUserNS()}).newTrial()
	assert.NilError(t, err)
	assert.NilError(t, killed.mount())

	_, err = Probe(t.Context(), store)
	assert.NilError(t, err)
	assert.Equal(t, f.list(store), filepath.Base(live.Name()))
}

func TestProbeFlushesNoNeighbour(t *testing.T) {
	testenv.NeedKernel(t, testenv.Volatile)
	dir := testenv.LoopDir(t, "ext4")
	const text = "a neighbour's data, which nobody has asked to flush"
	assert.NilError(t, os.WriteFile(dir+"/neighbour", []byte(text), 0o644))
	assert.Assert(t, isUnwritten(t, dir+"/neighbour"))
	_, err := Probe(t.Context(), dir)
	assert.NilError(t, err)
	assert.Assert(t, isUnwritten(t, dir+"/neighbour"))
}

// isUnwritten reports whether ext4 has yet to choose a place for a file's first block.
func isUnwritten(t *testing.T, path string) bool {
	const fiemap, delayed = 0xc020660b, 4
	request := struct {
		start, length     uint64
		_, found, room, _ uint32
		_                 [5]uint64
		extentFlags       uint32
		_                 [3]uint32
	}{length: 1, room: 1}
	file, err := os.Open(path)
	assert.NilError(t, err)
	defer file.Close()
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, file.Fd(), fiemap, uintptr(unsafe.Pointer(&request)))
	assert.Equal(t, errno, unix.Errno(0))
	return request.found == 1 && request.extentFlags&delayed != 0
}

func TestProbeErrors(t *testing.T) {
	f := newFixture(t)
	features, err := Probe(t.Context(), f.dir+"/missing")
	assert.ErrorIs(t, err, fs.ErrNotExist)
	assert.ErrorIs(t, features.Index, fs.ErrNotExist)

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = Probe(ctx, f.target)
	assert.ErrorIs(t, err, context.Canceled)
	assert.Equal(t, f.list(f.target), "")
}

func TestRunningKernel(t *testing.T) {
	k, err := RunningKernel()
	assert.NilError(t, err)
	release, err := os.ReadFile("/proc/sys/kernel/osrelease")
	assert.NilError(t, err)
	assert.Equal(t, k.Release+"\n", string(release))
	_, err = Advisories(k, nil)
	assert.NilError(t, err)
}

// expectRecommended checks the recommendation, and that a container runs with it.
func (f *fixture) expectRecommended(features Features, format string, settings Stack) {
	f.Helper()
	gotFormat, s, err := throughJSON(f, features).Recommend()
	assert.NilError(f, err)
	assert.Equal(f, gotFormat, format)
	assert.DeepEqual(f, s, settings)
	dirs := f.stack("recommended", 2)
	s.Lowers, s.Upper, s.Work = dirs.Lowers, dirs.Upper, dirs.Work
	assert.NilError(f, s.Mount(f.Context(), f.target))
	defer f.unmount()
	assert.NilError(f, os.Remove(f.target+"/1"))
	assert.Equal(f, f.list(f.target), "0 2")
	assert.Equal(f, exists(s.Upper+"/.wh.1"), format == "AUFS")
}

func TestFUSEInUserNamespace(t *testing.T) {
	f := newFUSEFixture(t)
	if testenv.IsRoot() {
		// Not InUserNS: its user may not be allowed to open /dev/fuse.
		ids := []syscall.SysProcIDMap{{Size: 1}}
		cmd := exec.Command("/proc/self/exe", "-test.v", "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), "UNIONKIT_TEST_MODE=")
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER, UidMappings: ids, GidMappings: ids}
		out, err := cmd.CombinedOutput()
		assert.NilError(t, err, string(out))
		assert.Assert(t, is.Contains(string(out), "--- PASS"))
		return
	}
	features, err := Probe(t.Context(), f.dir)
	assert.NilError(t, err)
	switch {
	case features.Mount == nil: // from 5.11, or patched as Ubuntu's are
		assert.ErrorIs(t, features.FUSE, errNotTried)
		s := f.stack("l", 2)
		s.FUSEProgram = fuseProgram
		f.mount(s)
		f.expectLayers(2)
	case testenv.KernelHas(t, testenv.UnprivilegedWhiteouts):
		assert.ErrorContains(t, features.Mount, "5.11")
		f.expectRecommended(features, "OverlayUser", Stack{FUSEProgram: fuseProgram, UserXattr: true})
	default:
		f.expectRecommended(features, "AUFS", Stack{FUSEProgram: fuseProgram})
	}
}

// An overlay can hold neither an upper nor a whiteout device, which is how a user
// namespace finds every filesystem before Linux 5.8.
func TestRecommendFUSEWithoutWhiteoutDevices(t *testing.T) {
	testenv.NeedRoot(t)
	f := newFUSEFixture(t)
	f.mount(f.stack("l", 0))
	f.dir = f.target
	f.target = f.mkdir("target")
	features, err := Probe(t.Context(), f.dir)
	assert.NilError(t, err)
	f.expectRecommended(features, "AUFS", Stack{FUSEProgram: fuseProgram})

	t.Setenv("PATH", "/nowhere")
	features, err = Probe(t.Context(), f.dir)
	assert.NilError(t, err)
	assert.Equal(t, features.FUSEFormat, "AUFS")
	_, _, err = features.Recommend()
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorIs(t, err, exec.ErrNotFound)
	assert.ErrorContains(t, err, "itself on an overlay")
}

func TestFUSETrialWithWhiteoutDevices(t *testing.T) {
	f := newFUSEFixture(t)
	if testenv.IsUserNS() {
		testenv.NeedKernel(t, testenv.UnprivilegedWhiteouts)
	}
	if f.mayVary() != "" {
		testenv.NeedKernel(t, testenv.TmpfsUserXattrs)
	}
	p := &prober{ctx: t.Context(), root: f.dir}
	assert.NilError(t, p.run(nil, func(trial *trial) error {
		format, err := trial.fuse()
		assert.Check(t, is.Equal(format, "OverlayUser"))
		return err
	}))
	assert.NilError(t, p.leftovers)
}

func TestBreakdownsAreNotMissingFeatures(t *testing.T) {
	p := &prober{ctx: t.Context(), root: t.TempDir()}
	for errno, want := range map[unix.Errno]bool{
		unix.EIO: false, unix.EROFS: false, unix.ENOENT: false, unix.ESTALE: false, unix.ENOSPC: false,
		unix.EINVAL: true, unix.EPERM: true, unix.EOPNOTSUPP: true,
	} {
		answer := p.run(nil, func(*trial) error { return mountError("/lower", errno) })
		assert.ErrorIs(t, answer, errno)
		assert.Equal(t, isNo(answer), want, errno)
	}
}

func TestRecommendFUSEWithoutXattrs(t *testing.T) {
	testenv.NeedRoot(t)
	f := newFUSEFixture(t)
	ramfs := f.mkdir("ramfs")
	assert.NilError(t, unix.Mount("ramfs", ramfs, "ramfs", 0, ""))
	features, err := Probe(t.Context(), ramfs)
	assert.NilError(t, err)
	format, _, err := features.Recommend()
	assert.NilError(t, err)
	assert.Equal(t, format, "AUFS")
}
