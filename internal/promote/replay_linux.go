package promote

// This file carries out a journal. What is left in the stage shows how far that has got.

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/view"
)

// resume finishes a promotion that has a journal, and clears away one that has none.
func (p *promotion) resume() error {
	stage, err := dirfd.OpenDirWithin(p.root, stageName)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err != nil {
		return layer.EntryError(stageName, err)
	}
	defer unix.Close(stage)
	fd, err := dirfd.OpenQuietly(stage, journalName, 0)
	if errors.Is(err, unix.ENOENT) {
		return p.removeStage()
	}
	if err != nil {
		return layer.EntryError(stageName, err)
	}
	file := os.NewFile(uintptr(fd), journalName)
	defer file.Close()
	st, err := dirfd.Inode{FD: stage}.Stat()
	if err != nil {
		return err
	}
	if int(st.Uid) != os.Geteuid() {
		return fmt.Errorf("%w: user %d has left a promotion unfinished in %s, and must finish it", unix.EPERM, st.Uid, stageName)
	}
	j, err := readJournal(file, st.Ino, p.opts.Budget)
	if err != nil {
		return err
	}
	if err := p.checkUndisturbed(stage, j); err != nil {
		return err
	}
	return p.replay(j)
}

func exists(dir int, name string) bool {
	_, err := dirfd.Inode{FD: dir, Name: name}.Stat()
	return !errors.Is(err, unix.ENOENT) // any other error will recur
}

// isPending reports whether a step has yet to delete or replace something.
func isPending(stage, index int, s step) bool {
	return s.action == put && exists(stage, stagedName(index)) || s.action == remove && !exists(stage, asideName(index))
}

// checkUndisturbed refuses the steps at whose paths the host has been since the plan.
func (p *promotion) checkUndisturbed(stage int, j *journal) error {
	if p.opts.Overwrite {
		return nil
	}
	now, err := view.Open(p.ctx, view.Options{Format: layer.Flat, Layers: []string{p.tree}, Budget: p.opts.Budget})
	if err != nil {
		return err
	}
	defer now.Close()
	tree := view.NewFinder(now, 0)
	var conflicts []Change
	for index, s := range j.steps {
		if !isPending(stage, index, s) {
			continue
		}
		if exists(stage, asideName(index)) {
			s.hostState = ""
		}
		undisturbed, err := isAsPlanned(tree, s)
		if err != nil {
			return err
		}
		if !undisturbed {
			conflicts = append(conflicts, s.Change)
		}
	}
	return p.refuse(conflicts)
}

func isAsPlanned(tree *view.Finder, s step) (bool, error) {
	dirPath, _ := layer.Split(s.Path)
	dir, err := tree.Find(dirPath)
	if err != nil {
		return false, err
	}
	file, err := tree.Find(s.Path)
	if err != nil || file == nil && s.action == remove {
		return true, err
	}
	state, err := stateOf(tree.View, s.Path, file, nil)
	return dir.IsDir() && state == s.hostState, err
}

// replay does not heed the context: it is quick, and stopping would leave the tree mixed.
func (p *promotion) replay(j *journal) error {
	err := p.takeSteps(j)
	if err == nil {
		err = p.markPromoted(j)
	}
	if err != nil {
		return fmt.Errorf("the tree is partly changed, and the next Promote will finish it: %w", err)
	}
	for _, s := range j.steps {
		p.report = append(p.report, s.Change)
	}
	return p.removeStage()
}

func (p *promotion) takeSteps(j *journal) error {
	stage, err := dirfd.OpenDir(p.root, stageName)
	if err != nil {
		return err
	}
	defer unix.Close(stage)
	dirs := p.newOpener()
	defer dirs.close()
	changed := map[string]bool{}
	for index, s := range j.steps {
		if s.action != put && s.action != remove {
			continue
		}
		dir, _ := layer.Split(s.Path)
		changed[dir] = true
		if !isPending(stage, index, s) {
			continue
		}
		if err := move(dirs, stage, index, s); err != nil {
			return layer.EntryError(s.Path, err)
		}
	}
	// Last and from the leaves up, since a directory may lose the permissions to work in it.
	for index, s := range slices.Backward(j.steps) {
		if s.action != setAttrs {
			continue
		}
		changed[s.Path] = true
		err := dirs.with(s.Path, func(dir int) error {
			return copyAttrs(dirfd.Inode{FD: dir}, dirfd.Inode{FD: stage, Name: stagedName(index)})
		})
		if err != nil {
			return layer.EntryError(s.Path, err)
		}
	}
	for path := range changed {
		if err := dirs.with(path, dirfd.Fsync); err != nil && !errors.Is(err, unix.EACCES) {
			return layer.EntryError(path, err)
		}
	}
	return dirfd.Fsync(stage)
}

// move takes a step that puts or deletes. A file replaces a file at once. A directory
// on either side leaves the path empty for a moment.
func move(dirs *opener, stage, index int, s step) error {
	dirs.makeMissing = s.action == put // which the host has deleted, and Overwrite brings back
	defer func() { dirs.makeMissing = false }()
	target, err := dirs.find(s.Path)
	switch {
	case s.action == remove && isGone(err):
		return nil
	case err != nil:
		return err
	}
	if s.action == put {
		err = unix.Renameat(stage, stagedName(index), target.FD, target.Name)
		inTheWay := errors.Is(err, unix.EISDIR) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.EEXIST)
		if !inTheWay {
			return os.NewSyscallError("renameat", err)
		}
	}
	if err := setAside(target, stage, asideName(index)); err != nil || s.action == remove {
		return err
	}
	return os.NewSyscallError("renameat", unix.Renameat(stage, stagedName(index), target.FD, target.Name))
}

// setAside finds another name if the host has made a new file after an earlier attempt.
func setAside(file dirfd.Inode, stage int, name string) error {
	for exists(stage, name) && len(name) < unix.NAME_MAX {
		name += "+"
	}
	err := unix.Renameat(file.FD, file.Name, stage, name)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return os.NewSyscallError("renameat", err)
}

// copyAttrs gives a directory the owner, xattrs and mode of another. It keeps its time,
// which must go on telling that the host has changed it.
func copyAttrs(to, from dirfd.Inode) error {
	st, err := from.Stat()
	if err != nil {
		return err
	}
	wanted, err := view.ReadXattrs(from)
	if err != nil {
		return err
	}
	present, err := view.ReadXattrs(to)
	if err != nil {
		return err
	}
	errs := []error{to.Chown(st.Uid, st.Gid)}
	for _, x := range present {
		if !slices.ContainsFunc(wanted, func(w layer.Xattr) bool { return w.Name == x.Name }) {
			errs = append(errs, to.RemoveXattr(x.Name))
		}
	}
	for _, x := range wanted {
		if !slices.Contains(present, x) {
			errs = append(errs, x.Err, to.SetXattr(x.Name, x.Value))
		}
	}
	return errors.Join(append(errs, to.Chmod(st.Mode&0o7777))...)
}

// opener opens the tree's directories, following no symlink and entering no mount. It
// keeps the last.
type opener struct {
	root        int
	path        string
	fd          int
	makeMissing bool
}

func (p *promotion) newOpener() *opener { return &opener{root: p.root, fd: p.root} }

func (o *opener) close() {
	if o.fd != o.root {
		unix.Close(o.fd)
	}
	o.path, o.fd = "", o.root
}

func (o *opener) open(path string) error {
	if path == o.path {
		return nil
	}
	rest, isBelow := strings.CutPrefix(path, o.path+"/")
	if !isBelow {
		o.close()
		rest = path
	}
	for name := range strings.FieldsFuncSeq(rest, func(r rune) bool { return r == '/' }) {
		if o.makeMissing {
			_ = unix.Mkdirat(o.fd, name, 0o777) // opening it tells what matters
		}
		fd, err := dirfd.OpenDirWithin(o.fd, name)
		if err != nil {
			return err
		}
		reached := layer.Join(o.path, name)
		o.close()
		o.path, o.fd = reached, fd
	}
	return nil
}

// find returns a path's name in its open directory.
func (o *opener) find(path string) (dirfd.Inode, error) {
	dir, name := layer.Split(path)
	err := o.open(dir)
	return dirfd.Inode{FD: o.fd, Name: name}, err
}

// with calls use with a directory, unless the host has taken that away.
func (o *opener) with(path string, use func(dir int) error) error {
	err := o.open(path)
	if isGone(err) {
		return nil
	}
	if err != nil {
		return err
	}
	return use(o.fd)
}

func isGone(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP)
}
