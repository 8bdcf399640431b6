package mountsys

// This file gives a thread its own working directory or mounts, and makes user namespaces
// for id maps. It changes nothing for the process, and executes no program.

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
)

const (
	mountNamespace = "/proc/thread-self/ns/mnt"
	rootDirectory  = "/proc/thread-self/root"
)

// RunInDir calls fn on a thread of its own whose working directory is dir. The
// thread has the caller's mount namespace and root, even where the caller has
// locked a thread and changed those.
func RunInDir(dir string, fn func() error) error {
	runtime.LockOSThread() // thread-self must stay the same thread
	defer runtime.UnlockOSThread()
	var files [3]*os.File
	for i, path := range []string{mountNamespace, rootDirectory, dir} {
		flags := unix.O_PATH
		if path == mountNamespace {
			flags = unix.O_RDONLY // setns refuses O_PATH
		}
		file, err := os.OpenFile(path, flags, 0)
		if err != nil {
			return err
		}
		defer file.Close()
		files[i] = file
	}
	return onDisposableThread(func() error {
		if err := enter(files[0], files[1], files[2]); err != nil {
			return fmt.Errorf("give a thread %s as its working directory: %w", dir, err)
		}
		return fn()
	})
}

// onDisposableThread calls fn on a thread that ends afterwards.
func onDisposableThread(fn func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			done <- dirfd.PanicAsError(fn)
			return
		}
		// The main thread never ends, and /proc/self describes it. Holding it
		// makes the next goroutine get another.
		defer runtime.UnlockOSThread()
		done <- onDisposableThread(fn)
	}()
	return <-done
}

func enter(namespace, root, dir *os.File) error {
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	// Both questions come first, since /proc may be gone after either change.
	sameNamespace, sameRoot := isAt(namespace, mountNamespace), isAt(root, rootDirectory)
	if !sameNamespace {
		if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS); err != nil {
			return err
		}
	}
	if !sameNamespace || !sameRoot {
		if err := root.Chdir(); err != nil {
			return err
		}
		if err := unix.Chroot("."); err != nil {
			return err
		}
	}
	return dir.Chdir()
}

func isAt(file *os.File, path string) bool {
	held, heldErr := file.Stat()
	found, foundErr := os.Stat(path)
	return heldErr == nil && foundErr == nil && os.SameFile(held, found)
}

// RunOnTmpfs calls fn on a thread with a mount namespace of its own, in which an
// empty tmpfs covers dir. fn gets the tmpfs's path, and has the covered directory as
// its working directory. Nobody else sees its mounts, and they end with the thread,
// even if the process is killed.
func RunOnTmpfs(dir string, fn func(tmpfs string) error) error {
	dir, err := Resolve(dir)
	if err != nil {
		return err
	}
	return RunInDir(dir, func() error {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return fmt.Errorf("make a mount namespace: %w", err)
		}
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
			return fmt.Errorf("keep mounts within their namespace: %w", err)
		}
		if err := unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=700,size=4m"); err != nil {
			return fmt.Errorf("mount a tmpfs: %w", err)
		}
		return fn(dir)
	})
}

// NewUserNamespace returns a user namespace with the given contents of uid_map and gid_map.
//
// Only a single-threaded process can enter a new user namespace, so it forks
// a child that does nothing, and kills it before returning.
func NewUserNamespace(uidMap, gidMap string) (*os.File, error) {
	// The signal mask and the child's death signal both belong to this thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	pid, err := startIdleChild()
	if err != nil {
		return nil, fmt.Errorf("create a user namespace: %w", err)
	}
	defer reap(pid)
	dir, err := procDir(pid)
	if err != nil {
		return nil, err
	}
	if err := os.WriteFile(dir+"/uid_map", []byte(uidMap), 0); err != nil {
		return nil, fmt.Errorf("uid map %q: %w", uidMap, err)
	}
	if err := os.WriteFile(dir+"/gid_map", []byte(gidMap), 0); err != nil {
		return nil, fmt.Errorf("gid map %q: %w", gidMap, err)
	}
	return os.Open(dir + "/ns/user")
}

// procDir finds the child in /proc, which may belong to an outer pid namespace
// where its number is another process's.
func procDir(pid int) (string, error) {
	pidfd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return "", os.NewSyscallError("pidfd_open", err)
	}
	defer unix.Close(pidfd)
	number, err := dirfd.FDInfo(pidfd, "Pid")
	if err != nil {
		return "", err
	}
	if number == "" {
		return "", fmt.Errorf("id maps need /proc to be mounted: %w", errors.ErrUnsupported)
	}
	return "/proc/" + number, nil
}

func startIdleChild() (int, error) {
	// Go's signal handlers must never run in the child.
	var all, previous unix.Sigset_t
	for i := range all.Val {
		all.Val[i] = ^all.Val[i]
	}
	if err := unix.PthreadSigmask(unix.SIG_SETMASK, &all, &previous); err != nil {
		return 0, err
	}
	pid, errno := forkAndIdle(uintptr(os.Getpid()))
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &previous, nil) // as valid as the call above
	if errno != 0 {
		return 0, errno
	}
	return int(pid), nil
}

// forkAndIdle returns only in the parent. The child has no runtime, so it may
// neither grow its stack nor call anything but raw system calls.
//
//go:nosplit
//go:norace
func forkAndIdle(parent uintptr) (uintptr, syscall.Errno) {
	// Sharing the descriptor table keeps the child from holding files open that
	// the parent closes. With no exit signal, the program's own wait calls do
	// not see it.
	first, second := uintptr(unix.CLONE_NEWUSER|unix.CLONE_FILES), uintptr(0)
	if runtime.GOARCH == "s390x" {
		first, second = second, first
	}
	pid, _, errno := syscall.RawSyscall6(unix.SYS_CLONE, first, second, 0, 0, 0, 0)
	if errno != 0 || pid != 0 {
		return pid, errno
	}
	_, _, _ = syscall.RawSyscall6(unix.SYS_PRCTL, unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0, 0)
	for {
		// The parent may have died before the death signal was set. It reads as 0
		// from a pid namespace that this thread has entered for its children.
		current, _, _ := syscall.RawSyscall6(unix.SYS_GETPPID, 0, 0, 0, 0, 0, 0)
		if current != parent && current != 0 {
			_, _, _ = syscall.RawSyscall6(unix.SYS_EXIT, 0, 0, 0, 0, 0, 0)
		}
		_, _, _ = syscall.RawSyscall6(unix.SYS_PPOLL, 0, 0, 0, 0, 0, 0)
	}
}

func reap(pid int) {
	_ = unix.Kill(pid, unix.SIGKILL) // cannot fail: the child is ours and not yet waited for
	for {
		_, err := unix.Wait4(pid, nil, unix.WALL, nil)
		if !errors.Is(err, unix.EINTR) {
			return
		}
	}
}

// InUserNamespace reports whether /proc shows this process to be outside the initial
// user namespace.
func InUserNamespace() bool {
	const initialInode = 0xeffffffd // PROC_USER_INIT_INO
	var st unix.Stat_t
	return unix.Stat("/proc/self/ns/user", &st) == nil && st.Ino != initialInode
}
