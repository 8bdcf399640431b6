package main

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

// A store holds the files of an image: a folder, or an archive that is read in
// place.
type store struct {
	folder  string
	archive *os.File
	members map[string]member
}

// A member is a file in an archive, or a link to another.
type member struct {
	offset, size int64
	link         string
}

func openStore(ctx context.Context, name, scratch string) (*store, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err != nil || info.IsDir() {
		file.Close()
		return &store{folder: name}, err
	}
	if file, err = seekable(ctx, file, scratch); err != nil {
		return nil, err
	}
	s := &store{archive: file, members: map[string]member{}}
	if err := s.index(); err != nil {
		s.close()
		return nil, fmt.Errorf("not a folder or a sound tar archive: %w", err)
	}
	return s, nil
}

// seekable returns file, or closes it and returns a plain copy if it is a pipe or
// is compressed.
func seekable(ctx context.Context, file *os.File, scratch string) (*os.File, error) {
	stop := context.AfterFunc(ctx, func() { file.Close() }) // which ends any read
	defer stop()
	magic := make([]byte, 4)
	n, _ := io.ReadFull(file, magic) // what is too short fails as a tar
	r := io.MultiReader(bytes.NewReader(magic[:n]), file)
	var err error
	switch {
	case bytes.HasPrefix(magic, []byte("\x1f\x8b")):
		r, err = gzip.NewReader(r)
	case bytes.Equal(magic, []byte("\x28\xb5\x2f\xfd")):
		r, err = zstd.NewReader(r, zstd.WithDecoderConcurrency(1))
	default:
		if _, err := file.Seek(0, io.SeekStart); err == nil {
			return file, nil
		}
	}
	defer file.Close()
	if err != nil {
		return nil, err
	}
	plain, err := os.Create(filepath.Join(scratch, "image.tar"))
	if err != nil {
		return nil, err
	}
	if _, err = io.Copy(plain, r); err == nil {
		_, err = plain.Seek(0, io.SeekStart)
	}
	if err != nil {
		plain.Close()
		return nil, err
	}
	return plain, nil
}

func (s *store) index() error {
	r := tar.NewReader(s.archive)
	for {
		header, err := r.Next()
		if err == io.EOF {
			return nil
		}
		if err != nil {
			return err
		}
		name := path.Join("/", header.Name)
		switch header.Typeflag {
		case tar.TypeReg:
			// The reader does not buffer, so the file stands at the member's data.
			offset, err := s.archive.Seek(0, io.SeekCurrent)
			if err != nil {
				return err
			}
			s.members[name] = member{offset: offset, size: header.Size}
		case tar.TypeSymlink: // docker save's way to repeat a layer
			s.members[name] = member{link: path.Join(path.Dir(name), header.Linkname)}
		case tar.TypeLink:
			s.members[name] = member{link: path.Join("/", header.Linkname)}
		}
	}
}

// open takes a name relative to the store's root, which ".." cannot leave.
func (s *store) open(name string) (io.ReadCloser, error) {
	resolved := path.Join("/", name)
	if s.archive == nil {
		return os.Open(filepath.Join(s.folder, filepath.FromSlash(resolved)))
	}
	const maxLinks = 8
	for range maxLinks {
		m, found := s.members[resolved]
		if found && m.link == "" {
			return section(s.archive, m.offset, m.size), nil
		}
		resolved = m.link
	}
	return nil, &fs.PathError{Op: "open", Path: name, Err: fs.ErrNotExist}
}

func (s *store) has(name string) bool {
	file, err := s.open(name)
	if err == nil {
		file.Close()
	}
	return err == nil
}

func (s *store) close() {
	if s.archive != nil {
		s.archive.Close()
	}
}

// section returns part of r. It can seek, which lets the scanner skip file data.
func section(r io.ReaderAt, offset, size int64) io.ReadCloser {
	return sectionCloser{io.NewSectionReader(r, offset, size)}
}

type sectionCloser struct{ *io.SectionReader }

func (sectionCloser) Close() error { return nil }
