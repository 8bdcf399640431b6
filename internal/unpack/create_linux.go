package unpack

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tree"
	"github.com/unionkit/unionkit/internal/view"
)

// job is all that it takes to make one inode that is not a directory.
type job struct {
	node         *tree.Node
	dir          *openDir
	entryType    byte
	inheritsACL  bool
	link         string
	major, minor uint32
	attrs        layer.Attrs
	data         []byte // of a queued file
}

func (j *job) inode() dirfd.Inode { return dirfd.Inode{FD: j.dir.fd, Name: j.node.Name()} }

func (s *Sink) newJob(n *tree.Node, e *layer.Entry, attrs layer.Attrs) (job, error) {
	dir, err := s.open(n.Parent())
	return job{
		node: n, dir: dir, entryType: e.Type, inheritsACL: s.hasDefaultACL(n.Parent()),
		link:  strings.Clone(e.Link), // or a queued job would keep a whole header alive
		major: e.DevMajor, minor: e.DevMinor, attrs: attrs,
	}, err
}

var errDeviceWhiteout = layer.Unrepresentable("overlay reads a 0:0 character device as a whiteout")

// Create makes a file, symlink, FIFO or device.
func (s *Sink) Create(n *tree.Node, e *layer.Entry) (lost bool, err error) {
	if err := s.opts.Format.CheckName(n.Name()); err != nil {
		return false, err
	}
	if s.opts.Format.IsDeviceWhiteout(e) {
		if s.opts.AllowLoss&Devices == 0 {
			return false, errDeviceWhiteout
		}
		return true, s.loseDevice(n, errDeviceWhiteout)
	}
	attrs, err := s.hostAttrs(n, e.Type, e.Attrs)
	if err != nil {
		return false, err
	}
	j, err := s.newJob(n, e, attrs)
	if err != nil {
		return false, err
	}
	s.size += e.Size // which TotalBytes bounds
	switch {
	case e.Disk != nil:
		return false, s.share(&j, e)
	case e.Type == layer.TypeChar || e.Type == layer.TypeBlock:
		return s.createDevice(&j)
	}
	// A pseudo-link is gone by the end, so a recipe must hold its data itself.
	if s.recipe != nil && e.Kind == layer.Ordinary {
		if err := s.recipe.ExpectFile(n.Path, e); err != nil {
			return false, err
		}
	}
	if e.Sparse || e.Size > largestQueuedFile {
		return false, s.create(&j, func(fd int) error { return s.writeData(fd, e) })
	}
	return false, s.workers.queue(j, e.Data, int(e.Size))
}

// runQueued does a job on a worker.
func (s *Sink) runQueued(j *job) error {
	err := s.create(j, func(fd int) error { return dirfd.WriteAt(fd, j.data, 0) })
	if err != nil { // only then is the path worth building
		return layer.EntryError(j.node.Path(), err)
	}
	return nil
}

// create makes the job's inode, and has write fill it if it is a regular file.
func (s *Sink) create(j *job, write func(fd int) error) error {
	if j.entryType != layer.TypeFile {
		if err := s.makeSpecial(j); err != nil {
			return err
		}
		return s.finishInode(j, j.inode())
	}
	var fd int
	err := s.overExisting(j, func() (err error) {
		fd, err = dirfd.Open(j.dir.fd, j.node.Name(), unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, j.attrs.Mode&0o777)
		return err
	})
	if err != nil {
		return err
	}
	err = write(fd)
	if err == nil {
		err = s.finishInode(j, dirfd.Inode{FD: fd})
	}
	return errors.Join(err, os.NewSyscallError("close", unix.Close(fd)))
}

// makeSpecial makes an inode that has no data.
func (s *Sink) makeSpecial(j *job) error {
	return s.overExisting(j, func() error {
		if j.entryType == layer.TypeSymlink {
			return os.NewSyscallError("symlinkat", unix.Symlinkat(j.link, j.dir.fd, j.node.Name()))
		}
		mode := view.FileType(j.entryType) | j.attrs.Mode&0o777
		return os.NewSyscallError("mknodat", unix.Mknodat(j.dir.fd, j.node.Name(), mode, int(unix.Mkdev(j.major, j.minor))))
	})
}

// overExisting removes a Flat directory's earlier file only when it is in the way,
// which saves looking for one.
func (s *Sink) overExisting(j *job, makeName func() error) error {
	err := makeName()
	if !s.isFlat() || !errors.Is(err, unix.EEXIST) {
		return err
	}
	if err := dirfd.RemoveAll(s.ctx, s.rootFD, j.dir.fd, j.node.Name()); err != nil {
		return err
	}
	return makeName()
}

func (s *Sink) finishInode(j *job, inode dirfd.Inode) error {
	if j.inheritsACL && j.entryType != layer.TypeSymlink {
		if err := inode.RemoveXattr(layer.AccessACL); err != nil {
			return err
		}
	}
	return s.setAttrs(j.node, inode, &j.attrs)
}

// createDevice does not queue its job, since later entries depend on whether the
// device was lost.
func (s *Sink) createDevice(j *job) (lost bool, err error) {
	err = s.makeSpecial(j)
	switch {
	case err == nil:
		return false, s.finishInode(j, j.inode())
	case isRefusal(err):
		return true, s.loseDevice(j.node, err)
	}
	return false, err
}

// loseDevice leaves nothing at n, since the device was to replace what is there.
func (s *Sink) loseDevice(n *tree.Node, cause error) error {
	if err := s.losses.add("the device", Loss{Kind: Devices, Path: n.Path(), Err: cause}); err != nil {
		return err
	}
	return s.Remove(n)
}

// spareName is one that no entry can have.
const spareName = layer.BookkeepingPrefix + "link"

// Link gives target's inode the name n, in place of whatever has it.
func (s *Sink) Link(target, n *tree.Node) error {
	if err := s.opts.Format.CheckName(n.Name()); err != nil {
		return err
	}
	if target.Lost() {
		return s.loseDevice(n, fmt.Errorf("a hard link to the lost device %q", target.Path()))
	}
	if err := s.workers.drain(); err != nil {
		return err
	}
	from, err := s.open(target.Parent())
	if err != nil {
		return err
	}
	defer from.hold().release()
	to, err := s.open(n.Parent())
	if err != nil {
		return err
	}
	err = unix.Linkat(from.fd, target.Name(), to.fd, n.Name(), 0)
	if !errors.Is(err, unix.EEXIST) {
		return os.NewSyscallError("linkat", err)
	}
	// Link first: the target may lie inside the directory that is in the way.
	if err := dirfd.RemoveAll(s.ctx, s.rootFD, to.fd, spareName); err != nil {
		return err
	}
	if err := unix.Linkat(from.fd, target.Name(), to.fd, spareName, 0); err != nil {
		return os.NewSyscallError("linkat", err)
	}
	err = s.Remove(n)
	if err == nil {
		err = os.NewSyscallError("renameat", unix.Renameat(to.fd, spareName, to.fd, n.Name()))
	}
	if err != nil {
		_ = unix.Unlinkat(to.fd, spareName, 0)
	}
	return err
}

// CopyUp copies a lower file to n. In a Flat directory it is there already.
func (s *Sink) CopyUp(n *tree.Node, lower tree.Lower) error {
	if s.isFlat() {
		return nil
	}
	file := fileOf(lower)
	attrs, err := s.lowerAttrs(n, file)
	if err != nil {
		return err
	}
	j, err := s.newJob(n, &file.Entry, attrs)
	if err != nil {
		return err
	}
	return s.create(&j, func(fd int) error {
		data, err := s.lowers.OpenData(file)
		if err != nil {
			return err
		}
		defer unix.Close(data)
		return s.copyData(fd, data, file.Size)
	})
}

// maxSharedLinks keeps sharing, which may double a link count, well below the
// 32,000 of the filesystem that allows fewest.
const maxSharedLinks = 8000

// share takes an entry of another directory, by a hard link if that is allowed.
func (s *Sink) share(j *job, e *layer.Entry) error {
	if e.Disk.Name != "" && e.Disk.Links <= maxSharedLinks {
		err := unix.Linkat(e.Disk.Dir, e.Disk.Name, j.dir.fd, j.node.Name(), 0)
		mustCopy := errors.Is(err, unix.EXDEV) || errors.Is(err, unix.EPERM) || errors.Is(err, unix.EMLINK)
		if !mustCopy {
			return os.NewSyscallError("linkat", err)
		}
	}
	return s.create(j, func(fd int) error { return s.copyData(fd, e.Disk.FD, e.Size) })
}
