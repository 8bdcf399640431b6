package main

// A run takes three processes besides the command. The first only enters a mount
// namespace. The second holds the lock and mounts the overlay over the project, where
// nobody else sees it. The third is process 1 for the command, whose leftovers end with it.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/examples/internal/sandbox"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/whiteout"
)

const (
	initName = "sandbox (init)"
	// projectVariable tells a command that it runs in a sandbox, and of which directory.
	projectVariable = "SANDBOX_PROJECT"
	// userVariable carries the caller's ids through the namespace in which they are root's.
	userVariable = "SANDBOX_USER"
)

// enterNamespace returns in a process that may mount, and read files of any mode.
func enterNamespace() error {
	if project := os.Getenv(projectVariable); project != "" {
		return fmt.Errorf("this is a sandbox of %s already; leave it first", project)
	}
	if os.Geteuid() != 0 {
		if err := os.Setenv(userVariable, fmt.Sprint(os.Geteuid(), os.Getegid())); err != nil {
			return err
		}
	}
	return sandbox.Enter()
}

// run gives every command a fresh upper. One that is mounted again would follow its
// files' origins, which the user's own renames in the project can have moved.
func (b *box) run(ctx context.Context, command []string) (int, error) {
	next := snapshot{1, 1}
	if len(b.snapshots) > 0 {
		next = snapshot{b.snapshots[0].last + 1, b.snapshots[0].last + 1}
	}
	stack := overlay.Stack{Lowers: append(b.layers(b.snapshots), b.project), Upper: b.layer(next), Work: b.dir + workDir}
	if err := errors.Join(os.MkdirAll(b.stackDir, 0o700), os.Mkdir(stack.Work, 0o700)); err != nil {
		return 0, err
	}
	// This format works with and without privilege. The root's owner is never promoted.
	opts := whiteout.ApplyOptions{Format: whiteout.OverlayUser, Lowers: stack.Lowers, AllowLoss: whiteout.LossOwners | whiteout.LossXattrs}
	status, err := 0, whiteout.NewUpper(ctx, stack.Upper, opts)
	if err == nil {
		b.snapshots = append([]snapshot{next}, b.snapshots...)
		status, err = runOver(ctx, stack, b.project, command)
	}
	if endErr := b.endRun(context.WithoutCancel(ctx)); err != nil || endErr != nil {
		return status, errors.Join(err, endErr)
	}
	if len(b.snapshots) > 0 && b.snapshots[0] == next {
		say("kept as %v; see \"sandbox changes\"", next)
	}
	// The command's work is safe either way, so its status stands.
	if err := b.mergeOld(ctx); err != nil && ctx.Err() == nil {
		say("old snapshots were not merged: %v", err)
	}
	return status, nil
}

func runOver(ctx context.Context, stack overlay.Stack, project string, command []string) (int, error) {
	dir, err := os.Getwd()
	if err != nil {
		return 0, err
	}
	if err := os.Setenv(projectVariable, project); err != nil {
		return 0, err
	}
	if err := stack.Mount(ctx, project); err != nil {
		return 0, err
	}
	status, err := sandbox.RunInit(ctx, initName, append([]string{dir}, command...)...)
	// Not unionmount.Unmount, which would go on to any mount that holds the project itself.
	return status, errors.Join(err, os.NewSyscallError("umount", unix.Unmount(project, 0)))
}

func runInit(dir string, command []string) int {
	return sandbox.Init("sandbox", func() (*exec.Cmd, error) {
		// The working directory is still the one beneath the overlay.
		if err := os.Chdir(dir); err != nil {
			return nil, err
		}
		if err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
			return nil, fmt.Errorf("mount /proc for the command: %w", err)
		}
		cmd := exec.Command(command[0], command[1:]...)
		var uid, gid int
		if _, err := fmt.Sscan(os.Getenv(userVariable), &uid, &gid); err == nil {
			cmd.SysProcAttr = &syscall.SysProcAttr{
				Cloneflags:  syscall.CLONE_NEWUSER,
				UidMappings: []syscall.SysProcIDMap{{ContainerID: uid, Size: 1}},
				GidMappings: []syscall.SysProcIDMap{{ContainerID: gid, Size: 1}},
			}
		}
		return cmd, os.Unsetenv(userVariable)
	})
}
