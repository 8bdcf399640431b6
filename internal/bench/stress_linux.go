package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/containerd/containerd/v2/core/mount"

	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
)

// fleet is the containers of the stress test.
type fleet struct {
	dir     string // of the targets
	stacks  []overlay.Stack
	targets []string
}

func (b *bench) stress() error {
	for _, depth := range []int{10, 100} {
		name := fmt.Sprintf("stress %d layers", depth)
		if !b.wants(name) {
			continue
		}
		err := b.snapshots(depth, func(store string, lowers []string) error {
			f := &fleet{dir: store + "/targets"}
			for i := range 2 * b.mountCount() {
				stack, _, err := newContainer(fmt.Sprint(store, "/", 1000+i), lowers)
				target := fmt.Sprint(f.dir, "/", i)
				if err := errors.Join(err, os.MkdirAll(target, 0o755)); err != nil {
					return err
				}
				f.stacks, f.targets = append(f.stacks, stack), append(f.targets, target)
			}
			return b.contest(name, 1,
				contender{"unionkit", f.isolated(f.runOurs)},
				contender{"containerd", f.runContainerd},
				contender{"containerd, targets isolated", f.isolated(f.runContainerd)})
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (f *fleet) isolated(run func(*trial) error) func(*trial) error {
	return func(t *trial) error {
		if err := unionmount.IsolateDir(f.dir, unionmount.Private); err != nil {
			return err
		}
		return errors.Join(run(t), unionmount.Unmount(ctx, f.dir, unionmount.UnmountOptions{}))
	}
}

func (f *fleet) runOurs(t *trial) error {
	manager := unionmount.NewManager(unionmount.ManagerOptions{})
	err := f.stages(t,
		func(i int) error { return manager.Get(ctx, f.targets[i], f.stacks[i]) },
		func(i int) error { return manager.Put(ctx, f.targets[i]) })
	return errors.Join(err, t.time(func() error { return manager.Close(ctx) }))
}

func (f *fleet) runContainerd(t *trial) error {
	locks := make([]sync.Mutex, len(f.targets))
	locked := func(work func(int) error) func(int) error {
		return func(i int) error {
			locks[i].Lock()
			defer locks[i].Unlock()
			return work(i)
		}
	}
	return f.stages(t,
		locked(func(i int) error { return mountContainerd(f.stacks[i], f.targets[i]) }),
		locked(func(i int) error { return mount.Unmount(f.targets[i], 0) }))
}

// stages mounts half, mounts the other half while unmounting those, and unmounts
// the rest.
func (f *fleet) stages(t *trial, get, put func(int) error) error {
	for _, s := range f.stacks { // each run has new containers
		if err := errors.Join(os.RemoveAll(s.Upper), os.RemoveAll(s.Work), newLayer(s.Upper, s.Lowers), os.Mkdir(s.Work, 0o700)); err != nil {
			return err
		}
	}
	half := len(f.targets) / 2
	for _, stage := range []struct {
		jobs int
		do   func(int) error
	}{
		{half, get},
		{2 * half, func(job int) error {
			if job%2 == 0 {
				return get(half + job/2)
			}
			return put(job / 2)
		}},
		{half, func(job int) error { return put(half + job) }},
	} {
		if err := t.time(func() error { return hundredAtATime(stage.jobs, stage.do) }); err != nil {
			return err
		}
		if t.verify {
			mounts, err := procmounts.Under(f.dir)
			mounts = slices.DeleteFunc(mounts, func(m *procmounts.Info) bool { return m.FSType != "overlay" })
			t.result += fmt.Sprintln(len(mounts), "mounts")
			if err := errors.Join(err, t.look(f.targets[0]), t.look(f.targets[half])); err != nil {
				return err
			}
		}
	}
	return nil
}

func hundredAtATime(jobs int, do func(int) error) error {
	var next atomic.Int64
	var workers sync.WaitGroup
	errs := make([]error, 100)
	for w := range errs {
		workers.Go(func() {
			for job := int(next.Add(1)) - 1; job < jobs && errs[w] == nil; job = int(next.Add(1)) - 1 {
				errs[w] = do(job)
			}
		})
	}
	workers.Wait()
	return errors.Join(errs...)
}
