package graphdriver

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	moby "github.com/docker/docker/daemon/graphdriver"
	"github.com/moby/sys/user"

	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

// The names under which the drivers are registered.
const (
	Overlay = "unionkit-overlay"
	AUFS    = "unionkit-aufs"
)

func init() {
	register(Overlay, probeOverlay)
	register(AUFS, probeAUFS)
}

// moby's interface has no contexts.
var ctx = context.Background()

type driver struct {
	filesystem
	name, home string
	uids, gids []whiteout.IDMap
	mounts     *unionmount.Manager
	labels     sync.Map // by id, that of the latest mount
	// naive compares whole trees, for the rare diff against another layer than the parent.
	naive moby.DiffDriver
}

func register(name string, probe func(context.Context, string) (filesystem, error)) {
	err := moby.Register(name, func(home string, options []string, ids user.IdentityMapping) (moby.Driver, error) {
		if len(options) > 0 {
			return nil, fmt.Errorf("%s has no options, so not %q", name, options[0])
		}
		d := &driver{name: name, home: home, uids: idMaps(ids.UIDMaps), gids: idMaps(ids.GIDMaps)}
		err := errors.Join(os.MkdirAll(home+"/layers", 0o711), os.MkdirAll(home+"/mnt", 0o711))
		if err == nil {
			d.filesystem, err = probe(ctx, home)
		}
		if errors.Is(err, errors.ErrUnsupported) {
			return nil, moby.NotSupportedError(err.Error())
		}
		if err != nil {
			return nil, err
		}
		d.mounts, d.naive = unionmount.NewManager(unionmount.ManagerOptions{}), moby.NewNaiveDiffDriver(d, ids)
		return d, unionmount.IsolateDir(home+"/mnt", unionmount.Private)
	})
	if err != nil {
		panic(err)
	}
}

func idMaps(maps []user.IDMap) (converted []whiteout.IDMap) {
	for _, m := range maps {
		converted = append(converted, whiteout.IDMap{ContainerID: uint32(m.ID), HostID: uint32(m.ParentID), Size: uint32(m.Count)})
	}
	return converted
}

// layer is a layer's place in the store.
type layer struct {
	dir, diff, work, target string
	parent                  string
	lowers                  []string // topmost first
}

func (d *driver) paths(id string) (layer, error) {
	if id == "" || id[0] == '.' || strings.Contains(id, "/") {
		return layer{}, fmt.Errorf("invalid layer id %q", id)
	}
	dir := filepath.Join(d.home, "layers", id)
	return layer{dir: dir, diff: dir + "/diff", work: dir + "/work", target: filepath.Join(d.home, "mnt", id)}, nil
}

func (d *driver) load(id string) (layer, error) {
	l, err := d.paths(id)
	if err != nil {
		return l, err
	}
	parent, err := os.ReadFile(l.dir + "/parent")
	if err != nil {
		return l, err
	}
	return l, d.setParent(&l, string(parent))
}

func (d *driver) setParent(l *layer, id string) error {
	if l.parent = id; id == "" {
		return nil
	}
	parent, err := d.load(id)
	l.lowers = append([]string{parent.diff}, parent.lowers...)
	return err
}

func (d *driver) apply(l layer, tar io.Reader) (whiteout.ApplyResult, error) {
	return whiteout.Apply(ctx, l.diff, tar, whiteout.ApplyOptions{
		Format: d.format, Lowers: l.lowers, Base: l.parent == "", UIDMap: d.uids, GIDMap: d.gids,
	})
}

func (d *driver) String() string { return d.name }

func (d *driver) Status() [][2]string { return [][2]string{{"Layer Format", d.format.String()}} }

func (d *driver) CreateReadWrite(id, parent string, opts *moby.CreateOpts) error {
	return d.Create(id, parent, opts)
}

func (d *driver) Create(id, parent string, opts *moby.CreateOpts) error {
	if opts != nil && len(opts.StorageOpt) > 0 {
		return fmt.Errorf("%s has no storage options", d.name)
	}
	l, err := d.paths(id)
	if err := errors.Join(err, d.setParent(&l, parent)); err != nil {
		return err
	}
	if err := os.Mkdir(l.dir, 0o711); err != nil {
		return err
	}
	// An empty layer gives the new root the mode and owner of its parent's.
	_, err = d.apply(l, strings.NewReader(""))
	err = errors.Join(err, os.Mkdir(l.work, 0o700), os.MkdirAll(l.target, 0o711))
	if err == nil { // last, since this makes the layer exist
		err = os.WriteFile(l.dir+"/parent", []byte(parent), 0o600)
	}
	if err != nil {
		return errors.Join(err, d.Remove(id))
	}
	return nil
}

func (d *driver) Exists(id string) bool {
	_, err := d.load(id)
	return err == nil
}

func (d *driver) GetMetadata(id string) (map[string]string, error) {
	l, err := d.load(id)
	return map[string]string{"UpperDir": l.diff, "LowerDir": strings.Join(l.lowers, ":"), "MergedDir": l.target}, err
}

func (d *driver) Get(id, label string) (string, error) {
	l, err := d.load(id)
	if err != nil || l.parent == "" { // a base layer is a whole tree already
		return l.diff, err
	}
	// moby gives no label when it only looks into a layer, which may be running.
	if latest, known := d.labels.Load(id); known && label == "" {
		label = latest.(string)
	}
	if err := d.mounts.Get(ctx, l.target, d.stack(l.lowers, l.diff, l.work, label)); err != nil {
		return "", err
	}
	d.labels.Store(id, label)
	return l.target, nil
}

func (d *driver) Put(id string) error {
	l, err := d.load(id)
	if err != nil || l.parent == "" {
		return err
	}
	return d.mounts.Put(ctx, l.target)
}

func (d *driver) Remove(id string) error {
	l, err := d.paths(id)
	if err != nil {
		return err
	}
	// Unmount first, so that nothing is deleted through a mount point.
	if err := errors.Join(d.mounts.Cleanup(ctx, l.target), d.mounts.Cleanup(ctx, l.dir)); err != nil {
		return err
	}
	if err := os.Remove(l.target); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	d.labels.Delete(id)
	return os.RemoveAll(l.dir)
}

func (d *driver) Cleanup() error {
	return errors.Join(d.mounts.Cleanup(ctx, d.home+"/mnt"), d.mounts.Close(ctx))
}
