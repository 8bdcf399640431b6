package driver

// When containerd unpacks layers in parallel, it prepares and applies each with
// no parent, and names the parent only at Commit. Most layers come out the same
// either way. One that does not list its parent directories, or links to a lower
// file, does not, and Apply says so. Commit is given no content store, so the
// differ leaves a copy of such a layer beside the snapshot, and Commit applies
// it again over the real lowers.

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/core/snapshots/storage"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"

	"github.com/unionkit/unionkit/whiteout"
)

// labelFutureParent is set by containerd's unpacker on every layer but the first.
const labelFutureParent = "containerd.io/snapshot/parent-chain-id"

// The files in a rebase directory.
const (
	fileApplied = "applied" // the differ has finished
	fileLayer   = "layer"   // the blob, if it must be applied again
	fileNoSync  = "nosync"  // it need not be flushed
)

// A rebase is the directory in which the differ tells Commit about one snapshot.
type rebase struct{ dir string }

func rebaseOf(layerDir string) rebase {
	return rebase{filepath.Join(filepath.Dir(layerDir), "rebase")}
}

func (r rebase) path(name string) string { return filepath.Join(r.dir, name) }

func (r rebase) mark(name string) error { return os.WriteFile(r.path(name), nil, 0o600) }

// contents returns the set of names in the directory, or nil if there is none.
func (r rebase) contents() (map[string]bool, error) {
	entries, err := os.ReadDir(r.dir)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	names := map[string]bool{}
	for _, entry := range entries {
		names[entry.Name()] = true
	}
	return names, err
}

// discard only logs a failure, since the snapshot is committed by then.
func (r rebase) discard(ctx context.Context) {
	if err := whiteout.Remove(ctx, r.dir); err != nil {
		log.G(ctx).WithError(err).Warn("failed to delete the copy of a layer")
	}
}

// apply applies a layer whose lowers are not yet known.
func (r rebase) apply(ctx context.Context, dir string, layer blob, opts whiteout.ApplyOptions) (whiteout.ApplyResult, error) {
	opts.GuessParents = true
	result, err := whiteout.Apply(ctx, dir, layer.reader(), opts)
	again := result.GuessedParents
	if errors.Is(err, whiteout.ErrNeedsLowers) {
		// containerd wants the digest now, so read the layer and store none of it.
		again = true
		opts.Filter = func(*tar.Header) (bool, error) { return false, nil }
		result, err = whiteout.Apply(ctx, dir, layer.reader(), opts)
	}
	if err == nil && again {
		err = r.keepCopy(layer.reader(), opts.NoSync)
	}
	if err != nil {
		return result, err
	}
	return result, r.mark(fileApplied)
}

func (r rebase) keepCopy(layer io.Reader, noSync bool) error {
	file, err := os.Create(r.path(fileLayer))
	if err != nil {
		return err
	}
	_, err = io.Copy(file, layer)
	if err := errors.Join(err, file.Close()); err != nil || !noSync {
		return err
	}
	return r.mark(fileNoSync)
}

// finishRebase makes dir, which was prepared with no parent, right for the parent
// that it is committed with, if any. It can be repeated after a failure.
func (s *Snapshotter) finishRebase(ctx context.Context, dir, parent string) error {
	r := rebaseOf(dir)
	has, err := r.contents()
	switch {
	case err != nil:
		return err
	case has != nil && !has[fileApplied] && s.config.AsOverlayfs:
		return nil
	case parent != "" && !has[fileApplied]:
		// Whatever filled it took it for a base layer, and dropped its whiteouts.
		return fmt.Errorf("%w: a snapshot can get its parent at commit only if it was prepared with the label %s "+
			"and filled by unionkit's differ; check the differ in containerd's configuration",
			errdefs.ErrFailedPrecondition, labelFutureParent)
	case !has[fileLayer]:
		return nil
	}
	opts := applyOptions(s.format, has[fileNoSync])
	opts.Lowers, err = s.chain(ctx, parent)
	if err != nil {
		return err
	}
	opts.Base = parent == ""
	layer, err := os.Open(r.path(fileLayer))
	if err != nil {
		return err
	}
	defer layer.Close()
	if err := whiteout.Remove(ctx, dir); err != nil {
		return err
	}
	result, err := whiteout.Apply(ctx, dir, layer, opts)
	logWarnings(ctx, result)
	return err
}

// chain returns the directories of a committed snapshot and its ancestors.
func (s *Snapshotter) chain(ctx context.Context, name string) (dirs []string, err error) {
	err = s.db.WithTransaction(ctx, false, func(ctx context.Context) error {
		for name != "" {
			id, info, _, err := storage.GetInfo(ctx, name)
			if err != nil {
				return err
			}
			dirs, name = append(dirs, s.layerDir(id)), info.Parent
		}
		return nil
	})
	return dirs, err
}
