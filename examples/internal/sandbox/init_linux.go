package sandbox

// This file runs a command in a pid namespace. When process 1 of that ends, the kernel
// ends the rest, so nothing that the command has started keeps a mount busy.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const gracePeriod = 2 * time.Second // between asking a command to end and killing it

// RunInit runs this program under another name, as process 1 of new pid and mount
// namespaces, where it must call [Init]. It returns the command's exit status.
func RunInit(ctx context.Context, name string, args ...string) (int, error) {
	runtime.LockOSThread() // Pdeathsig watches the thread, not the process
	defer runtime.UnlockOSThread()
	cmd := Self(name, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWNS,
		Pdeathsig:  syscall.SIGKILL,
		// A shell's job control needs a process group that it can see.
		Foreground: ownsTerminal(unix.Stdin) && ownsTerminal(unix.Stdout),
	}
	if err := cmd.Start(); err != nil {
		return 0, fmt.Errorf("start a pid namespace: %w", err)
	}
	if cmd.SysProcAttr.Foreground {
		defer takeTerminalBack()
	}
	defer context.AfterFunc(ctx, func() {
		_ = cmd.Process.Signal(syscall.SIGTERM) // it may have ended already
		time.Sleep(gracePeriod)
		_ = cmd.Process.Kill()
	})()
	if err := cmd.Wait(); cmd.ProcessState == nil {
		return 0, err
	}
	return Status(cmd.ProcessState.Sys().(syscall.WaitStatus)), nil
}

func ownsTerminal(fd int) bool {
	group, err := unix.IoctlGetUint32(fd, unix.TIOCGPGRP)
	return err == nil && int(group) == unix.Getpgrp()
}

func takeTerminalBack() {
	signal.Ignore(syscall.SIGTTOU)
	_ = unix.IoctlSetPointerInt(unix.Stdin, unix.TIOCSPGRP, unix.Getpgrp()) // it may have hung up
}

// Init is the main function of process 1. It calls prepare, runs the command that this
// returns with the same standard files, and returns the status to exit with.
func Init(program string, prepare func() (*exec.Cmd, error)) int {
	// Caught from the start, so that a terminal's signals reach only the command.
	signals := make(chan os.Signal, len(Signals))
	signal.Notify(signals, append(Signals, syscall.SIGQUIT)...)
	cmd, err := prepare()
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", program, err)
		return StatusFailure
	}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	if err := cmd.Start(); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", program, err)
		if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
			return StatusNotFound
		}
		return StatusCannotRun
	}
	go func() {
		for sig := range signals {
			if sig == syscall.SIGTERM {
				_ = cmd.Process.Signal(sig) // it may have ended already
			}
		}
	}()
	return reapUntil(cmd.Process.Pid)
}

// reapUntil collects orphans, as process 1 must, until pid ends.
func reapUntil(pid int) int {
	for {
		var status syscall.WaitStatus
		ended, err := syscall.Wait4(-1, &status, syscall.WUNTRACED, nil)
		switch {
		case errors.Is(err, syscall.EINTR):
		case err != nil:
			return StatusFailure
		case ended == pid && status.Stopped():
			// After Ctrl-Z in a group that has the terminal, no shell would resume it.
			if unix.Getpgrp() == os.Getpid() {
				_ = syscall.Kill(0, syscall.SIGCONT)
			}
		case ended == pid:
			return Status(status)
		}
	}
}
