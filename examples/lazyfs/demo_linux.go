package main

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// writeDemo returns three tars, lowest first: one shaped like a small Linux
// distribution, one with a whiteout, and one with an opaque directory.
func writeDemo(dir string) ([]string, error) {
	const packages, filesEach = 700, 8
	base := []string{"etc/", "etc/old", "cache/", "cache/stale", "usr/"}
	for i := range packages {
		base = append(base, fmt.Sprintf("usr/package%d/", i))
		for j := range filesEach {
			base = append(base, fmt.Sprintf("usr/package%d/file%d", i, j))
		}
	}
	tars := []string{filepath.Join(dir, "base.tar"), filepath.Join(dir, "whiteout.tar"), filepath.Join(dir, "opaque.tar")}
	return tars, errors.Join(
		writeTar(tars[0], base...),
		writeTar(tars[1], "etc/", "etc/.wh.old", "etc/new"),
		writeTar(tars[2], "cache/", "cache/.wh..wh..opq", "cache/fresh"),
	)
}

// writeTar writes directories, and files that hold their own names.
func writeTar(path string, names ...string) error {
	var buf bytes.Buffer
	w := tar.NewWriter(&buf)
	for _, name := range names {
		header := &tar.Header{Name: name, Mode: 0o755}
		if !strings.HasSuffix(name, "/") && !strings.Contains(name, ".wh.") {
			header.Mode, header.Size = 0o644, int64(len(name))
		}
		if err := w.WriteHeader(header); err != nil {
			return err
		}
		if _, err := w.Write([]byte(name[:header.Size])); err != nil {
			return err
		}
	}
	if err := w.Close(); err != nil {
		return err
	}
	return os.WriteFile(path, buf.Bytes(), 0o644)
}
