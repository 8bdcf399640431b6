package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/examples/internal/sandbox"
)

// initName is this program's name when it is process 1 of COMMAND's pid namespace.
const initName = "rootfs (init)"

const defaultPath = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// runCommand runs command in root and returns its exit status.
func runCommand(ctx context.Context, root string, imageEnv, command []string) (int, error) {
	// The image's variables go as arguments, so that LD_PRELOAD cannot act before
	// the chroot.
	env := append([]string{defaultPath, "HOME=/root", "TERM=" + os.Getenv("TERM")}, imageEnv...)
	env = slices.DeleteFunc(env, func(variable string) bool { return strings.Index(variable, "=") < 1 })
	return sandbox.RunInit(ctx, initName, slices.Concat([]string{root}, env, []string{"--"}, command)...)
}

// runInit takes environment variables, "--" and the command.
func runInit(root string, args []string) int {
	split := slices.Index(args, "--")
	env, command := args[:split], args[split+1:]
	return sandbox.Init("rootfs", func() (*exec.Cmd, error) {
		if err := enterRoot(root); err != nil {
			return nil, err
		}
		os.Clearenv()
		for _, variable := range env {
			key, value, _ := strings.Cut(variable, "=")
			if err := os.Setenv(key, value); err != nil {
				return nil, err
			}
		}
		return exec.Command(command[0], command[1:]...), nil
	})
}

// enterRoot mounts /proc and /dev only where the image has those directories, so
// that -commit shows nothing but the command's own changes.
func enterRoot(root string) error {
	if err := os.Chdir(root); err != nil {
		return err
	}
	if isDir("proc") {
		if err := unix.Mount("proc", "proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
			fmt.Fprintln(os.Stderr, "rootfs: going on without /proc:", err)
		}
	}
	if isDir("dev") {
		if err := makeDev(); err != nil {
			return fmt.Errorf("make /dev: %w", err)
		}
	}
	return os.NewSyscallError("chroot", unix.Chroot("."))
}

// isDir does not follow a symlink, which would lead out of the root.
func isDir(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.IsDir()
}

func makeDev() error {
	if err := unix.Mount("tmpfs", "dev", "tmpfs", unix.MS_NOSUID, "mode=755"); err != nil {
		return err
	}
	err := errors.Join(os.Mkdir("dev/shm", 0o777), unix.Chmod("dev/shm", 0o1777))
	for _, device := range []string{"null", "zero", "full", "random", "urandom", "tty"} {
		_, statErr := os.Stat("/dev/" + device)
		if statErr == nil {
			err = errors.Join(err, os.WriteFile("dev/"+device, nil, 0o666),
				unix.Mount("/dev/"+device, "dev/"+device, "", unix.MS_BIND, ""))
		}
	}
	for name, target := range map[string]string{"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"} {
		err = errors.Join(err, os.Symlink("/proc/self/fd"+target, "dev/"+name))
	}
	return err
}
