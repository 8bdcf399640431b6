package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/aufs"
	"github.com/unionkit/unionkit/examples/internal/sandbox"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
)

// A store is a storage driver's directory: one image and many containers.
type store struct {
	dir, fsType string
	lowers      []string
	settings    overlay.Stack // what works here, without directories
}

func (s *store) targets() string      { return s.dir + "/targets" }
func (s *store) target(id int) string { return fmt.Sprint(s.targets(), "/", id) }
func (s *store) upper(id int) string  { return fmt.Sprint(s.dir, "/containers/", id, "/upper") }
func (s *store) work(id int) string   { return fmt.Sprint(s.dir, "/containers/", id, "/work") }

func (s *store) stack(id int) unionmount.Stack {
	if s.fsType == "aufs" {
		return aufs.Stack{Lowers: s.lowers, Upper: s.upper(id)}
	}
	stack := s.settings
	stack.Lowers, stack.Upper, stack.Work = s.lowers, s.upper(id), s.work(id)
	return stack
}

func newStore(ctx context.Context, c config) (*store, error) {
	s := &store{fsType: c.fsType}
	if c.fsType == "aufs" {
		err := aufs.Probe(ctx, os.TempDir())
		if err == nil {
			s.dir, err = os.MkdirTemp("", "stress")
		}
		if err != nil {
			return nil, err
		}
	} else {
		scratch, err := sandbox.NewScratch(ctx, "stress")
		if err != nil {
			return nil, err
		}
		s.dir, s.settings = scratch.Dir, scratch.Settings
	}
	if err := s.populate(ctx, c); err != nil {
		return nil, errors.Join(err, sandbox.Remove(s.dir))
	}
	return s, nil
}

func (s *store) populate(ctx context.Context, c config) error {
	for i := range c.depth {
		lower := fmt.Sprintf("%s/layers/%064x", s.dir, i)
		s.lowers = append(s.lowers, lower)
		if err := os.MkdirAll(lower, 0o755); err != nil {
			return err
		}
	}
	for id := range 2 * c.count {
		err := errors.Join(ctx.Err(), os.MkdirAll(s.target(id), 0o755), os.MkdirAll(s.upper(id), 0o755), os.Mkdir(s.work(id), 0o755))
		if err != nil {
			return err
		}
	}
	// Otherwise the first unmount would pay for writing all this out.
	dir, err := os.Open(s.dir)
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := unix.Syncfs(int(dir.Fd())); err != nil {
		return err
	}
	return unionmount.IsolateDir(s.targets(), unionmount.Shared)
}

// expectMounts asks the kernel, not the manager, how many containers are mounted.
func (s *store) expectMounts(want int) error {
	mounts, err := procmounts.Under(s.targets())
	got := len(mounts) - 1 // one is the directory's own
	if err == nil && got != want {
		return fmt.Errorf("%d containers are mounted, not %d", got, want)
	}
	return err
}
