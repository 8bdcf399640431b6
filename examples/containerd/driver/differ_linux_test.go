package driver_test

import (
	"bytes"
	"errors"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/containerd/containerd/v2/pkg/rootfs"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
)

func TestApplyFollowsContainerd(t *testing.T) {
	s := newStore(t, memoryDir(t))
	s.addLayer("base", "", "./ mode=700 uid=5", "a x:trusted.note=1 x:security.note=2")
	tree := s.tree(s.prepare("container", "base"))
	assert.Equal(t, tree.String(), "a x:security.note=2")
	assert.Equal(t, tree["."].Mode, "0755")
	assert.Equal(t, tree["."].UID, uint32(0))
}

func TestApplyTwiceToOneSnapshot(t *testing.T) {
	s := newStore(t, memoryDir(t))
	s.addLayer("base", "", "a", "b")
	for parent, want := range map[string]string{"": "d", "base": "b, d"} {
		mounts := s.prepare("on "+parent, parent)
		s.apply(mounts, "c")
		s.apply(mounts, ".wh.a", ".wh.c", "d")
		assert.Equal(t, s.tree(mounts).String(), want)
	}
}

// containerd's temporary mounts are open to the host's users, whichever differ makes them.
func TestSetuidProgramIsAppliedThroughAMount(t *testing.T) {
	s := newStore(t, memoryDir(t))
	mounts := []mount.Mount{{Type: "bind", Source: memoryDir(t), Options: []string{"rbind", "rw"}}}
	s.apply(mounts, "su mode=4755", "tmp/ mode=1777")
	assert.Equal(t, s.tree(mounts).String(), "su mode=4755, tmp/ mode=1777")
}

func TestOtherMediaTypesGoToTheNextDiffer(t *testing.T) {
	s := newStore(t, memoryDir(t))
	mounts := s.prepare("new", "")
	for _, mediaType := range []string{
		"application/vnd.erofs.layer.v1", ocispec.MediaTypeImageLayerGzip + "+encrypted",
		ocispec.MediaTypeImageLayer + "+lz4", ocispec.MediaTypeImageLayer + "+lz4+gzip", images.MediaTypeDockerSchema2LayerGzip + "+enc",
	} {
		_, err := s.differ.Apply(s.ctx, s.addBlob(mediaType, []byte("x")), mounts)
		assert.Check(t, is.ErrorIs(err, errdefs.ErrNotImplemented))
		_, err = s.differ.Compare(s.ctx, nil, mounts, diff.WithMediaType(mediaType))
		assert.Check(t, is.ErrorIs(err, errdefs.ErrNotImplemented))
	}
}

func TestOtherSnapshottersMountsAreServedOrDeclined(t *testing.T) {
	s := newStore(t, memoryDir(t))
	s.addLayer("base", "", "gone")
	joined := s.prepare("joined", "base")
	joined[0].Options = []string{strings.Join(joined[0].Options, ","), "nodev,nosuid"}
	s.apply(joined, ".wh.gone", "new")
	assert.DeepEqual(t, layertest.Names(t, s.compare(s.view("base"), joined)), []string{".wh.gone", "new"})

	layer, dir := s.addBlob(ocispec.MediaTypeImageLayer, layertest.Tar(t, "a")), memoryDir(t)
	for _, mounts := range [][]mount.Mount{
		{{Type: "bind", Source: dir}, {Type: "format/mkdir/bind", Source: "{{ mount 0 }}/upper"}},
		{{Type: "loop", Source: dir + "/image"}},
		{{Type: "overlay", Options: []string{"upperdir=" + dir, "xino=unheard-of"}}},
	} {
		_, err := s.differ.Apply(s.ctx, layer, mounts)
		assert.Check(t, is.ErrorIs(err, errdefs.ErrNotImplemented))
		_, err = s.differ.Compare(s.ctx, nil, mounts)
		assert.Check(t, is.ErrorIs(err, errdefs.ErrNotImplemented))
	}
	// Only our own snapshotter can finish a layer that is unpacked in parallel.
	_, err := s.differ.Apply(s.ctx, layer, []mount.Mount{{Type: "overlay", Options: []string{"rw", "upperdir=" + dir}}})
	assert.ErrorIs(t, err, errdefs.ErrNotImplemented)
	assert.Check(t, is.Len(layertest.List(t, dir), 0))
}

func TestCompare(t *testing.T) {
	s := newStore(t, memoryDir(t))
	s.addLayer("1", "", "gone", "opened data=same")
	s.addLayer("2", "1", "second")
	container := s.prepare("container", "2")
	s.mounted(container, func(root string) error {
		opened, err := os.OpenFile(root+"/opened", os.O_WRONLY, 0)
		assert.NilError(t, err)
		return errors.Join(opened.Close(), os.Chmod(root, 0o700), os.Remove(root+"/gone"), os.WriteFile(root+"/new", nil, 0o644))
	})
	for lower, want := range map[string][]string{
		"2": {".wh.gone", "new"},
		"1": {".wh.gone", "new", "second"},
		"":  {"new", "opened", "second"},
	} {
		view, err := s.View(s.ctx, "view of "+lower, lower)
		assert.NilError(t, err)
		assert.DeepEqual(t, layertest.Names(t, s.compare(view, container)), want)
	}

	limit := time.Unix(1000, 0)
	headers := layertest.Headers(t, s.compare(s.view("2"), container, diff.WithSourceDateEpoch(&limit)))
	assert.Assert(t, headers[1].ModTime.Equal(limit))

	// The second time round, the store has each blob already.
	plain := s.compare(s.view("2"), container)
	for _, note := range []string{"first", "second"} {
		for _, mediaType := range []string{ocispec.MediaTypeImageLayerGzip, ocispec.MediaTypeImageLayerZstd} {
			desc, err := s.differ.Compare(s.ctx, s.view("2"), container,
				diff.WithMediaType(mediaType), diff.WithLabels(map[string]string{"note": note, labels.LabelUncompressed: "stale"}))
			assert.NilError(t, err)
			info, err := s.content.Info(s.ctx, desc.Digest)
			assert.NilError(t, err)
			assert.DeepEqual(t, info.Labels, map[string]string{"note": note, labels.LabelUncompressed: digest.FromBytes(plain).String()})
			r, err := compression.DecompressStream(bytes.NewReader(s.readBlob(desc)))
			assert.NilError(t, err)
			got, err := io.ReadAll(r)
			assert.NilError(t, errors.Join(err, r.Close()))
			assert.DeepEqual(t, got, plain)
		}
	}
}

func withIDMaps(text string) snapshots.Opt {
	return snapshots.WithLabels(map[string]string{snapshots.LabelSnapshotUIDMapping: text, snapshots.LabelSnapshotGIDMapping: text})
}

func TestIDMaps(t *testing.T) {
	testenv.NeedRoot(t)
	testenv.NeedKernel(t, testenv.IDMappedLowers)
	s := newStore(t, testenv.LoopDir(t, "ext4"))
	s.addLayer("base", "", "home/ uid=12")
	container := s.prepare("container", "base", withIDMaps("0:100000:10,10:200000:10"))
	s.apply(container, "home/file uid=3")
	tree := s.tree(container)
	assert.Equal(t, tree["."].UID, uint32(100000))
	assert.Equal(t, tree.String(), "home/ uid=200002 gid=100000, home/file uid=100003 gid=100000")
	headers := layertest.Headers(t, s.compare(s.view("base"), container))
	assert.Equal(t, headers[len(headers)-1].Uid, 3)

	_, err := s.differ.Compare(s.ctx, nil, container)
	assert.ErrorIs(t, err, errdefs.ErrFailedPrecondition)
	ingests, err := s.content.ListStatuses(s.ctx)
	assert.NilError(t, err)
	assert.Check(t, is.Len(ingests, 0))

	_, err = s.Prepare(s.ctx, "bad", "base", withIDMaps("0:100000:10,upperdir=/etc"))
	assert.ErrorIs(t, err, errdefs.ErrInvalidArgument)
	_, err = s.Stat(s.ctx, "bad")
	assert.ErrorIs(t, err, errdefs.ErrNotFound)
}

// Without the capability remap-ids, containerd changes the owners in a copy of the
// image, and passes the labels all the same.
func TestIDMapsAreNotAppliedToACopy(t *testing.T) {
	s := newStore(t, testenv.LoopDir(t, "ext4"))
	s.addLayer("image", "", "a uid=5")
	s.mounted(s.prepare("remap", "image"), func(root string) error {
		return errors.Join(os.Chown(root, 100000, 100000), os.Chown(root+"/a", 100005, 100000))
	})
	assert.NilError(t, s.Commit(s.ctx, "copy", "remap"))
	tree := s.tree(s.prepare("container", "copy", withIDMaps("0:100000:65536")))
	assert.Equal(t, tree.String(), "a uid=100005 gid=100000")
	assert.Equal(t, tree["."].UID, uint32(100000))
}

func TestIDMapsAreIgnoredWithoutKernelSupport(t *testing.T) {
	if !testenv.Alone(t) {
		return
	}
	testenv.DenySyscalls(t, unix.SYS_MOUNT_SETATTR)
	s := newStore(t, memoryDir(t))
	assert.DeepEqual(t, s.Capabilities(), []string{"rebase", "only-remap-ids"})
	s.addLayer("copy", "", "a uid=100005")
	assert.Equal(t, s.tree(s.prepare("container", "copy", withIDMaps("0:100000:65536"))).String(), "a uid=100005")
}

// A client may give a pull the snapshot options of the container that it is for.
func TestImageLayersKeepTheirIDs(t *testing.T) {
	s := newStore(t, memoryDir(t))
	var layers []rootfs.Layer
	for _, entry := range []string{"a uid=1", "b uid=2"} {
		desc := s.addBlob(ocispec.MediaTypeImageLayer, layertest.Tar(t, entry))
		layers = append(layers, rootfs.Layer{Blob: desc, Diff: desc})
	}
	var chain []digest.Digest
	for _, layer := range layers {
		_, err := rootfs.ApplyLayer(s.ctx, layer, chain, s.Snapshotter, s.differ, withIDMaps("0:100000:10"))
		assert.NilError(t, err)
		chain = append(chain, layer.Diff.Digest)
	}
	tree := s.tree(s.view(identity.ChainID(chain).String()))
	assert.Equal(t, tree.String(), "a uid=1, b uid=2")
	assert.Equal(t, tree["."].UID, uint32(0))
}
