package recipe

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"hash/crc32"
	"io"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tarstream"
	"github.com/unionkit/unionkit/internal/view"
)

// Reassemble writes the tar that the recipe and the directory make up. Each block
// of the recipe and each range of a file is checked before it is written, and the
// tar's last bytes are held back until its digest has been.
func Reassemble(ctx context.Context, w io.Writer, dir string, recipe io.Reader) error {
	files, err := openFiles(ctx, dir)
	if err != nil {
		return err
	}
	defer files.close()
	_, err = assemble(ctx, w, files, recipe)
	return err
}

// Check is Reassemble for a directory that may have changed. It returns the tar's recorded
// digest, and what is wrong with the data of files, by path. Their bytes in the tar mean nothing.
func Check(ctx context.Context, w io.Writer, dir string, recipe io.Reader, budget *layer.Budget) (digest []byte, wrongData map[string]string, _ error) {
	files, err := openFiles(ctx, dir)
	if err != nil {
		return nil, nil, err
	}
	defer files.close()
	files.wrongData, files.budget = map[string]string{}, budget
	digest, err = assemble(ctx, w, files, recipe)
	return digest, files.wrongData, err
}

func assemble(ctx context.Context, w io.Writer, files *files, recipe io.Reader) (digest []byte, _ error) {
	recipe = tarstream.WithContext(ctx, recipe)
	if err := readMagic(recipe); err != nil {
		return nil, err
	}
	records, err := newBlockReader(recipe)
	if err != nil {
		return nil, err
	}
	tar, err := records.next()
	if err != nil {
		return nil, asCut(err)
	}
	if tar.kind != kindTar {
		return nil, damaged("does not start with the tar's size")
	}
	digest = slices.Clone(tar.text)
	out := &output{w: w, left: tar.size, digest: sha256.New()}
	defer out.hashing.Wait()
	for {
		next, err := records.next()
		if err == io.EOF {
			return digest, out.finish(digest, len(files.wrongData) > 0)
		}
		if err := cmp.Or(err, ctx.Err()); err != nil {
			return nil, err
		}
		if err := follow(&next, files, out); err != nil {
			return nil, err
		}
	}
}

func follow(step *record, files *files, out *output) error {
	switch step.kind {
	case kindFile:
		if err := out.countFile(); err != nil {
			return err
		}
		return files.open(string(step.text), step.size)
	case kindLiteral:
		room, err := out.extend(len(step.text))
		copy(room, step.text)
		return err
	case kindRange:
		room, err := out.extend(int(step.size))
		if err != nil {
			return err
		}
		return files.read(room, step)
	}
	return damaged("gives the tar's size twice")
}

const chunkBytes = 1 << 20

// output gathers the tar in chunks. One is filled while the one before is hashed.
type output struct {
	w            io.Writer
	left         int64 // bytes that the tar still lacks
	size, files  int64 // so far
	chunk, spare []byte
	digest       hash.Hash
	hashing      sync.WaitGroup
}

// countFile keeps the work in proportion to the output: in a tar, each file takes at
// least a header.
func (o *output) countFile() error {
	const headerBytes = 512
	if o.files*headerBytes > o.size {
		return damaged("names more files than the tar has room for")
	}
	o.files++
	return nil
}

// extend returns the place for the tar's next n bytes.
func (o *output) extend(n int) ([]byte, error) {
	if int64(n) > o.left {
		return nil, damaged("holds more than the tar's size")
	}
	if len(o.chunk)+n > chunkBytes {
		if err := o.flush(); err != nil {
			return nil, err
		}
	}
	if o.chunk == nil {
		o.chunk = make([]byte, 0, min(o.left, chunkBytes))
	}
	o.left -= int64(n)
	o.size += int64(n)
	start := len(o.chunk)
	o.chunk = o.chunk[:start+n]
	return o.chunk[start:], nil
}

func (o *output) flush() error {
	o.hashing.Wait()
	full := o.chunk
	o.chunk, o.spare = o.spare[:0], full
	o.hashing.Add(1)
	go func() {
		defer o.hashing.Done()
		o.digest.Write(full)
	}()
	return layer.Write(o.w, full)
}

func (o *output) finish(wantDigest []byte, isKnownToDiffer bool) error {
	if o.left > 0 {
		return errCut
	}
	o.hashing.Wait()
	o.digest.Write(o.chunk)
	if !bytes.Equal(o.digest.Sum(nil), wantDigest) && !isKnownToDiffer {
		return damaged("and the directory do not give the recorded digest")
	}
	return layer.Write(o.w, o.chunk)
}

// files reads the files that a recipe names, one at a time. It follows no symlink,
// enters no mount and opens only regular files, whatever the recipe says.
type files struct {
	finder *view.Finder
	budget *layer.Budget
	path   string
	fd     int
	// wrongData, unless it is nil, takes the problem of each file that has changed, in
	// place of an error. Such a file reads as anything.
	wrongData map[string]string
}

func openFiles(ctx context.Context, dir string) (*files, error) {
	// As Flat, the directory shows what it holds, whatever its own format.
	stack, err := view.Open(ctx, view.Options{Format: layer.Flat, Layers: []string{dir}, ContentsOnly: true})
	if err != nil {
		return nil, err
	}
	return &files{finder: view.NewFinder(stack, 0), fd: -1}, nil
}

func (f *files) closeFile() {
	if f.fd >= 0 {
		unix.Close(f.fd)
		f.fd = -1
	}
}

func (f *files) close() {
	f.closeFile()
	f.finder.View.Close()
}

func (f *files) changed(how string) error {
	if f.wrongData == nil {
		return layer.EntryError(f.path, fmt.Errorf("%w: %s", layer.ErrChanged, how))
	}
	f.closeFile()
	f.wrongData[f.path] = how
	return f.budget.Remember(f.path)
}

// open moves on to the regular file at a clean path.
func (f *files) open(path string, size int64) error {
	f.closeFile()
	f.path = path
	file, err := f.finder.Find(path)
	switch {
	case err != nil:
		return layer.EntryError(path, err)
	case file == nil || file.Type != layer.TypeFile:
		return f.changed("the directory no longer has such a file")
	case file.Size != size:
		return f.changed(fmt.Sprintf("it has %d bytes, not the recipe's %d", file.Size, size))
	}
	fd, err := f.finder.View.OpenData(file)
	if err != nil {
		return layer.EntryError(path, err)
	}
	f.fd = fd
	return nil
}

// read fills p with a range of the open file, and checks it.
func (f *files) read(p []byte, run *record) error {
	if f.path == "" {
		return damaged("has a range of no file")
	}
	if f.fd < 0 { // it has changed
		return nil
	}
	err := dirfd.ReadFull(f.fd, p, run.offset)
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		return f.changed("it is shorter than the recipe says")
	case errors.Is(err, unix.EIO) && f.wrongData != nil: // how btrfs says that a checksum fails
		return f.changed("the disk cannot read it")
	case err != nil:
		return layer.EntryError(f.path, err)
	case crc32.Checksum(p, castagnoli) != run.crc:
		return f.changed(layer.OtherContents)
	}
	return nil
}
