package mountsys

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// MaxSymlinks is the kernel's bound on the links followed in one path.
const MaxSymlinks = 40

// IsMissing reports whether err says that a path leads nowhere.
func IsMissing(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)
}

// IsSymlink reports whether path is a symlink. Unlike lstat, it does not ask the
// server of a FUSE mount at path.
func IsSymlink(path string) bool {
	_, err := os.Readlink(path)
	return err == nil
}

// Resolve returns the absolute, symlink-free name of path, which is the one that
// the mount table shows. Unlike filepath.EvalSymlinks it works on a dead FUSE mount.
func Resolve(path string) (string, error) {
	absolute, err := AbsPath(path)
	if err != nil {
		return "", err
	}
	if absolute == "" {
		return "", &fs.PathError{Op: "resolve", Path: path, Err: unix.ENOENT}
	}
	if hasNoSymlinks(absolute) {
		return filepath.Clean(absolute), nil
	}
	return followLinks(absolute)
}

// ResolveExisting resolves as much of path as exists, so that a directory keeps
// its name after it has been removed.
func ResolveExisting(path string) (string, error) {
	resolved, err := Resolve(path)
	dir, name := filepath.Split(TidyPath(path))
	if !IsMissing(err) || name == "" || name == "." || name == ".." {
		return resolved, err
	}
	resolved, err = ResolveExisting(dir + ".")
	return filepath.Join(resolved, name), err
}

// hasNoSymlinks answers in one call what followLinks needs one per element for.
// False may also mean that the kernel cannot say.
func hasNoSymlinks(path string) bool {
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{
		Flags:   unix.O_PATH | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_NO_SYMLINKS,
	})
	if err != nil {
		return false
	}
	unix.Close(fd)
	return true
}

func followLinks(path string) (string, error) {
	resolved, rest, links := "/", path, 0
	for rest != "" {
		var name string
		name, rest, _ = strings.Cut(rest, "/")
		next := filepath.Join(resolved, name)
		link, err := os.Readlink(next)
		switch {
		case err == nil && links == MaxSymlinks:
			return "", &fs.PathError{Op: "resolve", Path: path, Err: unix.ELOOP}
		case err == nil:
			links++
			rest = link + "/" + rest
			if filepath.IsAbs(link) {
				resolved = "/"
			}
		case errors.Is(err, unix.EINVAL): // not a symlink
			resolved = next
		default:
			return "", err
		}
	}
	return resolved, nil
}
