package main

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/sys/mountinfo"

	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

// snapshots makes a store as containerd lays it out, with short numeric ids.
// Each layer has one file, named after it.
func (b *bench) snapshots(depth int, use func(store string, lowers []string) error) error {
	root := b.dir + "/io.containerd.snapshotter.v1.overlayfs"
	var lowers []string
	for id := depth; id > 0; id-- {
		dir := fmt.Sprintf("%s/snapshots/%d/fs", root, id)
		if err := errors.Join(newLayer(dir, nil), os.WriteFile(fmt.Sprint(dir, "/", id), nil, 0o644)); err != nil {
			return err
		}
		lowers = append(lowers, dir)
	}
	if err := errors.Join(use(root+"/snapshots", lowers), unionmount.Unmount(ctx, root, unionmount.UnmountOptions{Recursive: true})); err != nil {
		return err
	}
	return os.RemoveAll(root)
}

// newLayer makes an empty directory with a record, to which containerd pays no heed.
func newLayer(dir string, lowers []string) error {
	opts := whiteout.ApplyOptions{Format: whiteout.Overlay, Lowers: lowers, Base: len(lowers) == 0, NoSync: true}
	return errors.Join(os.MkdirAll(dir, 0o755), whiteout.NewUpper(ctx, dir, opts))
}

func newContainer(dir string, lowers []string) (_ overlay.Stack, target string, _ error) {
	stack, target := overlay.Stack{Lowers: lowers, Upper: dir + "/fs", Work: dir + "/work"}, dir+"/root"
	return stack, target, errors.Join(newLayer(stack.Upper, lowers), os.Mkdir(stack.Work, 0o700), os.Mkdir(target, 0o755))
}

func mountContainerd(s overlay.Stack, target string) error {
	m := mount.Mount{Type: "overlay", Source: "overlay", Options: []string{
		"index=off", "workdir=" + s.Work, "upperdir=" + s.Upper, "lowerdir=" + strings.Join(s.Lowers, ":"),
	}}
	return m.Mount(target)
}

// look records how many layers show in the mount.
func (t *trial) look(target string) error {
	if !t.verify {
		return nil
	}
	entries, err := os.ReadDir(target)
	t.result += fmt.Sprintln(len(entries), "layers")
	return err
}

// oneMount starts a new container, and then the same one again, for which we ask the
// kernel whether its upper is still in use.
func (b *bench) oneMount() error {
	for _, depth := range []int{10, 128} {
		err := b.snapshots(depth, func(store string, lowers []string) error {
			name := fmt.Sprintf("mount %d layers", depth)
			ours := func(s overlay.Stack, target string) error { return s.Mount(ctx, target) }
			contest := func(name string, earlierMounts int) error {
				return b.contest(name, 100,
					starting("unionkit", store+"/1000", lowers, earlierMounts, ours),
					starting("containerd", store+"/1000", lowers, earlierMounts, mountContainerd))
			}
			return errors.Join(contest(name, 0), contest(name+" again", 1))
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// starting times one mount of a container that it makes in dir.
func starting(name, dir string, lowers []string, earlierMounts int, mountIt func(overlay.Stack, string) error) contender {
	return contender{name, func(t *trial) error {
		stack, target, err := newContainer(dir, lowers)
		for range earlierMounts {
			err = errors.Join(err, mountIt(stack, target), mount.Unmount(target, 0))
		}
		if err != nil {
			return err
		}
		err = t.time(func() error { return mountIt(stack, target) })
		return errors.Join(err, t.look(target), mount.Unmount(target, 0), os.RemoveAll(dir))
	}}
}

func (b *bench) deferredPut() error {
	if b.fsType == "tmpfs" { // which has nothing to sync
		return nil
	}
	manager := unionmount.NewManager(unionmount.ManagerOptions{MaxDeferred: 16})
	err := b.snapshots(10, func(store string, lowers []string) error {
		stack, target, err := newContainer(store+"/1000", lowers)
		if err != nil {
			return err
		}
		with := func(name string, get, put func() error) contender {
			return contender{name, func(t *trial) error {
				dirty := store + "/dirty"
				return errors.Join(get(), t.look(target), os.WriteFile(dirty, make([]byte, 64<<20), 0o644),
					t.time(put), manager.Wait(ctx, target), t.look(target), os.Remove(dirty))
			}}
		}
		return b.contest("put beside 64 MiB dirty", 1,
			with("unionkit", func() error { return manager.Get(ctx, target, stack) }, func() error { return manager.Put(ctx, target) }),
			with("containerd", func() error { return mountContainerd(stack, target) }, func() error { return mount.Unmount(target, 0) }))
	})
	return errors.Join(err, manager.Close(ctx))
}

func (b *bench) mountCount() int {
	if b.small {
		return 20
	}
	return 1000
}

func (b *bench) lookup() error {
	const lookup, cold, mounted = "lookup among 1000", "lookup among 1000, cold", "mounted among 1000"
	if !b.wants(lookup, cold, mounted) {
		return nil
	}
	return b.snapshots(5, func(store string, lowers []string) error {
		var middle string
		for i := range b.mountCount() {
			stack, target, err := newContainer(fmt.Sprint(store, "/", 1000+i), lowers)
			if err := errors.Join(err, stack.Mount(ctx, target)); err != nil {
				return err
			}
			if i == b.mountCount()/2 {
				middle = target
			}
		}
		ourLookup := func() (*procmounts.Info, error) { return procmounts.Lookup(middle) }
		theirLookup := func() (*mountinfo.Info, error) {
			found, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter(middle))
			if len(found) == 0 {
				return nil, errors.Join(err, os.ErrNotExist)
			}
			return found[0], err
		}
		// The peer's call goes through enough memory to empty the processor's caches.
		ourColdLookup := contender{"unionkit", func(t *trial) error {
			_, err := theirLookup()
			return errors.Join(err, repeated("", 1, ourLookup).run(t))
		}}
		return errors.Join(
			b.contest(lookup, 5, repeated("unionkit", 10, ourLookup), repeated("moby/sys/mountinfo", 10, theirLookup)),
			b.contest(cold, 15, ourColdLookup, repeated("moby/sys/mountinfo", 1, theirLookup)),
			b.contest(mounted, 5,
				repeated("unionkit", 200, func() (bool, error) { return procmounts.Mounted(middle) }),
				repeated("moby/sys/mountinfo", 200, func() (bool, error) { return mountinfo.Mounted(middle) })))
	})
}

// repeated times a call that is too short to time alone.
func repeated[T bool | *procmounts.Info](name string, calls int, call func() (T, error)) contender {
	return contender{name, func(t *trial) error {
		var answer T
		err := t.time(func() (err error) {
			for i := 0; i < calls && err == nil; i++ {
				answer, err = call()
			}
			return err
		})
		t.took, t.result = t.took/time.Duration(calls), fmt.Sprint(answer)
		return err
	}}
}
