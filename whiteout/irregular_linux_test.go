package whiteout_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
	"github.com/unionkit/unionkit/xattrscan"
)

func gzipped(t testing.TB, data []byte) []byte {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, err := w.Write(data)
	assert.NilError(t, err)
	assert.NilError(t, w.Close())
	return out.Bytes()
}

func withoutEndMarker(layer []byte) []byte { return layer[:len(layer)-1024] }

type irregularLayer struct {
	name       string
	layer      []byte
	want, path string // the tree over a lower that has "keep", and what is reported
	strictErr  error
}

func irregularLayers(t testing.TB) []irregularLayer {
	damaged, unrepresentable := whiteout.ErrDamaged, whiteout.ErrUnrepresentable
	return []irregularLayer{
		{"above the root", tarOf(t, "../f"), "f, keep", "f", damaged},
		{"above the root further in", tarOf(t, "a/../../../d/f"), "d/, d/f, keep", "d/f", damaged},
		{"whiteout above the root", tarOf(t, "../.wh.keep"), "", ".wh.keep", damaged},
		{"link target above the root", tarOf(t, "a, b hard=../a"), "a, b hard=a, keep", "b", damaged},
		{"root is a file", tarOf(t, ". data=1, f"), "f, keep", ".", damaged},
		{"root is a symlink", tarOf(t, ". link=/etc, f"), "f, keep", ".", damaged},
		{"inside a whiteout", tarOf(t, ".wh.keep/f data=1"), "keep", ".wh.keep/f", unrepresentable},
		{"inside a whiteout through a symlink", tarOf(t, "l link=.wh.keep, l/f"), "keep, l link=.wh.keep", "l/f", unrepresentable},
		{"owner -1", tarOf(t, "f uid=-1 gid=-1"), "f, keep", "f", unrepresentable},
		{"ACL with a name", tarOf(t, "f pax:SCHILY.acl.access=u:bob:r"), "f, keep", "f", whiteout.ErrLoss},
		{"ACL without its base entries", tarOf(t, "f pax:SCHILY.acl.access=u:7:r"), "f, keep", "f", whiteout.ErrLoss},
		{"ACL that is no ACL", tarOf(t, "f pax:SCHILY.acl.access=nonsense"), "f, keep", "f", damaged},
		{"joined tars", slices.Concat(tarOf(t, "f"), tarOf(t, "./g, .wh.keep")), "f, keep", "g", damaged},
		{"stale data and headers", slices.Concat(tarOf(t, "f"), tarOf(t, "x size=512, g")[512:]), "f, keep", "g", damaged},
		{"junk after gzip", append(gzipped(t, tarOf(t, "f")), "junk"...), "f, keep", ".", damaged},
	}
}

func TestIrregularLayersApply(t *testing.T) {
	for _, test := range irregularLayers(t) {
		t.Run(test.name, func(t *testing.T) {
			eachFormat(t, allFormats, func(t *testing.T, s *stack) {
				s.push("keep")
				result, err := s.apply(test.layer)
				assert.NilError(t, err)
				assert.Equal(t, s.tree().String(), test.want)
				assert.Equal(t, result.IrregularCount, int64(1))
				assert.Equal(t, result.Irregularities[0].Path, test.path)
				assert.ErrorIs(t, result.Irregularities[0].Err, test.strictErr)

				s.opts.Strict = true
				_, err = s.apply(test.layer)
				assert.ErrorIs(t, err, test.strictErr)
			})
		})
	}
}

func TestIrregularLayersScan(t *testing.T) {
	for _, test := range irregularLayers(t) {
		report, err := xattrscan.Scan(t.Context(), bytes.NewReader(test.layer), xattrscan.Options{})
		assert.NilError(t, err, test.name)
		assert.Equal(t, report.IrregularCount, int64(1), test.name)
		assert.Equal(t, report.Irregularities[0].Path, test.path)
		_, err = xattrscan.Scan(t.Context(), bytes.NewReader(test.layer), xattrscan.Options{Strict: true})
		assert.ErrorIs(t, err, test.strictErr, test.name)
	}
}

func TestDamageIsNotTolerated(t *testing.T) {
	whole := tarOf(t, "f size=3000")
	badChecksum := gzipped(t, slices.Concat(whole, whole))
	badChecksum[len(badChecksum)-5]++
	for name, layer := range map[string][]byte{
		"one zero block before an entry":        slices.Concat(withoutEndMarker(whole), make([]byte, 512), whole),
		"junk after gzip with no end marker":    append(gzipped(t, withoutEndMarker(whole)), "junk"...),
		"junk between gzip members":             slices.Concat(gzipped(t, whole[:1024]), []byte("junk"), gzipped(t, whole[1024:])),
		"a wrong checksum after the end":        badChecksum,
		"a gzip member cut short after the end": slices.Concat(gzipped(t, whole), gzipped(t, whole)[:30]),
	} {
		_, err := whiteout.Apply(t.Context(), t.TempDir()+"/l", bytes.NewReader(layer),
			whiteout.ApplyOptions{Format: whiteout.AUFS, Base: true, AllowLoss: anyLoss})
		assert.ErrorIs(t, err, whiteout.ErrDamaged, name)
		_, err = xattrscan.Scan(t.Context(), bytes.NewReader(layer), xattrscan.Options{})
		assert.ErrorIs(t, err, whiteout.ErrDamaged, name)
	}
}

func TestNegativeOwnersWrap(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Flat)
	s.push("a uid=-2 gid=-1, b pax:comment=x uid=7 gid=-3")
	assert.Equal(t, s.tree().String(), "a uid=4294967294, b uid=7 gid=4294967293")

	// Cut to 32 bits, this owner would be root.
	layer := bytes.Replace(tarOf(t, "f pax:xid=4294967296"), []byte("xid="), []byte("uid="), 1)
	_, err := s.apply(layer)
	assert.ErrorIs(t, err, whiteout.ErrUnrepresentable)
}

func TestIrregularitiesAreBounded(t *testing.T) {
	const count = 3000
	entries := slices.Repeat([]string{".wh.d/" + strings.Repeat("n/", 500) + "f"}, count)
	result, err := whiteout.Apply(t.Context(), t.TempDir()+"/l", bytes.NewReader(layertest.Tar(t, entries...)), baseLayer)
	assert.NilError(t, err)
	assert.Equal(t, result.IrregularCount, int64(count))
	assert.Assert(t, len(result.Irregularities) > 100 && len(result.Irregularities) < 1100, len(result.Irregularities))
}

func TestRootEntryIsPassedOver(t *testing.T) {
	eachFormat(t, allFormats, func(t *testing.T, s *stack) {
		s.ownRoot = true
		s.push("./ mode=700 x:user.k=v, f")
		s.push("./../ mode=711, g")
		root := s.tree()["."]
		assert.Equal(t, root.Mode, "0755")
		assert.Equal(t, len(root.Xattrs), 0)

		own := s.newDir()
		assert.NilError(t, os.Chmod(own, 0o751))
		_, err := whiteout.Apply(t.Context(), own, bytes.NewReader(tarOf(t, "./ mode=700, f")),
			whiteout.ApplyOptions{Format: s.format, Lowers: s.lowers})
		assert.NilError(t, err)
		assert.Equal(t, layertest.Snapshot(t, own)["."].Mode, "0751")
	})
}

func TestIDMappedLowers(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	s.push("./ uid=1, d/ uid=5 gid=6, a uid=7")
	s.opts.UIDMap = []whiteout.IDMap{{HostID: 1000, Size: 100}}
	s.opts.GIDMap = []whiteout.IDMap{{HostID: 2000, Size: 100}}
	s.opts.IDMappedLowers = true
	s.push("d/f, b hard=a")
	upper := layertest.Snapshot(t, s.lowers[0])
	assert.Equal(t, upper.String(), "a uid=1007 gid=2000, b hard=a, d/ uid=1005 gid=2006, d/f uid=1000 gid=2000")
	assert.Equal(t, [2]uint32{upper["."].UID, upper["."].GID}, [2]uint32{1001, 2000})
}

func TestZeroDeviceMayBeLostInOverlay(t *testing.T) {
	eachFormat(t, []whiteout.Format{whiteout.Overlay, whiteout.OverlayUser}, func(t *testing.T, s *stack) {
		s.opts.AllowLoss = whiteout.LossDevices
		s.push("c data=lower, keep")
		result := s.push("c char=0:0, link hard=c")
		assert.Equal(t, len(result.Losses), 2)
		assert.Equal(t, result.Losses[0].Kind, whiteout.LossDevices)
		assert.Equal(t, s.tree().String(), "keep")
	})
}

func TestApplyFilter(t *testing.T) {
	eachFormat(t, allFormats, func(t *testing.T, s *stack) {
		s.push("doc/old, gone, kept")
		var seen []string
		s.opts.Filter = func(h *tar.Header) (bool, error) {
			seen = append(seen, h.Name)
			delete(h.PAXRecords, "SCHILY.xattr.user.secret")
			h.Name = strings.Replace(h.Name, "from", "to", 1)
			h.Mode &^= 0o4000
			return !slices.Contains([]string{"./", "doc/", ".wh.kept", "big"}, h.Name), nil
		}
		s.push("./ mode=700, ./doc/, doc/new, doc/.wh.old, .wh.gone, .wh.kept, big size=900000, " +
			"from data=1 mode=4755 x:user.k=v pax:LIBARCHIVE.xattr.user.secret=dg")
		assert.DeepEqual(t, seen, []string{"./", "doc/", ".wh.gone", ".wh.kept", "big", "from"})
		assert.Equal(t, s.tree().String(), "doc/, doc/old, kept, to data=1 mode=755 x:user.k=v")
		assert.Equal(t, s.tree()["."].Mode, "0755")
	})
}

func TestApplyChecksWhatAFilterDoes(t *testing.T) {
	edit := func(change func(*tar.Header)) whiteout.Filter {
		return func(h *tar.Header) (bool, error) { change(h); return true, nil }
	}
	drop := func(name string) whiteout.Filter {
		return func(h *tar.Header) (bool, error) { return h.Name != name, nil }
	}
	for _, test := range []struct {
		layer  string
		filter whiteout.Filter
		want   error
	}{
		{"f data=1", edit(func(h *tar.Header) { h.Size++ }), fs.ErrInvalid},
		{"f data=1", edit(func(h *tar.Header) { h.Typeflag = tar.TypeFifo }), fs.ErrInvalid},
		{"f", edit(func(h *tar.Header) { h.Name = "../f" }), whiteout.ErrDamaged},
		{"f", edit(func(h *tar.Header) { h.Name = strings.Repeat("d/", 3000) + "f" }), whiteout.ErrLimit},
		{"l link=x", edit(func(h *tar.Header) { h.Linkname = "" }), whiteout.ErrDamaged},
		{"f", func(*tar.Header) (bool, error) { return true, io.ErrClosedPipe }, io.ErrClosedPipe},
		{"a data=new, b hard=a", drop("a"), fs.ErrInvalid},
		{"d/, d/a data=new, b hard=d/a", drop("d/"), fs.ErrInvalid},
		{"d/s/f, d/", drop("d/"), fs.ErrInvalid},
	} {
		testenv.NeedMount(t)
		s := newStack(t, whiteout.AUFS)
		s.push("a data=lower, d/a data=lower")
		s.opts.Filter, s.opts.Strict = test.filter, true
		_, err := s.apply(tarOf(t, test.layer))
		assert.ErrorIs(t, err, test.want, test.layer)
	}
}
