package graphdriver

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	moby "github.com/docker/docker/daemon/graphdriver"
	"github.com/docker/docker/quota"
	"github.com/docker/go-units"

	"github.com/unionkit/unionkit/examples/internal/hostmount"
	"github.com/unionkit/unionkit/examples/internal/layerstore"
	"github.com/unionkit/unionkit/whiteout"
)

// committedFile marks a layer that another lies on, and that is mounted read-only.
const committedFile = "/committed"

type driver struct {
	filesystem
	registered string
	store      *layerstore.Store
	ids        layerstore.IDs
	quota      quota.Quota // of a container that names none
	projectIDs sync.Mutex  // held while one is chosen
}

// String returns the name of the store's directory. moby files its records under
// it, and starts only the containers that were made under that name.
func (d *driver) String() string { return filepath.Base(d.store.Dir) }

func (d *driver) Status() [][2]string {
	return [][2]string{{"Implementation", d.registered}, {"Layer Format", d.store.Format.String()}}
}

func (d *driver) Create(id, parent string, opts *moby.CreateOpts) error {
	if opts != nil && len(opts.StorageOpt) > 0 {
		return errors.New("only a writable layer has storage options")
	}
	return d.create(id, parent, quota.Quota{})
}

func (d *driver) CreateReadWrite(id, parent string, opts *moby.CreateOpts) (err error) {
	limit := d.quota
	if opts == nil {
		return d.create(id, parent, limit)
	}
	for name, value := range opts.StorageOpt {
		if !strings.EqualFold(name, "size") {
			return fmt.Errorf("storage option %s: a container's only one is size", name)
		}
		if limit, err = parseSize(value); err != nil {
			return fmt.Errorf("storage option size: %w", err)
		}
	}
	return d.create(id, parent, limit)
}

func parseSize(text string) (quota.Quota, error) {
	size, err := units.RAMInBytes(text)
	return quota.Quota{Size: uint64(size)}, err
}

func (d *driver) create(id, parent string, limit quota.Quota) error {
	opts := layerstore.CreateOptions{Parent: parent, IDs: d.ids}
	if limit.Size > 0 {
		opts.SetQuota = func(dir string) error {
			d.projectIDs.Lock()
			defer d.projectIDs.Unlock()
			control, err := quota.NewControl(d.store.Dir)
			if err != nil {
				return fmt.Errorf("storage option size needs project quotas: %w", err)
			}
			return control.SetQuota(dir, limit)
		}
	}
	if parent != "" {
		below, err := d.store.Load(parent)
		if err != nil {
			return err
		}
		if err := os.WriteFile(below.Dir+committedFile, nil, 0o600); err != nil {
			return err
		}
	}
	return d.store.Create(ctx, id, opts)
}

func (d *driver) GetMetadata(id string) (map[string]string, error) {
	l, err := d.store.Load(id)
	return map[string]string{"UpperDir": l.Diff, "WorkDir": l.Work, "LowerDir": strings.Join(l.Lowers, ":"), "MergedDir": l.Target}, err
}

func (d *driver) Get(id, label string) (string, error) {
	l, err := d.store.Load(id)
	if err != nil {
		return "", err
	}
	if l.Parent == "" && !d.fuse && d.format != whiteout.AUFS { // a whole tree, whose record is no file
		return l.Diff, nil
	}
	_, err = os.Lstat(l.Dir + committedFile)
	if err == nil {
		return l.Target, d.store.Get(ctx, l, d.stack(l.Stack(), "", "", label), false)
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return "", err
	}
	if err := d.store.Get(ctx, l, d.stack(l.Lowers, l.Diff, l.Work, label), true); err != nil {
		return "", err
	}
	if err := d.shareWork(l); err != nil {
		return "", errors.Join(err, d.Put(id))
	}
	return l.Target, nil
}

// shareWork gives the kernel's scratch directory to a remapped root, as overlay2 does
// so that containers can move a lower directory.
func (d *driver) shareWork(l layerstore.Layer) error {
	if len(d.ids.UIDs) == 0 {
		return nil
	}
	err := os.Chown(l.Work+"/work", int(hostmount.RootID(d.ids.UIDs)), int(hostmount.RootID(d.ids.GIDs)))
	if errors.Is(err, fs.ErrNotExist) { // aufs has none
		return nil
	}
	return err
}

func (d *driver) Exists(id string) bool  { return d.store.Exists(id) }
func (d *driver) Put(id string) error    { return d.store.Put(ctx, id) }
func (d *driver) Remove(id string) error { return d.store.Remove(ctx, id) }
func (d *driver) Cleanup() error         { return d.store.Close(ctx) }
