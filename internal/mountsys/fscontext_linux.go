package mountsys

// This file wraps a Linux filesystem context (fsopen, fsconfig,
// fsmount), so that each failure carries the kernel's own message.

import (
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// MaxConfigString is the length of the longest value that fsconfig takes.
const MaxConfigString = 255

// FSContext is a filesystem that is being configured.
type FSContext struct{ fd int }

// OpenFS starts a filesystem of the given type.
func OpenFS(fsType string) (FSContext, error) {
	fd, err := unix.Fsopen(fsType, unix.FSOPEN_CLOEXEC)
	return FSContext{fd}, err
}

// Close releases the context, and the filesystem unless it has been mounted.
func (c FSContext) Close() { unix.Close(c.fd) }

// IsLegacy reports whether the kernel merely collects the options into one
// page for an old-style parser. It finds out by setting an unknown key, which such
// a context accepts, so a legacy context cannot be used afterwards.
func (c FSContext) IsLegacy() bool { return c.SetFlag("no-such-option") == nil }

// SetFlag sets an option that has no value.
func (c FSContext) SetFlag(key string) error { return c.explain(unix.FsconfigSetFlag(c.fd, key)) }

// SetString sets an option to at most MaxConfigString bytes.
func (c FSContext) SetString(key, value string) error {
	// A deep stack makes hundreds of these calls, so the strings go on the stack.
	var keyBuf, valueBuf [MaxConfigString + 1]byte
	if len(key) > MaxConfigString || len(value) > MaxConfigString || strings.Contains(key, "\x00") || strings.Contains(value, "\x00") {
		return &KernelError{Err: unix.EINVAL}
	}
	copy(keyBuf[:], key)
	copy(valueBuf[:], value)
	_, _, errno := syscall.Syscall6(unix.SYS_FSCONFIG, uintptr(c.fd), unix.FSCONFIG_SET_STRING,
		uintptr(unsafe.Pointer(&keyBuf)), uintptr(unsafe.Pointer(&valueBuf)), 0, 0)
	if errno != 0 {
		return c.explain(errno)
	}
	return nil
}

// SetFD sets an option to an open file.
func (c FSContext) SetFD(key string, fd int) error {
	return c.explain(unix.FsconfigSetFd(c.fd, key, fd))
}

// Create builds the filesystem.
func (c FSContext) Create() error { return c.explain(unix.FsconfigCreate(c.fd)) }

// Mount returns a descriptor of a detached mount of the created filesystem,
// with the given MOUNT_ATTR_* flags.
func (c FSContext) Mount(attrs int) (int, error) {
	fd, err := unix.Fsmount(c.fd, unix.FSMOUNT_CLOEXEC, attrs)
	return fd, c.explain(err)
}

// Attach puts a detached mount on target, following symlinks as mount(2) does.
func Attach(mountFD int, target string) error {
	return unix.MoveMount(mountFD, "", unix.AT_FDCWD, target,
		unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_SYMLINKS)
}

// explain drains the context's log, so that no message outlives its failure.
func (c FSContext) explain(err error) error {
	if err == nil {
		return nil
	}
	var messages []string
	buf := make([]byte, 2*unix.PathMax) // a message can quote a path
	for {
		n, readErr := unix.Read(c.fd, buf)
		if readErr != nil || n == 0 {
			return &KernelError{Err: err, Message: strings.Join(messages, "; ")}
		}
		message, isError := strings.CutPrefix(string(buf[:n]), "e ")
		if isError {
			messages = append(messages, strings.TrimSpace(message))
		}
	}
}
