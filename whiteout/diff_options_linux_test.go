package whiteout_test

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

func dropping(names ...string) whiteout.Filter {
	return func(h *tar.Header) (bool, error) { return !slices.Contains(names, h.Name), nil }
}

func renamingTo(from, to string) whiteout.Filter {
	return func(h *tar.Header) (bool, error) {
		if h.Name == from {
			h.Name = to
		}
		return true, nil
	}
}

func TestDiffFilter(t *testing.T) {
	eachFormat(t, layeredFormats, func(t *testing.T, s *stack) {
		s.blind = true
		s.push(".wh.gone, a data=1, b hard=a, c/, c/d/, c/d/e hard=a, c/f data=2, z hard=a")
		for want, filter := range map[string]whiteout.Filter{
			".wh.gone, a, b hard=a, c/, c/d/, c/d/e hard=a, c/f, z hard=a": dropping(),
			"b, c/, c/d/, c/d/e hard=b, c/f, z hard=b":                     dropping("a", ".wh.gone"),
			".wh.gone, z": dropping("a", "b", "c/"),
			".wh.gone, n, b hard=n, c/, c/d/, c/d/e hard=n, c/f, z hard=n": renamingTo("a", "n"),
			".wh.gone, a, b hard=a, c/, c/d/, c/d/e hard=a, a, z":          renamingTo("c/f", "a"),
		} {
			layer := s.diff(s.lowers[0], whiteout.DiffOptions{Filter: filter})
			assert.Equal(t, describeTar(t, layer), want)
			flat := s.sibling(whiteout.Flat)
			_, err := flat.apply(layer)
			assert.NilError(t, err)
			assert.Equal(t, flat.tree()["z"].Data, "1", want)
		}
		assert.Assert(t, bytes.Equal(s.diff(s.lowers[0], whiteout.DiffOptions{Filter: dropping()}), s.diff(s.lowers[0], whiteout.DiffOptions{})))

		result, err := whiteout.Changes(t.Context(), s.lowers[0], whiteout.DiffOptions{Format: s.format, Filter: dropping("a", "c/")})
		assert.NilError(t, err)
		assert.Equal(t, fmt.Sprint(result), "{[{A b} {D gone} {A z}] 1}")
	})
}

// As a link, the name would get its target's attributes from some extractors, and
// give the target its own in others.
func TestDiffFilterPartsTheNamesThatItEditsDifferently(t *testing.T) {
	s := ownStack(t, whiteout.AUFS, "a mode=4755, b hard=a, c hard=a, d hard=a, e hard=a, l link=x, m hard=l")
	filter := func(h *tar.Header) (bool, error) {
		h.Uid, h.Gid, h.ModTime = 0, 0, time.Now()
		switch h.Name {
		case "b", "d":
			h.Mode = 0o700
		case "e":
			h.PAXRecords["SCHILY.xattr.user.k"] = "v"
		case "m":
			h.Linkname = "y"
		}
		return true, nil
	}
	assert.Equal(t, describeTar(t, s.diff(s.lowers[0], whiteout.DiffOptions{Filter: filter})),
		"a mode=4755, b mode=700, c hard=a, d hard=b, e mode=4755 x:user.k=v, l link=x, m link=y")
}

func TestFilterThatClearsTheTimeMeans1970(t *testing.T) {
	s := ownStack(t, whiteout.AUFS, "f")
	s.opts.Filter = func(h *tar.Header) (bool, error) {
		h.ModTime = time.Time{}
		return true, nil
	}
	layer := s.diff(s.lowers[0], whiteout.DiffOptions{Filter: s.opts.Filter})
	assert.Equal(t, layertest.Headers(t, layer)[0].ModTime.Unix(), int64(0))
	s.push("g")
	assert.Equal(t, layertest.Snapshot(t, s.lowers[0])["g"].MTime, int64(0))
}

func TestDiffFilterSeesContainerIDsAndCanDropOthers(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	s.push("./ uid=1000, own uid=1007, stub")
	opts := whiteout.DiffOptions{Format: s.format, UIDMap: []whiteout.IDMap{{HostID: 1000, Size: 10}}, MaxModTime: time.Unix(5, 0)}
	_, err := whiteout.Diff(t.Context(), io.Discard, s.lowers[0], opts)
	assert.ErrorIs(t, err, whiteout.ErrUnrepresentable)
	_, err = whiteout.Changes(t.Context(), s.lowers[0], opts) // which stores no owner
	assert.NilError(t, err)
	opts.Filter = func(h *tar.Header) (bool, error) { return h.Uid == 7 && h.ModTime.Unix() == 5, nil }
	assert.Equal(t, describeTar(t, s.diff(s.lowers[0], opts)), "own uid=7 gid=0")
}

func TestDiffFilterFails(t *testing.T) {
	upper := t.TempDir()
	shell(t, upper, "mkdir d; touch d/f")
	refused := errors.New("refused")
	descriptors := openDescriptors(t)
	for want, act := range map[string]func(h *tar.Header) error{
		"filter: refused":      func(*tar.Header) error { return refused },
		"panicked: refused":    func(*tar.Header) error { panic(refused) },
		"ended its goroutine":  func(*tar.Header) error { runtime.Goexit(); return nil },
		"type or size":         func(h *tar.Header) error { h.Size++; return nil },
		"255 bytes, not 256":   func(h *tar.Header) error { h.Name = fmt.Sprintf("%0256d/f", 0); return nil },
		"leads out of the lay": func(h *tar.Header) error { h.Name = "../f"; return nil },
	} {
		filter := func(h *tar.Header) (bool, error) {
			if h.Name != "d/f" {
				return true, nil
			}
			return true, act(h)
		}
		_, err := whiteout.Diff(t.Context(), io.Discard, upper, whiteout.DiffOptions{Format: whiteout.AUFS, Filter: filter, Compression: whiteout.Gzip})
		assert.ErrorContains(t, err, want)
		assert.Equal(t, openDescriptors(t), descriptors)
	}
}

func TestSkipUnchanged(t *testing.T) {
	eachWritableFormat(t, func(t *testing.T, s *stack) {
		s.push("d/, d/f data=1, d/g data=2, d/l link=f, e/, h/, h/a data=3, h/b hard=h/a, o/, o/x data=4")
		const sameTime = "touch -h -d @1600000000 "
		keepTime := ""
		if s.format == whiteout.AUFS {
			keepTime = "; " + sameTime + "d" // there, a copy-up changes its parent's time
		}
		for script, want := range map[string]string{
			": >>d/f; chmod 644 d/g; " + sameTime + "d/l e" + keepTime: "",
			"printf 9 >d/f; " + sameTime + "d/f":                       "d/, d/f",
			"touch d/g; : >>d/f":                                       "d/, d/g",
			"chmod 700 e; : >>d/f":                                     "e/ mode=700",
			"rm d/f":                                                   "d/, d/.wh.f",
			"mkdir -p n/m":                                             "n/, n/m/",
			"rmdir e; mkdir e; " + sameTime + "e":                      "",
			"rm -r o; mkdir -p o/s; printf 4 >o/x; " + sameTime + "o/x": "o/, o/.wh..wh..opq, o/s/, o/x",
		} {
			upper, _ := s.change("", script)
			opts := whiteout.DiffOptions{Lowers: s.lowers, SkipUnchanged: true}
			assert.Equal(t, describeTar(t, s.diff(upper, opts)), want, script)
		}

		upper, _ := s.change("", "touch d/g; : >>o/x; echo 1 >>d/f"+keepTime)
		opts := whiteout.DiffOptions{Format: s.format, Lowers: s.lowers, SkipUnchanged: true, Filter: dropping("d/f")}
		result, err := whiteout.Changes(t.Context(), upper, opts)
		assert.NilError(t, err)
		assert.Equal(t, fmt.Sprint(result.Changes), "[{C d} {C d/g}]")
		opts.Filter = dropping("d/f", "d/g")
		assert.Equal(t, describeTar(t, s.diff(upper, opts)), "")

		if s.format != whiteout.AUFS { // which keeps the names together
			upper, _ = s.change(",index=off", ": >>h/a")
			assert.Equal(t, describeTar(t, s.diff(upper, opts)), "h/, h/a")
		}
	})
}

// An extractor that lacks the lowers would give an implied parent another mode.
func TestOtherNamesOfRenamedFilesFollowTheirParents(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	s.push("old/f, old/g, a/ mode=700, a/f hard=old/f, a/g hard=old/g, a/other, b/f hard=old/f")
	const renamed = "new/, new/f, new/g, "
	for _, c := range []struct{ script, drop, want string }{
		{": >>a/other", "", renamed + "a/ mode=700, a/f hard=new/f, a/g hard=new/g, b/, b/f hard=new/f"},
		{"touch a/other", "", "a/ mode=700, a/other, " + renamed + "a/f hard=new/f, a/g hard=new/g, b/, b/f hard=new/f"},
		{":", "a/f", renamed + "a/ mode=700, a/g hard=new/g, b/, b/f hard=new/f"},
		{": >>a/other", "a/", renamed + "b/, b/f hard=new/f"},
	} {
		upper, _ := s.change(renaming+",index=off", "mv old new; "+c.script)
		layer := s.diff(upper, whiteout.DiffOptions{Lowers: s.lowers, SkipUnchanged: true, Filter: dropping(c.drop)})
		assert.Equal(t, describeTar(t, layer), ".wh.old, "+c.want, c.script)
	}
}

func TestSkipUnchangedGivesOneDigestForAnyMountOptions(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	s.push("d/f data=1, d/g data=2, d/same data=3, e/h")
	var layers [][]byte
	for _, options := range []string{",metacopy=off,index=off", renaming, ",index=on", ",xino=on"} {
		upper, _ := s.change(options, "mkdir -p n/m d/new; chmod 600 d/f; chmod 644 d/same; : >>e/h; mv d/g d/moved")
		layers = append(layers, s.diff(upper, whiteout.DiffOptions{Lowers: s.lowers, SkipUnchanged: true, MaxModTime: time.Unix(1700000000, 0)}))
		assert.Equal(t, describeTar(t, layers[len(layers)-1]), "d/, d/.wh.g, d/f mode=600, d/moved, d/new/, n/, n/m/", options)
		assert.Assert(t, bytes.Equal(layers[0], layers[len(layers)-1]), options)
	}
}

func TestSkipUnchangedComparesContainerIDs(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	s.push("same uid=1, other uid=1001")
	upper := s.sibling(whiteout.Flat)
	upper.push("./ uid=1000, same uid=1001, other uid=1001")
	opts := whiteout.DiffOptions{Lowers: s.lowers, SkipUnchanged: true, UIDMap: []whiteout.IDMap{{HostID: 1000, Size: 2000}}, IDMappedLowers: true}
	assert.Equal(t, describeTar(t, s.diff(upper.lowers[0], opts)), "other uid=1 gid=0")
}

func TestDiffCompression(t *testing.T) {
	upper := t.TempDir()
	data := make([]byte, 5<<20) // several blocks of either compressor
	if testing.Short() {
		data = data[:300<<10]
	}
	_, _ = rand.NewChaCha8([32]byte{}).Read(data[:len(data)/20])
	assert.NilError(t, os.WriteFile(upper+"/f", data, 0o644))
	for compression := range whiteout.Zstd + 1 {
		var first []byte
		for _, workers := range []int{1, 2, 64} {
			var blob bytes.Buffer
			small := 0
			w := writerFunc(func(p []byte) (int, error) {
				if len(p) < 64<<10 {
					small++
				}
				return blob.Write(p)
			})
			opts := whiteout.DiffOptions{Format: whiteout.AUFS, Compression: compression, Workers: workers, Digest: true, BlobDigest: true}
			result, err := whiteout.Diff(t.Context(), w, upper, opts)
			assert.NilError(t, err)
			assert.Assert(t, small <= 1, "%d small writes", small)
			assert.Equal(t, result.BlobDigest, fmt.Sprintf("sha256:%x", sha256.Sum256(blob.Bytes())))
			assert.Equal(t, result.BlobSize, int64(blob.Len()))
			assert.Equal(t, result.Digest == result.BlobDigest, compression == whiteout.Uncompressed)
			if first == nil {
				first = blob.Bytes()
			}
			assert.Assert(t, bytes.Equal(blob.Bytes(), first))
		}
	}

	shell(t, upper, "seq 20000 >f")
	sizeAt := func(level int) (int64, error) {
		opts := whiteout.DiffOptions{Format: whiteout.AUFS, Compression: whiteout.Gzip, CompressionLevel: level, BlobDigest: true}
		result, err := whiteout.Diff(t.Context(), io.Discard, upper, opts)
		return result.BlobSize, err
	}
	assert.Assert(t, must(sizeAt(1)) != must(sizeAt(9)))
	_, err := sizeAt(10)
	assert.ErrorIs(t, err, fs.ErrInvalid)
}

func TestSmallDiffAllocatesLittle(t *testing.T) {
	upper := t.TempDir()
	shell(t, upper, "mkdir d; echo 1 >d/f")
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := whiteout.Diff(t.Context(), io.Discard, upper, whiteout.DiffOptions{Format: whiteout.AUFS, Digest: true})
	runtime.ReadMemStats(&after)
	assert.NilError(t, err)
	assert.Assert(t, after.TotalAlloc-before.TotalAlloc < 100<<10, "allocated %d bytes", after.TotalAlloc-before.TotalAlloc)
}

func TestOneDigestOnEveryFilesystem(t *testing.T) {
	testenv.NeedRoot(t)
	layer := layertest.Tar(t, "./", "d/ pax:SCHILY.acl.default="+aclText, "d/acl mode=750 pax:SCHILY.acl.access="+aclText,
		"d/caps data=1 x:security.capability="+capability+" x:trusted.k=v", "d/link hard=d/caps", "d/.wh.gone", "o/", "o/.wh..wh..opq", "s link=d")
	digestOn := func(t *testing.T, dir string) string {
		_, err := whiteout.Apply(t.Context(), dir+"/layer", bytes.NewReader(layer), whiteout.ApplyOptions{SharedStore: true, Format: whiteout.Overlay})
		assert.NilError(t, err)
		result, err := whiteout.Diff(t.Context(), io.Discard, dir+"/layer", whiteout.DiffOptions{Format: whiteout.Overlay, Digest: true})
		assert.NilError(t, err)
		return result.Digest
	}
	tmpfs := testenv.TempDir(t)
	testenv.Tmpfs(t, tmpfs, "mode=755")
	want := digestOn(t, tmpfs)
	for _, fsType := range testenv.DiskFilesystems {
		t.Run(fsType, func(t *testing.T) {
			dir := testenv.LoopDir(t, fsType)
			if fsType == "btrfs" { // every new file inherits this as an xattr
				shell(t, dir, "btrfs property set . compression zlib")
			}
			assert.Equal(t, digestOn(t, dir), want)
		})
	}
}

func TestFilterThatMovesAnEntryOverALinkTargetIsRefusedByApply(t *testing.T) {
	upper := testenv.TempDir(t)
	shell(t, upper, "mkdir d; echo 1 >d/a; echo 2 >m; ln d/a z")
	for _, onTheWay := range []string{"d", "d/a/m"} {
		var layer bytes.Buffer
		_, err := whiteout.Diff(t.Context(), &layer, upper, whiteout.DiffOptions{Format: whiteout.AUFS, Filter: renamingTo("m", onTheWay)})
		assert.NilError(t, err)
		opts := whiteout.ApplyOptions{Format: whiteout.AUFS, Base: true, AllowLoss: whiteout.LossOwners}
		_, err = whiteout.Apply(t.Context(), testenv.TempDir(t), &layer, opts)
		assert.ErrorIs(t, err, whiteout.ErrDamaged, onTheWay)
	}
}
