package unpack

// This file takes files from other layer directories without copying their data.
//
// A reflink is best, since the two files have nothing more to do with each other. A hard
// link is safe only while neither directory is written, so both are marked as shared,
// which keeps them from being mounted as uppers.

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/record"
)

// maxSharedLinks keeps sharing, which may double a link count, well below the
// 32,000 of the filesystem that allows fewest.
const maxSharedLinks = 8000

// sharing is what a Sink knows of its Sources.
type sharing struct {
	hasReflinks bool
	liveUppers  map[dirfd.ID]bool
	mayLink     map[int]bool // by the index of the source
}

func (s *Sink) startSharing() error {
	if len(s.opts.Sources) == 0 {
		return nil
	}
	s.sharing = sharing{hasReflinks: hasReflinks(s.rootFD), liveUppers: map[dirfd.ID]bool{}, mayLink: map[int]bool{}}
	if s.sharing.hasReflinks {
		return nil
	}
	mounts, err := readMounts()
	if err != nil {
		return err
	}
	uses, err := unionUses(s.ctx, mounts)
	for _, u := range uses {
		if !u.writable {
			continue
		}
		// A path that leads nowhere belongs to another root directory.
		if st, err := (dirfd.Inode{FD: unix.AT_FDCWD, Name: u.path + "/."}).Stat(); err == nil {
			s.sharing.liveUppers[dirfd.IDOf(&st)] = true
		}
	}
	return err
}

// hasReflinks clones a file that has no name and no data.
func hasReflinks(dir int) bool {
	fd, err := dirfd.Open(dir, ".", unix.O_TMPFILE|unix.O_RDWR, 0o600)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return unix.IoctlFileClone(fd, fd) == nil
}

// share makes the inode for an entry of another directory.
func (s *Sink) share(j *job, e *layer.Entry) error {
	if s.mayLink(e) && s.dropStaleOrigin(e.Disk) {
		err := unix.Linkat(e.Disk.Dir, e.Disk.Name, j.dir.fd, j.node.Name(), 0)
		if err == nil {
			s.result.shared = true
			return s.flushShared(e)
		}
		mustCopy := errors.Is(err, unix.EXDEV) || errors.Is(err, unix.EPERM) || errors.Is(err, unix.EMLINK)
		if !mustCopy {
			return explainTaken(os.NewSyscallError("linkat", err))
		}
	}
	return s.create(j, func(fd int) error { return s.copyData(fd, e.Disk.FD, e.Size) })
}

func (s *Sink) mayLink(e *layer.Entry) bool {
	if e.Size == 0 || e.Disk.Name == "" || e.Disk.Links > maxSharedLinks || s.sharing.hasReflinks {
		return false
	}
	index := e.Disk.Inode.Layer
	mayLink, isKnown := s.sharing.mayLink[index]
	if !isKnown {
		mayLink = s.markShared(s.opts.Sources[index])
		s.sharing.mayLink[index] = mayLink
	}
	return mayLink
}

// dropStaleOrigin reports whether the inode is fit to be shared. The source loses the
// mark too, where it only served inode numbers while that was an upper.
func (s *Sink) dropStaleOrigin(disk *layer.Disk) bool {
	inode := dirfd.Inode{FD: disk.Dir, Name: disk.Name}
	return !disk.StaleOrigin || inode.RemoveXattr(s.opts.Format.Xattr(layer.OriginXattr)) == nil
}

// markShared reports whether nothing writes to a source now, and no mount will.
func (s *Sink) markShared(source Source) bool {
	fd, err := dirfd.OpenRoot(source.Path, unix.O_RDONLY)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	own, err := dirfd.MountOf(dirfd.Inode{FD: s.rootFD})
	if err != nil {
		return false
	}
	st, err := own.StatWithin(dirfd.Inode{FD: fd}) // no link reaches another mount
	if err != nil || s.sharing.liveUppers[dirfd.IDOf(&st)] {
		return false
	}
	if isUpper, _ := record.AsUpper.IsHeld(fd); isUpper { // a filesystem without locks has no claims
		return false
	}
	if source.Record.Shared {
		return true
	}
	source.Record.Shared = true
	return record.Write(fd, source.Record) == nil
}

// flushShared is for data that its writer may not have flushed.
func (s *Sink) flushShared(e *layer.Entry) error {
	if s.flush.method == noFlush {
		return nil
	}
	fd, err := unix.FcntlInt(uintptr(e.Disk.FD), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("dup", err)
	}
	return s.flush.closeFile(fd)
}
