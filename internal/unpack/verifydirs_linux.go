package unpack

// This file is the part of the verifier that the tree's Finish calls: directories, the
// names in them, whiteouts and markers.

import (
	"errors"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tree"
	"github.com/unionkit/unionkit/internal/view"
)

func (v *verifier) Hide(n *tree.Node, certain bool) error {
	isThere, err := v.hasDevice(n)
	if err != nil || isThere {
		return err
	}
	if !certain {
		v.innermostOpacity().hasStrayWhiteouts = true
	}
	v.whiteouts[n.Parent()] = append(v.whiteouts[n.Parent()], n.Name())
	return nil
}

// hasDevice reports whether n is a device that could have been lost, and was not.
func (v *verifier) hasDevice(n *tree.Node) (bool, error) {
	if !n.Lost() {
		return false, nil
	}
	found, err := v.inspect(n.Parent(), n.Name())
	return found != nil && !v.opts.Format.IsDeviceWhiteout(&found.Entry), err
}

// LeaveDir judges a directory and all in it but other directories.
func (v *verifier) LeaveDir(dir tree.Dir) error {
	n, plan := dir.Node, v.leaveOpacity()
	expected := map[string]bool{}
	for child := range n.Children() {
		isExpected, err := v.judgeChild(child)
		if err != nil {
			return err
		}
		if isExpected {
			expected[child.Name()] = true
		}
	}
	if err := v.checkWhiteouts(n, plan, expected); err != nil {
		return err
	}
	found, err := v.inspect(n, "")
	if err != nil {
		return err
	}
	if found == nil {
		return v.explainAbsentDir(n)
	}
	if err := v.checkOpacity(n, plan, found); err != nil {
		return err
	}
	if err := v.checkDirAttrs(dir, found); err != nil {
		return err
	}
	return v.findAdded(n, found.inode.FD, expected)
}

func (v *verifier) judgeChild(n *tree.Node) (isExpected bool, err error) {
	file := v.files[n]
	delete(v.files, n)
	isThere, err := v.hasDevice(n)
	switch {
	case err != nil || !n.IsStored() && !isThere:
		return false, err
	case file == nil: // a directory, which has been left already
		return true, nil
	case file.isLinked:
		file.names = append(file.names, n)
		return true, nil
	case file.first == nil:
		file.problems, _, err = v.checkFile(n, file, true)
	}
	if err != nil || len(file.problems) == 0 {
		return true, err
	}
	return true, v.damage.add(n.Path(), file.problems...)
}

func (v *verifier) explainAbsentDir(n *tree.Node) error {
	found, err := v.inspect(n.Parent(), n.Name())
	if err != nil {
		return err
	}
	if found == nil {
		return v.damage.add(n.Path(), missing)
	}
	return v.damage.add(n.Path(), v.compare.inodes(&layer.Entry{Type: layer.TypeDir}, &found.Entry)...)
}

func pathIn(dir *tree.Node, name string) string {
	if dir.Parent() == nil {
		return name
	}
	return dir.Path() + "/" + name
}

// checkWhiteouts adds the names that they have on the disk to expected.
func (v *verifier) checkWhiteouts(dir *tree.Node, plan opacity, expected map[string]bool) error {
	names := v.whiteouts[dir]
	delete(v.whiteouts, dir)
	if plan.opaque { // as in whiteOutAll
		err := v.lowers.Each(plan.under, func(name string, _ *view.File) error {
			if !expected[name] {
				names = append(names, name)
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	for _, name := range names {
		stored := name
		if v.opts.Format == layer.AUFS {
			stored = layer.WhiteoutFile(name)
		}
		expected[stored] = true
		found, err := v.inspect(dir, stored)
		if err != nil {
			return err
		}
		if found != nil && (v.opts.Format == layer.AUFS || v.opts.Format.IsDeviceWhiteout(&found.Entry)) {
			continue
		}
		if err := v.damage.add(pathIn(dir, name), "its whiteout is missing"); err != nil {
			return err
		}
	}
	return nil
}

// checkOpacity takes overlay's marker out of found's xattrs.
func (v *verifier) checkOpacity(n *tree.Node, plan opacity, found *foundInode) error {
	format, isOpaque := v.opts.Format, false
	if format == layer.AUFS {
		marker, err := v.inspect(n, layer.OpaqueName)
		if err != nil {
			return err
		}
		isOpaque = marker != nil
	} else {
		private, _ := format.SplitXattrs(found.Xattrs)
		isOpaque = private.Opaque
		found.Xattrs = slices.DeleteFunc(found.Xattrs, func(x layer.Xattr) bool { return x.Name == format.Xattr(layer.OpaqueXattr) })
		if plan.hasStrayWhiteouts && !plan.opaque && n.Parent() != nil && !private.Origin {
			return v.reportLostMark(n, "the mark that keeps its whiteouts from being listed is missing")
		}
	}
	switch {
	case plan.opaque && !isOpaque:
		return v.reportLostMark(n, "its opaque mark is missing")
	case isOpaque && !plan.opaque:
		return v.damage.add(n.Path(), "an opaque mark has been added")
	}
	return nil
}

func (v *verifier) reportLostMark(n *tree.Node, problem string) error {
	if v.opts.Format == layer.Overlay {
		if err := view.CheckTrustedXattrs(); err != nil { // it may only be hidden
			return err
		}
	}
	return v.damage.add(n.Path(), problem)
}

func (v *verifier) checkDirAttrs(dir tree.Dir, found *foundInode) error {
	state := v.stateOf(dir.Node)
	delete(v.dirs, dir.Node)
	if v.keepsOwnAttrs(dir, state) {
		return nil
	}
	attrs, err := v.dirAttrs(dir, state)
	if err != nil {
		return err
	}
	problems, err := v.differences(&layer.Entry{Type: layer.TypeDir, Attrs: attrs}, found)
	if err != nil || len(problems) == 0 {
		return err
	}
	return v.damage.add(dir.Node.Path(), problems...)
}

// findAdded reports the names in an open directory that are not expected.
func (v *verifier) findAdded(dir *tree.Node, fd int, expected map[string]bool) error {
	names, err := listQuietly(fd)
	if err != nil {
		return err
	}
	for _, name := range names {
		isBookkeeping := strings.HasPrefix(name, layer.BookkeepingPrefix) && (dir.Parent() == nil || v.opts.Format == layer.AUFS)
		if expected[name] || isBookkeeping {
			continue
		}
		if err := v.reportAdded(pathIn(dir, name), dirfd.Inode{FD: fd, Name: name}); err != nil {
			return err
		}
	}
	return nil
}

// reportAdded names a path that should not be there, and all that is below it.
func (v *verifier) reportAdded(path string, inode dirfd.Inode) error {
	if err := errors.Join(v.ctx.Err(), layer.CheckPath(path, v.opts.Budget.Limits)); err != nil {
		return err
	}
	found, err := v.inspectInode(inode)
	if err != nil || found == nil {
		return layer.EntryError(path, err)
	}
	kind, deleted, _ := layer.Classify(path)
	switch {
	case v.opts.Format == layer.AUFS && kind == layer.Whiteout:
		return v.damage.add(deleted, "a whiteout has been added")
	case v.opts.Format.IsDeviceWhiteout(&found.Entry):
		return v.damage.add(path, "a whiteout has been added")
	}
	if err := v.damage.add(path, "it has been added"); err != nil || found.Type != layer.TypeDir {
		return err
	}
	fd, err := dirfd.OpenDir(inode.FD, inode.Name)
	if err != nil {
		return layer.EntryError(path, err)
	}
	defer unix.Close(fd)
	names, err := listQuietly(fd)
	for _, name := range names {
		if err := v.reportAdded(path+"/"+name, dirfd.Inode{FD: fd, Name: name}); err != nil {
			return err
		}
	}
	return err
}

// listQuietly leaves the directory's access time alone.
func listQuietly(dir int) ([]string, error) {
	fd, err := dirfd.OpenQuietly(dir, ".", unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	return dirfd.List(fd)
}
