package podman

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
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
	// The container may be older than the kernel, or than this release. The owner alone
	// does not tell, since a layer's tar can give its root to anyone.
	owner, err := hostmount.Owner(l.Lowers[0])
	if err != nil || owner != hostmount.RootID(ids.UIDs) {
		return true, err
	}
	var lowerDir syscall.Stat_t
	err = syscall.Stat(filepath.Dir(l.Lowers[0]), &lowerDir)
	wasPulledMapped := lowerDir.Gid != 0 && lowerDir.Gid == hostmount.RootID(ids.GIDs)
	return !l.Shifted && !wasPulledMapped, err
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
		// The stock driver leaves the index to the kernel's default, and it holds writes to hard links.
		_, noIndex := os.Lstat(l.Work + "/index")
		stack.Index = stack.Index || noIndex == nil && !d.store.FUSE && !stack.UserXattr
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
	if err != nil {
		return err
	}
	ids := idMaps(mappings)
	if mapped {
		stack.UIDMap, stack.GIDMap = ids.UIDs, ids.GIDs
	}
	switch {
	case stack.Upper == "":
		return nil
	case !mapped:
		return giveToRoot(l.Diff, ids)
	case d.store.FUSE: // which maps the upper's ids too, although the stock driver gives its root a host id
		return errors.Join(giveToRoot(l.Diff, layerstore.IDs{}), ids.Restrict(l.Dir))
	}
	if err := d.store.MapUpper(ctx, l, ids); err != nil {
		return err
	}
	return errors.Join(giveToRoot(l.Diff, ids), ids.Restrict(l.Dir))
}

// giveToRoot does what the stock driver does at every mount: whoever owns an image's
// root directory, the container's root owns that of the container.
func giveToRoot(upper string, ids layerstore.IDs) error {
	return os.Chown(upper, int(hostmount.RootID(ids.UIDs)), int(hostmount.RootID(ids.GIDs)))
}

// mount trusts what a volatile mount has left, as podman's own driver does: podman
// asks for one only where the container need not survive a crash.
func (d *driver) mount(l layerstore.Layer, stack overlay.Stack) error {
	if stack.Upper != "" && isTopMounted(stack.Lowers) {
		if err := padLowers(l, &stack); err != nil {
			return err
		}
	}
	err := d.store.Get(ctx, l, stack, stack.Upper != "")
	if errors.Is(err, syscall.EBUSY) && stack.Upper == "" && !l.Borrowed {
		// The container's mount lives on where this process cannot see it. Check would
		// take the refusal for damage.
		if err := padLowers(l, &stack); err != nil {
			return err
		}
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

func isTopMounted(lowers []string) bool {
	if len(lowers) == 0 {
		return false
	}
	mounted, _ := layerstore.Layer{Target: filepath.Dir(lowers[0]) + "/merged"}.Mounted() // Mount will say what is wrong
	return mounted
}

// padLowers puts an empty directory on top of them, since Mount refuses a topmost lower
// that another mount may write to. podman counts on that being allowed: it mounts even an
// image's layers writable, and builds on them meanwhile.
func padLowers(l layerstore.Layer, stack *overlay.Stack) error {
	stack.Lowers = append([]string{l.Dir + "/empty"}, stack.Lowers...)
	return os.MkdirAll(stack.Lowers[0], 0o700)
}

func (d *driver) Put(id string) error { return d.store.Put(ctx, id) }
