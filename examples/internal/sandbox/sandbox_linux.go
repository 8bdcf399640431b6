package sandbox

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strings"
	"syscall"
)

// insideSuffix ends the name under which a program runs in its namespace.
const insideSuffix = " (sandboxed)"

// Enter returns nil in a private mount namespace, which is inside a user
// namespace unless the caller is root. A Go process cannot enter those itself, so
// Enter runs the program again, passes signals on, and exits with its status.
func Enter() error {
	if strings.HasSuffix(os.Args[0], insideSuffix) {
		return nil
	}
	runtime.LockOSThread() // Pdeathsig watches the thread, not the process
	defer runtime.UnlockOSThread()
	signals := make(chan os.Signal, len(Signals))
	signal.Notify(signals, Signals...)
	defer signal.Stop(signals)

	cmd, err := start(false)
	if errors.Is(err, syscall.EPERM) {
		cmd, err = start(true)
	}
	if err != nil {
		return fmt.Errorf("%w: %w (run as root, or allow unprivileged user namespaces)", ErrNoNamespace, err)
	}
	go func() {
		for sig := range signals {
			_ = cmd.Process.Signal(sig) // it may just have ended
		}
	}()
	if err := cmd.Wait(); cmd.ProcessState == nil {
		return err
	}
	os.Exit(Status(cmd.ProcessState.Sys().(syscall.WaitStatus)))
	return nil
}

func start(userNamespace bool) (*exec.Cmd, error) {
	cmd := Self(os.Args[0]+insideSuffix, os.Args[1:]...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS, Pdeathsig: syscall.SIGTERM}
	if userNamespace {
		cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	return cmd, cmd.Start()
}

// Self returns a command that runs this program under another name, with the same
// standard files.
func Self(name string, args ...string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", args...)
	cmd.Args[0] = name
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	return cmd
}

// Status returns the exit status that a shell would report.
func Status(status syscall.WaitStatus) int {
	if status.Signaled() {
		return Interrupted{status.Signal()}.Status()
	}
	return status.ExitStatus()
}
