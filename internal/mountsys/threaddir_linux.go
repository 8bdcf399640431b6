package mountsys

// This file runs a function in another working directory on Linux,
// leaving that of the process alone.

import (
	"fmt"
	"os"
	"runtime"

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
