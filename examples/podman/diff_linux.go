package podman

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"path"
	"reflect"
	"time"

	"github.com/sirupsen/logrus"
	graphdriver "go.podman.io/storage/drivers"
	"go.podman.io/storage/pkg/archive" // for the type of a change only
	"go.podman.io/storage/pkg/idtools"

	"github.com/unionkit/unionkit/whiteout"
)

func (d *driver) ApplyDiff(id string, options graphdriver.ApplyDiffOpts) (int64, error) {
	opts, err := d.applyOptions(options)
	if err != nil {
		return 0, err
	}
	result, err := d.store.Pull(ctx, id, options.Diff, opts)
	logLosses(result)
	d.unflushed.Store(true)
	return result.Size, err
}

// applyOptions follow podman's own driver, which obeys a layer's root entry, and goes
// on without a device or an xattr that cannot be stored.
func (d *driver) applyOptions(options graphdriver.ApplyDiffOpts) (whiteout.ApplyOptions, error) {
	ids := idMaps(options.Mappings)
	opts := whiteout.ApplyOptions{UIDMap: ids.UIDs, GIDMap: ids.GIDs, ApplyRoot: true, AllowLoss: whiteout.LossDevices | whiteout.LossXattrs}
	if d.ignoreChownErrors || options.IgnoreChownErrors {
		opts.AllowLoss |= whiteout.LossOwners
	}
	if options.ForceMask != nil {
		return opts, fmt.Errorf("force_mask: %w", errNotOffered)
	}
	return opts, nil
}

// logLosses writes one line, since ignore_chown_errors may lose thousands of owners.
func logLosses(result whiteout.ApplyResult) {
	if len(result.Losses) > 0 {
		first := result.Losses[0]
		logrus.WithFields(logrus.Fields{"path": first.Path, "xattr": first.Xattr}).WithError(first.Err).
			Warnf("%d of a layer's owners, devices or xattrs were not stored; this is the first", len(result.Losses))
	}
}

// wholeSeconds saves each entry the extended header that a finer time needs.
func wholeSeconds(h *tar.Header) (keep bool, err error) {
	h.ModTime = h.ModTime.Truncate(time.Second)
	return true, nil
}

// withoutRoot is for a layer whose root the stock driver may have given to a host id.
func withoutRoot(h *tar.Header) (keep bool, err error) {
	if h.Name == "./" {
		return false, nil
	}
	return wholeSeconds(h)
}

func (d *driver) diffOptions(id string, mappings *idtools.IDMappings, from string, fromMappings *idtools.IDMappings) (whiteout.DiffOptions, error) {
	ids, fromIDs := idMaps(mappings), idMaps(fromMappings)
	opts := whiteout.DiffOptions{UIDMap: ids.UIDs, GIDMap: ids.GIDs, Filter: wholeSeconds}
	l, err := d.store.Load(id)
	if err != nil {
		return opts, err
	}
	mapped, err := d.mapsAtMount(l, mappings)
	if err != nil {
		return opts, err
	}
	mounted, err := l.Mounted()
	switch {
	case err != nil:
	case from == l.Parent && mapped && d.store.FUSE: // which stores the container's ids
		opts.UIDMap, opts.GIDMap, opts.Filter = nil, nil, withoutRoot
	case from == l.Parent:
		opts.IDMappedLowers = mapped
	case mapped && !mounted:
		err = errors.New("mount a container that has an id map before comparing it with another layer than its image's")
	case from == "", reflect.DeepEqual(ids, fromIDs):
	case len(fromIDs.UIDs)+len(fromIDs.GIDs) == 0:
		opts.IDMappedLowers = true
	default:
		err = errors.New("the unionkit driver cannot compare layers that have two different id maps")
	}
	return opts, err
}

func (d *driver) Diff(id string, mappings *idtools.IDMappings, from string, fromMappings *idtools.IDMappings, _ string) (io.ReadCloser, error) {
	opts, err := d.diffOptions(id, mappings, from, fromMappings)
	if err != nil {
		return nil, err
	}
	return d.store.Diff(ctx, id, from, opts)
}

func (d *driver) Changes(id string, mappings *idtools.IDMappings, from string, fromMappings *idtools.IDMappings, _ string) ([]archive.Change, error) {
	opts, err := d.diffOptions(id, mappings, from, fromMappings)
	if err != nil {
		return nil, err
	}
	result, err := d.store.Changes(ctx, id, from, opts)
	var changes []archive.Change
	for _, change := range result.Changes {
		changes = append(changes, archive.Change{Path: path.Join("/", change.Path), Kind: archive.ChangeType(change.Kind)})
	}
	return changes, err
}

func (d *driver) DiffSize(id string, mappings *idtools.IDMappings, from string, fromMappings *idtools.IDMappings, _ string) (int64, error) {
	opts, err := d.diffOptions(id, mappings, from, fromMappings)
	if err != nil {
		return 0, err
	}
	result, err := d.store.Changes(ctx, id, from, opts)
	return result.Size, err
}

func (d *driver) DiffGetter(id string) (graphdriver.FileGetCloser, error) {
	return d.store.Files(ctx, id)
}
