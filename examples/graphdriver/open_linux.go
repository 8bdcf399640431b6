package graphdriver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/containerd/log"
	moby "github.com/docker/docker/daemon/graphdriver"
	"github.com/docker/docker/quota"
	"github.com/moby/sys/user"

	"github.com/unionkit/unionkit/examples/internal/layerstore"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

// The names under which the drivers are registered.
const (
	Overlay = "unionkit-overlay"
	AUFS    = "unionkit-aufs"
)

// stockName is that of the driver whose store Overlay uses.
const stockName = "overlay2"

// moby's interface has no contexts.
var ctx = context.Background()

type prober func(ctx context.Context, dir string) (filesystem, error)

func init() {
	register(Overlay, probeOverlay)
	register(AUFS, probeAUFS)
}

func register(name string, probe prober) {
	err := moby.Register(name, func(home string, options []string, mapping user.IdentityMapping) (moby.Driver, error) {
		d, err := open(filepath.Dir(home), name, probe, options, layerstore.IDs{UIDs: idMaps(mapping.UIDMaps), GIDs: idMaps(mapping.GIDMaps)})
		if errors.Is(err, errors.ErrUnsupported) {
			return nil, moby.NotSupportedError(err.Error())
		}
		if err != nil {
			return nil, err
		}
		return d, nil
	})
	if err != nil {
		panic(err)
	}
}

func idMaps(maps []user.IDMap) []whiteout.IDMap {
	var converted []whiteout.IDMap
	for _, m := range maps {
		converted = append(converted, whiteout.IDMap{ContainerID: uint32(m.ID), HostID: uint32(m.ParentID), Size: uint32(m.Count)})
	}
	return converted
}

func open(root, name string, probe prober, options []string, ids layerstore.IDs) (*driver, error) {
	d := &driver{registered: name, ids: ids}
	var err error
	for _, option := range options {
		key, value, _ := strings.Cut(option, "=")
		if !strings.EqualFold(strings.TrimSpace(key), stockName+".size") {
			return nil, fmt.Errorf("option %q: the only option of %s is %s.size", option, name, stockName)
		}
		if d.quota, err = parseSize(strings.TrimSpace(value)); err != nil {
			return nil, fmt.Errorf("option %q: %w", option, err)
		}
	}
	home, err := d.chooseHome(root, probe)
	if err != nil {
		return nil, err
	}
	d.store = &layerstore.Store{
		Dir:       home,
		Format:    d.format,
		FUSE:      d.fuse,
		RootMode:  0o755,
		ReadOnly:  func(layers []string) unionmount.Stack { return d.stack(layers, "", "", "") },
		Flush:     d.flush,
		Abandoned: d.abandoned,
	}
	if err := d.store.Open(ctx); err != nil {
		return nil, err
	}
	if d.quota.Size > 0 {
		if _, err := quota.NewControl(home); err != nil && !errors.Is(err, syscall.ENOSPC) {
			return nil, fmt.Errorf("option %s.size needs project quotas in %s: %w", stockName, home, err)
		}
	}
	if err := d.store.Sweep(ctx); err != nil {
		log.L.WithError(err).Warn("could not delete what a killed daemon has left")
	}
	return d, nil
}

// chooseHome probes, and returns the store's directory. That is overlay2's, unless an
// earlier release has left a store of its own, or overlay2 could not read the layers.
func (d *driver) chooseHome(root string, probe prober) (home string, err error) {
	own := filepath.Join(root, d.registered)
	home = filepath.Join(root, stockName)
	if d.registered != Overlay || layerstore.Used(own) {
		home = own
	}
	// moby takes any driver's directory for a store, so make none before the probe.
	dir := home
	if _, err := os.Stat(home); err != nil {
		dir = root
	}
	if err := os.MkdirAll(dir, 0o711); err != nil {
		return "", err
	}
	d.filesystem, err = probe(ctx, dir)
	if err != nil {
		return "", err
	}
	if d.fuse {
		if home != own && layerstore.Used(home) {
			return "", fmt.Errorf("the layers in %s need the kernel's overlay, which does not work there", home)
		}
		home = own
	}
	if err := os.MkdirAll(home, 0o700); err != nil {
		return "", err
	}
	return home, d.ids.Restrict(home)
}

// abandoned reports whether the daemon's records leave a layer out, as they do one
// whose pull was killed. Without any records, no layer counts as abandoned.
func (d *driver) abandoned(id string) bool {
	records := os.DirFS(filepath.Join(filepath.Dir(d.store.Dir), "image", d.String(), "layerdb"))
	if _, err := fs.Stat(records, "."); err != nil {
		return false
	}
	for _, pattern := range []string{"sha256/*/cache-id", "mounts/*/mount-id", "mounts/*/init-id"} {
		files, _ := fs.Glob(records, pattern) // the patterns are sound
		for _, file := range files {
			recorded, err := fs.ReadFile(records, file)
			if err == nil && strings.TrimSpace(string(recorded)) == id && !strings.Contains(file, "-removing/") {
				return false
			}
		}
	}
	return true
}
