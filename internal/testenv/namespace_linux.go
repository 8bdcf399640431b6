package testenv

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"
)

// modeEnv tells a re-executed test binary where it is running.
const modeEnv = "UNIONKIT_TEST_MODE"

const (
	modeRoot         = "root"         // the real root, in a private mount namespace
	modeUserNS       = "userns"       // root of a one-id user namespace
	modeUnprivileged = "unprivileged" // no namespace, so no mounting
)

// Main is the TestMain of every package that mounts. It runs the tests in a
// private mount namespace, inside a user namespace when not started by root.
func Main(m *testing.M) {
	flag.Parse()
	if os.Getenv(modeEnv) != "" {
		os.Exit(m.Run())
	}
	// Pdeathsig fires when the starting thread ends, not the process.
	runtime.LockOSThread()
	mode, attr := modeRoot, &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	if os.Geteuid() != 0 {
		mode, attr = modeUserNS, userNamespace(os.Geteuid(), os.Getegid())
	} else if !hasAllIDs() {
		mode = modeUserNS
	}
	attr.Pdeathsig = syscall.SIGKILL
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env = append(os.Environ(), modeEnv+"="+mode)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.SysProcAttr = attr
	err := cmd.Run()
	var exit *exec.ExitError
	if err == nil || errors.As(err, &exit) {
		os.Exit(cmd.ProcessState.ExitCode())
	}
	fmt.Fprintln(os.Stderr, "testenv: no mount namespace, so tests that mount will skip:", err)
	os.Exit(m.Run())
}

func userNamespace(uid, gid int) *syscall.SysProcAttr {
	return &syscall.SysProcAttr{
		Cloneflags:   syscall.CLONE_NEWUSER,
		Unshareflags: syscall.CLONE_NEWNS,
		UidMappings:  []syscall.SysProcIDMap{{HostID: uid, Size: 1}},
		GidMappings:  []syscall.SysProcIDMap{{HostID: gid, Size: 1}},
	}
}

// hasAllIDs tells the initial user namespace by its identity mapping.
func hasAllIDs() bool {
	uidMap, err := os.ReadFile("/proc/self/uid_map")
	if err != nil {
		return true // a kernel without user namespaces
	}
	var inside, outside, count uint64
	_, err = fmt.Sscan(string(uidMap), &inside, &outside, &count)
	return err == nil && count == 1<<32-1
}

// IsRoot reports whether the test runs as the real root, who can set trusted
// xattrs and any owner.
func IsRoot() bool { return os.Getenv(modeEnv) == modeRoot }

// IsUserNS reports whether the test runs in a user namespace, where overlay
// needs userxattr.
func IsUserNS() bool { return os.Getenv(modeEnv) == modeUserNS }

// NeedMount skips the test unless it can mount.
func NeedMount(t testing.TB) {
	t.Helper()
	if !IsRoot() && !IsUserNS() {
		Skip(t, "mount", "no private mount namespace")
	}
}

// NeedRoot skips the test unless it runs as the real root.
func NeedRoot(t testing.TB) {
	t.Helper()
	if !IsRoot() {
		Skip(t, "root", "not root in the initial user namespace")
	}
}

// NeedProgram returns the path of a program, or skips the test with the
// program's name as the need.
func NeedProgram(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		Skip(t, name, err.Error())
	}
	return path
}
