package layerstore

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/whiteout"
)

// CreateOptions describe a new layer.
type CreateOptions struct {
	Parent string // empty for a base layer
	IDs    IDs
	// SetQuota, if set, is given the layer's directory while that is still empty.
	SetQuota func(dir string) error
}

// Create makes an empty layer. If id is taken, the error is fs.ErrExist.
func (s *Store) Create(ctx context.Context, id string, opts CreateOptions) error {
	l, err := s.locate(id)
	if err != nil {
		return err
	}
	var parent Layer
	if opts.Parent != "" {
		parent, err = s.Load(opts.Parent)
		if err != nil {
			return err
		}
		lock, err := parent.lock(unix.LOCK_SH) // until Remove can see the child
		if err != nil {
			return err
		}
		defer unlock(lock)
	}
	if err := os.Mkdir(l.Dir, 0o700); err != nil {
		return err
	}
	if err := s.fill(ctx, l, parent, opts); err != nil {
		return errors.Join(err, whiteout.Remove(ctx, l.Dir))
	}
	return nil
}

func (s *Store) fill(ctx context.Context, l, parent Layer, opts CreateOptions) error {
	if opts.SetQuota != nil {
		if err := opts.SetQuota(l.Dir); err != nil {
			return err
		}
	}
	upper := whiteout.ApplyOptions{UIDMap: opts.IDs.UIDs, GIDMap: opts.IDs.GIDs}
	if parent.ID != "" {
		// The root keeps the parent's owner, whose id maps may be others until Shift.
		upper = whiteout.ApplyOptions{Lowers: parent.Stack()}
	}
	if err := s.newUpper(ctx, l.Diff, upper); err != nil {
		return err
	}
	if err := os.Mkdir(l.Work, 0o700); err != nil {
		return err
	}
	if err := opts.IDs.Restrict(l.Dir); err != nil {
		return err
	}
	return s.writeLinks(l.Dir, l.ID, parent)
}

// complete adds the store's settings to opts.
func (s *Store) complete(opts whiteout.ApplyOptions) whiteout.ApplyOptions {
	opts.Format, opts.FUSE, opts.Base, opts.NoSync = s.Format, s.FUSE, len(opts.Lowers) == 0, s.NoSync
	return opts
}

func (s *Store) newUpper(ctx context.Context, dir string, opts whiteout.ApplyOptions) error {
	if err := whiteout.NewUpper(ctx, dir, s.complete(opts)); err != nil || len(opts.Lowers) > 0 {
		return err
	}
	return os.Chmod(dir, s.RootMode)
}

// Pull fills an empty layer from a tar. After an error or a kill it is still empty.
func (s *Store) Pull(ctx context.Context, id string, tar io.Reader, opts whiteout.ApplyOptions) (result whiteout.ApplyResult, err error) {
	err = s.rebuild(ctx, id, func(l Layer, staged string) (err error) {
		opts.Lowers = l.Lowers
		result, err = s.Unpack(ctx, staged, tar, opts)
		return err
	})
	return result, err
}

// Unpack is the first half of Pull, for a layer that does not exist yet. It fills the
// directory staged, and takes no lock.
func (s *Store) Unpack(ctx context.Context, staged string, tar io.Reader, opts whiteout.ApplyOptions) (whiteout.ApplyResult, error) {
	recipe, err := os.OpenFile(staged+"/recipe", os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return whiteout.ApplyResult{}, err
	}
	opts.Recipe = recipe
	result, err := whiteout.Apply(ctx, staged+"/diff", tar, s.complete(opts))
	return result, errors.Join(err, recipe.Close())
}

// Install is the second half of Pull: it moves what Unpack made into an empty layer.
func (s *Store) Install(id, staged string) error {
	return s.whileUnused(id, func(l Layer) error { return s.install(l, staged) })
}

// rebuild gives an empty layer the directories that build makes in staged. That lies
// inside the layer's own directory, since no rename crosses the bounds of a quota.
func (s *Store) rebuild(ctx context.Context, id string, build func(l Layer, staged string) error) error {
	return s.whileUnused(id, func(l Layer) error {
		staged := l.Dir + "/staged"
		if err := whiteout.Remove(ctx, staged); err != nil { // which a kill may have left
			return err
		}
		if err := os.Mkdir(staged, 0o700); err != nil {
			return err
		}
		err := build(l, staged)
		if err == nil {
			err = s.install(l, staged)
		}
		return errors.Join(err, whiteout.Remove(ctx, staged))
	})
}

func (s *Store) install(l Layer, staged string) error {
	for _, name := range []string{"/recipe", "/diff1"} {
		if err := os.Rename(staged+name, l.Dir+name); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	// An exchange never leaves the layer without a directory.
	err := unix.Renameat2(unix.AT_FDCWD, staged+"/diff", unix.AT_FDCWD, l.Diff, unix.RENAME_EXCHANGE)
	if errors.Is(err, unix.EINVAL) { // some filesystems that need fuse-overlayfs have none
		if err = os.Rename(l.Diff, staged+"/replaced"); err == nil {
			err = os.Rename(staged+"/diff", l.Diff)
		}
	}
	if err != nil {
		return fmt.Errorf("replace %s: %w", l.Diff, err)
	}
	return s.sync(l.Dir)
}

var errUsed = errors.New("must be empty and unmounted")

// whileUnused calls change with the layer locked, if it is empty and unmounted.
func (s *Store) whileUnused(id string, change func(Layer) error) error {
	l, err := s.Load(id)
	if err != nil {
		return err
	}
	if l.Borrowed {
		return fmt.Errorf("layer %s belongs to a read-only store", id)
	}
	lock, err := l.lock(unix.LOCK_EX)
	if err != nil {
		return err
	}
	defer unlock(lock)
	mounted, err := l.Mounted()
	if err != nil {
		return err
	}
	empty, err := l.empty()
	if err != nil {
		return err
	}
	if mounted || !empty {
		return fmt.Errorf("layer %s %w", id, errUsed)
	}
	return change(l)
}

// empty reports whether the layer's directory has nothing but its record.
func (l Layer) empty() (bool, error) {
	entries, err := os.ReadDir(l.Diff)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), ".wh..wh.unionkit") {
			return false, nil
		}
	}
	return true, err
}

// Mounted reports whether anything is mounted on l.Target.
func (l Layer) Mounted() (bool, error) {
	mounted, err := procmounts.Mounted(l.Target)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return mounted, err
}
