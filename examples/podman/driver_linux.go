package podman

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"

	graphdriver "go.podman.io/storage/drivers"
	"go.podman.io/storage/drivers/quota"
	"go.podman.io/storage/pkg/directory"
	"go.podman.io/storage/pkg/idtools"

	"github.com/unionkit/unionkit/examples/internal/layerstore"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

type driver struct {
	config
	name         string
	store        *layerstore.Store
	recordStores []string // where podman finds the records of imageStores
	features     overlay.Features
	base         overlay.Stack // what every mount needs
	defaults     overlay.Stack // that, and mountOptions

	// unflushed says that podman has written a layer's tar headers without flushing them.
	unflushed atomic.Bool
}

func (d *driver) Create(id, parent string, opts *graphdriver.CreateOpts) error {
	if opts != nil && len(opts.StorageOpt) > 0 {
		return errors.New("only a writable layer has storage options")
	}
	return d.create(id, parent, opts, quota.Quota{})
}

func (d *driver) CreateReadWrite(id, parent string, opts *graphdriver.CreateOpts) error {
	opts = cmp.Or(opts, &graphdriver.CreateOpts{})
	limits := d.quota
	for name, value := range opts.StorageOpt {
		if err := setQuota(&limits, strings.ToLower(name), value); err != nil {
			return fmt.Errorf("storage option %s=%s: %w", name, value, err)
		}
	}
	return d.create(id, parent, opts, limits)
}

// CreateFromTemplate puts an empty layer on top of the template, which copies nothing.
func (d *driver) CreateFromTemplate(id, template string, _ *idtools.IDMappings, _ string, _ *idtools.IDMappings, opts *graphdriver.CreateOpts, writable bool) error {
	d.unflushed.Store(true)
	if writable {
		return d.CreateReadWrite(id, template, opts)
	}
	return d.Create(id, template, opts)
}

func (d *driver) create(id, parent string, opts *graphdriver.CreateOpts, limits quota.Quota) error {
	layer := layerstore.CreateOptions{Parent: parent}
	if opts != nil {
		layer.IDs = idMaps(opts.IDMappings)
	}
	if limits != (quota.Quota{}) {
		layer.SetQuota = func(dir string) error {
			// A new Control sees the project ids that other processes have taken.
			control, err := quota.NewControl(d.store.Dir)
			if err != nil {
				return fmt.Errorf("storage options size and inodes need project quotas: %w", err)
			}
			return control.SetQuota(dir, limits)
		}
	}
	err := d.store.Create(ctx, id, layer)
	if !errors.Is(err, fs.ErrExist) {
		return err
	}
	// The store has lost its record of this layer. An image's layer has the same id at
	// every pull, so it could never be pulled again.
	finish, err := d.store.Discard(ctx, id)
	if err := errors.Join(err, finish()); err != nil {
		return err
	}
	return d.store.Create(ctx, id, layer)
}

// Cleanup leaves everything in place while another process uses the store.
func (d *driver) Cleanup() error {
	if d.skipMountHome {
		return nil
	}
	mount, err := procmounts.Lookup(d.store.Dir)
	if errors.Is(err, procmounts.ErrNotMounted) || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil || !strings.HasSuffix(mount.Root, "/"+filepath.Base(d.store.Dir)) { // an operator's mount, and not isolateHome's
		return err
	}
	err = unionmount.Unmount(ctx, d.store.Dir, unionmount.UnmountOptions{Timeout: -1})
	if errors.Is(err, syscall.EBUSY) {
		return nil
	}
	return err
}

func (d *driver) ReadWriteDiskUsage(id string) (*directory.DiskUsage, error) {
	l, err := d.store.Load(id)
	if err != nil {
		return nil, err
	}
	usage, err := whiteout.Usage(ctx, l.Diff)
	return &directory.DiskUsage{Size: usage.Bytes, InodeCount: usage.Inodes}, err
}

func (d *driver) Metadata(id string) (map[string]string, error) {
	l, err := d.store.Load(id)
	return map[string]string{"UpperDir": l.Diff, "WorkDir": l.Work, "LowerDir": strings.Join(l.Lowers, ":"), "MergedDir": l.Target}, err
}

func (d *driver) Status() [][2]string {
	return [][2]string{
		{"Implementation", Name},
		{"Layer Format", d.store.Format.String()},
		{"Mounted By", cmp.Or(d.base.FUSEProgram, "kernel")},
		{"Using metacopy", strconv.FormatBool(d.defaults.Metacopy)},
		{"Supports shifting", strconv.FormatBool(d.SupportsShifting(nil, nil))},
	}
}

func (d *driver) Dedup(graphdriver.DedupArgs) (graphdriver.DedupResult, error) {
	return graphdriver.DedupResult{}, fmt.Errorf("deduplication: %w", graphdriver.ErrNotSupported)
}

// SyncMode tells podman, as it records a layer, whether to flush the whole filesystem
// first. A pull needs none of that: the layer has been flushed alone, and podman has
// flushed its headers. It does not do so for a layer that it fills under its lock.
func (d *driver) SyncMode() graphdriver.SyncMode {
	if d.unflushed.Swap(false) && !d.noSync || d.syncAll {
		return graphdriver.SyncModeFilesystem
	}
	return graphdriver.SyncModeNone
}

func (d *driver) String() string                  { return d.name }
func (d *driver) Exists(id string) bool           { return d.store.Exists(id) }
func (d *driver) Remove(id string) error          { return d.store.Remove(ctx, id) }
func (d *driver) ListLayers() ([]string, error)   { return d.store.List() }
func (d *driver) AdditionalImageStores() []string { return d.recordStores }
func (d *driver) GetTempDirRootDirs() []string    { return []string{d.store.TempRoot()} }
