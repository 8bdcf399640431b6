package whiteout_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/whiteout"
)

// fuseMode is a way for fuse-overlayfs to write whiteouts.
type fuseMode struct {
	format whiteout.Format
	files  bool // as where it may not make devices
}

// eachFUSEMode runs test as root and as root of a user namespace, with the first
// fuse-overlayfs on PATH.
func eachFUSEMode(t *testing.T, test func(t *testing.T, mode fuseMode)) {
	testenv.NeedProgram(t, "fuse-overlayfs")
	run := func(t *testing.T, formats ...whiteout.Format) {
		if err := unix.Access("/dev/fuse", unix.R_OK|unix.W_OK); err != nil {
			testenv.Skip(t, "fuse", err.Error())
		}
		for _, format := range formats {
			t.Run(format.String()+"-devices", func(t *testing.T) { test(t, fuseMode{format, false}) })
			t.Run(format.String()+"-files", func(t *testing.T) { test(t, fuseMode{format, true}) })
		}
	}
	t.Run("root", func(t *testing.T) {
		testenv.NeedRoot(t)
		run(t, layeredFormats...)
	})
	t.Run("rootless", func(t *testing.T) {
		testenv.NeedKernel(t, testenv.UnprivilegedWhiteouts)
		if testenv.InUserNSWithIDs(t, 1) {
			run(t, whiteout.OverlayUser, whiteout.AUFS)
		}
	})
}

// throughFUSE calls use with a mount of the stack.
func (s *stack) throughFUSE(upper string, mode fuseMode, use func(target string)) {
	s.t.Helper()
	target := s.newDir()
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", strings.Join(s.lowers, ":"), upper, s.newDir())
	cmd := exec.Command("fuse-overlayfs", "-o", options, target)
	if mode.files {
		cmd.Env = append(os.Environ(), "FUSE_OVERLAYFS_DISABLE_OVL_WHITEOUT=1")
	}
	out, err := cmd.CombinedOutput()
	assert.NilError(s.t, err, "%s", out)
	defer unmount(s.t, target)
	use(target)
}

func TestDiffRecognisesFUSE(t *testing.T) {
	eachFUSEMode(t, func(t *testing.T, mode fuseMode) {
		s := newStack(t, mode.format)
		s.push("d/old, etc/edited, etc/gone")
		upper := s.newDir()
		s.throughFUSE(upper, mode, func(target string) {
			shell(t, target, "rm -r d etc/gone; mkdir -p d/a/b; echo 1 >>etc/edited")
		})
		// Versions differ in which new directories they mark.
		opts := whiteout.DiffOptions{Format: s.format, Lowers: s.lowers, SkipUnchanged: true}
		const want = "d/, d/.wh..wh..opq, d/a/, d/a/b/, etc/, etc/.wh.gone, etc/edited"
		for _, opts.FUSE = range []bool{false, true} {
			if !opts.FUSE && mode.files && s.format != whiteout.AUFS {
				err := s.diffError(upper, s.lowers)
				assert.ErrorIs(t, err, whiteout.ErrUnrepresentable)
				assert.ErrorContains(t, err, "set FUSE")
				continue
			}
			if !opts.FUSE && !mode.files && s.format == whiteout.AUFS {
				continue // where a 0:0 device is a device
			}
			assert.Equal(t, describeTar(t, s.diff(upper, opts)), want)
			result, err := whiteout.Changes(t.Context(), upper, opts)
			assert.NilError(t, err)
			assert.Equal(t, fmt.Sprint(result.Changes), "[{C d} {A d/a} {A d/a/b} {D d/old} {C etc} {C etc/edited} {D etc/gone}]")
		}
	})
}

// fuse-overlayfs is the oracle. Each round's layer becomes a lower of the next.
func TestRandomFUSEChangesSurviveDiffAndApply(t *testing.T) {
	eachFUSEMode(t, func(t *testing.T, mode fuseMode) {
		if testing.Short() && mode.format != whiteout.OverlayUser {
			return // each round takes two mounts, which is slow in a virtual machine
		}
		for seed := range max(seeds(10)/2, 1) {
			t.Run(fmt.Sprint(seed), func(t *testing.T) { roundTripFUSE(t, rand.New(rand.NewPCG(seed, 17)), mode) })
		}
	})
}

func roundTripFUSE(t *testing.T, r *rand.Rand, mode fuseMode) {
	const base = "a/a/a data=1, a/a/b, a/b data=2 x:user.k=v, a/c/c data=3, b/a/b data=4, b/b, b/c link=../a, c data=5"
	live := newStackInMemory(t, mode.format)
	applied, converted := live.sibling(whiteout.Flat), live.sibling(whiteout.AUFS)
	for _, s := range []*stack{live, applied, converted} {
		s.push(base)
	}
	for range 3 {
		upper := live.newDir()
		live.throughFUSE(upper, mode, func(target string) {
			for range 15 {
				editor{t: t, random: r}.change(target)
			}
		})
		layer := live.diff(upper, whiteout.DiffOptions{Lowers: live.lowers, FUSE: true})
		_, err := applied.apply(layer)
		assert.NilError(t, err)
		dir := converted.newPath()
		opts := whiteout.ConvertOptions{SharedStore: true, From: mode.format, To: whiteout.AUFS, FUSE: true, Lowers: converted.lowers}
		assert.NilError(t, whiteout.Convert(t.Context(), dir, upper, opts))
		converted.lowers = append([]string{dir}, converted.lowers...)
		asAUFS := mergeAsAUFS(t, converted.lowers)

		// With its origin, a copied-up file can show as another name of the lower one.
		for name := range layertest.Snapshot(t, upper) {
			_ = unix.Lremovexattr(upper+"/"+name, "user.fuseoverlayfs.origin")
		}
		live.throughFUSE(upper, mode, func(target string) {
			seen := layertest.Snapshot(t, target)
			assertSameTree(t, applied.tree(), seen)
			assertSameTree(t, asAUFS, seen)
		})
		_, err = live.apply(layer)
		assert.NilError(t, err)
		// A second mount does not show what the container saw of a lower file with several names.
		if strings.Contains(applied.tree().String(), " hard=") {
			return
		}
	}
}

// Under the kernel's overlay a container can imitate all that fuse-overlayfs writes,
// except a device.
func TestImitatingFUSEDeletesNothing(t *testing.T) {
	testenv.NeedRoot(t)
	mounts := []string{""}
	if kernelAtLeast(t, "6.6") {
		mounts = append(mounts, ",uuid=null") // no mark on the root, as before that version
	}
	for _, options := range mounts {
		for _, name := range []string{".wh.top", "d/.wh.f", "d/.wh..wh..opq"} {
			s := newStack(t, whiteout.Overlay)
			s.push("top, d/f")
			upper := s.newDir()
			target := s.mount(upper, options)
			assert.NilError(t, os.WriteFile(target+"/"+name, nil, 0o700))
			dir := path.Dir(target + "/" + name)
			assert.NilError(t, unix.Setxattr(dir, "user.fuseoverlayfs.origin", []byte("d"), 0))
			assert.NilError(t, unix.Setxattr(dir, "user.fuseoverlayfs.opaque", []byte("y"), 0))
			unmount(t, target)
			assert.ErrorIs(t, s.diffError(upper, s.lowers), whiteout.ErrUnrepresentable, name+options)
		}
	}
}

func TestReadersObeyFUSEInEveryFormat(t *testing.T) {
	eachFUSEMode(t, func(t *testing.T, mode fuseMode) {
		s := newStack(t, mode.format)
		s.push("d/old, e/old, edited, gone")
		// An opaque xattr needs no marker file, in the topmost part of a directory or in another.
		s.lowers = append([]string{s.newDir()}, s.lowers...)
		shell(t, s.lowers[0], "mkdir e")
		assert.NilError(t, unix.Setxattr(s.lowers[0]+"/e", "user.fuseoverlayfs.opaque", []byte("y"), 0))
		upper := s.newDir()
		s.throughFUSE(upper, mode, func(target string) {
			shell(t, target, "rm -r d gone; mkdir d; touch e/new; printf 1 >>edited")
			assert.DeepEqual(t, layertest.List(t, target+"/e"), []string{"new"})
		})
		layers := append([]string{upper}, s.lowers...)

		fsys, err := whiteout.OpenStack(layers, whiteout.StackOptions{Format: s.format, FUSE: true})
		assert.NilError(t, err)
		defer fsys.Close()
		assert.Equal(t, snapshotFS(t, fsys).String(), "d/, e/, e/new, edited data=1")
		assert.Equal(t, describeTar(t, s.written(whiteout.Export, layers, whiteout.DiffOptions{FUSE: true})), "d/, e/, e/new, edited")
		assert.Equal(t, describeTar(t, s.written(whiteout.Squash, layers[:2], whiteout.DiffOptions{FUSE: true, Lowers: layers[2:]})),
			".wh.gone, d/, d/.wh..wh..opq, e/, e/.wh..wh..opq, e/new, edited")
	})
}

// A mount of fuse-overlayfs passes on the inode numbers of several filesystems, counts only
// the links that it has seen, and tells of a directory's new time late.
func TestExportOfAFUSEMount(t *testing.T) {
	testenv.NeedRoot(t)
	testenv.NeedProgram(t, "fuse-overlayfs")
	s := newStack(t, whiteout.Flat)
	for _, name := range []string{"git", "perl"} {
		layer := s.newDir()
		testenv.Tmpfs(t, layer, "size=1m,mode=755")
		shell(t, layer, strings.ReplaceAll("mkdir -p a/b z/y; printf %.3s NAME >a/b/NAME; ln a/b/NAME z/y; touch -d @1 a/b/NAME", "NAME", name))
		s.lowers = append(s.lowers, layer)
	}
	upper := s.newDir()
	assert.NilError(t, os.Chtimes(upper, time.Time{}, time.Unix(1, 0)))
	s.mountWith(overlayStack(s, upper, "fuse-overlayfs"), func(target string) {
		assert.NilError(t, os.WriteFile(target+"/a/new", nil, 0o600))
		assert.Equal(t, describeTar(t, s.written(whiteout.Export, []string{target}, whiteout.DiffOptions{})),
			"a/, a/b/, a/b/git, a/b/perl, a/new mode=600, z/, z/y/, z/y/git hard=a/b/git, z/y/perl hard=a/b/perl")
	})
}

// overlayStack describes a writable mount of s, by the kernel or by the given program.
func overlayStack(s *stack, upper, fuseProgram string) overlay.Stack {
	return overlay.Stack{Lowers: s.lowers, Upper: upper, Work: s.newDir(), FUSEProgram: fuseProgram}
}

// mountWith calls use with a mount that, unlike the bare system call, writes the record.
func (s *stack) mountWith(mount overlay.Stack, use func(target string)) {
	s.t.Helper()
	target := s.newDir()
	assert.NilError(s.t, mount.Mount(s.t.Context(), target))
	defer unmount(s.t, target)
	use(target)
}
