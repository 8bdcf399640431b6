package whiteout_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

func TestRunsOfZerosTakeNoDisk(t *testing.T) {
	const mebibyte = 1 << 20
	zeros := make([]byte, 8*mebibyte)
	files := map[string][]byte{
		"all": zeros, "queued": zeros[:200<<10], "start": append(bytes.Clone(zeros), 1), "end": append([]byte{1}, zeros...),
		"middle": bytes.Join([][]byte{{1}, {2}, {3}}, zeros[:mebibyte+7]),
	}
	var layer bytes.Buffer
	w := tar.NewWriter(&layer)
	for name, data := range files {
		check(w.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(data))}))
		must(w.Write(data))
	}
	check(w.Close())
	s := newStack(t, whiteout.AUFS)
	s.opts.AllowLoss = anyLoss
	must(s.applyAndReassemble(layer.Bytes()))
	for name, data := range files {
		assert.Assert(t, bytes.Equal(must(os.ReadFile(s.lowers[0]+"/"+name)), data), name)
	}
	used := must(whiteout.Usage(t.Context(), s.lowers[0])).Bytes
	assert.Assert(t, used < 400<<10, "%d bytes", used)
}

func TestHostLabelsAreNotTakenFromALayer(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	result := s.push("f x:security.selinux=system_u:object_r:shadow_t:s0 x:security.SMACK64EXEC=_ x:security.evm=1 x:security.other=kept")
	assert.Equal(t, len(result.Losses), 3)
	for _, loss := range result.Losses {
		assert.Equal(t, loss.Kind, whiteout.LossForeignXattrs)
		value := make([]byte, 100)
		n, _ := unix.Getxattr(s.lowers[0]+"/f", loss.Xattr, value)
		assert.Assert(t, n < 0 || loss.Xattr == "security.selinux" && !bytes.Contains(value, []byte("shadow_t")), loss.Xattr)
	}
	assert.Equal(t, s.tree().String(), "f x:security.other=kept")
}

func TestSkippedACLGrantsNobodyAccess(t *testing.T) {
	testenv.NeedMount(t)
	for acl, want := range map[string]string{
		"user::rw-,user:alice:rw-,group::---,mask::rw-,other::r--": "0604", // the group bits were alice's
		"user::rw-,user:alice:rw-,group::r--,mask::rw-,other::r--": "0644",
		"user::rw-,user:alice:---,group::r--,mask::rw-,other::r--": "0600", // or alice would be among the others
	} {
		s := newStack(t, whiteout.AUFS)
		s.opts.AllowLoss = anyLoss
		must(s.applyAndReassemble(layertest.Tar(t, "f mode=664 pax:SCHILY.acl.access="+acl)))
		assert.Equal(t, s.tree()["f"].Mode, want, acl)
	}
}

func TestLostACLGrantsNobodyAccess(t *testing.T) {
	s := newStack(t, whiteout.AUFS)
	testenv.NeedMount(t)
	assert.NilError(t, unix.Mount("ramfs", s.dir, "ramfs", 0, "")) // which has no xattrs
	s.opts.AllowLoss = anyLoss
	must(s.applyAndReassemble(layertest.Tar(t, "f mode=660 pax:SCHILY.acl.access=user::rw-,user:0:rw-,group::---,mask::rw-,other::---")))
	assert.Equal(t, layertest.Snapshot(t, s.lowers[0])["f"].Mode, "0600")
}

func TestClampedTimeIsReported(t *testing.T) {
	s := &stack{t: t, format: whiteout.Overlay, dir: testenv.LoopDir(t, "ext4")}
	const year3000, year2100 = 32503680000, 4102444800
	result := s.push(fmt.Sprintf("d/ mtime=%[1]d, far mtime=%[1]d, held mtime=%[2]d, old mtime=-100", int64(year3000), int64(year2100)))
	var paths []string
	for _, loss := range result.Losses {
		assert.Equal(t, loss.Kind, whiteout.LossTimes)
		paths = append(paths, loss.Path)
	}
	assert.DeepEqual(t, paths, []string{"d", "far"})
}

func TestGuessedParentNeedsConsent(t *testing.T) {
	store := testenv.TempDir(t)
	opts := whiteout.ApplyOptions{Format: whiteout.AUFS, AllowLoss: anyLoss}
	for _, entries := range []string{"lib/x", "lib/.wh.x", "lib/x, lib/"} {
		_, err := whiteout.Apply(t.Context(), store+"/layer", bytes.NewReader(tarOf(t, entries)), opts)
		assert.ErrorIs(t, err, whiteout.ErrNeedsLowers, entries)
		assert.ErrorContains(t, err, `"lib"`)
	}
	assert.Assert(t, !must(whiteout.Apply(t.Context(), store+"/listed", bytes.NewReader(tarOf(t, "lib/, lib/x")), opts)).GuessedParents)
	opts.GuessParents = true
	assert.Assert(t, must(whiteout.Apply(t.Context(), store+"/layer", bytes.NewReader(tarOf(t, "lib/x")), opts)).GuessedParents)
}

func TestHazardsStayOutOfOtherUsersReach(t *testing.T) {
	if testenv.NeedRoot(t); !testenv.Alone(t) {
		return
	}
	testenv.Tmpfs(t, "/mnt", "mode=755,size=1m") // no parent of which is private
	for _, dir := range []string{"private", "private/below", "disarmed"} {
		assert.NilError(t, os.Mkdir("/mnt/"+dir, 0o755))
	}
	assert.NilError(t, os.Chmod("/mnt/private", 0o710))
	assert.NilError(t, unix.Mount("tmpfs", "/mnt/disarmed", "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=755,size=1m"))
	apply := func(dir, entry string, shared bool) error {
		opts := whiteout.ApplyOptions{Format: whiteout.Overlay, Base: true, SharedStore: shared}
		_, err := whiteout.Apply(t.Context(), dir, bytes.NewReader(tarOf(t, entry)), opts)
		return errors.Join(err, whiteout.Remove(t.Context(), dir))
	}
	for entry, isDisarmed := range map[string]bool{
		"f mode=4755": true, "f mode=2755": true, "f x:security.capability=" + capability: true, "f char=1:1": true,
		"f mode=666": false, "d/ mode=777": false,
	} {
		err := apply("/mnt/layer", entry, false)
		assert.ErrorIs(t, err, fs.ErrPermission, entry)
		assert.ErrorContains(t, err, "mode 0700, or set SharedStore")
		assert.NilError(t, apply("/mnt/layer", entry, true))
		assert.NilError(t, apply("/mnt/private/below/layer", entry, false))
		assert.Equal(t, apply("/mnt/disarmed/layer", entry, false) == nil, isDisarmed, entry)
	}
	assert.NilError(t, apply("/mnt/layer", "f mode=755, d/ mode=2755, l link=f, tmp/ mode=1777", false))
}

func TestDiskThatIgnoresCaseLosesNothing(t *testing.T) {
	testenv.NeedRoot(t)
	mkfs, mount := testenv.NeedProgram(t, "mkntfs"), testenv.NeedProgram(t, "lowntfs-3g")
	scratch := testenv.TempDir(t)
	disk := scratch + "/disk"
	shell(t, scratch, fmt.Sprintf("mkdir disk; truncate -s 16M image; %s -qFQ image 2>&1; %s -o ignore_case,permissions image disk", mkfs, mount))
	defer unmount(t, disk)
	flat := &stack{t: t, format: whiteout.Flat, dir: disk, ownRoot: true}
	flat.push("man/, man/kept data=1")
	for _, entries := range []string{"A data=1, a link=A", "MAN/other", "man/KEPT data=2", "man/.wh.Kept", "b, B hard=b", "c/, C/"} {
		_, err := flat.apply(tarOf(t, entries))
		assert.ErrorIs(t, err, whiteout.ErrUnrepresentable, entries)
		assert.Equal(t, string(must(os.ReadFile(disk+"/flat/man/kept"))), "1")
	}
	flat.push("man/kept data=2")
	assert.Equal(t, string(must(os.ReadFile(disk+"/flat/man/kept"))), "2")

	layered := &stack{t: t, format: whiteout.AUFS, dir: disk}
	for _, entries := range []string{"A data=1, a link=A", "b, B hard=b", "c/, C/"} {
		_, err := layered.apply(tarOf(t, entries))
		assert.ErrorIs(t, err, whiteout.ErrUnrepresentable, entries)
	}
}
