package mountsys

// This file works on the Linux paths that callers pass in.
//
// It never removes ".." by looking at the text alone, as path.Clean does: after a
// symlink, ".." is the parent of wherever the link leads.

import (
	"fmt"
	"strings"
	"syscall"
)

// TidyPath drops empty and "." elements and a final slash. It keeps "..".
func TidyPath(path string) string {
	for hasEmptyElement(path) {
		path = strings.ReplaceAll(path, "//", "/")
		path = strings.ReplaceAll(path, "/./", "/")
	}
	if strings.HasSuffix(path, "/.") {
		path = strings.TrimSuffix(path, ".")
	}
	if path != "/" {
		path = strings.TrimSuffix(path, "/")
	}
	return strings.TrimPrefix(path, "./")
}

// hasEmptyElement reports whether path contains "//" or "/./". Every layer of every
// mount passes through here, and strings.Contains is slow among so many slashes.
func hasEmptyElement(path string) bool {
	for i := 1; i < len(path); i++ {
		if path[i] == '/' && (path[i-1] == '/' || i >= 2 && path[i-2:i] == "/.") {
			return true
		}
	}
	return false
}

// JoinPath returns path tidied and, if it is relative, put below base. An empty base
// leaves it relative.
func JoinPath(base, path string) string {
	if base == "" || strings.HasPrefix(path, "/") {
		return TidyPath(path)
	}
	return TidyPath(base + "/" + path)
}

// AbsPath joins path to the working directory. The empty path names nothing, and
// stays empty.
func AbsPath(path string) (string, error) {
	if path == "" || strings.HasPrefix(path, "/") {
		return TidyPath(path), nil
	}
	dir, err := syscall.Getwd() // os.Getwd may go through a symlink
	if err != nil {
		return "", fmt.Errorf("find the working directory: %w", err)
	}
	return JoinPath(dir, path), nil
}

// PathWithin reports whether path is dir or lies below it. Both must be resolved.
func PathWithin(path, dir string) bool {
	rest, ok := strings.CutPrefix(path, dir)
	return ok && (rest == "" || rest[0] == '/' || dir == "/")
}
