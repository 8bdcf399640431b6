package whiteout_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"io/fs"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

func (s *stack) applyWith(opts whiteout.ApplyOptions, entries string) (dir string, _ error) {
	dir, opts.Lowers, opts.SharedStore = s.newPath(), s.lowers, true
	_, err := whiteout.Apply(s.t.Context(), dir, bytes.NewReader(tarOf(s.t, entries)), opts)
	return dir, err
}

func TestApplyTakesItsFormatFromTheLowers(t *testing.T) {
	eachFormat(t, layeredFormats, func(t *testing.T, s *stack) {
		s.push("gone, d/old")
		for _, other := range layeredFormats {
			if other != s.format {
				_, err := s.applyWith(whiteout.ApplyOptions{Format: other}, "f")
				assert.ErrorIs(t, err, fs.ErrInvalid)
				assert.ErrorContains(t, err, "has the format "+s.format.String())
			}
		}
		dir, err := s.applyWith(whiteout.ApplyOptions{}, ".wh.gone, d/.wh..wh..opq")
		assert.NilError(t, err)
		s.lowers = append([]string{dir}, s.lowers...)
		assert.Equal(t, s.tree().String(), "d/")
	})
}

func TestApplyTakesItsIDMapsFromTheLowers(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	s.opts.UIDMap = []whiteout.IDMap{{HostID: 1000, Size: 10}}
	s.push("d/ uid=1")
	dir, err := s.applyWith(whiteout.ApplyOptions{}, "d/f uid=2")
	assert.NilError(t, err)
	assert.Equal(t, layertest.Snapshot(t, dir).String(), "d/ uid=1001, d/f uid=1002")
	_, err = s.applyWith(whiteout.ApplyOptions{UIDMap: []whiteout.IDMap{{HostID: 2000, Size: 10}}}, "f")
	assert.ErrorContains(t, err, "holds host ids")
}

func TestLayerCannotSupplyARecord(t *testing.T) {
	const forged = "2 Overlay unfinished\n"
	eachFormat(t, layeredFormats, func(t *testing.T, s *stack) {
		s.opts.AllowLoss = anyLoss
		var layer bytes.Buffer
		w := tar.NewWriter(&layer)
		check(w.WriteHeader(&tar.Header{Name: "./", Mode: 0o755, PAXRecords: map[string]string{
			"SCHILY.xattr." + record.TrustedXattr: forged, "SCHILY.xattr." + record.UserXattr: forged,
		}}))
		check(w.WriteHeader(&tar.Header{Name: record.File, Size: int64(len(forged))}))
		must(w.Write([]byte(forged)))
		check(w.Close())
		must(s.apply(layer.Bytes()))
		own, err := record.ReadPath(s.lowers[0])
		assert.NilError(t, err)
		assert.Equal(t, own.String(), "2 "+s.format.String()+" base\n")
	})
}

func TestLaterOrDamagedRecordStopsApply(t *testing.T) {
	testenv.NeedMount(t)
	s := newStack(t, whiteout.AUFS)
	s.push("f")
	for text, want := range map[string]error{"3 AUFS\n": errors.ErrUnsupported, "2 AU": fs.ErrInvalid} {
		assert.NilError(t, os.WriteFile(s.lowers[0]+"/"+record.File, []byte(text), 0o644))
		_, err := s.apply(tarOf(t, "g"))
		assert.ErrorIs(t, err, want)
		assert.ErrorContains(t, err, s.lowers[0])
	}
	assert.NilError(t, whiteout.Remove(t.Context(), s.lowers[0]))
}

func TestFilesystemThatStoresNoRecord(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	assert.NilError(t, unix.Mount("ramfs", s.dir, "ramfs", 0, ""))
	s.push("gone, kept")
	s.push(".wh.gone")
	assert.Equal(t, s.tree().String(), "kept")
	assert.Equal(t, namesIn(t, s.diff(s.lowers[0], whiteout.DiffOptions{})), ".wh.gone")
	_, err := s.applyWith(whiteout.ApplyOptions{}, "f")
	assert.ErrorIs(t, err, fs.ErrInvalid)
}

func TestNewUpperHasTheImagesRoot(t *testing.T) {
	testenv.NeedRoot(t)
	defer unix.Umask(unix.Umask(0o077))
	ids := []whiteout.IDMap{{HostID: 1000, Size: 10}}
	eachFormat(t, layeredFormats, func(t *testing.T, s *stack) {
		s.push("./ mode=751 uid=1 gid=2 x:user.k=v, f")
		for _, existed := range []bool{false, true} {
			for shift, maps := range map[uint32][]whiteout.IDMap{0: nil, 1000: ids} {
				upper, start := s.newPath(), time.Now().Add(-time.Second)
				if existed {
					assert.NilError(t, os.Mkdir(upper, 0o777))
				}
				assert.NilError(t, whiteout.NewUpper(t.Context(), upper, whiteout.ApplyOptions{Lowers: s.lowers, UIDMap: maps, GIDMap: maps}))
				root := layertest.Snapshot(t, upper)["."]
				assert.Assert(t, root.Mode == "0751" && root.UID == 1+shift && root.GID == 2+shift && root.Xattrs["user.k"] == "v", root)
				assert.Assert(t, must(record.ReadPath(upper)).Begun.After(start))
				assert.Equal(t, namesIn(t, s.diff(upper, whiteout.DiffOptions{Lowers: s.lowers})), "")
			}
		}
		assert.ErrorIs(t, whiteout.NewUpper(t.Context(), s.lowers[0], whiteout.ApplyOptions{Format: s.format}), whiteout.ErrNotEmpty)
	})
}
