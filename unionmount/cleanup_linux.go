package unionmount

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/unionkit/unionkit/internal/mountsys"
)

func (m *Manager) cleanup(ctx context.Context, dir string) error {
	e, err := m.lockTarget(ctx, dir) // dir may be a target itself
	if err != nil {
		return newError("clean up", dir, err)
	}
	mounted, err := retryEAGAIN(ctx, m.opts.Unmount, prepareUnmountsUnder, e.path)
	m.unlock(e)
	if err != nil {
		return newError("clean up", dir, err)
	}
	// Targets that the table does not show may be mounting, being torn down, or
	// held although gone.
	unlisted := m.pathsWithin(e.path)
	known := slices.Collect(maps.Keys(unlisted))
	for _, path := range mounted {
		delete(unlisted, path)
	}
	err = m.forEachLocked(ctx, append(slices.Collect(maps.Keys(unlisted)), mounted...), m.removeTop)
	if err != nil && ctx.Err() != nil {
		return err
	}
	// Whatever covered a held mount has been unmounted by now, if it can be.
	return errors.Join(err, m.forEachLocked(ctx, known, m.forgetUnlessHidden))
}

// forEachLocked does work for each of paths, which are in an order fit for unmounting.
func (m *Manager) forEachLocked(ctx context.Context, paths []string, work func(context.Context, *entry) error) error {
	return inParallel(paths, func(path string) error {
		e, err := m.lock(ctx, path)
		if err != nil {
			return err
		}
		defer m.unlock(e)
		return work(ctx, e)
	})
}

func (m *Manager) pathsWithin(dir string) map[string]bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	paths := make(map[string]bool)
	for path := range m.entries {
		if mountsys.PathWithin(path, dir) {
			paths[path] = true
		}
	}
	return paths
}

// removeTop unmounts the topmost mount of e's target, whoever made it.
func (m *Manager) removeTop(ctx context.Context, e *entry) error {
	start := time.Now()
	removed, err := unmountTop(ctx, e.path, m.opts.Unmount)
	if err != nil {
		return m.failed(e, start, err)
	}
	// While e's mount exists, no other has its id.
	if removed.SameMount(e.mount) {
		m.forget(e, start)
	}
	return nil
}

// forgetUnlessHidden deals with a target that is still held although it shows no mount.
func (m *Manager) forgetUnlessHidden(ctx context.Context, e *entry) error {
	if e.refs == 0 {
		return nil
	}
	start := time.Now()
	top, err := m.topMount(ctx, e.path)
	if top.IsRoot { // its failure has been reported, or a Get has mounted anew
		return nil
	}
	if err == nil {
		err = m.checkGone(ctx, e)
	}
	if err != nil {
		return m.failed(e, start, newError("unmount", e.path, err))
	}
	m.forget(e, start)
	return nil
}
