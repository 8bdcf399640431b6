package podman

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"

	graphdriver "go.podman.io/storage/drivers"
	"go.podman.io/storage/pkg/idtools"

	"github.com/unionkit/unionkit/examples/internal/hostmount"
	"github.com/unionkit/unionkit/examples/internal/layerstore"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

// SupportsShifting tells podman that a mount can map these ids. If not, it calls
// UpdateLayerIDMap, once for each image and map. The answer must be the stock
// driver's, since it decides which ids a container's layer stores.
func (d *driver) SupportsShifting(uids, gids []idtools.IDMap) bool {
	switch {
	case os.Getenv("_CONTAINERS_OVERLAY_DISABLE_IDMAP") == "yes":
		return false
	case d.store.FUSE:
		return idtools.IsContiguous(uids) && idtools.IsContiguous(gids)
	}
	return d.features.IDMap == nil
}

func (d *driver) UpdateLayerIDMap(id string, from, to *idtools.IDMappings, _ string) error {
	return d.store.Shift(ctx, id, idMaps(from), idMaps(to))
}

func idMaps(mappings *idtools.IDMappings) layerstore.IDs {
	convert := func(maps []idtools.IDMap) []whiteout.IDMap {
		var converted []whiteout.IDMap
		for _, m := range maps {
			converted = append(converted, whiteout.IDMap{ContainerID: uint32(m.ContainerID), HostID: uint32(m.HostID), Size: uint32(m.Size)})
		}
		return converted
	}
	mappings = cmp.Or(mappings, &idtools.IDMappings{})
	return layerstore.IDs{UIDs: convert(mappings.UIDs()), GIDs: convert(mappings.GIDs())}
}

// mapsAtMount reports whether the layers below l hold container ids, which its mount maps.
func (d *driver) mapsAtMount(l layerstore.Layer, mappings *idtools.IDMappings) (bool, error) {
	ids := idMaps(mappings)
	if len(ids.UIDs) == 0 || len(ids.GIDs) == 0 || !d.SupportsShifting(mappings.UIDs(), mappings.GIDs()) {
		return false, nil
	}
	if len(l.Lowers) == 0 {
		return true, nil
	}
	// The container may be older than the kernel, or than this release.
	owner, err := hostmount.Owner(l.Lowers[0])
	onCopy := owner == hostmount.RootID(ids.UIDs) && (owner != 0 || l.Shifted)
	return !onCopy, err
}

func (d *driver) Get(id string, options graphdriver.MountOpts) (string, error) {
	l, err := d.store.Load(id)
	if err != nil {
		return "", err
	}
	stack := d.defaults
	if len(options.Options) > 0 { // a container's own options replace mountopt
		stack, err = d.settings(options.Options)
		if err != nil {
			return "", fmt.Errorf("mount options of layer %s: %w", id, err)
		}
		// The layers may hold files and directories that cannot be read without these.
		stack.Metacopy = stack.Metacopy || d.defaults.Metacopy
		if stack.Metacopy || d.defaults.RedirectDir == overlay.RedirectOn {
			stack.RedirectDir = overlay.RedirectOn
		}
		stack.RedirectDir = cmp.Or(stack.RedirectDir, d.defaults.RedirectDir)
	}
	stack.Label = options.MountLabel
	if stack.ReadOnly || l.Borrowed {
		stack.Lowers = l.Stack()
	} else {
		stack.Lowers, stack.Upper, stack.Work = l.Lowers, l.Diff, l.Work
		stack.Volatile = stack.Volatile || options.Volatile && (d.store.FUSE || d.features.Volatile == nil)
	}
	if err := d.mapIDs(l, &stack, idtools.NewIDMappingsFromMaps(options.UidMaps, options.GidMaps)); err != nil {
		return "", err
	}
	if err := d.mount(l, stack); err != nil {
		return "", err
	}
	return l.Target, nil
}

// mapIDs adds a container's id maps to stack, if its mount needs them. This is the
// first that the driver hears of them.
func (d *driver) mapIDs(l layerstore.Layer, stack *overlay.Stack, mappings *idtools.IDMappings) error {
	mapped, err := d.mapsAtMount(l, mappings)
	if err != nil || !mapped {
		return err
	}
	ids := idMaps(mappings)
	stack.UIDMap, stack.GIDMap = ids.UIDs, ids.GIDs
	switch {
	case stack.Upper == "":
		return nil
	case d.store.FUSE:
		err = unmapRoot(l.Diff, ids)
	default:
		err = d.store.MapUpper(ctx, l, ids)
	}
	if err != nil {
		return err
	}
	return ids.Restrict(l.Dir)
}

// unmapRoot is for fuse-overlayfs, which maps the upper's ids too. The stock driver
// gives the upper's root to a host id all the same, so that it shows as nobody's.
func unmapRoot(upper string, ids layerstore.IDs) error {
	owner, err := hostmount.Owner(upper)
	isContainerID := func(m whiteout.IDMap) bool { return owner >= m.ContainerID && owner-m.ContainerID < m.Size }
	if err != nil || owner != hostmount.RootID(ids.UIDs) || slices.ContainsFunc(ids.UIDs, isContainerID) {
		return err
	}
	return os.Chown(upper, 0, 0)
}

// mount trusts what a volatile mount has left, as podman's own driver does: podman
// asks for one only where the container need not survive a crash.
func (d *driver) mount(l layerstore.Layer, stack overlay.Stack) error {
	err := d.store.Get(ctx, l, stack, stack.Upper != "")
	if errors.Is(err, syscall.EBUSY) && stack.Upper == "" && !l.Borrowed {
		// The container's mount lives on where this process cannot see it. Check would
		// take the refusal for damage, and it is only the topmost lower that is refused.
		if err := os.MkdirAll(l.Dir+"/empty", 0o700); err != nil {
			return err
		}
		stack.Lowers = append([]string{l.Dir + "/empty"}, stack.Lowers...)
		return d.store.Get(ctx, l, stack, false)
	}
	marker, isMountError := errors.AsType[*unionmount.Error](err)
	if !isMountError || !errors.Is(err, overlay.ErrVolatileMarker) {
		return err
	}
	if err := whiteout.Remove(ctx, marker.Path); err != nil {
		return err
	}
	return d.store.Get(ctx, l, stack, true)
}

func (d *driver) Put(id string) error { return d.store.Put(ctx, id) }
