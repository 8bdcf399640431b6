package main

// A sandbox's whole state is the names in its directory, so that every step commits by
// one rename, and a kill needs no journal:
//
//	snapshots/7-7    the upper directory of run 7
//	snapshots/1-4    four runs, merged
//	promoting/       the same, while they are being promoted
//	work/            there while a command runs, or after it was killed

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

const (
	snapshotsDir = "/snapshots"
	promotingDir = "/promoting"
	workDir      = "/work"

	// unmerged is how many of the newest runs can be undone one by one.
	unmerged = 10
)

// A snapshot holds the changes of consecutive runs.
type snapshot struct{ first, last int }

func (s snapshot) runs() int { return s.last - s.first + 1 }

func (s snapshot) String() string {
	if s.runs() == 1 {
		return fmt.Sprintf("run %d", s.first)
	}
	return fmt.Sprintf("runs %d to %d", s.first, s.last)
}

// A box is one sandbox, which this process has locked.
type box struct {
	project   string
	dir       string
	lock      *os.File
	stackDir  string     // where the snapshots are
	snapshots []snapshot // newest first
}

func (b *box) layer(s snapshot) string { return fmt.Sprintf("%s/%d-%d", b.stackDir, s.first, s.last) }

func (b *box) layers(snapshots []snapshot) (dirs []string) {
	for _, s := range snapshots {
		dirs = append(dirs, b.layer(s))
	}
	return dirs
}

func openBox(ctx context.Context, opts options) (*box, error) {
	project, err := resolve(cmp.Or(opts.project, findProject()))
	if err != nil {
		return nil, err
	}
	store, err := makeStore(opts.store)
	if err != nil {
		return nil, err
	}
	if strings.HasPrefix(store+"/", strings.TrimSuffix(project, "/")+"/") {
		return nil, fmt.Errorf("the store %s is inside the project %s; set -project or -store", store, project)
	}
	digest := sha256.Sum256([]byte(project))
	dir := fmt.Sprintf("%s/%x-%.64s-%s", store, digest[:8], filepath.Base(project), opts.name)
	b := &box{project: project, dir: dir, stackDir: dir + snapshotsDir}
	return b, waitWhile(ctx, unix.EWOULDBLOCK, "another command in this sandbox; -name gives you a second one", b.tryLock)
}

func resolve(dir string) (string, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(dir)
}

func findProject() string {
	dir, _ := resolve(".") // an error will come again
	for ; len(dir) > len("/"); dir = filepath.Dir(dir) {
		if exists(dir + "/.git") {
			return dir
		}
	}
	return "."
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func makeStore(dir string) (string, error) {
	if dir == "" {
		home, err := os.UserHomeDir()
		state := os.Getenv("XDG_STATE_HOME")
		if state == "" && err != nil {
			return "", fmt.Errorf("%w; set -store", err)
		}
		dir = cmp.Or(state, home+"/.local/state") + "/sandbox"
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	return resolve(dir)
}

// waitWhile repeats attempt for as long as its error matches busy.
func waitWhile(ctx context.Context, busy error, what string, attempt func() error) error {
	for hasWaited := false; ; hasWaited = true {
		if err := attempt(); !errors.Is(err, busy) {
			return err
		}
		if !hasWaited {
			say("waiting for %s", what)
		}
		select {
		case <-time.After(20 * time.Millisecond):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// tryLock makes the directory if need be. It also returns EWOULDBLOCK if the last holder
// has just removed it.
func (b *box) tryLock() error {
	if err := os.Mkdir(b.dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	dir, err := os.Open(b.dir)
	if errors.Is(err, fs.ErrNotExist) {
		return unix.EWOULDBLOCK
	}
	if err != nil {
		return err
	}
	err = unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	held, _ := dir.Stat()
	named, _ := os.Stat(b.dir)
	if err == nil && !os.SameFile(held, named) {
		err = unix.EWOULDBLOCK
	}
	if err != nil {
		dir.Close()
		return err
	}
	b.lock = dir
	return nil
}

// close leaves no trace of a sandbox that has no snapshots.
func (b *box) close() {
	_ = unix.Rmdir(b.stackDir)
	_ = unix.Rmdir(b.dir)
	b.lock.Close()
}

// recover lists the snapshots, and finishes what a killed process had begun.
func (b *box) recover(ctx context.Context, overwrite bool) error {
	if err := whiteout.Sweep(ctx, b.dir); err != nil {
		return err
	}
	wasPromoting := exists(b.dir + promotingDir)
	if wasPromoting {
		b.stackDir = b.dir + promotingDir
	}
	if err := b.list(ctx); err != nil {
		return err
	}
	switch {
	case wasPromoting:
		say("finishing a promote that was cut short")
		return b.promote(ctx, os.Stderr, overwrite)
	case exists(b.dir + workDir):
		if err := b.awaitKilledRun(ctx); err != nil {
			return err
		}
		return b.endRun(ctx)
	}
	return nil
}

// list also removes the snapshots that a merged one has replaced.
func (b *box) list(ctx context.Context) error {
	if !exists(b.stackDir) {
		return nil
	}
	if err := whiteout.Sweep(ctx, b.stackDir); err != nil {
		return err
	}
	entries, err := os.ReadDir(b.stackDir)
	if err != nil {
		return err
	}
	var found []snapshot
	for _, entry := range entries {
		var s snapshot
		if _, err := fmt.Sscanf(entry.Name(), "%d-%d", &s.first, &s.last); err == nil {
			found = append(found, s)
		}
	}
	slices.SortFunc(found, func(x, y snapshot) int { return cmp.Or(y.last-x.last, x.first-y.first) })
	b.snapshots = nil
	for _, s := range found {
		if len(b.snapshots) == 0 || s.last < b.snapshots[len(b.snapshots)-1].first {
			b.snapshots = append(b.snapshots, s)
		} else if err := whiteout.Remove(ctx, b.layer(s)); err != nil {
			return err
		}
	}
	return nil
}

// awaitKilledRun returns once nothing can write to the newest snapshot. A killed run
// loses its lock before its processes have ended, but its mount lasts as long as they do,
// and Mount refuses a layer that is still being written.
func (b *box) awaitKilledRun(ctx context.Context) error {
	if len(b.snapshots) == 0 {
		return nil
	}
	target := b.dir + workDir
	stack := overlay.Stack{Lowers: []string{b.layer(b.snapshots[0]), target}} // any second layer will do
	err := waitWhile(ctx, unix.EBUSY, "the processes of a killed run to end", func() error { return stack.Mount(ctx, target) })
	if err != nil {
		return err
	}
	return unionmount.Unmount(ctx, target, unionmount.UnmountOptions{})
}

// endRun drops the newest snapshot if its run has changed nothing.
func (b *box) endRun(ctx context.Context) error {
	if len(b.snapshots) > 0 && b.snapshots[0].runs() == 1 {
		entries, err := os.ReadDir(b.layer(b.snapshots[0]))
		if err == nil && len(entries) == 0 {
			err = b.dropTop(ctx)
		}
		if err != nil {
			return err
		}
	}
	return whiteout.Remove(ctx, b.dir+workDir)
}

func (b *box) dropTop(ctx context.Context) error {
	top := b.layer(b.snapshots[0])
	b.snapshots = b.snapshots[1:]
	return whiteout.Remove(ctx, top)
}

// mergeOld merges old snapshots as a binary counter carries: each with the next older
// one, if that holds no more runs. So n runs make a stack log n deep, and a file is
// linked anew only log n times.
func (b *box) mergeOld(ctx context.Context) error {
	if len(b.snapshots) <= unmerged {
		return nil
	}
	old := b.snapshots[unmerged:]
	merged, count := old[0], 1
	for ; count < len(old) && old[count].runs() <= merged.runs(); count++ {
		merged.first = old[count].first
	}
	if count == 1 {
		return nil
	}
	// Without Lowers it keeps every whiteout, whatever the project holds by then.
	if err := whiteout.Merge(ctx, b.layer(merged), b.layers(old[:count]), whiteout.ConvertOptions{}); err != nil {
		return err
	}
	return b.list(ctx)
}

// moveStack renames the snapshots' directory, durably.
func (b *box) moveStack(name string) error {
	if err := unix.Rename(b.stackDir, b.dir+name); err != nil {
		return &fs.PathError{Op: "rename", Path: b.stackDir, Err: err}
	}
	b.stackDir = b.dir + name
	return b.lock.Sync()
}
