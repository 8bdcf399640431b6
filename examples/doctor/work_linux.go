package main

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// writeSynced makes a file of what r holds, and flushes it to the disk.
func writeSynced(path string, r io.Reader) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, r)
	return errors.Join(err, file.Sync(), file.Close())
}

// noise is data that no disk can compress or share.
func noise(size int) io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{}), int64(size)) }

// smallIO passes over cached files in 1 KiB calls, as UnixBench's fstime does.
func (b *bench) smallIO(read, write bool) (measurement, error) {
	const block = 1024
	root, err := b.mount()
	if err != nil {
		return measurement{}, err
	}
	// Both sides use the very same files, so that their pages are equally near.
	upper := filepath.Join(filepath.Dir(root), "upper")
	for _, name := range []string{"/from", "/to"} {
		if err := writeSynced(root+name, noise(b.operations*block)); err != nil {
			return measurement{}, err
		}
	}
	buf := make([]byte, block)
	in := func(dir string) timing {
		return func() (time.Duration, error) {
			from, err := unix.Open(dir+"/from", unix.O_RDONLY, 0)
			if err != nil {
				return 0, err
			}
			defer unix.Close(from)
			to, err := unix.Open(dir+"/to", unix.O_WRONLY, 0)
			if err != nil {
				return 0, err
			}
			defer unix.Close(to)
			return timeEach(b.operations, func(int) (err error) {
				if read {
					_, err = unix.Read(from, buf)
				}
				if write && err == nil {
					_, err = unix.Write(to, buf)
				}
				return err
			})
		}
	}
	return b.compare(in(upper), in(root))
}

// copyUp opens a lower file for writing. The kernel syncs its copy, so the plain
// copy is synced too.
func (b *bench) copyUp() (measurement, error) {
	if err := writeSynced(b.lower+"/large", noise(b.fileBytes)); err != nil {
		return measurement{}, err
	}
	plainCopy := func() (time.Duration, error) {
		source, err := os.Open(b.lower + "/large")
		if err != nil {
			return 0, err
		}
		defer source.Close()
		defer os.Remove(b.dir + "/copy")
		return timeEach(1, func(int) error { return writeSynced(b.dir+"/copy", source) })
	}
	m, err := b.compare(plainCopy, b.inFreshOverlay(nil, func(root string) (time.Duration, error) {
		return timeEach(1, func(int) error {
			file, err := os.OpenFile(root+"/large", os.O_WRONLY, 0)
			if err != nil {
				return err
			}
			return file.Close()
		})
	}))
	m.Note = fmt.Sprintf("%d MiB, against a synced copy", b.fileBytes>>20)
	return m, err
}

// lookup stats files of the bottom layer. The backing filesystem has them cached,
// and a new overlay has to search every layer for each.
func (b *bench) lookup(depth int, repeated bool) (measurement, error) {
	var above, names []string
	for i := 1; i < depth; i++ {
		above = append(above, filepath.Join(b.dir, "layer"+strconv.Itoa(i)))
		if err := os.Mkdir(above[i-1], 0o755); err != nil {
			return measurement{}, err
		}
	}
	for i := range b.operations / 10 {
		names = append(names, "file"+strconv.Itoa(i))
		if err := os.WriteFile(filepath.Join(b.lower, names[i]), nil, 0o644); err != nil {
			return measurement{}, err
		}
	}
	statAll := func(dir string, passes int) (took time.Duration, err error) {
		fd, err := unix.Open(dir, unix.O_PATH, 0)
		if err != nil {
			return 0, err
		}
		defer unix.Close(fd)
		var st unix.Stat_t
		for ; passes > 0 && err == nil; passes-- { // only the last counts
			took, err = timeEach(len(names), func(i int) error { return unix.Fstatat(fd, names[i], &st, 0) })
		}
		return took, err
	}
	const warm = 3
	passes := 1
	if repeated {
		passes = warm
	}
	return b.compare(
		func() (time.Duration, error) { return statAll(b.lower, warm) },
		b.inFreshOverlay(above, func(root string) (time.Duration, error) { return statAll(root, passes) }),
	)
}
