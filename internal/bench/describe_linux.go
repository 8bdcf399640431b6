package main

import (
	"archive/tar"
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

func withInput(name string, use func(*os.File) error) error {
	f, err := os.Open(name)
	if err != nil {
		return err
	}
	return errors.Join(use(f), f.Close())
}

func withOutput(name string, use func(*os.File) error) error {
	f, err := os.Create(name)
	if err != nil {
		return err
	}
	return errors.Join(use(f), f.Close())
}

func sumOf(r io.Reader) (string, error) {
	hash := sha256.New()
	_, err := io.Copy(hash, r)
	return fmt.Sprintf("%x", hash.Sum(nil)), err
}

func fingerprint(entries map[string]string) string {
	hash := sha256.New()
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		fmt.Fprintf(hash, "%q %q\n", name, entries[name])
	}
	return fmt.Sprintf("%d entries, %.8x", len(entries), hash.Sum(nil))
}

// describeTree covers names, modes, owners, times, hard links within the tree, and data.
func describeTree(root string) (string, error) {
	entries, firstNames := map[string]string{}, map[uint64]string{}
	err := filepath.Walk(root, func(name string, info fs.FileInfo, err error) error {
		if err != nil || name == root {
			return err
		}
		st, contents := info.Sys().(*syscall.Stat_t), ""
		if info.Mode().IsRegular() {
			err = withInput(name, func(f *os.File) (err error) { contents, err = sumOf(f); return err })
		} else if info.Mode()&fs.ModeSymlink != 0 {
			contents, err = os.Readlink(name)
		}
		name = name[len(root):]
		firstNames[st.Ino] = cmp.Or(firstNames[st.Ino], name)
		entries[name] = fmt.Sprint(st.Mode, st.Uid, st.Gid, st.Mtim, firstNames[st.Ino], st.Rdev, contents)
		return err
	})
	return fingerprint(entries), err
}

// describeTar leaves out directories, which writers list for different reasons.
func describeTar(layer io.Reader) (string, error) {
	entries := map[string]string{}
	for r := tar.NewReader(layer); ; {
		h, err := r.Next()
		if errors.Is(err, io.EOF) {
			return fingerprint(entries), nil
		}
		if err != nil {
			return "", err
		}
		name := path.Clean(h.Name)
		switch {
		case strings.HasPrefix(path.Base(name), ".wh."):
			entries[name] = "whiteout"
		case h.Typeflag == tar.TypeLink:
			entries[name] = entries[path.Clean(h.Linkname)]
		case h.Typeflag != tar.TypeDir:
			sum, err := sumOf(r)
			if err != nil {
				return "", err
			}
			entries[name] = fmt.Sprint(h.Typeflag, h.Mode&0o7777, h.Uid, h.Gid, h.ModTime.Unix(), h.Linkname, sum)
		}
	}
}
