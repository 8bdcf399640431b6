package recipe

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/view"
)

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
