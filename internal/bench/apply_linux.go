package main

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"

	moby "github.com/moby/go-archive"

	"github.com/unionkit/unionkit/whiteout"
	"github.com/unionkit/unionkit/xattrscan"
)

// An unpacker fills the empty directory dir in overlay's format.
type unpacker func(dir string, layer *os.File, lowers []string) error

func applyOurs(dir string, layer *os.File, lowers []string) error {
	opts := whiteout.ApplyOptions{Format: whiteout.Overlay, Lowers: lowers, Base: len(lowers) == 0, NoSync: true} // as the peers
	_, err := whiteout.Apply(ctx, dir, layer, opts)
	return err
}

func (open decompressor) apply(dir string, layer *os.File, lowers []string) error {
	plain, err := open(layer)
	if err != nil {
		return err
	}
	defer plain.Close()
	return unpackContainerd(dir, plain, lowers)
}

func applyMoby(dir string, layer *os.File, _ []string) error {
	return moby.Untar(layer, dir, &moby.TarOptions{WhiteoutFormat: moby.OverlayWhiteoutFormat})
}

func applyGNUTar(dir string, layer *os.File, _ []string) error {
	return command("tar", "-xp", "--numeric-owner", "-f", layer.Name(), "-C", dir)
}

func (unpack unpacker) into(dir, file string, lowers []string) error {
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	return withInput(file, func(layer *os.File) error { return unpack(dir, layer, lowers) })
}

// unpacking unpacks file into a new directory.
func (b *bench) unpacking(name, file string, unpack unpacker) contender {
	dir := b.dir + "/applied"
	return contender{name, func(t *trial) error {
		err := t.time(func() error { return unpack.into(dir, file, nil) })
		if err == nil && t.verify {
			t.result, err = describeTree(dir)
		}
		return errors.Join(err, whiteout.Remove(ctx, dir))
	}}
}

func (b *bench) apply() error {
	for _, encoding := range encodings {
		for _, l := range b.trees() {
			with := func(name string, unpack unpacker) contender { return b.unpacking(name, l.file(encoding), unpack) }
			contenders := []contender{with("unionkit", applyOurs), with("containerd", inProcess(encoding).apply), with("go-archive", applyMoby)}
			if encoding == "tar" {
				contenders = append(contenders, with("GNU tar", applyGNUTar))
			}
			if err := b.contest("apply "+encoding+" "+l.name, 1, contenders...); err != nil {
				return err
			}
		}
	}
	return nil
}

func scanWithArchiveTar(layer io.Reader) (needed bool, _ error) {
	for r := tar.NewReader(layer); ; {
		h, err := r.Next()
		if errors.Is(err, io.EOF) {
			return needed, nil
		}
		if err != nil {
			return false, err
		}
		for key := range h.PAXRecords {
			needed = needed || strings.HasPrefix(key, "SCHILY.xattr.")
		}
		needed = needed || path.Base(h.Name) == ".wh..wh..opq"
	}
}

func (b *bench) scan() error {
	for _, l := range b.trees() {
		name, file := "scan "+l.name, b.dir+"/layer.tar"
		if !b.wants(name) {
			continue
		}
		with := func(name string, scan func(*os.File) (bool, error)) contender {
			return contender{name, func(t *trial) error {
				return withInput(file, func(layer *os.File) error {
					return t.time(func() error {
						needed, err := scan(layer)
						t.result = fmt.Sprint(needed)
						return err
					})
				})
			}}
		}
		if err := command("cp", l.file("tar"), file); err != nil {
			return err
		}
		err := b.contest(name, 3,
			with("unionkit", func(layer *os.File) (bool, error) {
				report, err := xattrscan.Scan(ctx, layer, xattrscan.Options{})
				return !report.CanDisableXattrs(), err
			}),
			with("archive/tar, seeking", func(layer *os.File) (bool, error) { return scanWithArchiveTar(layer) }),
			with("archive/tar, buffered", func(layer *os.File) (bool, error) { return scanWithArchiveTar(bufio.NewReaderSize(layer, 64<<10)) }))
		if err := errors.Join(err, os.Remove(file)); err != nil {
			return err
		}
	}
	return nil
}
