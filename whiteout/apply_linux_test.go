package whiteout_test

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

// user::rwx, user:7:r-x, group::r--, mask::r-x, other::---
const (
	aclText   = "u::rwx,u:7:r-x,g::r--,m::r-x,o::---"
	aclStored = "\x02\x00\x00\x00\x01\x00\x07\x00\xff\xff\xff\xff\x02\x00\x05\x00\x07\x00\x00\x00" +
		"\x04\x00\x04\x00\xff\xff\xff\xff\x10\x00\x05\x00\xff\xff\xff\xff\x20\x00\x00\x00\xff\xff\xff\xff"
	capability = "\x01\x00\x00\x02\x00\x04\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
)

func TestInvalidOptions(t *testing.T) {
	dir := t.TempDir()
	for name, opts := range map[string]whiteout.ApplyOptions{
		"no format":        {},
		"base with lowers": {Format: whiteout.AUFS, Base: true, Lowers: []string{dir}},
		"overlapping ids":  {Format: whiteout.Flat, UIDMap: []whiteout.IDMap{{ContainerID: 0, HostID: 10, Size: 5}, {ContainerID: 9, HostID: 14, Size: 5}}},
		"empty range":      {Format: whiteout.Flat, GIDMap: []whiteout.IDMap{{ContainerID: 0, HostID: 10, Size: 0}}},
		"negative limit":   {Format: whiteout.Flat, Limits: whiteout.Limits{Entries: -1}},
		"other digest":     {Format: whiteout.Flat, WantDigest: "md5:00"},
	} {
		_, err := whiteout.Apply(t.Context(), dir+"/layer", bytes.NewReader(nil), opts)
		assert.ErrorIs(t, err, fs.ErrInvalid, name)
	}
	_, err := whiteout.Apply(t.Context(), dir+"/layer", bytes.NewReader(nil), whiteout.ApplyOptions{Format: whiteout.AUFS, Lowers: []string{dir + "/gone"}})
	assert.ErrorIs(t, err, fs.ErrNotExist)
	assert.Equal(t, len(layertest.List(t, dir)), 0)
}

func zstdOf(t testing.TB, data []byte, opts ...zstd.EOption) []byte {
	var out bytes.Buffer
	w, err := zstd.NewWriter(&out, opts...)
	assert.NilError(t, err)
	_, err = w.Write(data)
	assert.NilError(t, err)
	assert.NilError(t, w.Close())
	return out.Bytes()
}

func TestDigestAndProgress(t *testing.T) {
	testenv.NeedMount(t)
	layer := append(tarOf(t, "a size=900000, b data=12, c hard=b, .wh.d"), make([]byte, 9000)...)
	digest := fmt.Sprintf("sha256:%x", sha256.Sum256(layer))
	s := newStack(t, whiteout.OverlayUser)
	var seen []whiteout.Progress
	s.opts = whiteout.ApplyOptions{Digest: true, Progress: func(p whiteout.Progress) { seen = append(seen, p) }}
	result, err := s.apply(zstdOf(t, layer))
	assert.NilError(t, err)
	assert.DeepEqual(t, result, whiteout.ApplyResult{Entries: 4, TarSize: int64(len(layer)), Size: 900002, Digest: digest})
	assert.Assert(t, len(seen) > 2 && seen[0].TarSize < result.TarSize)
	assert.Equal(t, seen[len(seen)-1], whiteout.Progress{Entries: 4, TarSize: result.TarSize})

	s.opts = whiteout.ApplyOptions{WantDigest: digest}
	_, err = s.apply(layer)
	assert.NilError(t, err)
	_, err = s.apply(tarOf(t, "other"))
	assert.ErrorIs(t, err, whiteout.ErrDamaged)
	assert.DeepEqual(t, layertest.List(t, s.dir), []string{"1", "2"})
}

func TestNothingLeaksFromTheSurroundings(t *testing.T) {
	testenv.NeedRoot(t)
	defer unix.Umask(unix.Umask(0o777))
	eachFormat(t, allFormats, func(t *testing.T, s *stack) {
		assert.NilError(t, os.Chown(s.dir, 0, 50))
		assert.NilError(t, unix.Chmod(s.dir, 0o2775))
		assert.NilError(t, unix.Setxattr(s.dir, "system.posix_acl_default", []byte(aclStored), 0))
		_, err := s.apply(layertest.Tar(t, "d/ gid=9 mode=2777 pax:SCHILY.acl.default="+aclText, "e/f mode=666"))
		assert.NilError(t, err)
		s.push("d/f mode=666, d/p fifo, d/l link=f, d/s/g, d/t/ mode=777")
		tree := s.tree()
		assert.Equal(t, tree.String(), "d/ mode=2777 gid=9 x:system.posix_acl_default="+aclStored+
			", d/f mode=666, d/l link=f, d/p fifo, d/s/, d/s/g, d/t/ mode=777, e/, e/f mode=666")
		assert.DeepEqual(t, tree["."], layertest.File{Type: "dir", Mode: "0755", Xattrs: map[string]string{}})
	})
}

// bsdtar puts the group's permissions in the mode, where Linux has the mask.
func TestACLWinsOverMode(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Flat)
	_, err := s.apply(layertest.Tar(t, "f mode=4740 pax:SCHILY.acl.access="+aclText))
	assert.NilError(t, err)
	assert.Equal(t, s.tree().String(), "f mode=4750 x:system.posix_acl_access="+aclStored)
}

func TestOverlayXattrsAreData(t *testing.T) {
	eachFormat(t, allFormats, func(t *testing.T, s *stack) {
		prefix := "x:user.overlay."
		if s.format == whiteout.Overlay {
			prefix = "x:trusted.overlay."
		}
		s.push("d/, d/old, secret data=1")
		top := "d/ @opaque=y, e/ @overlay.opaque=y @redirect=/d, f @metacopy= @redirect=/secret, w @whiteout="
		s.push(strings.ReplaceAll(top, "@", prefix))
		s.push("d/new") // the implied parent copies them, escaped once
		want := "d/ @opaque=y, d/new, d/old, e/ @overlay.opaque=y @redirect=/d, f @metacopy= @redirect=/secret, secret data=1, w @whiteout="
		if (s.format == whiteout.Overlay || s.format == whiteout.OverlayUser) && !kernelAtLeast(t, "6.7") {
			want = "d/, d/new, d/old, e/, f, secret data=1, w"
		}
		assert.Equal(t, s.tree().String(), strings.ReplaceAll(want, "@", prefix))
	})
}

func describeLosses(losses []whiteout.Loss) (lines []string) {
	names := map[whiteout.LossKind]string{whiteout.LossOwners: "owner", whiteout.LossDevices: "device", whiteout.LossXattrs: "xattr", whiteout.LossForeignXattrs: "foreign"}
	for _, loss := range losses {
		lines = append(lines, strings.TrimSpace(loss.Path+" "+names[loss.Kind]+" "+loss.Xattr))
	}
	return lines
}

func TestLossesNeedConsent(t *testing.T) {
	if !testenv.InUserNS(t) {
		return
	}
	eachFormat(t, usable(allFormats), func(t *testing.T, s *stack) {
		s.push("c data=old")
		for entry, needed := range map[string]whiteout.LossKind{"f uid=5": whiteout.LossOwners, "n char=1:3": whiteout.LossDevices, "f x:trusted.k=v": whiteout.LossXattrs} {
			other := s.sibling(s.format)
			other.opts.AllowLoss = anyLoss &^ needed
			_, err := other.apply(tarOf(t, entry))
			assert.ErrorIs(t, err, whiteout.ErrLoss, entry)
		}
		s.opts.AllowLoss = anyLoss
		result := s.push("f uid=5 x:trusted.k=v x:user.k=v x:com.apple.k=v, c char=1:3, h hard=c")
		assert.DeepEqual(t, describeLosses(result.Losses), []string{"c device", "f owner", "f xattr trusted.k", "f foreign com.apple.k", "h device"})
		assert.Equal(t, s.tree().String(), "f x:user.k=v")
	})
	s := newStack(t, whiteout.Overlay)
	s.opts.AllowLoss = anyLoss
	_, err := s.apply(tarOf(t, "d/.wh..wh..opq"))
	assert.ErrorIs(t, err, whiteout.ErrLoss)
}

func TestFilesystemWithoutXattrs(t *testing.T) {
	testenv.NeedMount(t)
	s := newStack(t, whiteout.OverlayUser)
	assert.NilError(t, unix.Mount("ramfs", s.dir, "ramfs", 0, ""))
	_, err := s.apply(tarOf(t, "f x:user.k=v"))
	assert.ErrorIs(t, err, whiteout.ErrLoss)
	assert.ErrorIs(t, err, unix.ENOTSUP)
	s.opts.AllowLoss = anyLoss
	assert.DeepEqual(t, describeLosses(s.push("f x:user.k=v").Losses), []string{"f xattr user.k"})
	_, err = s.apply(tarOf(t, "d/.wh..wh..opq"))
	assert.ErrorIs(t, err, whiteout.ErrLoss)
}

// describeShut is describeTar for a directory whose modes shut its owner out, as no
// reader lends itself one. It leaves the owners out.
func describeShut(t *testing.T, dir string) string {
	modes, modeOfInode := map[string]uint32{}, map[uint64]uint32{}
	assert.NilError(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		var st unix.Stat_t
		assert.NilError(t, errors.Join(err, unix.Lstat(path, &st)))
		if modeOfInode[st.Ino] == 0 { // not yet opened up under another name
			modeOfInode[st.Ino] = st.Mode
		}
		modes[path] = modeOfInode[st.Ino] & 0o7777
		return unix.Chmod(path, modes[path]|0o500)
	}))
	opts := whiteout.DiffOptions{Filter: func(h *tar.Header) (bool, error) {
		mode, exists := modes[filepath.Join(dir, h.Name)]
		if exists && !strings.Contains(h.Name, ".wh.") {
			h.Mode = int64(mode)
		}
		h.Uid, h.Gid = 0, 0
		return true, nil
	}}
	if filepath.Base(dir) == "flat" {
		opts.Format = whiteout.Flat
	}
	var layer bytes.Buffer
	_, err := whiteout.Diff(t.Context(), &layer, dir, opts)
	assert.NilError(t, err)
	for _, path := range slices.Backward(slices.Sorted(maps.Keys(modes))) {
		assert.NilError(t, unix.Chmod(path, modes[path]))
	}
	return describeTar(t, layer.Bytes())
}

func TestWithNoPrivilege(t *testing.T) {
	if !testenv.Unprivileged(t) {
		return
	}
	defer unix.Umask(unix.Umask(0o277))
	uids := []whiteout.IDMap{{HostID: uint32(os.Geteuid()), Size: 1}}
	gids := []whiteout.IDMap{{HostID: uint32(os.Getegid()), Size: 1}}
	base := "./ mode=555, ro/ mode=555, ro/f mode=0 data=1 x:user.k=v, shut/ mode=0 x:user.d=1, shut/s/ mode=0, shut/s/g mode=400"
	for _, format := range usable(allFormats) {
		s := newStack(t, format)
		s.opts.UIDMap, s.opts.GIDMap = uids, gids
		s.push(base)
		if format == whiteout.Flat {
			s.push("shut/s/new, shut/s/.wh.g, ro/h hard=ro/f, gone/ mode=0, gone/d/ mode=0, gone/d/f")
			s.push(".wh.gone")
			assert.Equal(t, describeShut(t, s.lowers[0]),
				"./ mode=555, ro/ mode=555, ro/f mode=0 x:user.k=v, ro/h hard=ro/f, shut/ mode=0 x:user.d=1, shut/s/ mode=0, shut/s/new")
			continue
		}
		assert.Equal(t, describeShut(t, s.lowers[0]), strings.Replace(base, " data=1", "", 1))
		s.push("ro/new, shut/ mode=0, shut/.wh.s")
		assert.Equal(t, describeShut(t, s.lowers[0]), "./ mode=555, ro/ mode=555, ro/new, shut/ mode=0, shut/.wh.s")

		_, err := s.apply(tarOf(t, "shut/ mode=0, shut/f, f uid=5"))
		assert.ErrorIs(t, err, whiteout.ErrLoss)
		assert.DeepEqual(t, layertest.List(t, s.dir), []string{"1", "2"})

		s.push("a, b hard=a, c, unlisted/ mode=311, unlisted/d hard=c")
		s.push("e hard=a")
		_, err = s.apply(tarOf(t, "f hard=c")) // which would part c from unlisted/d
		assert.ErrorIs(t, err, fs.ErrPermission)
	}
}

func TestIDMaps(t *testing.T) {
	testenv.NeedRoot(t)
	ids := []whiteout.IDMap{{ContainerID: 0, HostID: 100000, Size: 1000}}
	s := newStack(t, whiteout.Overlay)
	s.opts.UIDMap, s.opts.GIDMap = ids, ids
	layer := layertest.Tar(t, "d/ uid=5 gid=6", "d/f mode=750 pax:SCHILY.acl.access="+aclText+" x:security.capability="+capability, "e/g")
	_, err := s.apply(layer)
	assert.NilError(t, err)
	s.push("d/h")
	tree := s.tree()
	for path, uid := range map[string]uint32{".": 100000, "d": 100005, "d/f": 100000, "e": 100000} {
		assert.Equal(t, tree[path].UID, uid, path)
	}
	const hostRoot = "\xa0\x86\x01\x00"
	assert.DeepEqual(t, tree["d/f"].Xattrs, map[string]string{
		"system.posix_acl_access": strings.Replace(aclStored, "\x05\x00\x07\x00\x00\x00", "\x05\x00\xa7\x86\x01\x00", 1),
		"security.capability":     "\x01\x00\x00\x03" + capability[4:] + hostRoot,
	})

	back := s.diff(s.lowers[1], whiteout.DiffOptions{UIDMap: ids, GIDMap: ids})
	assert.Equal(t, describeTar(t, back), "d/ uid=5 gid=6, d/f mode=750 x:security.capability="+capability+" x:system.posix_acl_access="+aclStored+", e/, e/g")

	empty := s.newDir()
	assert.NilError(t, whiteout.NewUpper(t.Context(), empty, whiteout.ApplyOptions{Format: s.format, Base: true, UIDMap: ids}))
	assert.Equal(t, layertest.Snapshot(t, empty)["."].UID, uint32(100000))

	_, err = s.apply(tarOf(t, "f uid=1000"))
	assert.ErrorIs(t, err, whiteout.ErrLoss)
	assert.NilError(t, os.Chown(s.lowers[0]+"/d/h", 0, 0))
	_, err = whiteout.Diff(t.Context(), new(bytes.Buffer), s.lowers[0], whiteout.DiffOptions{Format: s.format, UIDMap: ids})
	assert.ErrorIs(t, err, whiteout.ErrUnrepresentable)
}

// Each round reuses names that workers may still be writing, and points them at a
// directory outside.
func TestLaterEntriesNeverRaceEarlierOnes(t *testing.T) {
	eachFormat(t, allFormats, func(t *testing.T, s *stack) {
		outside := s.newDir()
		var entries, want []string
		for round := range 12 {
			d := fmt.Sprintf("d%02d", round)
			for i := range 300 {
				entries = append(entries, fmt.Sprintf("%s/s%d/f%d size=%d", d, i/20, i, i))
			}
			entries = append(entries, d+"h hard="+d+"/s0/f3", d+" link="+outside, d+"/f data=old", d+"/f data=new", d+" data=last")
			want = append(want, d+" data=last", d+"h data=012")
		}
		s.push(strings.Join(entries, ","))
		assert.Equal(t, len(layertest.List(t, outside)), 0)
		got := s.tree().String()
		assert.Assert(t, strings.HasPrefix(got, strings.Join(want, ", ")), got)
		assert.Assert(t, strings.HasSuffix(got, outside[1:]+"/f data=new"), got)
	})
}

func TestFlatStopsAtMountPoints(t *testing.T) {
	testenv.NeedMount(t)
	s := newStack(t, whiteout.Flat)
	s.push("d/volume/")
	volume := s.lowers[0] + "/d/volume"
	testenv.Tmpfs(t, volume, "")
	assert.NilError(t, os.WriteFile(volume+"/kept", nil, 0o644))
	_, err := s.apply(tarOf(t, ".wh.d"))
	assert.ErrorIs(t, err, unix.EBUSY)
	assert.DeepEqual(t, layertest.List(t, volume), []string{"kept"})
}

func TestPathsLongerThanPathMax(t *testing.T) {
	eachFormat(t, layeredFormats, func(t *testing.T, s *stack) {
		deep := strings.Repeat(strings.Repeat("n", 200)+"/", 30)
		s.push(deep + " mode=700, " + deep + "a data=1, " + deep + "gone")
		s.push(deep + "b hard=" + deep + "a, " + deep + ".wh.gone")
		got := strings.ReplaceAll(describeTar(t, s.diff(s.lowers[0], whiteout.DiffOptions{})), deep, "@/")
		assert.Assert(t, strings.HasSuffix(got, "@/ mode=700, @/.wh.gone, @/a, @/b hard=@/a"))
	})
}

// Far down, lookups in the lowers start from open directories.
func TestDeepLowersAreReadLikeShallowOnes(t *testing.T) {
	eachFormat(t, allFormats, func(t *testing.T, s *stack) {
		before := openDescriptors(t)
		deep := strings.Repeat("d/", 70)
		for _, entries := range []string{
			"@ mode=700, @a data=1, @gone, @sub/old, @l link=sub",
			"@other, @sub/kept",
			"@b hard=@a, @.wh.gone, @l/.wh.old, @l/new",
		} {
			s.push(strings.ReplaceAll(entries, "@", deep))
		}
		assert.Equal(t, openDescriptors(t), before)
		want := s.sibling(whiteout.Flat)
		want.push(strings.ReplaceAll("@ mode=700, @a data=1, @b hard=@a, @l link=sub, @other, @sub/kept, @sub/new", "@", deep))
		assertEqualTrees(t, s.tree(), want.tree())
	})
}

func TestLimits(t *testing.T) {
	testenv.NeedMount(t)
	layer := tarOf(t, "a/b/c/d x:user.k=value size=200000, e, f, g")
	for name, limits := range map[string]whiteout.Limits{
		"PathBytes": {PathBytes: 6}, "PathDepth": {PathDepth: 3}, "Entries": {Entries: 6},
		"HeaderBytes": {HeaderBytes: 20}, "XattrBytes": {XattrBytes: 10}, "TotalBytes": {TotalBytes: 200000},
		"IndexBytes": {IndexBytes: 500}, "ZstdWindow": {ZstdWindow: 1 << 16},
	} {
		s := newStack(t, whiteout.AUFS)
		s.opts.Limits = limits
		_, err := s.apply(zstdOf(t, layer))
		assert.ErrorIs(t, err, whiteout.ErrLimit, name)
		assert.ErrorContains(t, err, "Limits."+name)
		assert.Equal(t, len(layertest.List(t, s.dir)), 0)
	}
	s := newStack(t, whiteout.AUFS)
	s.opts.Limits.PathDepth = 4
	_, err := s.apply(tarOf(t, "a link=1/2/3, a/b link=4/5/6, a/b/f"))
	assert.ErrorContains(t, err, "Limits.PathDepth")
}
