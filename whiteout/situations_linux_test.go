package whiteout_test

// This file has one table of situations, each of which is put to every operation that
// reads layer directories.

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/whiteout"
)

// scene is a stack whose topmost layer is read over the others.
type scene struct {
	*stack
	t    *testing.T
	ctx  context.Context //nolint:containedctx // a situation may replace it
	base string          // the entries of the lowest layer
	read whiteout.DiffOptions
}

func (s *scene) start(entries string) {
	s.base = entries
	s.push(entries)
}

// commit mounts the stack by the library, runs a script, and keeps the upper as a layer.
func (s *scene) commit(configure func(*overlay.Stack), script string) {
	upper := s.newPath()
	assert.NilError(s.t, whiteout.NewUpper(s.ctx, upper, whiteout.ApplyOptions{Lowers: s.lowers}))
	mount := overlayStack(s.stack, upper, "")
	configure(&mount)
	s.mountWith(mount, func(target string) { shell(s.t, target, script) })
	s.lowers = append([]string{upper}, s.lowers...)
}

func (s *scene) options() whiteout.DiffOptions {
	opts := s.read
	opts.Lowers = s.lowers[1:]
	return opts
}

// unpacked describes the tree that a tar makes, over the lowest layer's entries or alone.
func (s *scene) unpacked(overBase bool, write func(w io.Writer) (whiteout.DiffResult, error)) (string, error) {
	var layer bytes.Buffer
	if _, err := write(&layer); err != nil {
		return "", err
	}
	assert.Assert(s.t, !bytes.Contains(layer.Bytes(), []byte("unionkit")), "the record shows")
	flat := s.sibling(whiteout.Flat)
	if overBase {
		flat.push(s.base)
	}
	_, err := flat.apply(layer.Bytes())
	assert.NilError(s.t, err)
	return flat.tree().String(), nil
}

// allReaders describe what the stack shows, or if they have Changes in their name, that list.
var allReaders = map[string]func(s *scene) (string, error){
	"Diff": func(s *scene) (string, error) {
		return s.unpacked(true, func(w io.Writer) (whiteout.DiffResult, error) {
			return whiteout.Diff(s.ctx, w, s.lowers[0], s.options())
		})
	},
	"Squash": func(s *scene) (string, error) {
		return s.unpacked(true, func(w io.Writer) (whiteout.DiffResult, error) {
			return whiteout.Squash(s.ctx, w, s.lowers[:1], s.options())
		})
	},
	"Export": func(s *scene) (string, error) {
		return s.unpacked(false, func(w io.Writer) (whiteout.DiffResult, error) { return whiteout.Export(s.ctx, w, s.lowers, s.read) })
	},
	"Changes": func(s *scene) (string, error) {
		result, err := whiteout.Changes(s.ctx, s.lowers[0], s.options())
		return fmt.Sprint(result.Changes), err
	},
	"SquashChanges": func(s *scene) (string, error) {
		result, err := whiteout.SquashChanges(s.ctx, s.lowers[:1], s.options())
		return fmt.Sprint(result.Changes), err
	},
	"OpenStack": func(s *scene) (string, error) {
		fsys, err := whiteout.OpenStack(s.lowers, whiteout.StackOptions{Format: s.read.Format, FUSE: s.read.FUSE, Limits: s.read.Limits})
		if err != nil {
			return "", err
		}
		defer fsys.Close()
		err = fs.WalkDir(fsys, ".", func(name string, entry fs.DirEntry, err error) error {
			if err = errors.Join(err, s.ctx.Err()); err == nil && entry.Type().IsRegular() {
				_, err = fs.ReadFile(fsys, name)
			}
			return err
		})
		if err != nil {
			return "", err
		}
		return snapshotFS(s.t, fsys).String(), nil
	},
	"Merge": func(s *scene) (string, error) {
		merged := s.newPath()
		opts := whiteout.ConvertOptions{From: s.read.Format, Lowers: s.lowers[1:], SharedStore: true, Limits: s.read.Limits}
		if err := whiteout.Merge(s.ctx, merged, s.lowers[:1], opts); err != nil {
			return "", err
		}
		return s.unpacked(false, func(w io.Writer) (whiteout.DiffResult, error) {
			return whiteout.Export(s.ctx, w, append([]string{merged}, s.lowers[1:]...), whiteout.DiffOptions{})
		})
	},
	"Promote": func(s *scene) (string, error) {
		if _, err := whiteout.Promote(s.ctx, s.lowers[1], s.lowers[:1], whiteout.PromoteOptions{Overwrite: true, Limits: s.read.Limits}); err != nil {
			return "", err
		}
		tree := layertest.Snapshot(s.t, s.lowers[1])
		delete(tree, record.File)
		return tree.String(), nil
	},
}

// A situation has one outcome for all readers: an error, or what the stack shows and its
// topmost layer changes.
type situation struct {
	name   string
	format whiteout.Format // zero for each that has layers
	setUp  func(s *scene)

	shows, changes string
	err            error
	says           string // a part of the error's text
	// except has the readers with another outcome: an error or a string. With nil, the
	// situation cannot be put to that reader.
	except map[string]any
}

func twoLayers(s *scene) {
	s.start("a data=1, d/old, gone")
	s.push("a data=2, d/.wh..wh..opq, d/new, .wh.gone")
}

const twoLayersShow, twoLayersChange = "a data=2, d/, d/new", "[{C a} {C d} {A d/new} {D d/old} {D gone}]"

func (s *scene) setRecord(index int, text string) {
	if s.format == whiteout.AUFS {
		assert.NilError(s.t, os.WriteFile(s.lowers[index]+"/"+record.File, []byte(text), 0o644))
		return
	}
	name := map[whiteout.Format]string{whiteout.Overlay: record.TrustedXattr, whiteout.OverlayUser: record.UserXattr}[s.format]
	assert.NilError(s.t, unix.Setxattr(s.lowers[index], name, []byte(text), 0))
}

func (s *scene) dropRecords() {
	for _, dir := range s.lowers {
		fd := must(unix.Open(dir, unix.O_RDONLY, 0))
		assert.NilError(s.t, errors.Join(record.Remove(fd), unix.Close(fd)))
	}
}

func (s *scene) bind(path string) { assert.NilError(s.t, unix.Mount(path, path, "", unix.MS_BIND, "")) }

func (s *scene) needFUSE() {
	testenv.NeedProgram(s.t, "fuse-overlayfs")
	if err := unix.Access("/dev/fuse", unix.R_OK|unix.W_OK); err != nil {
		testenv.Skip(s.t, "fuse", err.Error())
	}
}

func withFUSE(mount *overlay.Stack) { mount.FUSEProgram = "fuse-overlayfs" }

var hostIDs = []whiteout.IDMap{{HostID: 100000, Size: 65536}}

var recordSituations = []situation{
	{name: "recorded layers", setUp: twoLayers, shows: twoLayersShow, changes: twoLayersChange},
	{
		name: "no records", setUp: func(s *scene) { twoLayers(s); s.dropRecords(); s.read.Format = s.format },
		shows: twoLayersShow, changes: twoLayersChange, except: map[string]any{"Promote": fs.ErrInvalid},
	},
	{name: "no records and no Format", setUp: func(s *scene) { twoLayers(s); s.dropRecords() }, err: fs.ErrInvalid, says: "no record"},
	{
		name: "another Format", format: whiteout.OverlayUser, setUp: func(s *scene) { twoLayers(s); s.read.Format = whiteout.AUFS },
		err: fs.ErrInvalid, says: "OverlayUser", except: map[string]any{"Promote": nil},
	},
	{
		name: "a layer as a whole tree", setUp: func(s *scene) { twoLayers(s); s.lowers, s.read.Format = s.lowers[:1], whiteout.Flat },
		err: fs.ErrInvalid, says: "whole tree", except: map[string]any{"Promote": nil},
	},
	{name: "an unfinished layer", setUp: func(s *scene) { twoLayers(s); s.setRecord(0, "2 AUFS unfinished\n") }, err: whiteout.ErrUnfinished},
	{name: "an unfinished lower", setUp: func(s *scene) { twoLayers(s); s.setRecord(1, "2 AUFS unfinished\n") }, err: whiteout.ErrUnfinished},
	{name: "a damaged record", setUp: func(s *scene) { twoLayers(s); s.setRecord(0, "2 ?\n") }, err: fs.ErrInvalid, says: "damaged"},
	{name: "a later record", setUp: func(s *scene) { twoLayers(s); s.setRecord(1, "3 ?\n") }, err: errors.ErrUnsupported, says: "upgrade"},
	{
		name: "host ids", setUp: func(s *scene) { s.opts.UIDMap = hostIDs; s.start("a uid=1"); s.push("b uid=2") },
		shows: "a uid=1, b uid=2", changes: "[{A b}]",
		except: map[string]any{"OpenStack": "a uid=100001, b uid=100002", "Promote": "a uid=100001, b uid=100002"},
	},
	{
		name: "other id maps", setUp: func(s *scene) {
			s.opts.UIDMap, s.read.UIDMap = hostIDs, []whiteout.IDMap{{HostID: 5, Size: 1 << 20}}
			twoLayers(s)
		},
		err: fs.ErrInvalid, says: "100000", except: map[string]any{"OpenStack": nil, "Promote": nil, "Merge": nil},
	},
	{
		name: "an idmapped container", format: whiteout.Overlay, setUp: func(s *scene) {
			testenv.NeedKernel(s.t, testenv.IDMappedLowers, testenv.TmpfsUserXattrs)
			s.start("a uid=1, b uid=2")
			upper := s.newPath()
			assert.NilError(s.t, whiteout.NewUpper(s.ctx, upper, whiteout.ApplyOptions{Lowers: s.lowers, UIDMap: hostIDs, GIDMap: hostIDs}))
			s.mountWith(overlayStack(s.stack, upper, ""), func(target string) { shell(s.t, target, "chown 100003 b") })
			s.lowers = append([]string{upper}, s.lowers...)
		},
		shows: "a uid=1, b uid=3", changes: "[{C b}]", except: map[string]any{"OpenStack": "a uid=1, b uid=100003 gid=100000"},
	},
	{
		name: "an upper of fuse-overlayfs", setUp: func(s *scene) {
			s.needFUSE()
			s.start("a data=1, d/old, gone")
			s.commit(withFUSE, "printf 2 >a; rm -r d gone; mkdir d; : >d/new")
		},
		shows: twoLayersShow, changes: twoLayersChange,
	},
	{
		name: "the other format's xattr on an image's root", format: whiteout.Overlay,
		setUp: func(s *scene) { s.start("./ x:user.overlay.impure=y, a"); s.push("b") }, shows: "a, b", changes: "[{A b}]",
	},
}

var diskSituations = []situation{
	{
		name: "a write in overlay's index", format: whiteout.Overlay, setUp: func(s *scene) {
			s.start("a data=1, b hard=a")
			s.commit(func(m *overlay.Stack) { m.Index = true }, "printf 2 >a")
		},
		err: whiteout.ErrHiddenLinks,
	},
	{
		name: "a write in overlay's index, after a rename", format: whiteout.Overlay, setUp: func(s *scene) {
			s.start("d/x data=1, d/y hard=d/x")
			s.commit(func(m *overlay.Stack) { m.Index, m.RedirectDir = true, overlay.RedirectOn }, "mv d e; printf 2 >e/x")
		},
		err: whiteout.ErrHiddenLinks,
	},
	{
		name: "unflushed pseudo-links", format: whiteout.AUFS,
		setUp: func(s *scene) { twoLayers(s); shell(s.t, s.lowers[0], "mkdir .wh..wh.plnk; : >.wh..wh.plnk/1.2") }, err: whiteout.ErrHiddenLinks,
	},
	{
		name: "a hard link written under fuse-overlayfs", format: whiteout.Overlay, setUp: func(s *scene) {
			s.needFUSE()
			s.start("a data=1, b hard=a")
			s.commit(withFUSE, "ls; printf 2 >b")
		},
		shows: "a data=2, b hard=a", changes: "[{C a} {C b}]", except: map[string]any{"OpenStack": "a data=2, b data=2"},
	},
	{
		name: "a marker in the root, for fuse-overlayfs", format: whiteout.AUFS, setUp: func(s *scene) {
			s.start("gone")
			s.push("kept")
			s.setRecord(0, "2 AUFS lowers fuse\n")
			shell(s.t, s.lowers[0], ": >.wh..wh..opq")
		},
		shows: "kept", changes: "[{D gone} {A kept}]",
	},
	{
		name: "owners in an xattr, as under force_mask", format: whiteout.AUFS, setUp: func(s *scene) {
			s.start("a")
			s.push("./ x:user.containers.override_stat=0:0:0755, key mode=755 x:user.containers.override_stat=7:8:0600")
			s.setRecord(0, "2 AUFS lowers fuse\n")
		},
		shows: "a, key mode=600 uid=7 gid=8", changes: "[{A key}]",
	},
	{
		name: "renamed directories and metacopy files", format: whiteout.Overlay, setUp: func(s *scene) {
			s.start("a data=1, d/f data=2")
			s.commit(func(m *overlay.Stack) { m.Metacopy = true }, "chmod 600 a; mv d e")
		},
		shows: "a data=1 mode=600, e/, e/f data=2", changes: "[{C a} {D d} {A e} {A e/f}]",
	},
	{
		name: "a renamed directory over other lowers", format: whiteout.Overlay, setUp: func(s *scene) {
			s.start("d/f")
			s.commit(func(m *overlay.Stack) { m.RedirectDir = overlay.RedirectOn }, "mv d e")
			s.lowers[1] = s.newDir()
		},
		err: whiteout.ErrNeedsLowers,
	},
	{
		name: "a file called .wh.x", format: whiteout.OverlayUser, setUp: func(s *scene) { s.start("x"); s.push(""); shell(s.t, s.lowers[0], ": >.wh.x") },
		shows: ".wh.x, x", changes: "[{A .wh.x}]",
		except: map[string]any{
			"Diff": whiteout.ErrUnrepresentable, "Squash": whiteout.ErrUnrepresentable,
			"Export": whiteout.ErrUnrepresentable, "Merge": nil, // whose result is read as a tar
		},
	},
	{
		name: "more xattrs than Go's tar reader takes", format: whiteout.Overlay, setUp: func(s *scene) {
			testenv.NeedKernel(s.t, testenv.TmpfsUserXattrs) // for the stack to be in memory
			twoLayers(s)
			for i := range 1000 {
				assert.NilError(s.t, unix.Setxattr(s.lowers[0]+"/a", fmt.Sprintf("trusted.k%03d", i), make([]byte, 1024), 0))
			}
		},
		err: whiteout.ErrLimit, except: map[string]any{"OpenStack": nil, "Promote": nil, "Merge": nil},
	},
	{name: "a mount on a directory", setUp: func(s *scene) { twoLayers(s); s.bind(s.lowers[0] + "/d") }, err: unix.EBUSY},
	{name: "a mount on a file", setUp: func(s *scene) { twoLayers(s); s.bind(s.lowers[0] + "/d/new") }, err: unix.EBUSY, says: "d/new"},
	{
		name: "a mount in a lower", setUp: func(s *scene) {
			s.start("d/gone, d/kept")
			s.push("d/.wh.gone")
			testenv.Tmpfs(s.t, s.lowers[1]+"/d", "size=1m")
		},
		// The whiteout is right whatever the mount covers.
		err: unix.EBUSY, except: map[string]any{"Diff": "d/, d/kept", "Squash": "d/, d/kept", "Merge": nil},
	},
	{
		name: "a lower that is removed meanwhile", setUp: func(s *scene) {
			s.start("d/secret, e/kept")
			s.push("a, b, c, d/.wh.secret")
			calls := 0
			s.ctx = contextWithHook{s.ctx, func() {
				if calls++; calls == 4 {
					assert.Check(s.t, os.RemoveAll(s.lowers[1]))
				}
			}}
		},
		err: whiteout.ErrChanged,
	},
	{
		name: "a path over its limit", setUp: func(s *scene) { twoLayers(s); s.read.Limits.PathBytes = 4 },
		err: whiteout.ErrLimit, says: "PathBytes",
	},
	{
		name: "memory over its limit", setUp: func(s *scene) { twoLayers(s); s.read.Limits.IndexBytes = 600 },
		err: whiteout.ErrLimit, says: "IndexBytes",
	},
}

func TestEveryReaderInEverySituation(t *testing.T) {
	testenv.NeedRoot(t)
	parent := newStackInMemory(t, 0)
	for _, c := range append(recordSituations, diskSituations...) {
		for _, format := range layeredFormats {
			if c.format != 0 && c.format != format || c.format == 0 && testing.Short() && format != whiteout.OverlayUser {
				continue
			}
			t.Run(c.name+"/"+format.String(), func(t *testing.T) {
				for name := range allReaders {
					s := &scene{stack: parent.sibling(format), t: t, ctx: t.Context()}
					s.stack.t = t
					c.check(s, name)
				}
			})
		}
	}
}

func (c situation) check(s *scene, reader string) {
	var want any = c.shows
	if strings.Contains(reader, "Changes") {
		want = c.changes
	}
	if c.err != nil {
		want = c.err
	}
	other, isException := c.except[reader]
	if isException {
		want = other
	}
	if want == nil {
		return
	}
	c.setUp(s)
	descriptors := openDescriptors(s.t)
	got, err := allReaders[reader](s)
	switch want := want.(type) {
	case string:
		assert.Check(s.t, err == nil && got == want, "%s: got %q and %v, want %q", reader, got, err, want)
	case error:
		assert.Check(s.t, errors.Is(err, want) && strings.Contains(err.Error(), c.says), "%s: got %q and %v, want %v", reader, got, err, want)
	}
	assert.Check(s.t, openDescriptors(s.t) <= descriptors, reader)
}

func TestReadersChangeNoMode(t *testing.T) {
	if !testenv.Unprivileged(t) {
		return
	}
	for _, shut := range []string{"d/ mode=0, d/f", "f mode=0 data=1"} {
		for name, read := range allReaders {
			s := &scene{stack: ownStack(t, whiteout.AUFS, "a", shut), t: t, ctx: t.Context()}
			var before, after unix.Stat_t
			assert.NilError(t, unix.Lstat(s.lowers[0]+"/"+shut[:1], &before))
			_, err := read(s)
			assert.NilError(t, unix.Lstat(s.lowers[0]+"/"+shut[:1], &after))
			assert.Equal(t, after.Ctim, before.Ctim, name)
			if shut[0] == 'f' && strings.Contains(name, "Changes") { // which reads no data
				assert.NilError(t, err)
				continue
			}
			assert.ErrorIs(t, err, fs.ErrPermission, name)
			assert.ErrorContains(t, err, "unshare -r", name)
		}
	}
}

// Allocations stand for the work, since they do not depend on the machine's load.
func TestReadersCostGrowsWithTheLayersAndNoFaster(t *testing.T) {
	s := newStack(t, whiteout.AUFS)
	opts := whiteout.DiffOptions{Format: s.format, SkipUnchanged: true}
	cost := func(layers int) map[string]float64 {
		for i := len(s.lowers); i < layers; i++ {
			s.lowers = append(s.lowers, s.newDir())
			for j := range 12 {
				assert.NilError(t, os.MkdirAll(fmt.Sprint(s.lowers[i], "/usr/", i, "-", j), 0o755))
			}
		}
		opts.Lowers = s.lowers[layers/2:]
		top := s.lowers[:layers/2]
		costs := map[string]float64{}
		for name, read := range map[string]func(){
			"Squash":        func() { must(whiteout.Squash(t.Context(), io.Discard, top, opts)) },
			"SquashChanges": func() { must(whiteout.SquashChanges(t.Context(), top, opts)) },
			"Export":        func() { must(whiteout.Export(t.Context(), io.Discard, top, opts)) },
			"OpenStack": func() {
				assert.NilError(t, fs.WalkDir(s.openFS(), ".", func(_ string, _ fs.DirEntry, err error) error { return err }))
			},
		} {
			costs[name] = testing.AllocsPerRun(1, read)
		}
		return costs
	}
	few, many := cost(16), cost(80)
	for name := range few {
		assert.Check(t, many[name] < 8*few[name], "%s: %v, then %v", name, few[name], many[name])
	}
}

func TestALimitStopsTheWalkAtOnce(t *testing.T) {
	s := ownStack(t, whiteout.AUFS, "lower", "a/1, a/2, a/3, b/1")
	calls := 0
	opts := whiteout.DiffOptions{Lowers: s.lowers[1:], Limits: whiteout.Limits{Entries: 2}, Filter: func(*tar.Header) (bool, error) {
		calls++
		return true, nil
	}}
	assert.NilError(t, os.Chmod(s.lowers[0]+"/b", 0)) // which an earlier pass would meet
	_, err := whiteout.Squash(t.Context(), io.Discard, s.lowers[:1], opts)
	assert.ErrorIs(t, err, whiteout.ErrLimit)
	assert.Equal(t, calls, 3)
}

func TestAnACLThatXFSCopiesUpUnmapped(t *testing.T) {
	testenv.NeedRoot(t)
	testenv.NeedKernel(t, testenv.IDMappedLowers)
	if testing.Short() {
		return // making the filesystem takes a second
	}
	s := &stack{t: t, format: whiteout.Overlay, dir: testenv.LoopDir(t, "xfs")}
	must(s.apply(layertest.Tar(t, "f mode=750 pax:SCHILY.acl.access="+aclText)))
	upper := s.newPath()
	assert.NilError(t, whiteout.NewUpper(t.Context(), upper, whiteout.ApplyOptions{Lowers: s.lowers, UIDMap: hostIDs, GIDMap: hostIDs}))
	s.mountWith(overlayStack(s, upper, ""), func(target string) { shell(t, target, "touch f") })
	assert.Equal(t, describeTar(t, s.diff(upper, whiteout.DiffOptions{})), "f mode=750 x:system.posix_acl_access="+aclStored)
}
