package graphdriver

import (
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"path"

	"github.com/containerd/log"
	moby "github.com/docker/docker/daemon/graphdriver"
	"github.com/moby/go-archive"

	"github.com/unionkit/unionkit/whiteout"
)

var _ moby.DiffGetterDriver = (*driver)(nil)

func (d *driver) diffOptions() whiteout.DiffOptions {
	return whiteout.DiffOptions{UIDMap: d.ids.UIDs, GIDMap: d.ids.GIDs}
}

func (d *driver) Diff(id, parent string) (io.ReadCloser, error) {
	return d.store.Diff(ctx, id, parent, d.diffOptions())
}

func (d *driver) Changes(id, parent string) ([]archive.Change, error) {
	result, err := d.store.Changes(ctx, id, parent, d.diffOptions())
	var changes []archive.Change
	for _, change := range result.Changes {
		changes = append(changes, archive.Change{Path: path.Join("/", change.Path), Kind: archive.ChangeType(change.Kind)})
	}
	return changes, err
}

func (d *driver) DiffSize(id, parent string) (int64, error) {
	result, err := d.store.Changes(ctx, id, parent, d.diffOptions())
	return result.Size, err
}

// ApplyDiff fills a layer that has been created and not changed since.
func (d *driver) ApplyDiff(id, parent string, tar io.Reader) (int64, error) {
	l, err := d.store.Load(id)
	if err != nil {
		return 0, err
	}
	if l.Parent != parent {
		return 0, fmt.Errorf("the parent of layer %s is %q, not %q", id, l.Parent, parent)
	}
	result, err := d.store.Pull(ctx, id, junkIgnored{tar}, whiteout.ApplyOptions{
		UIDMap: d.ids.UIDs,
		GIDMap: d.ids.GIDs,
		// moby's own drivers go on without a device or an xattr that cannot be stored.
		AllowLoss: whiteout.LossDevices | whiteout.LossXattrs,
	})
	for _, loss := range result.Losses {
		log.L.WithFields(log.Fields{"layer": id, "path": loss.Path, "xattr": loss.Xattr}).WithError(loss.Err).Warn("not stored")
	}
	return result.Size, err
}

// junkIgnored ends a layer where other bytes follow its gzip stream. moby's own
// drivers stop reading before they get there, and moby checks the digest afterwards.
type junkIgnored struct{ io.Reader }

func (r junkIgnored) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if errors.Is(err, gzip.ErrHeader) {
		err = io.EOF
	}
	return n, err
}

func (d *driver) DiffGetter(id string) (moby.FileGetCloser, error) { return d.store.Files(ctx, id) }
