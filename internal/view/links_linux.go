package view

import (
	"errors"
	"fmt"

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

// FindHardLinks walks all of root. The result counts against the View's memory.
func (v *View) FindHardLinks(root *File) (*HardLinks, error) {
	links := &HardLinks{Names: map[layer.Inode][]string{}}
	var walk func(dirPath string, dir *File) error
	walk = func(dirPath string, dir *File) error {
		err := v.Each(dir, func(name string, file *File) error {
			if file.IsDir() {
				return walk(layer.Join(dirPath, name), file)
			}
			if !file.IsLinked() {
				return nil
			}
			const overhead = 128 // of an entry in the map
			path := layer.Join(dirPath, name)
			links.Names[file.Identity] = append(links.Names[file.Identity], path)
			return v.Reserve(overhead + len(path))
		})
		if errors.Is(err, unix.EACCES) || errors.Is(err, dirfd.ErrOtherMount) {
			links.Unread = err
			return nil
		}
		return err
	}
	return links, walk("", root)
}

// Of returns all of an inode's visible names, or an error if some may be unknown.
func (l *HardLinks) Of(inode *layer.Info) ([]string, error) {
	names := l.Names[inode.Identity]
	if l.Unread != nil && uint64(len(names)) < inode.Links {
		return nil, fmt.Errorf("looking for the file's other names: %w", l.Unread)
	}
	return names, nil
}
