package main

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/examples/internal/sandbox"
	"github.com/unionkit/unionkit/whiteout"
	"github.com/unionkit/unionkit/xattrscan"
)

// What a layer means is left to whiteout.Apply. It is given a skeleton of each tar:
// the same names, with no data and no attributes, which anyone can unpack quickly.
// Each name's modification time is its number in a table of the real headers. Apply
// keeps times, so the unpacked skeleton says which header shows where, and which
// whiteouts and opaque directories overlay needs.

// A layer is the index of a tar: where each file's data is, but none of the data.
type layer struct {
	tar  *os.File
	root *entry
	scan xattrscan.Report
	// hasXattrs is also true of those that come from lower layers, which the scanner
	// cannot know, since it sees one tar alone.
	hasXattrs bool
}

func (l *layer) canDisableXattrs() bool { return l.scan.CanDisableXattrs() && !l.hasXattrs }

// A record is what a tar says about one file.
type record struct {
	header *tar.Header
	xattrs map[string]string
	tar    *os.File
	offset int64 // of the data
}

// An entry is one inode of a layer.
type entry struct {
	record
	mode     os.FileMode       // its type
	marker   map[string]string // the xattr that says that it is opaque
	links    uint32
	children map[string]*entry
}

// An indexer holds the records of all layers, since a hard link or an implied
// directory can bring one up from a lower layer.
type indexer struct {
	format  whiteout.Format
	records []record // the first is for whatever no tar describes
	lowers  []string // the unpacked skeletons, topmost first
}

// indexLayers takes tars lowest first, and returns their layers topmost first.
func indexLayers(ctx context.Context, scratch *sandbox.Scratch, tars []*os.File) (layers []*layer, err error) {
	dir, err := os.MkdirTemp(scratch.Dir, "skeletons")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, sandbox.Remove(dir)) }()
	implied := record{header: &tar.Header{Mode: 0o755, ModTime: time.Unix(0, 0)}}
	x := indexer{format: scratch.Format(), records: []record{implied}}
	for i, file := range tars {
		l, err := x.index(ctx, file, filepath.Join(dir, strconv.Itoa(i)))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file.Name(), err)
		}
		layers = slices.Insert(layers, 0, l)
	}
	return layers, nil
}

func (x *indexer) index(ctx context.Context, file *os.File, dir string) (*layer, error) {
	var skeleton bytes.Buffer
	scan, err := x.readHeaders(ctx, file, tar.NewWriter(&skeleton))
	if err != nil {
		return nil, err
	}
	opts := whiteout.ApplyOptions{ApplyRoot: true, Format: x.format, Lowers: x.lowers, Base: len(x.lowers) == 0, Filter: x.takeOwner}
	if _, err := whiteout.Apply(ctx, dir, &skeleton, opts); err != nil {
		return nil, err
	}
	x.lowers = slices.Insert(x.lowers, 0, dir)
	l := &layer{tar: file, scan: scan}
	l.root, err = x.load(l, dir, ".", map[uint64]*entry{})
	return l, err
}

// readHeaders reads the headers of a tar once, for the skeleton and for the scanner.
func (x *indexer) readHeaders(ctx context.Context, file *os.File, skeleton *tar.Writer) (xattrscan.Report, error) {
	var scanner xattrscan.Scanner
	for r := tar.NewReader(file); ctx.Err() == nil; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return scanner.Finish()
		}
		if err != nil {
			return xattrscan.Report{}, fmt.Errorf("not a sound, uncompressed tar: %w", err)
		}
		if err := scanner.Add(header); err != nil {
			return xattrscan.Report{}, err
		}
		if err := x.add(header, file, skeleton); err != nil {
			return xattrscan.Report{}, fmt.Errorf("%q: %w", header.Name, err)
		}
	}
	return xattrscan.Report{}, ctx.Err()
}

func (x *indexer) add(header *tar.Header, file *os.File, skeleton *tar.Writer) error {
	meaning, err := whiteout.ClassifyHeader(header)
	switch {
	case err != nil, header.Typeflag == tar.TypeXGlobalHeader:
		return err
	case isSparse(header):
		return errors.New("a sparse file cannot be served in place")
	case meaning.Kind == whiteout.Ordinary && header.Typeflag == tar.TypeChar && header.Devmajor == 0 && header.Devminor == 0:
		return errors.New("overlay would take a 0:0 device for a whiteout")
	}
	xattrs, err := x.format.HeaderXattrs(header)
	if err != nil {
		return err
	}
	// The reader does not buffer, so the file stands at the entry's data.
	offset, err := file.Seek(0, io.SeekCurrent)
	if err != nil {
		return err
	}
	stub := &tar.Header{
		Name: header.Name, Linkname: header.Linkname, Typeflag: tar.TypeReg, Mode: 0o700,
		Uid: header.Uid, Gid: header.Gid, ModTime: time.Unix(int64(len(x.records)), 0),
	}
	switch {
	case header.Typeflag == tar.TypeLink, header.Typeflag == tar.TypeSymlink:
		stub.Typeflag = header.Typeflag
	case header.Typeflag == tar.TypeDir, strings.HasSuffix(header.Name, "/"):
		stub.Typeflag = tar.TypeDir
	}
	x.records = append(x.records, record{header, xattrs, file, offset})
	return skeleton.WriteHeader(stub)
}

func isSparse(header *tar.Header) bool {
	for key := range header.PAXRecords {
		if strings.HasPrefix(key, "GNU.sparse.") {
			return true
		}
	}
	return header.Typeflag == tar.TypeGNUSparse
}

// recordAt returns the record that a time in a skeleton stands for.
func (x *indexer) recordAt(modified time.Time) record {
	number := modified.Unix()
	if number < 0 || number >= int64(len(x.records)) {
		return x.records[0]
	}
	return x.records[number]
}

// takeOwner keeps the owner as Apply understands it, and leaves the skeleton to root.
func (x *indexer) takeOwner(stub *tar.Header) (keep bool, err error) {
	header := x.recordAt(stub.ModTime).header
	header.Uid, header.Gid = stub.Uid, stub.Gid
	stub.Uid, stub.Gid = 0, 0
	return true, nil
}

// load reads the skeleton's file name, and all below it. Hard links share one entry
// through inodes.
func (x *indexer) load(l *layer, skeleton, name string, inodes map[uint64]*entry) (*entry, error) {
	full := filepath.Join(skeleton, name)
	info, err := os.Lstat(full)
	if err != nil {
		return nil, err
	}
	inode := info.Sys().(*syscall.Stat_t).Ino
	if inodes[inode] != nil {
		inodes[inode].links++
		return inodes[inode], nil
	}
	e := &entry{record: x.recordAt(info.ModTime()), mode: info.Mode().Type(), links: 1}
	inodes[inode] = e
	switch {
	case e.mode&fs.ModeCharDevice != 0: // a whiteout
		e.record = x.records[0]
	case e.mode.IsRegular(): // which may stand for a device or a pipe
		e.mode = (&tar.Header{Typeflag: e.header.Typeflag}).FileInfo().Mode().Type()
	case e.mode.IsDir():
		e.marker, err = x.opaqueMarker(full, name)
		if err != nil {
			return nil, err
		}
		children, err := os.ReadDir(full)
		if err != nil {
			return nil, err
		}
		e.children = map[string]*entry{}
		for _, child := range children {
			e.children[child.Name()], err = x.load(l, skeleton, path.Join(name, child.Name()), inodes)
			if err != nil {
				return nil, err
			}
		}
	}
	l.hasXattrs = l.hasXattrs || len(e.xattrs) > 0 || len(e.marker) > 0
	return e, nil
}

// opaqueMarker returns the xattr that makes the directory opaque, if it has that.
func (x *indexer) opaqueMarker(full, name string) (map[string]string, error) {
	if name == "." { // Apply hides the lowers' roots name by name
		return nil, nil
	}
	opaque, err := x.format.Spell(whiteout.Meaning{Kind: whiteout.Opaque, Path: name})
	if err != nil {
		return nil, err
	}
	for xattr := range opaque.Xattrs {
		_, err = unix.Lgetxattr(full, xattr, nil)
	}
	if errors.Is(err, unix.ENODATA) {
		return nil, nil
	}
	return opaque.Xattrs, err
}
