package main

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"
	"time"

	"github.com/unionkit/unionkit/whiteout"
	"github.com/unionkit/unionkit/xattrscan"
)

// A layer is the index of a tar: where each file's data is, but none of the data.
type layer struct {
	tar    *os.File
	format whiteout.Format
	root   *entry
	scan   xattrscan.Report
	// What the scanner cannot know, since it sees one tar alone.
	inheritsXattrs bool

	linkTargets map[string]*entry // aufs's hidden files
}

// An entry is one inode of a layer.
type entry struct {
	header *tar.Header // nil for a directory that is only implied
	offset int64       // of the data in the tar
	mode   os.FileMode // for its type alone
	xattrs map[string]string
	marker map[string]string // the xattr that says that it is opaque
	links  uint32

	children map[string]*entry // nil unless it is a directory
	deleted  map[string]bool   // its whiteouts
	opaque   bool
	whiteout bool
}

func newDirectory() *entry {
	return &entry{children: map[string]*entry{}, deleted: map[string]bool{}}
}

func (l *layer) canDisableXattrs() bool { return l.scan.CanDisableXattrs() && !l.inheritsXattrs }

// indexLayer reads the headers of a tar once, for itself and for the scanner.
func indexLayer(ctx context.Context, file *os.File, format whiteout.Format) (*layer, error) {
	l := &layer{tar: file, format: format, root: newDirectory(), linkTargets: map[string]*entry{}}
	var scanner xattrscan.Scanner
	for r := tar.NewReader(file); ctx.Err() == nil; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			l.scan, err = scanner.Finish()
			return l, err
		}
		if err != nil {
			return nil, fmt.Errorf("not a sound, uncompressed tar: %w", err)
		}
		// The reader does not buffer, so the file stands at the entry's data.
		offset, err := file.Seek(0, io.SeekCurrent)
		if err == nil {
			err = scanner.Add(header)
		}
		if err == nil {
			err = l.add(header, offset)
		}
		if err != nil {
			return nil, fmt.Errorf("%q: %w", header.Name, err)
		}
	}
	return nil, ctx.Err()
}

func (l *layer) add(header *tar.Header, offset int64) error {
	meaning, err := whiteout.ClassifyHeader(header)
	if err != nil {
		return err
	}
	switch meaning.Kind {
	case whiteout.Whiteout, whiteout.Opaque:
		return l.addMarker(meaning)
	case whiteout.Bookkeeping:
		if header.Typeflag == tar.TypeReg {
			l.linkTargets[meaning.Path], err = l.newEntry(header, offset)
		}
		return err
	}
	e, err := l.newEntry(header, offset)
	if err != nil {
		return err
	}
	if old := l.find(meaning.Path); old != nil && old.children != nil && e.children != nil {
		old.header, old.mode, old.xattrs = e.header, e.mode, e.xattrs
		return nil
	}
	l.removeFileAbove(meaning.Path)
	dir, err := l.directory(path.Dir(meaning.Path))
	if err != nil {
		return err
	}
	name := path.Base(meaning.Path)
	// What a directory replaces has already hidden the layers below.
	if dir.children[name] != nil {
		dir.deleted[name] = true
	}
	dir.children[name] = e
	return nil
}

// removeFileAbove makes way for the implied parents of a clean path.
func (l *layer) removeFileAbove(name string) {
	dir := l.root
	for element := range strings.SplitSeq(path.Dir(name), "/") {
		e := dir.children[element]
		if e == nil || e.isSymlink() {
			return
		}
		if e.children == nil {
			delete(dir.children, element)
			dir.deleted[element] = true
			return
		}
		dir = e
	}
}

func (l *layer) addMarker(meaning whiteout.Meaning) error {
	name := meaning.Path
	if meaning.Kind == whiteout.Whiteout {
		name = path.Dir(name)
	}
	dir, err := l.directory(name)
	switch {
	case errors.Is(err, errUnderFile), errors.Is(err, errUnderSymlink): // nothing is there to delete
	case err != nil:
		return err
	case meaning.Kind == whiteout.Opaque:
		dir.opaque = true
	default:
		dir.deleted[path.Base(meaning.Path)] = true
	}
	return nil
}

func (l *layer) newEntry(header *tar.Header, offset int64) (*entry, error) {
	e := &entry{}
	switch {
	case header.Typeflag == tar.TypeLink:
		name := path.Join("/", header.Linkname)[1:]
		if e = l.find(name); e == nil {
			e = l.linkTargets[name]
		}
		if e == nil || e.children != nil {
			return nil, errors.New("a hard link to what is not a file of this layer cannot be served in place")
		}
		return e, nil
	case isSparse(header):
		return nil, errors.New("a sparse file cannot be served in place")
	case header.Typeflag == tar.TypeChar && header.Devmajor == 0 && header.Devminor == 0:
		return nil, errors.New("overlay would take a 0:0 device for a whiteout")
	case header.Typeflag == tar.TypeDir:
		e = newDirectory()
	}
	var err error
	e.header, e.mode, e.offset = header, header.FileInfo().Mode(), offset
	e.xattrs, err = l.format.HeaderXattrs(header)
	return e, err
}

func isSparse(header *tar.Header) bool {
	for key := range header.PAXRecords {
		if strings.HasPrefix(key, "GNU.sparse.") {
			return true
		}
	}
	return header.Typeflag == tar.TypeGNUSparse
}

// find returns the entry at a clean path, or nil.
func (l *layer) find(name string) *entry {
	e := l.root
	for element := range strings.SplitSeq(name, "/") {
		if e != nil && element != "." {
			e = e.children[element]
		}
	}
	return e
}

var (
	errUnderFile    = errors.New("its parent is a file")
	errUnderSymlink = errors.New("an entry below a symlink cannot be served in place")
)

// directory returns the directory at a clean path, implying what is missing.
func (l *layer) directory(name string) (*entry, error) {
	dir := l.root
	for element := range strings.SplitSeq(name, "/") {
		if element == "." {
			break
		}
		if dir.children[element] == nil {
			dir.children[element] = newDirectory()
		}
		if dir = dir.children[element]; dir.isSymlink() {
			return nil, errUnderSymlink
		} else if dir.children == nil {
			return nil, errUnderFile
		}
	}
	return dir, nil
}

func (e *entry) isSymlink() bool { return e.mode&os.ModeSymlink != 0 }

// holdsOnlyMarkers reports whether e is a directory that nothing but whiteouts
// and opaque markers imply.
func (e *entry) holdsOnlyMarkers() bool {
	for _, child := range e.children {
		if !child.holdsOnlyMarkers() {
			return false
		}
	}
	return e.header == nil
}

// finish spells dir's whiteouts and opacity as overlay wants them, and completes
// implied directories. below are the lower layers' directories that show at its
// path, topmost first.
func (l *layer) finish(name string, dir *entry, below []*entry) error {
	if dir.header == nil {
		dir.header, dir.mode = &tar.Header{Mode: 0o755, ModTime: time.Unix(0, 0)}, os.ModeDir
		if len(below) > 0 {
			dir.header, dir.mode, dir.xattrs = below[0].header, below[0].mode, below[0].xattrs
			l.inheritsXattrs = l.inheritsXattrs || len(dir.xattrs) > 0
		}
	}
	if dir.opaque {
		below = nil
	}
	if dir.opaque && dir != l.root { // overlay ignores it on a root, so the lowers are left out
		spelled, err := l.format.Spell(whiteout.Meaning{Kind: whiteout.Opaque, Path: name})
		if err != nil {
			return err
		}
		dir.marker = spelled.Xattrs
	}
	for child, e := range dir.children {
		if e.links++; e.children == nil {
			continue
		}
		top, merged := lookUp(below, child)
		if dir.deleted[child] {
			e.opaque, top, merged = true, nil, nil
		}
		if top != nil && top.children == nil && e.holdsOnlyMarkers() { // nothing is there to delete
			delete(dir.children, child)
			continue
		}
		if e.header == nil && top != nil && top.isSymlink() {
			return fmt.Errorf("%q: %w", path.Join(name, child), errUnderSymlink)
		}
		if err := l.finish(path.Join(name, child), e, merged); err != nil {
			return err
		}
	}
	return l.addWhiteouts(name, dir, below)
}

// addWhiteouts leaves out those that hide nothing: overlay would list them.
func (l *layer) addWhiteouts(name string, dir *entry, below []*entry) error {
	for child := range dir.deleted {
		if top, _ := lookUp(below, child); top == nil || dir.children[child] != nil {
			continue
		}
		spelled, err := l.format.Spell(whiteout.Meaning{Kind: whiteout.Whiteout, Path: path.Join(name, child)})
		if err != nil {
			return err
		}
		dir.children[child] = &entry{header: &tar.Header{ModTime: time.Unix(0, 0)}, mode: spelled.Mode, links: 1, whiteout: true}
	}
	return nil
}

// lookUp does what overlay will: it returns the entry that shows under name in a
// stack of directories, and the directories that are merged there.
func lookUp(dirs []*entry, name string) (top *entry, merged []*entry) {
	for _, dir := range dirs {
		e := dir.children[name]
		if e == nil {
			continue
		}
		if top == nil && !e.whiteout {
			top = e
		}
		if e.children != nil {
			merged = append(merged, e)
		}
		if e.children == nil || e.opaque {
			break
		}
	}
	return top, merged
}

// indexLayers takes tars lowest first, and returns the layers that show, topmost
// first.
func indexLayers(ctx context.Context, tars []*os.File, format whiteout.Format) ([]*layer, error) {
	var layers []*layer
	var roots []*entry
	for _, file := range tars {
		l, err := indexLayer(ctx, file, format)
		if err == nil {
			err = l.finish(".", l.root, roots)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file.Name(), err)
		}
		if l.root.opaque {
			layers, roots = nil, nil
		}
		layers, roots = append([]*layer{l}, layers...), append([]*entry{l.root}, roots...)
	}
	return layers, nil
}
