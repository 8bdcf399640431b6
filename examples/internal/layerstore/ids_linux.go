package layerstore

// This file gives layers to the owners that a container's id maps name.

import (
	"archive/tar"
	"context"
	"errors"
	"io"
	"os"
	"slices"

	"github.com/unionkit/unionkit/whiteout"
)

// IDs map a layer's ids to the host's. The zero value changes none.
type IDs struct{ UIDs, GIDs []whiteout.IDMap }

// Restrict lets only the owner and the containers' root group enter dir.
func (ids IDs) Restrict(dir string) error {
	for _, m := range ids.GIDs {
		if m.ContainerID == 0 {
			return errors.Join(os.Chown(dir, -1, int(m.HostID)), os.Chmod(dir, 0o710))
		}
	}
	return os.Chmod(dir, 0o700)
}

// Shift makes an empty layer show the files below it with the host ids of to, in
// place of those of from. It copies them, for hosts that cannot map a mount's ids.
func (s *Store) Shift(ctx context.Context, id string, from, to IDs) error {
	return s.rebuild(ctx, id, func(l Layer, staged string) error {
		files := pipe(func(w io.Writer) error {
			_, err := whiteout.Export(ctx, w, l.Stack(), whiteout.DiffOptions{Format: s.Format, FUSE: s.FUSE, UIDMap: from.UIDs, GIDMap: from.GIDs})
			return err
		})
		defer files.Close()
		if err := s.applyShifted(ctx, staged+"/diff1", files, to); err != nil {
			return err
		}
		return s.newUpper(ctx, staged+"/diff", whiteout.ApplyOptions{UIDMap: to.UIDs, GIDMap: to.GIDs, Lowers: []string{staged + "/diff1"}})
	})
}

// applyShifted leaves an owner that has no place in the maps to nobody, as the stock
// driver does, and as an idmapped mount would show it.
func (s *Store) applyShifted(ctx context.Context, dir string, files io.Reader, to IDs) error {
	type owners struct{ uid, gid int }
	unmapped := map[string]owners{}
	opts := whiteout.ApplyOptions{UIDMap: to.UIDs, GIDMap: to.GIDs, ApplyRoot: true}
	opts.Filter = func(h *tar.Header) (keep bool, err error) {
		later := owners{setAsideUnmapped(&h.Uid, to.UIDs), setAsideUnmapped(&h.Gid, to.GIDs)}
		if later != (owners{keepID, keepID}) {
			unmapped[h.Name] = later
		}
		return true, nil
	}
	if _, err := whiteout.Apply(ctx, dir, files, s.complete(opts)); err != nil {
		return err
	}
	for name, later := range unmapped {
		if err := os.Lchown(dir+"/"+name, later.uid, later.gid); err != nil {
			return err
		}
	}
	return nil
}

const (
	keepID     = -1 // to chown
	overflowID = 65534
)

// setAsideUnmapped replaces an id that maps lack by one that they have, and returns what
// to give chown afterwards.
func setAsideUnmapped(id *int, maps []whiteout.IDMap) int {
	has := func(m whiteout.IDMap) bool { return uint32(*id)-m.ContainerID < m.Size }
	if len(maps) == 0 || slices.ContainsFunc(maps, has) {
		return keepID
	}
	*id = int(maps[0].ContainerID)
	return overflowID
}

// MapUpper readies a layer for a mount that maps the ids of its lowers: the root of
// a layer that is still unused goes to the container's owners.
func (s *Store) MapUpper(ctx context.Context, l Layer, ids IDs) error {
	err := s.rebuild(ctx, l.ID, func(l Layer, staged string) error {
		opts := whiteout.ApplyOptions{Lowers: l.Lowers, UIDMap: ids.UIDs, GIDMap: ids.GIDs, IDMappedLowers: true}
		opts.AllowLoss = whiteout.LossOwners // a root whose owner the maps lack becomes the container's root's
		return s.newUpper(ctx, staged+"/diff", opts)
	})
	if errors.Is(err, errUsed) {
		return nil
	}
	return err
}
