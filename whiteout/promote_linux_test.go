package whiteout_test

import (
	"context"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/whiteout"
)

// project is a host's directory with snapshots over it.
type project struct {
	*stack
	host string
}

func newProject(t *testing.T, format whiteout.Format, entries string) *project {
	s := newStackInMemory(t, format)
	host := s.sibling(whiteout.Flat)
	host.push(entries)
	s.lowers = host.lowers
	if format == whiteout.Overlay {
		s.mountOptions = renaming + ",index=off"
	}
	return &project{s, host.lowers[0]}
}

func (p *project) snapshots() []string { return p.lowers[:len(p.lowers)-1] }

func (p *project) begin() string {
	upper := p.newPath()
	assert.NilError(p.t, whiteout.NewUpper(p.t.Context(), upper, whiteout.ApplyOptions{Format: p.format, Lowers: p.lowers}))
	return upper
}

// run makes a snapshot of each part of a script, which are separated by ";;".
func (p *project) run(script string) {
	p.t.Helper()
	for part := range strings.SplitSeq(script, ";;") {
		upper := p.begin()
		target := p.mount(upper, p.mountOptions)
		shell(p.t, target, part)
		unmount(p.t, target)
		p.lowers = append([]string{upper}, p.lowers...)
	}
}

func (p *project) promote(opts whiteout.PromoteOptions) (whiteout.ChangesResult, error) {
	return whiteout.Promote(p.t.Context(), p.host, p.snapshots(), opts)
}

func (p *project) hostTree() layertest.Tree { return layertest.Snapshot(p.t, p.host) }

// withoutDirTimes leaves out what Promote does not carry over.
func withoutDirTimes(tree layertest.Tree) layertest.Tree {
	tree = maps.Clone(tree)
	for name, file := range tree {
		if file.Type == "dir" {
			file.MTime = 0
			tree[name] = file
		}
	}
	return tree
}

func eachOverlay(t *testing.T, test func(t *testing.T, format whiteout.Format)) {
	t.Run("Overlay", func(t *testing.T) {
		testenv.NeedRoot(t)
		test(t, whiteout.Overlay)
	})
	t.Run("OverlayUser", func(t *testing.T) {
		testenv.NeedKernel(t, testenv.UserXattr)
		if testenv.InUserNS(t) {
			test(t, whiteout.OverlayUser)
		}
	})
}

const projectFiles = "a data=a, b data=b, d/f data=f, d/s/g data=g, e/h data=h"

func TestPromoteWritesWhatTheMountShowed(t *testing.T) {
	eachOverlay(t, func(t *testing.T, format whiteout.Format) {
		for script, changes := range map[string]string{
			":":                                "[]",
			": >>a; : >>d/f":                   "[]",
			"printf 1 >a; rm b; printf 2 >d/n": "[{C a} {D b} {C d} {A d/n}]",
			"touch a; chmod 700 b d":           "[{C a} {C b} {C d}]",
			"rm -r d; mkdir d; printf 1 >d/n":  "[{C d} {D d/f} {A d/n} {D d/s}]",
			"rm -r a d; mkdir -p a/n; : >d":    "[{C a} {A a/n} {C d}]",
			"mv d n":                           "[{D d} {A n} {A n/f} {A n/s} {A n/s/g}]",
			"mv d t; mv e d; mv t e":           "[{C d} {D d/f} {A d/h} {D d/s} {C e} {A e/f} {D e/h} {A e/s} {A e/s/g}]",
			"mv d t ;; mv t/s d ;; mv t d/s":   "[{C d} {D d/f} {A d/g} {C d/s} {A d/s/f} {D d/s/g}]",
			"ln a n; ln -s a l; mkfifo p":      "[{C a} {A l} {A n} {A p}]",
			": >n ;; rm n":                     "[]",
			"mkdir .wh.d; : >.wh.d/.wh.a":      "[{A .wh.d} {A .wh.d/.wh.a}]",
		} {
			t.Run(script, func(t *testing.T) {
				p := newProject(t, format, projectFiles)
				p.run(script)
				want := withoutDirTimes(p.tree())
				for _, changes := range []string{changes, "[]"} { // the second call must not swap anything back
					result, err := p.promote(whiteout.PromoteOptions{})
					assert.NilError(t, err)
					assert.Equal(t, fmt.Sprint(result.Changes), changes)
					assertEqualTrees(t, withoutDirTimes(p.hostTree()), want)
				}
			})
		}
	})
}

func TestPromoteBesideTheHostsEdits(t *testing.T) {
	const dirs = "d/, d/f data=f, d/s/, d/s/g data=g, e/, e/h data=h"
	const save = "printf H >new; mv new " // as editors do
	cases := []struct {
		name, sandbox, host string
		conflicts           string
		// want is the top of the tree afterwards, with Overwrite if there are conflicts.
		want string
	}{
		{"other files", "printf S >a", "printf H >b; printf H >c", "", "a data=S, b data=H, c data=H"},
		{"the same edit", "printf S >a", "printf S >a", "", "a data=S, b data=b"},
		{"both delete", "rm a", "rm a", "", "b data=b"},
		{"idle copy-up, edited", ": >>a; printf S >c", "printf H >a", "", "a data=H, b data=b, c data=S"},
		{"idle copy-up, saved", ": ;; : >>a; rm b", save + "a", "", "a data=H"},
		{"idle copy-up, deleted", ": >>a; printf S >c", "rm a", "", "b data=b, c data=S"},
		{"renamed beside a new file", "mv a c", save + "b", "", "b data=H, c data=a"},
		{"made and edited", "printf 1 >c ;; printf S >c", save + "b", "", "a data=a, b data=H, c data=S"},
		{"made and renamed", "cp -p a n ;; mv n c ;; : >>c", save + "b", "", "a data=a, b data=H, c data=a"},
		{"made with an old time", "cp -p a c ;; : >>c", save + "b", "", "a data=a, b data=H, c data=a"},
		{"replaced and deleted", save + "a", "rm a", "", "a data=H, b data=b"},
		{"renamed and edited, beside a new file", "mv a c; printf S >c", save + "b", "[{A c}]", "b data=H, c data=S"},
		{"linked, beside a new file", "ln a c", save + "b", "[{A c}]", "a data=a, b data=H, c hard=a"},
		{"renamed and backdated", "mv a c; touch -d 2001-01-01 c", save + "b", "[{A c}]", "b data=H, c data=a"},
		{"renamed and copied back", "mv a c; cp -p c a", save + "b", "[{A c}]", "a data=a, b data=H, c data=a"},
		{"renamed from an edit", "mv a c", save + "a", "[{D a} {A c}]", "b data=b, c data=a"},
		{"renamed and deleted", "mv a c", "rm a", "[{A c}]", "b data=b, c data=a"},
		{"an old time against a chmod", "cp -p b a", "chmod 644 a", "[{C a}]", "a data=b, b data=b"},
		{"both edit", "printf S >a; printf S >b", "printf H >a", "[{C a}]", "a data=S, b data=S"},
		{"edited in an earlier layer", "printf S >a ;; : >>a", save + "a", "[{C a}]", "a data=S, b data=b"},
		{"both add", "printf S >c", "printf H >c", "[{C c}]", "a data=a, b data=b, c data=S"},
		{"both add, with an old time", "cp -p a c", "printf H >c", "[{C c}]", "a data=a, b data=b, c data=a"},
		{"an edit that hides its time", "printf S >a", "cp -p b a", "[{C a}]", "a data=S, b data=b"},
		{"edit and delete", "printf S >a; rm b; : >c", "rm a", "[{A a}]", "a data=S, c"},
		{"delete and edit", "rm a", "printf H >a", "[{D a}]", "b data=b"},
		{"renamed over an edit", "mv a b", "printf H >b", "[{C b}]", "b data=a"},
		{"chmod and edit", ": >>a; chmod 600 a", "printf H >a", "[{C a}]", "a data=a mode=600, b data=b"},
	}
	inDirs := []struct{ name, sandbox, host, conflicts, want string }{
		{"one directory", "printf S >d/n", "rm d/f; : >d/m", "", "d/, d/m, d/n data=S, d/s/, d/s/g data=g, e/, e/h data=h"},
		{"made and thinned", "mkdir n; : >n/x; : >n/y ;; rm n/x", ": >z", "", dirs + ", n/, n/y, z"},
		{"idle in a deleted directory", ": >>d/s/g", "rm -r d", "", "e/, e/h data=h"},
		{"edited in a deleted directory", "printf S >d/f", "rm -r d", "[{A d}]", "d/, d/f data=S, e/, e/h data=h"},
		{"deleted around an edit", "rm -r d", "printf H >d/s/g", "[{D d/s/g}]", "e/, e/h data=h"},
		{"emptied around a new file", "rm -r d; mkdir d", ": >d/n", "[{D d/n}]", "d/, e/, e/h data=h"},
		{"another directory in its place", "printf S >d/h", "rm -r d; mv e d", "[{C d/h}]", "d/, d/h data=S"},
		{"a symlink in its place", "printf S >d/f", "rm -r d; ln -s e d", "[{C d}]", "d/, d/f data=S, e/, e/h data=h"},
		{"chmod of a directory", "chmod 700 e", "chmod 750 e", "[{C e}]", strings.Replace(dirs, "e/,", "e/ mode=700,", 1)},
	}
	for i := range cases {
		cases[i].want += ", " + dirs
	}
	for _, c := range inDirs {
		c.want = "a data=a, b data=b, " + c.want
		cases = append(cases, c)
	}
	eachOverlay(t, func(t *testing.T, format whiteout.Format) {
		for _, c := range cases {
			start := func(t *testing.T) *project {
				p := newProject(t, format, projectFiles)
				if format == whiteout.Overlay { // as it must be while the host edits
					p.mountOptions = ",metacopy=off,redirect_dir=off,index=off"
				}
				p.run(c.sandbox)
				return p
			}
			check := func(t *testing.T, p *project) {
				shell(t, p.host, c.host)
				before := p.hostTree()
				result, err := p.promote(whiteout.PromoteOptions{})
				if c.conflicts != "" {
					assert.ErrorIs(t, err, whiteout.ErrConflict)
					assert.Equal(t, fmt.Sprint(result.Changes), c.conflicts)
					assert.ErrorContains(t, err, strconv.Quote(result.Changes[0].Path))
					assertEqualTrees(t, p.hostTree(), before)
					_, err = p.promote(whiteout.PromoteOptions{Overwrite: true})
				}
				assert.NilError(t, err)
				assert.Equal(t, p.hostTree().String(), c.want)
			}
			t.Run(c.name, func(t *testing.T) {
				check(t, start(t))
			})
			// Merging makes links to the files, and copying them to another disk makes new ones.
			for _, how := range []string{"linked", "copied"} {
				t.Run(c.name+", merged and "+how, func(t *testing.T) {
					p := start(t)
					p.blind = how == "linked"
					if how == "copied" {
						p.dir = newStackInMemory(t, format).dir
					}
					p.mergeTop(len(p.snapshots()))
					check(t, p)
				})
			}
		}
	})
}

func TestPromoteKeepsHolesAndTheLinksOfRenamedFiles(t *testing.T) {
	testenv.NeedRoot(t)
	p := newProject(t, whiteout.Overlay, "d/f data=1, e/g hard=d/f, x data=2, y hard=x")
	p.run("mv d n; : >>x; truncate -s 1G sparse")
	_, err := p.promote(whiteout.PromoteOptions{})
	assert.NilError(t, err)
	shell(t, p.host, "test $(stat -c %b sparse) = 0; rm sparse")
	assert.Equal(t, p.hostTree().String(), "e/, e/g data=1, n/, n/f hard=e/g, x data=2, y hard=x")
}

func TestPromoteThroughFUSE(t *testing.T) {
	eachFUSEMode(t, func(t *testing.T, mode fuseMode) {
		p := newProject(t, mode.format, "a data=a, b data=b, d/f, x data=x, y hard=x")
		upper := p.begin()
		p.mountWith(overlayStack(p.stack, upper, "fuse-overlayfs"), func(target string) {
			shell(t, target, ": >>a; rm -r b d; mkdir d; ls; printf S >y")
		})
		p.lowers = append([]string{upper}, p.lowers...)
		shell(t, p.host, "printf H >a")
		_, err := p.promote(whiteout.PromoteOptions{})
		assert.NilError(t, err)
		assert.Equal(t, p.hostTree().String(), "a data=H, d/, x data=S, y hard=x")
	})
}

func TestPromoteRefuses(t *testing.T) {
	testenv.NeedRoot(t)
	refused := func(p *project, opts whiteout.PromoteOptions, want error) {
		t.Helper()
		before := p.hostTree()
		_, err := p.promote(opts)
		assert.ErrorIs(t, err, want)
		assertEqualTrees(t, p.hostTree(), before)
	}
	overwrite := whiteout.PromoteOptions{Overwrite: true}

	p := newProject(t, whiteout.Overlay, projectFiles)
	p.run("mv d n")
	shell(t, p.host, "rm -r d")
	refused(p, overwrite, whiteout.ErrConflict)

	p = newProject(t, whiteout.Overlay, projectFiles)
	p.run("rm a; rm -r d")
	refused(p, whiteout.PromoteOptions{Limits: whiteout.Limits{IndexBytes: 1000}}, whiteout.ErrLimit)
	target := p.mount("", "")
	refused(p, overwrite, whiteout.ErrInUse)
	unmount(t, target)
	testenv.Tmpfs(t, p.host+"/d/s", "size=1m")
	refused(p, overwrite, unix.EBUSY)

	p = newProject(t, whiteout.Overlay, projectFiles)
	p.run("mkdir .unionkit-promote")
	refused(p, overwrite, whiteout.ErrUnrepresentable)

	// A journal that came with the project's files must move nothing.
	p = newProject(t, whiteout.Overlay, projectFiles)
	shell(t, p.host, `mkdir .unionkit-promote; printf 'unionkit-promote 1 1 "" 0 1\ndelete "a" true false 0 ""\n' >.unionkit-promote/journal`)
	refused(p, overwrite, fs.ErrInvalid)

	// An applied layer has no beginning.
	p = newProject(t, whiteout.Overlay, projectFiles)
	p.push(".wh.a")
	refused(p, whiteout.PromoteOptions{}, fs.ErrInvalid)
	result, err := p.promote(overwrite)
	assert.NilError(t, err)
	assert.Equal(t, fmt.Sprint(result.Changes), "[{D a}]")

	p.lowers = []string{p.newDir(), p.host}
	refused(p, overwrite, fs.ErrInvalid)
}

func TestPromotedLayerIsNotUsedAgain(t *testing.T) {
	testenv.NeedRoot(t)
	p := newProject(t, whiteout.Overlay, projectFiles)
	p.run("printf 1 >n")
	for range 2 { // two trees with one inode number
		tree := p.newDir()
		testenv.Tmpfs(t, tree, "size=1m")
		assert.Equal(t, fmt.Sprint(must(whiteout.Promote(t.Context(), tree, p.snapshots(), whiteout.PromoteOptions{})).Changes), "[{A n}]")
		record.NextTick()
	}
	assert.ErrorIs(t, overlay.Stack{Lowers: []string{p.host}, Upper: p.lowers[0], Work: p.newDir()}.Mount(t.Context(), p.newDir()), record.ErrPromoted)
	assert.ErrorIs(t, whiteout.Merge(t.Context(), p.newPath(), p.snapshots(), whiteout.ConvertOptions{}), record.ErrPromoted)
}

func TestPromoteAsAnOrdinaryUser(t *testing.T) {
	if !testenv.Unprivileged(t) {
		return
	}
	p := &project{stack: newStack(t, whiteout.AUFS)}
	p.host = p.newDir()
	shell(t, p.host, "mkdir ro; printf 1 >ro/f; printf 1 >a; chmod 555 ro")
	p.lowers = []string{p.host}
	p.lowers = []string{p.begin(), p.host}
	shell(t, p.lowers[0], "mkdir ro; printf 2 >ro/f; printf 2 >a; chmod 555 ro")
	_, err := p.promote(whiteout.PromoteOptions{})
	assert.ErrorIs(t, err, fs.ErrPermission)
	shell(t, p.host, `test "$(ls -A | xargs) $(cat a ro/f)" = "a ro 11"`)

	shell(t, p.lowers[0], "chmod 755 ro; rm -r ro")
	defer unix.Umask(unix.Umask(0o277))
	_, err = p.promote(whiteout.PromoteOptions{})
	assert.NilError(t, err)
	shell(t, p.host, `test "$(ls -A | xargs) $(cat a ro/f)" = "a ro 21"`)
}

const swapAndEdit = "mv d t; mv e d; mv t e; printf S >a; mv b c; printf S >>c; rm -r x/old; mkdir x/new; printf S >y/f; chmod 700 z"

func newSwappedProject(t *testing.T, prepare func(p *project)) (p *project, before, after layertest.Tree) {
	testenv.NeedRoot(t)
	p = newProject(t, whiteout.Overlay, projectFiles+", d/big size=300000, x/old/f, y/f, z/")
	prepare(p)
	before = p.hostTree()
	p.run(swapAndEdit)
	return p, before, withoutDirTimes(p.tree())
}

func TestPromoteOnAFullDisk(t *testing.T) {
	p, before, after := newSwappedProject(t, func(p *project) {
		small := p.newDir()
		testenv.Tmpfs(t, small, "size=500k,mode=755")
		shell(t, p.host, "cp -a . "+small)
		p.host, p.lowers = small, []string{small}
	})
	_, err := p.promote(whiteout.PromoteOptions{})
	assert.ErrorIs(t, err, unix.ENOSPC)
	assertEqualTrees(t, p.hostTree(), before)

	assert.NilError(t, unix.Mount("", p.host, "", unix.MS_REMOUNT, "size=1m"))
	_, err = p.promote(whiteout.PromoteOptions{})
	assert.NilError(t, err)
	assertEqualTrees(t, withoutDirTimes(p.hostTree()), after)
}

// fatalContext kills its process when it has been asked so many times.
type fatalContext struct {
	context.Context //nolint:containedctx // it is one
	left            atomic.Int64
}

func (c *fatalContext) Err() error {
	if c.left.Add(-1) == 0 {
		_ = unix.Kill(os.Getpid(), unix.SIGKILL)
	}
	return nil
}

const promoteEnv = "UNIONKIT_TEST_PROMOTE"

// TestPromoteInAChild is no test, but the process that promoteAndDie starts.
func TestPromoteInAChild(t *testing.T) {
	args := strings.Fields(os.Getenv(promoteEnv))
	if len(args) == 0 {
		return
	}
	ctx := &fatalContext{Context: t.Context()}
	if calls, err := strconv.ParseInt(args[0], 10, 64); err == nil {
		ctx.left.Store(calls)
	} else { // the kernel sends the signal as soon as that directory changes
		const createDeleteOrAttrib = 0x4 | 0x8 | 0x20 // DN_*
		dir := uintptr(must(unix.Open(args[0], unix.O_RDONLY, 0)))
		must(unix.FcntlInt(dir, unix.F_SETSIG, int(unix.SIGKILL)))
		must(unix.FcntlInt(dir, unix.F_NOTIFY, createDeleteOrAttrib))
	}
	_, err := whiteout.Promote(ctx, args[1], args[2:], whiteout.PromoteOptions{})
	assert.NilError(t, err)
}

// promoteAndDie reports whether the child was killed at the given moment, or got through.
func (p *project) promoteAndDie(moment string) bool {
	child := exec.Command(os.Args[0], "-test.run=^TestPromoteInAChild$")
	child.Env = append(os.Environ(), fmt.Sprintf("%s=%s %s %s", promoteEnv, moment, p.host, strings.Join(p.snapshots(), " ")))
	out, err := child.CombinedOutput()
	assert.Assert(p.t, err == nil || child.ProcessState.ExitCode() == -1, "%v: %s", err, out)
	return err != nil
}

func TestPromoteSurvivesKills(t *testing.T) {
	testenv.NeedRoot(t)
	leftStages := 0
	try := func(moment func(p *project) string) (killed bool) {
		p, before, after := newSwappedProject(t, func(*project) {})
		killed = p.promoteAndDie(moment(p))
		for name, file := range p.hostTree() {
			if name == ".unionkit-promote" {
				leftStages++
			}
			if file.Type != "dir" && !strings.HasPrefix(name, ".unionkit-promote/") {
				assert.Assert(t, file.SHA256 == before[name].SHA256 || file.SHA256 == after[name].SHA256, name)
			}
		}
		_, err := p.promote(whiteout.PromoteOptions{})
		assert.NilError(t, err, moment(p))
		assertEqualTrees(t, withoutDirTimes(p.hostTree()), after)
		return killed
	}
	for calls, killed := 60, true; killed; calls += 15 {
		killed = try(func(*project) string { return strconv.Itoa(calls) })
	}
	assert.Assert(t, leftStages > 0)
	for _, dir := range []string{"d", "e", "x", "y"} {
		assert.Assert(t, try(func(p *project) string { return p.host + "/" + dir }))
	}
	assert.Assert(t, try(func(p *project) string { return p.lowers[0] }))
}

func TestHostEditsAfterAKilledPromote(t *testing.T) {
	p, _, after := newSwappedProject(t, func(*project) {})
	assert.Assert(t, p.promoteAndDie(p.host+"/d"))
	shell(t, p.host, ": >x/old/mine; rm -r y")
	result, err := whiteout.Promote(t.Context(), p.host, nil, whiteout.PromoteOptions{})
	assert.ErrorIs(t, err, whiteout.ErrConflict)
	assert.Equal(t, fmt.Sprint(result.Changes), "[{D x/old} {C y/f}]")

	defer unix.Umask(unix.Umask(0o022))
	_, err = whiteout.Promote(t.Context(), p.host, nil, whiteout.PromoteOptions{Overwrite: true})
	assert.NilError(t, err)
	result, err = p.promote(whiteout.PromoteOptions{Overwrite: true})
	assert.NilError(t, err)
	assert.Equal(t, len(result.Changes), 0)
	assertEqualTrees(t, withoutDirTimes(p.hostTree()), after)
}
