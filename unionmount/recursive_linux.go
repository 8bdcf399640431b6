package unionmount

import (
	"context"
	"errors"
	"path"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/procmounts"
)

// This file unmounts what is below a mount.
//
// A full listing, by procmounts.Under, looks at every other mount too, so
// releasing n targets with it would cost n squared. The functions whose names start
// with "try" take short cuts. They rely on the kernel, which refuses to unmount a
// mount that has submounts: if the last unmount works, nothing was missed. Unless
// they report that they are done, the caller goes on with a full listing.

// unmountAllUnder unmounts what is at and below path.
func unmountAllUnder(ctx context.Context, path string, opts UnmountOptions) error {
	top, err := topMount(path)
	if err == nil && top.IsRoot {
		_, err = tryUnmount(ctx, path, top, opts, nil)
		if endsUnmount(ctx, err) {
			return err
		}
		if err == nil && isBareDirectory(path) {
			return nil
		}
	}
	paths, err := retryEAGAIN(ctx, opts, prepareUnmountsUnder, path)
	if err != nil {
		return newError("unmount", path, err)
	}
	return unmountEach(ctx, paths, opts)
}

// isBareDirectory reports whether path is an empty directory and no mount point,
// so that nothing can be mounted below it.
func isBareDirectory(path string) bool {
	top, err := topMount(path)
	if err != nil || top.IsRoot {
		return false
	}
	dir, err := dirfd.OpenQuietly(unix.AT_FDCWD, path, unix.O_DIRECTORY)
	if err != nil {
		return false
	}
	defer unix.Close(dir)
	empty, err := mountsys.IsEmpty(dir)
	return empty && err == nil
}

// tryUnmountTree tries to remove top, the mount at path, and its submounts, going by
// the table that was read last and then by a new one.
func tryUnmountTree(ctx context.Context, path string, top mountsys.Point, opts UnmountOptions, cache *tableCache) (done bool, err error) {
	done, err = tryUnmount(ctx, path, top, opts, nil)
	if done || errors.Is(err, errProcessRoot) {
		return done, err
	}
	done, err = tryUnmountListed(ctx, path, top, opts, cache.Load())
	if done {
		return true, err
	}
	table, _ := cache.refresh() // the full listing will report its error
	return tryUnmountListed(ctx, path, top, opts, table)
}

func tryUnmountListed(ctx context.Context, path string, top mountsys.Point, opts UnmountOptions, table *tableSnapshot) (done bool, err error) {
	tree := table.tree(int(top.TableID))
	isStale := func(m *procmounts.Info) bool { return !isReachable(m) }
	if len(tree) < 2 || tree[0].Mountpoint != path || slices.ContainsFunc(tree, isStale) {
		return false, nil
	}
	if err := table.cutOffPeers(tree); err != nil {
		return false, err
	}
	return tryUnmount(ctx, path, top, opts, mountpoints(tree[1:]))
}

// tryUnmount makes one attempt at each of submounts, a list that may be out of
// date, and then at top.
func tryUnmount(ctx context.Context, path string, top mountsys.Point, opts UnmountOptions, submounts []string) (done bool, err error) {
	opts.Timeout, opts.Lazy = -1, false
	deepestFirst := slices.Sorted(slices.Values(submounts))
	slices.Reverse(deepestFirst)
	if err := unmountEach(ctx, deepestFirst, opts); endsUnmount(ctx, err) {
		return true, err
	}
	err = unmountOne(ctx, path, top, opts)
	return err == nil || errors.Is(err, errLeft) || endsUnmount(ctx, err), err
}

// endsUnmount reports whether a short cut's error must reach the caller, because
// another attempt would hide a loss or restart a flush that ctx has stopped.
func endsUnmount(ctx context.Context, err error) bool {
	return errors.Is(err, errFlushedLate) || errors.Is(err, ErrNotFlushed) && errors.Is(err, ctx.Err())
}

// prepareUnmountsUnder lists one path for each mount at or below dir, in an order
// fit for unmounting, and sees to it that their unmounts reach nothing else.
func prepareUnmountsUnder(dir string) ([]string, error) {
	point, err := mountsys.StatPoint(dir)
	if err == nil && point.IsRoot && isProcessRoot(dir, point) {
		return nil, errProcessRoot
	}
	mounts, err := procmounts.Under(dir)
	if err != nil {
		return nil, err
	}
	return mountpoints(mounts), cutOffPeers(mounts)
}

func mountpoints(mounts []*procmounts.Info) []string {
	paths := make([]string, len(mounts))
	for i, m := range mounts {
		paths[i] = m.Mountpoint
	}
	return paths
}

// unmountSubmounts cuts off the peers of the topmost mount at path and of those within
// it. If one of those within is wanted, it removes them all.
func unmountSubmounts(ctx context.Context, path string, wanted func(*procmounts.Info) bool, opts UnmountOptions) error {
	resolved, err := retryEAGAIN(ctx, opts, mountsys.Resolve, path)
	if err != nil {
		return newError("unmount", path, err)
	}
	mounts, err := retryEAGAIN(ctx, opts, procmounts.Under, resolved)
	if err != nil {
		return newError("unmount", path, err)
	}
	top := slices.IndexFunc(mounts, func(m *procmounts.Info) bool { return m.Mountpoint == resolved })
	if top < 0 { // unmounted since
		return nil
	}
	if err := cutOffPeers(mounts[:top+1]); err != nil {
		return newError("unmount", path, err)
	}
	if !slices.ContainsFunc(mounts[:top], wanted) {
		return nil
	}
	return unmountEach(ctx, mountpoints(mounts[:top]), opts)
}

// unmountEach removes one mount from each of paths.
func unmountEach(ctx context.Context, paths []string, opts UnmountOptions) error {
	return inParallel(paths, func(path string) error {
		_, err := unmountTop(ctx, path, opts)
		return err
	})
}

// unmountTop removes the topmost mount at a symlink-free path, if there is one,
// and returns what it has removed.
func unmountTop(ctx context.Context, path string, opts UnmountOptions) (mountsys.Point, error) {
	var none mountsys.Point
	top, err := retryEAGAIN(ctx, opts, topMount, path)
	if err != nil || !top.IsRoot {
		return none, newError("unmount", path, err)
	}
	// If a mount that hides the listed one could not be removed, the path runs
	// through that one's files, and a symlink there can lead anywhere.
	resolved, err := retryEAGAIN(ctx, opts, mountsys.Resolve, path)
	if err != nil && !mountsys.IsMissing(err) {
		return none, newError("unmount", path, err)
	}
	if resolved != path {
		return none, nil
	}
	err = unmountOne(ctx, path, top, opts)
	if errors.Is(err, errLeft) {
		return none, nil
	}
	return top, err
}

// othersSeeSameMounts reports whether other goroutines share the caller's mount
// namespace and root. They do not if the caller has locked a thread and changed
// those.
func othersSeeSameMounts() bool {
	runtime.LockOSThread() // so that the other goroutine gets another thread
	defer runtime.UnlockOSThread()
	theirs := make(chan mountsys.Point)
	go func() {
		root, _ := mountsys.StatPoint("/") // a failure gives no id, and so the answer no
		theirs <- root
	}()
	ours, _ := mountsys.StatPoint("/")
	return ours == <-theirs && ours.ID != 0
}

// maxParallel lets many busy mounts wait out their retries together, without
// starting a thread for each of thousands.
const maxParallel = 64

// inParallel calls unmount for each of paths, which are in an order fit for
// unmounting, and returns all the errors.
func inParallel(paths []string, unmount func(path string) error) error {
	errs := make([]error, len(paths))
	call := func(i int) { errs[i] = asError("unmount", paths[i], unmount(paths[i])) }
	if len(paths) < 2 || !othersSeeSameMounts() {
		for i := range paths {
			call(i)
		}
		return errors.Join(errs...)
	}
	slots := make(chan struct{}, maxParallel)
	for _, wave := range waves(paths) {
		var running sync.WaitGroup
		for _, i := range wave {
			slots <- struct{}{}
			running.Add(1)
			go func() {
				defer running.Done()
				defer func() { <-slots }()
				call(i)
			}()
		}
		running.Wait()
	}
	return errors.Join(errs...)
}

// waves groups the indexes of paths so that each path is in a later group than
// all earlier ones that are above it, below it or the same.
func waves(paths []string) [][]int {
	var groups [][]int
	// The first wave that is free of mounts at, and at or below, a path.
	freeAt, freeWithin := make(map[string]int), make(map[string]int)
	for i, p := range paths {
		wave := freeWithin[p]
		for dir := p; dir != path.Dir(dir); dir = path.Dir(dir) {
			wave = max(wave, freeAt[dir])
		}
		freeAt[p] = wave + 1
		for dir := p; dir != path.Dir(dir); dir = path.Dir(dir) {
			freeWithin[dir] = max(freeWithin[dir], wave+1)
		}
		if wave == len(groups) {
			groups = append(groups, nil)
		}
		groups[wave] = append(groups[wave], i)
	}
	return groups
}
