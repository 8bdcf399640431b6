package whiteout_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

// eachWalk tests Export, Squash and the Diff of a whole tree, each on one directory
// without whiteouts.
func eachWalk(t *testing.T, test func(t *testing.T, walk walkFunc)) {
	for name, write := range map[string]stackWriter{
		"Export": whiteout.Export,
		"Squash": whiteout.Squash,
		"Diff": func(ctx context.Context, w io.Writer, dirs []string, opts whiteout.DiffOptions) (whiteout.DiffResult, error) {
			opts.Format = whiteout.Flat
			return whiteout.Diff(ctx, w, dirs[0], opts)
		},
	} {
		t.Run(name, func(t *testing.T) {
			test(t, func(ctx context.Context, dir string, opts whiteout.DiffOptions) ([]byte, error) {
				var out bytes.Buffer
				opts.Format = whiteout.OverlayUser
				_, err := write(ctx, &out, []string{dir}, opts)
				return out.Bytes(), err
			})
		})
	}
}

type walkFunc func(ctx context.Context, dir string, opts whiteout.DiffOptions) ([]byte, error)

func namesIn(t *testing.T, layer []byte) string { return strings.Join(layertest.Names(t, layer), " ") }

func TestWalksWriteWhatDiffWrites(t *testing.T) {
	s := ownStack(t, whiteout.OverlayUser, "./ mode=750, a size=3000 x:user.k=v, d/b hard=a, d/l link=../a, d/e/, pipe fifo")
	want := s.diff(s.lowers[0], whiteout.DiffOptions{})
	assert.NilError(t, dirfd.Inode{FD: unix.AT_FDCWD, Name: s.lowers[0]}.RemoveXattr(record.UserXattr)) // it is read as Flat too
	eachWalk(t, func(t *testing.T, walk walkFunc) {
		got, err := walk(t.Context(), s.lowers[0], whiteout.DiffOptions{})
		assert.NilError(t, err)
		assert.Assert(t, bytes.Equal(got, want), namesIn(t, got))
	})
}

func TestWalksObeyTheFilter(t *testing.T) {
	s := ownStack(t, whiteout.Flat, "a/f data=1, b hard=a/f, c hard=a/f")
	eachWalk(t, func(t *testing.T, walk walkFunc) {
		layer, err := walk(t.Context(), s.lowers[0], whiteout.DiffOptions{Filter: dropping("a/")})
		assert.NilError(t, err)
		headers := layertest.Headers(t, layer)
		assert.Equal(t, namesIn(t, layer), "b c")
		assert.Assert(t, headers[0].Size == 1 && headers[1].Linkname == "b")
	})
}

func TestWalksObeyLimitsAndContext(t *testing.T) {
	s := ownStack(t, whiteout.Flat, "a/b/c size=5000 x:user.k=0123456789, d, e, f")
	eachWalk(t, func(t *testing.T, walk walkFunc) {
		for field, limits := range map[string]whiteout.Limits{
			"PathBytes": {PathBytes: 4}, "PathDepth": {PathDepth: 2}, "Entries": {Entries: 3},
			"XattrBytes": {XattrBytes: 8}, "TotalBytes": {TotalBytes: 4000}, "IndexBytes": {IndexBytes: 600},
		} {
			_, err := walk(t.Context(), s.lowers[0], whiteout.DiffOptions{Limits: limits})
			assert.ErrorIs(t, err, whiteout.ErrLimit, field)
			assert.ErrorContains(t, err, field)
		}
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		calls := 0
		_, err := walk(ctx, s.lowers[0], whiteout.DiffOptions{Filter: func(*tar.Header) (bool, error) {
			calls++
			cancel()
			return true, nil
		}})
		assert.ErrorIs(t, err, context.Canceled)
		assert.Equal(t, calls, 1)
	})
}

func TestWalksNoticeChanges(t *testing.T) {
	eachWalk(t, func(t *testing.T, walk walkFunc) {
		for _, script := range []string{
			"rm d/z", "echo 22 >d/f", "mv d/z d/a", "rm -r d", "touch d/new", "mv d/sub x; ln -s / d/sub",
		} {
			dir := ownStack(t, whiteout.Flat, "d/f data=1, d/sub/f, d/z").lowers[0]
			_, err := walk(t.Context(), dir, whiteout.DiffOptions{Filter: func(h *tar.Header) (bool, error) {
				if h.Name == "d/f" {
					shell(t, dir, script)
				}
				return true, nil
			}})
			assert.ErrorIs(t, err, whiteout.ErrChanged, script)
		}
	})
}

func TestAFilterCanDropAMountPoint(t *testing.T) {
	testenv.NeedMount(t)
	eachWalk(t, func(t *testing.T, walk walkFunc) {
		for _, name := range []string{"d/volume/", "d/file"} {
			dir := ownStack(t, whiteout.Flat, "d/volume/f, d/file, z").lowers[0]
			assert.NilError(t, unix.Mount(dir+"/"+name, dir+"/"+name, "", unix.MS_BIND, ""))
			_, err := walk(t.Context(), dir, whiteout.DiffOptions{})
			assert.ErrorIs(t, err, unix.EBUSY)
			for _, dropped := range []string{name, "d/"} {
				layer, err := walk(t.Context(), dir, whiteout.DiffOptions{Filter: dropping(dropped)})
				assert.NilError(t, err)
				assert.Assert(t, !strings.Contains(namesIn(t, layer), dropped) && strings.HasSuffix(namesIn(t, layer), "z"))
			}
		}
	})
}

func TestWalksRefuseOwnersThatTheNamespaceHides(t *testing.T) {
	dir := madeByRoot(t, "f uid=7")
	if !testenv.InUserNS(t) {
		return
	}
	eachWalk(t, func(t *testing.T, walk walkFunc) {
		_, err := walk(t.Context(), dir, whiteout.DiffOptions{Filter: dropping("./")})
		assert.ErrorIs(t, err, whiteout.ErrUnrepresentable)
	})
	_, err := whiteout.Diff(t.Context(), io.Discard, dir, whiteout.DiffOptions{Format: whiteout.Flat, Lowers: []string{dir}, Filter: dropping("./")})
	assert.ErrorIs(t, err, whiteout.ErrUnrepresentable)
}

func TestDescriptorsGrowWithNeitherDepthNorLayers(t *testing.T) {
	deep := strings.Repeat(strings.Repeat("d", 100)+"/", 60) // longer than PATH_MAX
	s := ownStack(t, whiteout.OverlayUser)
	const layers = 30
	for i := range layers {
		s.push(fmt.Sprintf("%s%d data=1", deep, i))
	}
	before, most := openDescriptors(t), 0
	count := whiteout.DiffOptions{Filter: func(*tar.Header) (bool, error) {
		most = max(most, openDescriptors(t))
		return true, nil
	}}
	exported := s.written(whiteout.Export, s.lowers, count)
	assert.Equal(t, len(layertest.Names(t, exported)), 60+layers)
	assert.Assert(t, bytes.Equal(s.written(whiteout.Squash, s.lowers, count), exported))
	newer, older := ownStack(t, whiteout.Flat, deep+"new"), ownStack(t, whiteout.Flat, deep+"old")
	count.Lowers = older.lowers
	assert.Equal(t, len(layertest.Names(t, newer.diff(newer.lowers[0], count))), 60+2)
	assert.Assert(t, most-before < layers, "%d descriptors", most-before)
	assert.Equal(t, openDescriptors(t), before)

	data, err := fs.ReadFile(s.openFS(), deep+"0")
	assert.NilError(t, err)
	assert.Equal(t, string(data), "1")
	assert.Assert(t, openDescriptors(t)-before < layers)
}

func TestSquashKeepsWhatTheLowersNeed(t *testing.T) {
	for _, format := range usable(layeredFormats) {
		t.Run(format.String(), func(t *testing.T) {
			s := ownStack(t, format, "gone, kept, emptied/old, remade/old, replaced")
			s.push("temporary, new/old, .wh.remade, .wh.gone")
			s.push(".wh.temporary, emptied/.wh..wh..opq, new/.wh..wh..opq, new/f, remade/f")
			assert.NilError(t, unix.Mknod(s.lowers[0]+"/replaced", unix.S_IFSOCK|0o644, 0))

			var layer bytes.Buffer
			result, err := whiteout.Squash(t.Context(), &layer, s.lowers[:2], whiteout.DiffOptions{Format: format, Lowers: s.lowers[2:]})
			assert.NilError(t, err)
			assert.DeepEqual(t, result.Sockets, []string{"replaced"})
			assert.Equal(t, namesIn(t, layer.Bytes()),
				".wh.gone .wh.replaced emptied/ emptied/.wh..wh..opq new/ new/f remade/ remade/.wh..wh..opq remade/f")
			assert.Equal(t, namesIn(t, s.written(whiteout.Squash, s.lowers[:2], whiteout.DiffOptions{})),
				".wh.gone .wh.replaced .wh.temporary emptied/ emptied/.wh..wh..opq new/ new/.wh..wh..opq new/f remade/ remade/.wh..wh..opq remade/f")
		})
	}
}

func TestSquashBringsTheOtherNamesOfRenamedFiles(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	s.push("old/f data=1, a/b/link hard=old/f, a/b/other, z hard=old/f")
	upper, _ := s.change(renaming+",index=off", "mv old new")
	opts := whiteout.DiffOptions{Lowers: s.lowers}
	assert.Equal(t, describeTar(t, s.written(whiteout.Squash, []string{upper}, opts)),
		".wh.old, new/, new/f, a/, a/b/, a/b/link hard=new/f, z hard=new/f")
	opts.Filter = dropping("a/")
	assert.Equal(t, describeTar(t, s.written(whiteout.Squash, []string{upper}, opts)), ".wh.old, new/, new/f, z hard=new/f")

	for _, layers := range [][]string{{upper}, {upper, s.lowers[0]}} {
		_, err := whiteout.Squash(t.Context(), io.Discard, layers, whiteout.DiffOptions{Format: s.format})
		assert.ErrorIs(t, err, whiteout.ErrNeedsLowers)
	}
	_, err := whiteout.Export(t.Context(), io.Discard, []string{upper}, whiteout.DiffOptions{Format: s.format})
	assert.ErrorIs(t, err, whiteout.ErrNeedsLowers)
}

func TestSquashSkipsUnchanged(t *testing.T) {
	s := ownStack(t, whiteout.AUFS, "d/, d/same data=1, d/other data=1, e/, e/f data=1")
	s.push("d/same data=2, e/f data=2")
	s.push("d/, d/same data=1, d/other data=2, e/, e/f data=1")
	assert.Equal(t, namesIn(t, s.written(whiteout.Squash, s.lowers[:2], whiteout.DiffOptions{Lowers: s.lowers[2:], SkipUnchanged: true})), "d/ d/other")
}

func TestReadersResolveFromDataLowers(t *testing.T) {
	data := ownStack(t, whiteout.Flat, "objects/1 data=abc")
	s := ownStack(t, whiteout.Flat, "f data=xxx x:user.overlay.metacopy= x:user.overlay.redirect=/objects/1")
	s.format = whiteout.OverlayUser
	for _, write := range []stackWriter{whiteout.Export, whiteout.Squash} {
		layer := s.written(write, s.lowers, whiteout.DiffOptions{DataLowers: data.lowers})
		assert.Equal(t, namesIn(t, layer), "f")
		assert.Assert(t, bytes.Contains(layer, []byte("abc")))
	}
	fsys, err := whiteout.OpenStack(s.lowers, whiteout.StackOptions{Format: s.format, DataLowers: data.lowers})
	assert.NilError(t, err)
	defer fsys.Close()
	contents, err := fs.ReadFile(fsys, "f")
	assert.NilError(t, err)
	assert.Equal(t, string(contents), "abc")
	_, err = s.openFS().Open("f")
	assert.ErrorIs(t, err, whiteout.ErrNeedsLowers)
}

func TestExportAndSquashShiftIDs(t *testing.T) {
	testenv.NeedRoot(t)
	ids := []whiteout.IDMap{{ContainerID: 0, HostID: 1000, Size: 2000}}
	s := newStack(t, whiteout.Overlay)
	s.push("lower uid=1500")
	s.blind, s.opts.UIDMap = true, ids
	s.push("middle uid=1")
	s.push("top uid=2")
	opts := whiteout.DiffOptions{Lowers: s.lowers[2:], UIDMap: ids, IDMappedLowers: true}
	assert.Equal(t, describeTar(t, s.written(whiteout.Export, s.lowers[:2], opts)), "lower uid=1500 gid=0, middle uid=1 gid=0, top uid=2 gid=0")
	assert.Equal(t, describeTar(t, s.written(whiteout.Squash, s.lowers[:2], opts)), "middle uid=1 gid=0, top uid=2 gid=0")
}

func TestReadersRefuseBadArguments(t *testing.T) {
	dir := t.TempDir()
	for _, c := range []struct {
		format whiteout.Format
		layers []string
		want   error
	}{
		{0, []string{dir}, fs.ErrInvalid},
		{whiteout.AUFS, nil, fs.ErrInvalid},
		{whiteout.Flat, []string{dir, dir}, fs.ErrInvalid},
		{whiteout.AUFS, []string{dir, dir + "/absent"}, fs.ErrNotExist},
		{whiteout.AUFS, []string{dir, ""}, fs.ErrNotExist},
		{whiteout.AUFS, []string{"/dev/null"}, unix.ENOTDIR},
	} {
		_, exportErr := whiteout.Export(t.Context(), io.Discard, c.layers, whiteout.DiffOptions{Format: c.format})
		_, squashErr := whiteout.Squash(t.Context(), io.Discard, c.layers, whiteout.DiffOptions{Format: c.format})
		_, openErr := whiteout.OpenStack(c.layers, whiteout.StackOptions{Format: c.format})
		for _, err := range []error{exportErr, squashErr, openErr} {
			assert.Check(t, errors.Is(err, c.want), "%v %q: %v", c.format, c.layers, err)
		}
	}
	for _, opts := range []whiteout.DiffOptions{{Lowers: []string{dir, dir}}, {DataLowers: []string{dir}}} {
		opts.Format = whiteout.Flat
		_, err := whiteout.Changes(t.Context(), dir, opts)
		assert.ErrorIs(t, err, fs.ErrInvalid)
	}
}

// BenchmarkExport is to be compared with its sibling, Diff of the same tree.
func BenchmarkExport(b *testing.B) {
	s := newStack(b, whiteout.OverlayUser)
	s.opts.AllowLoss = whiteout.LossOwners
	var entries []string
	for i := range 5000 {
		entries = append(entries, fmt.Sprintf("usr/share/%d/%d/%d size=%d", i/500, i/10, i, 100<<(i%8)))
	}
	s.push(strings.Join(entries, ","))
	for name, write := range map[string]stackWriter{"Diff": diffOfFirst, "Export": whiteout.Export} {
		b.Run(name, func(b *testing.B) {
			var before, after unix.Rusage
			assert.NilError(b, unix.Getrusage(unix.RUSAGE_SELF, &before))
			for b.Loop() {
				_, err := write(b.Context(), io.Discard, s.lowers, whiteout.DiffOptions{Format: s.format})
				assert.NilError(b, err)
			}
			assert.NilError(b, unix.Getrusage(unix.RUSAGE_SELF, &after))
			used := after.Utime.Nano() + after.Stime.Nano() - before.Utime.Nano() - before.Stime.Nano()
			b.ReportMetric(float64(used)/float64(b.N), "cpu-ns/op")
		})
	}
}
