package layerstore

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"

	"github.com/unionkit/unionkit/whiteout"
)

// Files gives the data of a pulled layer's entries to tar-split, with which both
// projects push. That has kept the headers, and asks for each entry with data by
// its name in the tar, in the tar's order.
type Files interface {
	Get(name string) (io.ReadCloser, error)
	Close() error
}

// Files opens a layer for pushing. The data is not always under its name in the
// directory, as when it was stored through a symlink, so it is read from the
// reassembled tar. A layer without a recipe has to be read by name.
func (s *Store) Files(ctx context.Context, id string) (Files, error) {
	l, err := s.Load(id)
	if err != nil {
		return nil, err
	}
	recipe, err := os.Open(l.Dir + "/recipe")
	if errors.Is(err, fs.ErrNotExist) {
		return s.filesByName(ctx, l)
	}
	if err != nil {
		return nil, err
	}
	layer := pipe(func(w io.Writer) error {
		defer recipe.Close()
		return whiteout.Reassemble(ctx, w, l.Diff, recipe)
	})
	// A buffer as large as Reassemble's writes lets it read files while tar-split works.
	return tarFiles{tar.NewReader(bufio.NewReaderSize(layer, 1<<20)), layer}, nil
}

type tarFiles struct {
	entries *tar.Reader
	io.Closer
}

func (f tarFiles) Get(name string) (io.ReadCloser, error) {
	for {
		header, err := f.entries.Next()
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return nil, fmt.Errorf("find %q in the rest of the layer: %w", name, err)
		}
		if header.Name != name {
			continue
		}
		// tar-split would write the holes out, and so push other bytes than were pulled.
		if header.Typeflag == tar.TypeGNUSparse || header.PAXRecords["GNU.sparse.major"]+header.PAXRecords["GNU.sparse.size"] != "" {
			return nil, fmt.Errorf("%q is a sparse file, which tar-split cannot push; commit the layer anew", name)
		}
		return io.NopCloser(f.entries), nil
	}
}

func (s *Store) filesByName(ctx context.Context, l Layer) (Files, error) {
	empty, err := l.empty()
	if err != nil {
		return nil, err
	}
	// podman pushes a copy of a layer, which is an empty one on top, with the original's headers.
	if empty && l.Parent != "" {
		return s.Files(ctx, l.Parent)
	}
	own, err := os.OpenRoot(l.Diff)
	if err != nil {
		return nil, err
	}
	return &namedFiles{own: own, layers: l.Stack(), opts: whiteout.StackOptions{Format: s.Format, FUSE: s.FUSE}}, nil
}

// namedFiles looks in the layer's own directory, where the stock drivers put every
// file, even one that a mount hides. The first release of moby's driver stored files
// through the symlinks of lower layers, so the whole stack comes second.
type namedFiles struct {
	own    *os.Root
	layers []string
	opts   whiteout.StackOptions
	stack  *whiteout.StackFS // opened at first need
}

func (f *namedFiles) Get(name string) (io.ReadCloser, error) {
	name = path.Join(".", path.Join("/", name))
	info, err := f.own.Stat(name) // a later entry may have put a device there
	if err == nil && info.Mode().IsRegular() {
		return f.own.Open(name)
	}
	if f.stack == nil {
		f.stack, err = whiteout.OpenStack(f.layers, f.opts)
		if err != nil {
			return nil, err
		}
	}
	return f.stack.Open(name)
}

func (f *namedFiles) Close() error {
	if f.stack == nil {
		return f.own.Close()
	}
	return errors.Join(f.own.Close(), f.stack.Close())
}
