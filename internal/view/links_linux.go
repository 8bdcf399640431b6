package view

// This file knows which names are one file, where the inode's number does not tell.

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// HardLinks knows the visible names of each inode that has several.
type HardLinks struct {
	Names map[layer.Inode][]string
	// Unread says why a directory, which may hold further names, was passed over.
	Unread error
}

// FindHardLinks walks all of root. The result counts against the budget.
func (v *View) FindHardLinks(root *File) (links *HardLinks, err error) {
	links = &HardLinks{Names: map[layer.Inode][]string{}}
	links.Unread, err = v.walk(root, AllLayers, func(path string, file *File) error {
		if !file.IsLinked() {
			return nil
		}
		links.Names[file.Identity] = append(links.Names[file.Identity], path)
		return v.opts.Budget.Remember(path)
	})
	return links, err
}

// Of returns all of an inode's visible names, or an error if some may be unknown.
func (l *HardLinks) Of(inode *layer.Info) ([]string, error) {
	names := l.Names[inode.Identity]
	if l.Unread != nil && uint64(len(names)) < inode.Links {
		return nil, fmt.Errorf("looking for the file's other names: %w", l.Unread)
	}
	return names, nil
}

// HasLowerNames reports whether a file may have other names that only the Lowers hold.
func (v *View) HasLowerNames(file *File) bool {
	return file.IsLinked() && (file.Identity.Layer >= v.top || v.copiedUp[file.Identity] != nil)
}

// hasPlainLinks reports whether a file's inode number and link count are the truth.
func (v *View) hasPlainLinks(file *File) bool {
	return v.copiedUp[file.Identity] == nil && !v.hasDoubtfulNumber(file)
}

func (v *View) settleLinks(file *File) (*File, error) {
	copied := v.copiedUp[file.Identity]
	if copied != nil && !file.belowTop {
		same := *copied
		return &same, nil
	}
	if v.hasDoubtfulNumber(file) {
		return file, v.tellApart(file)
	}
	return file, nil
}

func hasUniqueInodes(filesystem uint32) bool {
	const zfsMagic = 0x2fc12fc1
	return slices.Contains([]uint32{
		unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.TMPFS_MAGIC, unix.F2FS_SUPER_MAGIC, zfsMagic,
	}, filesystem)
}

func (v *View) hasDoubtfulNumber(file *File) bool {
	l := &v.layers[file.Identity.Layer]
	switch {
	case l.uniqueInodes || file.IsDir():
		return false
	case v.opts.Lazy || v.opts.LongLived || v.opts.ContentsOnly || v.opts.Live && !v.isFlat():
		return false // these write no links
	}
	// A mount of fuse-overlayfs counts only the names that it has been asked about.
	return file.Links > 1 || l.onFUSE && v.isFlat()
}

// tellApart is for a filesystem that may pass on the inode numbers of several others.
// Names with one number are one file only if nothing that they show differs.
func (v *View) tellApart(file *File) error {
	number := file.Identity
	file.Links = max(file.Links, 2)
	for _, known := range v.numbered[number] {
		same := known.location == file.location
		if !same && v.SameMetadata(known, file) {
			same, _ = v.SameContents(known, file) // whoever needs the contents meets the error again
		}
		if same {
			file.Identity = known.Identity
			return nil
		}
	}
	file.Identity.Twin = len(v.numbered[number])
	if v.numbered == nil {
		v.numbered = map[layer.Inode][]*File{}
	}
	known := *file
	v.numbered[number] = append(v.numbered[number], &known)
	return v.opts.Budget.AddBytes(file.Footprint())
}

// findCopiedLinks is for an upper directory of fuse-overlayfs. That copies up only one
// name of a file, and not always the one that is written to, while the container sees
// the copy under all of them. So does the View.
func (v *View) findCopiedLinks(root *File) error {
	if v.merged == 1 {
		return nil
	}
	copiedUp, below := map[layer.Inode]*File{}, NewFinder(v, 1)
	_, err := v.walk(root, 1, func(_ string, file *File) error {
		path, err := layer.Clean(file.Private.FUSEOrigin)
		if path == "" || err != nil || file.IsDir() {
			return nil //nolint:nilerr // a path out of the layer names no origin
		}
		origin, err := below.Find(path)
		if origin == nil || !origin.IsLinked() || origin.Type != file.Type || copiedUp[origin.Identity] != nil {
			return err
		}
		file.Links += origin.Links - 1
		copiedUp[origin.Identity], copiedUp[file.Identity] = file, file
		return v.opts.Budget.AddBytes(file.Footprint())
	})
	v.copiedUp = copiedUp
	return err
}

// checkIndex is for a directory that was mounted with index=on, as the origin xattr
// on its root shows. A lower file enters the index only when one of its names is
// written, renamed or removed. So the directory holds every change, unless the stack
// shows some of a lower file's names and not all.
func (v *View) checkIndex(root *File) error {
	lowerRoot, err := v.Root(1)
	if err != nil {
		return err
	}
	if lowerRoot == nil {
		return fmt.Errorf("%w: the directory was mounted with index=on, so checking its hard links %w", layer.ErrHiddenLinks, layer.ErrNeedsLowers)
	}
	before, err := v.lowerLinks(lowerRoot)
	if err != nil || len(before) == 0 {
		return err
	}
	after, err := v.lowerLinks(root)
	if err != nil {
		return err
	}
	var stale []string
	for id, paths := range after {
		if len(paths) < len(before[id]) {
			stale = append(stale, paths...)
		}
	}
	if len(stale) == 0 {
		return nil
	}
	return layer.EntryError(slices.Min(stale),
		fmt.Errorf("%w: with index=on, overlay keeps this lower file's changes in its work directory", layer.ErrHiddenLinks))
}

// lowerLinks returns the names of the hard-linked files below the topmost layer. The
// index goes by inode alone, and layers may share inodes.
func (v *View) lowerLinks(root *File) (map[dirfd.ID][]string, error) {
	names := map[dirfd.ID][]string{}
	unread, err := v.walk(root, AllLayers, func(path string, file *File) error {
		if !file.IsLinked() || file.Identity.Layer == 0 {
			return nil
		}
		names[idOf(&file.Info)] = append(names[idOf(&file.Info)], path)
		return v.opts.Budget.Remember(path)
	})
	return names, errors.Join(err, unread)
}
