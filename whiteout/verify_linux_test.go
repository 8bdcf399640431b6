package whiteout_test

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

// verified is a layer that has been applied with a recipe.
type verified struct {
	t      *testing.T
	dir    string
	recipe []byte
	opts   whiteout.ApplyOptions
}

func (s *stack) pushVerified(t *testing.T, layer []byte) verified {
	t.Helper()
	opts := s.options()
	recipe, err := s.applyAndReassemble(layer)
	assert.NilError(t, err)
	return verified{t, s.lowers[0], recipe, opts}
}

func (v verified) verify() ([]whiteout.Damage, error) {
	return whiteout.Verify(v.t.Context(), v.dir, bytes.NewReader(v.recipe), v.opts)
}

// assertDamage takes "PATH: PART OF ITS PROBLEM" for each damaged path, with commas between.
func (v verified) assertDamage(want string) {
	v.t.Helper()
	damage, err := v.verify()
	assert.NilError(v.t, err)
	wanted := strings.FieldsFunc(want, func(c rune) bool { return c == ',' })
	assert.Equal(v.t, len(damage), len(wanted), "%v, want %s", damage, want)
	for i, d := range damage {
		path, problem, _ := strings.Cut(strings.TrimSpace(wanted[i]), ": ")
		assert.Assert(v.t, d.Path == path && strings.Contains(d.Problem, problem), "%v, want %s", damage, want)
	}
}

// Where the formats differ, a script uses these functions.
func damagingFunctions(format whiteout.Format) string {
	if format == whiteout.AUFS {
		return `hide() { touch .wh.$1; }; unhide() { rm .wh.$1; }; seal() { touch $1/.wh..wh..opq; }; unseal() { rm $1/.wh..wh..opq; };`
	}
	marker := map[whiteout.Format]string{whiteout.Overlay: "trusted", whiteout.OverlayUser: "user"}[format] + ".overlay.opaque"
	return fmt.Sprintf(`hide() { mknod $1 c 0 0; }; unhide() { rm $1; }; seal() { setfattr -n %[1]s -v y $1; }; unseal() { setfattr -x %[1]s $1; };`, marker)
}

func TestVerifyNamesEachKindOfDamage(t *testing.T) {
	testenv.NeedRoot(t)
	testenv.NeedProgram(t, "setfattr")
	layer := layertest.Tar(t,
		"./", "d/ x:user.k=v", "d/f data=abc", "d/e/", "large size=700000", "empty", "link link=d", "pipe fifo", "null char=1:3",
		"a data=1", "b hard=a", "c hard=a", "caps x:security.capability="+capability, "acl pax:SCHILY.acl.access="+aclText,
		".wh.gone", "o/.wh..wh..opq", "inherits/f", "up hard=lower",
		"replaced data=old", "kept hard=replaced", "replaced data=new", ".wh..wh.plnk/1.2 data=3", "pseudo hard=.wh..wh.plnk/1.2")
	eachFormat(t, layeredFormats, func(t *testing.T, lower *stack) {
		lower.push("gone, o/old, inherits/ mode=750, lower data=low, other, d/old")
		for script, want := range map[string]string{
			"touch d/f d link; cp -a large copy; mv copy large": "",

			"printf abd >d/f": "d/f: contents",
			"printf x | dd of=large bs=1 seek=699999 conv=notrunc": "large: contents",
			"echo >>d/f; echo >empty":                              "d/f: 4 bytes, empty: 1 bytes",
			"printf 2 >b":                                          "a: contents, b: contents, c: contents",
			"printf odd >kept; printf 4 >pseudo":                   "kept: contents, pseudo: contents",
			"printf LOW >up":                                       "lower: contents, up: contents",

			"rm d/f; mkdir d/f; rmdir d/e; touch d/e":                     "d/e: a regular file, d/f: a directory",
			"mv d ../d$$; ln -s ../d$$ d":                                 "d: a symlink, d/e: missing, d/f: missing",
			"rm d/f; mkfifo d/f":                                          "d/f: a FIFO",
			"ln -sfn d/e link; rm null; mknod null c 1 5; chmod 644 null": `link: points to "d/e", null: 1:5`,

			"chmod u+s d/f; chmod 700 . d inherits pipe": ".: 0700, d: 0700, d/f: 4644, inherits: not 0750, pipe: 0700",
			"chmod 600 b": "a: 0600, b: 0600, c: 0600",
			"chown 1 d; chgrp 2 empty; chown -h 3 link": "d: 1:0, empty: 0:2, link: 3:0",

			"setfattr -n user.k -v w d; setfattr -n user.new d/f":                           "d: another value, d/f: has been added",
			"setfattr -x security.capability caps; setfattr -x system.posix_acl_access acl": "acl: missing, caps: missing",

			"cp -a c copy; mv copy c": `c: hard link to`,
			"cp -a a copy; mv copy a": `a: hard link to`,

			"rm link empty pipe a; rmdir d/e": "a: missing, d/e: missing, empty: missing, link: missing, pipe: missing",
			"rm -r d":                         "d: missing, d/e: missing, d/f: missing",
			"mkdir -p new/d; touch d/e/new":   "d/e/new: added, new: added, new/d: added",

			"unhide gone": "gone: whiteout is missing",
			"hide other":  "other: whiteout has been added",
			"unseal o":    "o: opaque mark is missing",
			"seal d":      "d: opaque mark has been added",
		} {
			s := lower.sibling(lower.format)
			s.lowers = lower.lowers
			v := s.pushVerified(t, layer)
			shell(t, v.dir, damagingFunctions(s.format)+script)
			v.assertDamage(want)
		}
	})
}

func TestVerifyReadsTheHolesOfSparseFiles(t *testing.T) {
	testenv.NeedMount(t)
	v := newStack(t, whiteout.AUFS).pushVerified(t, sparseTar(t, 1<<20, 1<<36))
	shell(t, v.dir, "dd if=/dev/zero of=f0 bs=4k seek=1 count=40 conv=notrunc; printf x | dd of=f1 bs=1M seek=30000 conv=notrunc")
	v.assertDamage("f1: contents")
}

func TestVerifyNoticesMarksThatChangeWhatAMountShows(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	s.blind = true
	v := s.pushVerified(t, tarOf(t, "d/, d/.wh.stray, e/, f"))
	assert.NilError(t, unix.Setxattr(v.dir+"/e", "trusted.overlay.impure", []byte("y"), 0))
	v.assertDamage("")
	assert.NilError(t, unix.Removexattr(v.dir+"/d", "trusted.overlay.origin"))
	assert.NilError(t, unix.Setxattr(v.dir+"/e", "trusted.overlay.redirect", []byte("/etc"), 0))
	assert.NilError(t, unix.Setxattr(v.dir+"/f", "trusted.overlay.metacopy", nil, 0))
	v.assertDamage("d: whiteouts from being listed, e: redirect, f: metacopy")
}

func TestVerifyAllowsForWhatTheKernelRewrites(t *testing.T) {
	testenv.NeedRoot(t)
	rootCapability := capability[:3] + "\x03" + capability[4:] + "\x00\x00\x00\x00"
	newStack(t, whiteout.Overlay).pushVerified(t, layertest.Tar(t,
		"plain mode=600 pax:SCHILY.acl.access=user::rwx,group::r-x,other::r--", "named mode=600 pax:SCHILY.acl.access="+aclText,
		"d/ pax:SCHILY.acl.default=user::rwx,group::r-x,other::r--", "d/f", "caps x:security.capability="+rootCapability,
		"escaped x:trusted.overlay.opaque=y x:user.empty=", "link link=x mode=600 x:user.never=stored"))
}

func TestVerifyInUserNamespace(t *testing.T) {
	if !testenv.InUserNS(t) {
		return
	}
	s := newStack(t, whiteout.AUFS)
	s.opts.AllowLoss = anyLoss
	s.push("null data=lower")
	v := s.pushVerified(t, tarOf(t, "null char=1:3, zero hard=null, f uid=7 gid=8 mode=2755 x:trusted.k=v, caps x:security.capability="+capability))
	shell(t, v.dir, "rm .wh.null; chmod 777 f")
	v.assertDamage("f: 0777, null: whiteout is missing")
}

func TestVerifyTakesOptionsFromTheRecord(t *testing.T) {
	testenv.NeedRoot(t)
	ids := []whiteout.IDMap{{HostID: 1000, Size: 100}}
	s := newStack(t, whiteout.Overlay)
	s.opts.UIDMap, s.opts.GIDMap = ids, ids
	base, top := s.pushVerified(t, tarOf(t, "d/ uid=5, gone, .wh.nothing")), s.pushVerified(t, tarOf(t, "d/f, .wh.gone"))
	base.opts, top.opts = whiteout.ApplyOptions{}, whiteout.ApplyOptions{Lowers: []string{base.dir}}
	base.assertDamage("")
	top.assertDamage("")

	for want, opts := range map[error][]whiteout.ApplyOptions{
		whiteout.ErrNeedsLowers: {{}},
		fs.ErrInvalid:           {{Format: whiteout.AUFS}, {Format: whiteout.Flat}, {UIDMap: []whiteout.IDMap{{HostID: 2000, Size: 100}}}},
		whiteout.ErrDamaged:     {{Lowers: top.opts.Lowers, WantDigest: "sha256:" + strings.Repeat("0", 64)}},
	} {
		for _, top.opts = range opts {
			_, err := top.verify()
			assert.ErrorIs(t, err, want)
		}
	}
}

func TestVerifyRefusesWhatItCannotJudge(t *testing.T) {
	testenv.NeedMount(t)
	s := newStack(t, whiteout.AUFS)
	v := s.pushVerified(t, tarOf(t, "d/, large size=9000000"))
	testenv.Tmpfs(t, v.dir+"/d", "size=1m")
	_, err := v.verify()
	assert.ErrorIs(t, err, unix.EBUSY)
	unmount(t, v.dir+"/d")

	ctx, cancel := context.WithCancel(t.Context())
	v.opts.Filter = func(*tar.Header) (bool, error) {
		cancel()
		return true, nil
	}
	_, err = whiteout.Verify(ctx, v.dir, bytes.NewReader(v.recipe), v.opts)
	assert.ErrorIs(t, err, context.Canceled)

	v.dir = s.newDir()
	killApply(t, v.dir)
	_, err = v.verify()
	assert.ErrorIs(t, err, whiteout.ErrUnfinished)
}

func TestVerifyWritesNothing(t *testing.T) {
	testenv.NeedMount(t)
	s := newStack(t, whiteout.AUFS)
	v := s.pushVerified(t, tarOf(t, "d/f data=1, d/f data=2, l link=d"))
	assert.NilError(t, unix.Mount("", s.dir, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))
	v.assertDamage("")
}

func TestVerifyOfAStoredRecipe(t *testing.T) {
	testenv.NeedMount(t)
	const stored = "testdata/stored/recipe-v1/"
	s := newStack(t, whiteout.AUFS)
	s.opts.AllowLoss = anyLoss
	opts := s.options()
	must(s.apply(must(os.ReadFile(stored + "layer.tar")))) // since git keeps neither owners nor modes
	v := verified{t, s.lowers[0], must(os.ReadFile(stored + "recipe")), opts}
	shell(t, v.dir, "rm .wh..wh.unionkit") // which that release did not write
	v.assertDamage("")
	shell(t, v.dir, "chmod 606 etc/motd")
	v.assertDamage("etc/motd: 0606")
}
