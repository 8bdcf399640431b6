package driver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/core/snapshots/storage"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"

	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/whiteout"
)

// labelUpperdir is the label that Config.UpperdirLabel asks for.
const labelUpperdir = "containerd.io/snapshot/overlay.upperdir"

// Snapshotter implements containerd's snapshots.Snapshotter and snapshots.Cleaner.
type Snapshotter struct {
	config   Config
	dir      string // holds a directory for each snapshot
	db       *storage.MetaStore
	format   whiteout.Format
	settings overlay.Stack // what every mount has besides its directories
	canIDMap bool

	cleaning sync.Mutex
}

func (s *Snapshotter) layerDir(id string) string { return filepath.Join(s.dir, id, "fs") }

// owns reports whether dir is the layer directory of one of s's snapshots.
func (s *Snapshotter) owns(dir string) bool {
	return dir == s.layerDir(filepath.Base(filepath.Dir(dir)))
}

// Prepare makes a writable snapshot on top of parent.
func (s *Snapshotter) Prepare(ctx context.Context, key, parent string, opts ...snapshots.Opt) ([]mount.Mount, error) {
	return s.create(ctx, snapshots.KindActive, key, parent, opts)
}

// View makes a read-only snapshot of parent.
func (s *Snapshotter) View(ctx context.Context, key, parent string, opts ...snapshots.Opt) ([]mount.Mount, error) {
	return s.create(ctx, snapshots.KindView, key, parent, opts)
}

// create records the snapshot before it makes the directories. So no id is ever
// used twice, and Cleanup can delete any directory that has no record.
func (s *Snapshotter) create(ctx context.Context, kind snapshots.Kind, key, parent string, opts []snapshots.Opt) ([]mount.Mount, error) {
	var snapshot storage.Snapshot
	var info snapshots.Info
	err := s.db.WithTransaction(ctx, true, func(ctx context.Context) (err error) {
		snapshot, err = storage.CreateSnapshot(ctx, kind, key, parent, opts...)
		if err != nil {
			return err
		}
		_, info, _, err = storage.GetInfo(ctx, key)
		return err
	})
	if err != nil {
		return nil, err
	}
	mounts, err := s.mounts(snapshot, info)
	if err == nil {
		err = s.makeDirs(ctx, snapshot, info, mounts)
	}
	if err != nil {
		return nil, errors.Join(err, s.Remove(ctx, key))
	}
	return mounts, nil
}

func (s *Snapshotter) makeDirs(ctx context.Context, snapshot storage.Snapshot, info snapshots.Info, mounts []mount.Mount) error {
	if snapshot.Kind == snapshots.KindView && len(snapshot.ParentIDs) > 0 {
		return nil
	}
	if err := os.Mkdir(filepath.Join(s.dir, snapshot.ID), 0o700); err != nil {
		return err
	}
	stack, err := parseMounts(mounts)
	if err != nil {
		return err
	}
	dir := s.layerDir(snapshot.ID)
	switch {
	case stack.Work != "":
		err = os.Mkdir(stack.Work, 0o700)
	case info.Labels[labelFutureParent] != "":
		err = os.Mkdir(rebaseOf(dir).dir, 0o700)
	}
	if err != nil {
		return err
	}
	// An image's layer is flushed once it has been filled.
	opts := whiteout.ApplyOptions{Format: s.format, Base: info.Labels[labelFutureParent] == "", NoSync: unpackKey.MatchString(info.Name)}
	if len(snapshot.ParentIDs) > 0 {
		opts.Base, opts.Lowers = false, stack.Lowers
		opts.UIDMap, opts.GIDMap, opts.IDMappedLowers = idMaps(stack)
	}
	if err := whiteout.NewUpper(ctx, dir, opts); err != nil || opts.NoSync {
		return err
	}
	return s.syncNames(dir)
}

// syncNames flushes the entries that lead to a snapshot's directory.
func (s *Snapshotter) syncNames(layerDir string) error {
	for _, name := range []string{filepath.Dir(layerDir), s.dir} {
		dir, err := os.Open(name)
		if err != nil {
			return err
		}
		if err := errors.Join(dir.Sync(), dir.Close()); err != nil {
			return err
		}
	}
	return nil
}

// Mounts returns what Prepare or View returned for key.
func (s *Snapshotter) Mounts(ctx context.Context, key string) (mounts []mount.Mount, err error) {
	err = s.db.WithTransaction(ctx, false, func(ctx context.Context) error {
		snapshot, err := storage.GetSnapshot(ctx, key)
		if err != nil {
			return err
		}
		_, info, _, err := storage.GetInfo(ctx, key)
		if err != nil {
			return err
		}
		mounts, err = s.mounts(snapshot, info)
		return err
	})
	return mounts, err
}

// Commit turns the writable snapshot key into the layer name.
func (s *Snapshotter) Commit(ctx context.Context, name, key string, opts ...snapshots.Opt) error {
	var wanted snapshots.Info
	for _, opt := range opts {
		if err := opt(&wanted); err != nil {
			return err
		}
	}
	id, info, _, err := s.lookup(ctx, key)
	if err != nil {
		return err
	}
	if info.Kind != snapshots.KindActive {
		return fmt.Errorf("snapshot %q is not active: %w", key, errdefs.ErrFailedPrecondition)
	}
	dir := s.layerDir(id)
	if info.Parent == "" {
		if err := s.finishRebase(ctx, dir, wanted.Parent); err != nil {
			return fmt.Errorf("commit %q: %w", key, err)
		}
	}
	if err := s.syncNames(dir); err != nil {
		return err
	}
	usage, err := diskUsage(ctx, dir)
	if err != nil {
		return err
	}
	err = s.db.WithTransaction(ctx, true, func(ctx context.Context) error {
		_, err := storage.CommitActive(ctx, key, name, usage, opts...)
		return err
	})
	if err == nil {
		rebaseOf(dir).discard(ctx)
	}
	return err
}

// Stat describes a snapshot.
func (s *Snapshotter) Stat(ctx context.Context, key string) (snapshots.Info, error) {
	id, info, _, err := s.lookup(ctx, key)
	if err != nil {
		return info, err
	}
	return s.label(id, info), nil
}

// label adds the label that is not stored, since the store may be moved.
func (s *Snapshotter) label(id string, info snapshots.Info) snapshots.Info {
	if !s.config.UpperdirLabel {
		return info
	}
	if info.Labels == nil {
		info.Labels = map[string]string{}
	}
	info.Labels[labelUpperdir] = s.layerDir(id)
	return info
}

// Usage returns what a snapshot takes on disk, its parents aside.
func (s *Snapshotter) Usage(ctx context.Context, key string) (snapshots.Usage, error) {
	id, info, usage, err := s.lookup(ctx, key)
	if err != nil || info.Kind != snapshots.KindActive {
		return usage, err
	}
	return diskUsage(ctx, s.layerDir(id))
}

func diskUsage(ctx context.Context, dir string) (snapshots.Usage, error) {
	usage, err := whiteout.Usage(ctx, dir)
	return snapshots.Usage{Size: usage.Bytes, Inodes: usage.Inodes}, err
}

func (s *Snapshotter) lookup(ctx context.Context, key string) (id string, info snapshots.Info, usage snapshots.Usage, err error) {
	err = s.db.WithTransaction(ctx, false, func(ctx context.Context) error {
		id, info, usage, err = storage.GetInfo(ctx, key)
		return err
	})
	return id, info, usage, err
}

// Update changes a snapshot's labels.
func (s *Snapshotter) Update(ctx context.Context, info snapshots.Info, fieldpaths ...string) (updated snapshots.Info, err error) {
	err = s.db.WithTransaction(ctx, true, func(ctx context.Context) error {
		updated, err = storage.UpdateInfo(ctx, info, fieldpaths...)
		if err != nil {
			return err
		}
		id, _, _, err := storage.GetInfo(ctx, updated.Name)
		updated = s.label(id, updated)
		return err
	})
	return updated, err
}

// Walk calls fn for each snapshot that matches one of the filters.
func (s *Snapshotter) Walk(ctx context.Context, fn snapshots.WalkFunc, filters ...string) error {
	return s.db.WithTransaction(ctx, false, func(ctx context.Context) error {
		return storage.WalkInfo(ctx, func(ctx context.Context, info snapshots.Info) error {
			if !s.config.UpperdirLabel {
				return fn(ctx, info)
			}
			id, _, _, err := storage.GetInfo(ctx, info.Name)
			if err != nil {
				return err
			}
			return fn(ctx, s.label(id, info))
		}, filters...)
	})
}

// Remove forgets a snapshot. Without Config.SyncRemove its files go at the next
// Cleanup, which containerd's garbage collector calls.
func (s *Snapshotter) Remove(ctx context.Context, key string) error {
	err := s.db.WithTransaction(ctx, true, func(ctx context.Context) error {
		_, _, err := storage.Remove(ctx, key)
		return err
	})
	if err != nil || !s.config.SyncRemove {
		return err
	}
	if err := s.Cleanup(ctx); err != nil { // the snapshot is gone all the same
		log.G(ctx).WithError(err).Warn("failed to delete a removed snapshot's files")
	}
	return nil
}

// Cleanup deletes the directories of removed snapshots.
func (s *Snapshotter) Cleanup(ctx context.Context) error {
	s.cleaning.Lock()
	defer s.cleaning.Unlock()
	// List first: a directory that exists by now was recorded before it was made.
	entries, err := os.ReadDir(s.dir)
	if err != nil || len(entries) == 0 {
		return err
	}
	var recorded map[string]string
	err = s.db.WithTransaction(ctx, false, func(ctx context.Context) error {
		recorded, err = storage.IDMap(ctx)
		return err
	})
	if err != nil {
		return err
	}
	for _, entry := range entries {
		_, inUse := recorded[entry.Name()]
		if !inUse {
			err = errors.Join(err, whiteout.Remove(ctx, filepath.Join(s.dir, entry.Name())))
		}
	}
	return err
}

// Close closes the database.
func (s *Snapshotter) Close() error { return s.db.Close() }
