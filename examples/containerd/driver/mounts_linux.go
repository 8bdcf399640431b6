package driver

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/core/snapshots/storage"
	"github.com/containerd/errdefs"

	"github.com/unionkit/unionkit/examples/internal/hostmount"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/whiteout"
)

// stack returns the directories of a snapshot.
func (s *Snapshotter) stack(snapshot storage.Snapshot) overlay.Stack {
	stack := s.settings
	for _, id := range snapshot.ParentIDs {
		stack.Lowers = append(stack.Lowers, s.layerDir(id))
	}
	switch {
	case snapshot.Kind == snapshots.KindActive:
		stack.Upper = s.layerDir(snapshot.ID)
		stack.Work = filepath.Join(s.dir, snapshot.ID, "work")
	case len(stack.Lowers) == 0: // a view of nothing
		stack.Lowers = []string{s.layerDir(snapshot.ID)}
	}
	return stack
}

// unpackKey matches snapshots.UnpackKeyFormat, with which containerd names the snapshot
// for an image's layer. A container's name cannot have the space.
var unpackKey = regexp.MustCompile(`(^|/)` + snapshots.UnpackKeyPrefix + `-\S+ \S+$`)

// mounts tells containerd how to mount a snapshot.
func (s *Snapshotter) mounts(snapshot storage.Snapshot, info snapshots.Info) ([]mount.Mount, error) {
	stack := s.stack(snapshot)
	idOptions, err := s.mapIDs(&stack, info)
	if err != nil {
		return nil, err
	}

	// Overlay needs two directories.
	dirs := layersOf(stack)
	if len(dirs) == 1 {
		access := "rw"
		if stack.Upper == "" {
			access = "ro"
		}
		return []mount.Mount{{Type: "bind", Source: dirs[0], Options: append(idOptions, access, "rbind")}}, nil
	}
	options, err := stack.MountOptions()
	if err != nil {
		return nil, err
	}
	return []mount.Mount{{Type: "overlay", Source: "overlay", Options: options}}, nil
}

// mapIDs gives stack the id maps that a snapshot's labels ask for, if its mount is
// to apply them, and returns them as mount options.
func (s *Snapshotter) mapIDs(stack *overlay.Stack, info snapshots.Info) ([]string, error) {
	uids, gids := info.Labels[snapshots.LabelSnapshotUIDMapping], info.Labels[snapshots.LabelSnapshotGIDMapping]
	// All containers share an image's layers, so those keep the image's ids whoever pulls them.
	if uids+gids == "" || unpackKey.MatchString(info.Name) || !s.canIDMap {
		return nil, nil
	}
	// Parsing keeps a label from smuggling in another option.
	options := []string{"uidmap=" + uids, "gidmap=" + gids}
	mapped, err := overlay.ParseOptions(options)
	if err != nil {
		return nil, fmt.Errorf("id map labels: %w: %w", errdefs.ErrInvalidArgument, err)
	}
	// containerd has made a copy if a proxy's configuration leaves out remap-ids.
	if info.Parent != "" {
		owner, err := hostmount.Owner(stack.Lowers[0])
		if err != nil || owner != 0 && owner == hostmount.RootID(mapped.UIDMap) {
			return nil, err
		}
	}
	stack.UIDMap, stack.GIDMap = mapped.UIDMap, mapped.GIDMap
	return options, nil
}

// parseMounts returns the directories behind mounts. A bind mount is a stack of
// one directory. Anything else that containerd's mount package can mount is the
// empty stack. For the rest, the error sends containerd on to its next differ.
func parseMounts(mounts []mount.Mount) (overlay.Stack, error) {
	if i := slices.IndexFunc(mounts, needsMountManager); i >= 0 {
		return overlay.Stack{}, fmt.Errorf("a mount of type %q needs the mount manager: %w", mounts[i].Type, errdefs.ErrNotImplemented)
	}
	if len(mounts) != 1 {
		return overlay.Stack{}, nil
	}
	m := mounts[0]
	m.Options = hostmount.Split(m.Options)
	switch {
	case m.Type == "overlay" && len(m.Options) == 2 && m.Options[0] == "rw" && strings.HasPrefix(m.Options[1], "upperdir="):
		// What a parallel unpack makes of a bind mount from a snapshotter called overlayfs.
		return overlay.Stack{Upper: strings.TrimPrefix(m.Options[1], "upperdir=")}, nil
	case m.Type == "overlay":
		stack, err := overlay.ParseOptions(m.Options)
		if err != nil {
			return stack, fmt.Errorf("%w: %w", errdefs.ErrNotImplemented, err)
		}
		return stack, nil
	case m.Type == "bind" && m.ReadOnly():
		return overlay.Stack{Lowers: []string{m.Source}}, nil
	case m.Type == "bind":
		return overlay.Stack{Upper: m.Source}, nil
	}
	return overlay.Stack{}, nil
}

// needsMountManager knows the transformers, such as "format/mkdir/bind", and the
// handlers that containerd comes with.
func needsMountManager(m mount.Mount) bool {
	return strings.Contains(m.Type, "/") || m.Type == "loop" || m.Type == "erofs" ||
		slices.ContainsFunc(m.Options, func(option string) bool { return strings.HasPrefix(option, "X-containerd.") })
}

// layersOf returns all the directories of a stack, topmost first.
func layersOf(stack overlay.Stack) []string {
	if stack.Upper == "" {
		return stack.Lowers
	}
	return append([]string{stack.Upper}, stack.Lowers...)
}

func formatOf(stack overlay.Stack) whiteout.Format {
	if stack.UserXattr {
		return whiteout.OverlayUser
	}
	return whiteout.Overlay
}

// idMaps returns the maps for a stack's upper directory. That stores host ids,
// while the lowers store the container's and are mapped by the mount.
func idMaps(stack overlay.Stack) (uids, gids []whiteout.IDMap, mappedLowers bool) {
	if stack.Upper == "" {
		return nil, nil, false
	}
	return stack.UIDMap, stack.GIDMap, len(stack.UIDMap) > 0
}
