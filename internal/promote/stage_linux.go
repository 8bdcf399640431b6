package promote

// This file fills the stage, a hidden directory in the tree's root, and clears it away.

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/pack"
	"github.com/unionkit/unionkit/internal/unpack"
	"github.com/unionkit/unionkit/internal/view"
)

const (
	stageName   = ".unionkit-promote"
	journalName = "journal"
)

// stage prepares the journal's steps. After an error the tree is as it was.
func (p *promotion) stage(stack *view.View, changes []*change, j *journal) (err error) {
	err = p.keepingRootTime(func() error { return os.NewSyscallError("mkdirat", unix.Mkdirat(p.root, stageName, 0o700)) })
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, p.removeStage())
		}
	}()
	if _, err := (dirfd.Inode{FD: p.root, Name: stageName}).Grant(0o700); err != nil { // whatever the umask
		return err
	}
	if err := p.writeFiles(stack, changes, j); err != nil {
		return err
	}
	stage, err := dirfd.OpenDir(p.root, stageName)
	if err != nil {
		return err
	}
	defer unix.Close(stage)
	if err := p.checkPermitted(stage, j); err != nil {
		return err
	}
	if err := p.checkUndisturbed(stage, j); err != nil { // copying may have taken long
		return err
	}
	if err := p.ctx.Err(); err != nil {
		return err
	}
	return p.writeJournal(stage, j)
}

// writeFiles copies even the tree's own files. A link would change their ctimes, and after
// a failure the next attempt would take that for the host's work.
func (p *promotion) writeFiles(stack *view.View, changes []*change, j *journal) error {
	path := p.tree + "/" + stageName
	opts := unpack.Options{
		Format: layer.Flat, Lowers: []string{path}, SharedStore: true, Budget: p.opts.Budget, Irregular: &layer.Irregularities{Strict: true},
	}
	_, err := unpack.Build(p.ctx, path, opts, func(sink *unpack.Sink) error {
		copier := pack.NewCopier(stack, stack.Top(), sink)
		staged := map[*change]string{}
		for index, c := range changes {
			switch j.steps[index].action {
			case remove:
				continue
			case carried:
				_, name := layer.Split(c.path)
				staged[c] = layer.Join(staged[c.parent], name)
			case put, setAttrs:
				staged[c] = stagedName(index)
			}
			if err := copier.Copy(staged[c], c.shown); err != nil {
				return layer.EntryError(c.path, err)
			}
		}
		return nil
	})
	return err
}

// checkPermitted refuses the steps that the modes of directories would stop halfway.
// Moving a directory to another parent takes the right to write to it.
func (p *promotion) checkPermitted(stage int, j *journal) error {
	dirs := p.newOpener()
	defer dirs.close()
	for index, s := range j.steps {
		if s.action != put && s.action != remove {
			continue
		}
		target, err := dirs.find(s.Path)
		if errors.Is(err, unix.ENOENT) {
			continue // which checkUndisturbed reports
		}
		if err != nil {
			return layer.EntryError(s.Path, err)
		}
		for _, inode := range []dirfd.Inode{{FD: target.FD, Name: "."}, target, {FD: stage, Name: stagedName(index)}} {
			if isReadOnlyDir(inode) {
				return layer.EntryError(s.Path, fmt.Errorf("%w: it or its directory is read-only; "+
					`run as root of a user namespace that maps the owner, as "unshare -r" does`, unix.EACCES))
			}
		}
	}
	return nil
}

func isReadOnlyDir(inode dirfd.Inode) bool {
	st, err := inode.Stat()
	if err != nil || st.Mode&unix.S_IFMT != unix.S_IFDIR {
		return false
	}
	// Faccessat2 is ENOSYS on an old kernel, which leaves the refusal to the step itself.
	return errors.Is(unix.Faccessat2(inode.FD, inode.Name, unix.W_OK|unix.X_OK, unix.AT_EACCESS), unix.EACCES)
}

// writeJournal commits the promotion.
func (p *promotion) writeJournal(stage int, j *journal) error {
	st, err := dirfd.Inode{FD: stage}.Stat()
	if err != nil {
		return err
	}
	j.stage = st.Ino
	const draft = journalName + ".new"
	fd, err := dirfd.Open(stage, draft, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), draft)
	defer file.Close()
	if err := j.writeTo(file); err != nil {
		return err
	}
	if err := dirfd.Fsync(fd); err != nil {
		return err
	}
	if err := unix.Renameat(stage, draft, stage, journalName); err != nil {
		return os.NewSyscallError("renameat", err)
	}
	return errors.Join(dirfd.Fsync(stage), dirfd.Fsync(p.root))
}

// removeStage deletes the journal first, since it would misread a stage that lacks files.
func (p *promotion) removeStage() error {
	stage, err := dirfd.OpenDir(p.root, stageName)
	if err != nil {
		return err
	}
	defer unix.Close(stage)
	err = unix.Unlinkat(stage, journalName, 0)
	if err == nil {
		err = dirfd.Fsync(stage)
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("removing the journal: %w", err)
	}
	if err := dirfd.Clear(context.WithoutCancel(p.ctx), p.root, stage); err != nil {
		return err
	}
	err = p.keepingRootTime(func() error { return os.NewSyscallError("rmdir", unix.Unlinkat(p.root, stageName, unix.AT_REMOVEDIR)) })
	if err != nil {
		return err
	}
	return dirfd.Fsync(p.root)
}

// keepingRootTime keeps the stage's coming and going from passing for the host's work.
func (p *promotion) keepingRootTime(work func() error) error {
	root := dirfd.Inode{FD: p.root}
	st, err := root.Stat()
	if err != nil {
		return err
	}
	if err := work(); err != nil {
		return err
	}
	_ = root.SetTimes(root.ModTime(&st), root.ModTime(&st)) // only its owner may
	return nil
}
