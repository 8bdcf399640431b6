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
	size         int64
	data         []byte // of a queued file
}

func (s *Sink) newJob(n *tree.Node, e *layer.Entry, attrs layer.Attrs) (job, error) {
	if err := s.admit(e.Type, &attrs); err != nil {
		return job{}, err
	}
	if err := s.checkSpelling(n); err != nil {
		return job{}, err
	}
	dir, err := s.open(n.Parent())
	return job{
		node: n, dir: dir, entryType: e.Type, size: e.Size, inheritsACL: s.hasDefaultACL(n.Parent()),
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
	s.result.Size += e.Size // which TotalBytes bounds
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
	err := s.create(j, func(fd int) error { return writeWhole(fd, j.data) })
	if err != nil { // only then is the path worth building
		return layer.EntryError(j.node.Path(), err)
	}
	return nil
}

// create makes the job's inode, and has write fill it if it is a regular file.
func (s *Sink) create(j *job, write func(fd int) error) error {
	if !s.isFlat() {
		return explainTaken(s.createAs(j, j.node.Name(), write, func(fd int) error { return s.flush.closeOrPostpone(fd, j.size) }))
	}
	err := s.createAs(j, j.node.Name(), write, s.flush.closeFile)
	if !errors.Is(err, unix.EEXIST) { // trying first saves looking for an earlier file
		return err
	}
	waitAndClose := func(fd int) error { return s.flush.waitAndClose([]int{fd}) }
	return s.replace(j.dir.fd, j.node.Name(), func(spare string) error { return s.createAs(j, spare, write, waitAndClose) })
}

// explainTaken is for making a name that the layer has not used yet.
func explainTaken(err error) error {
	if errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("%w: %w", errFoldedName, err)
	}
	return err
}

// createAs leaves nothing under the name if it fails. It hands a file that has data
// to closeFile.
func (s *Sink) createAs(j *job, name string, write, closeFile func(fd int) error) error {
	if j.entryType != layer.TypeFile {
		if err := makeSpecial(j, name); err != nil {
			return err
		}
		return unlinkIfFailed(j.dir.fd, name, s.finishInode(j, dirfd.Inode{FD: j.dir.fd, Name: name}))
	}
	fd, err := dirfd.Open(j.dir.fd, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, j.attrs.Mode&0o777)
	if err != nil {
		return err
	}
	err = write(fd)
	if err == nil {
		err = s.finishInode(j, dirfd.Inode{FD: fd})
	}
	if err != nil || j.size == 0 {
		return unlinkIfFailed(j.dir.fd, name, errors.Join(err, closeFD(fd)))
	}
	return closeFile(fd)
}

func unlinkIfFailed(dir int, name string, err error) error {
	if err != nil {
		_ = unix.Unlinkat(dir, name, 0)
	}
	return err
}

const mknodCall = "mknodat"

// makeSpecial makes an inode that has no data.
func makeSpecial(j *job, name string) error {
	if j.entryType == layer.TypeSymlink {
		return os.NewSyscallError("symlinkat", unix.Symlinkat(j.link, j.dir.fd, name))
	}
	mode := view.FileType(j.entryType) | j.attrs.Mode&0o777
	return os.NewSyscallError(mknodCall, unix.Mknodat(j.dir.fd, name, mode, int(unix.Mkdev(j.major, j.minor))))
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
	err = s.create(j, nil)
	var failed *os.SyscallError
	if errors.As(err, &failed) && failed.Syscall == mknodCall && isRefusal(err) {
		return true, s.loseDevice(j.node, err)
	}
	return false, err
}

// loseDevice leaves nothing at n, since the device was to replace what is there.
func (s *Sink) loseDevice(n *tree.Node, cause error) error {
	if err := s.losses.add("the device", Loss{Kind: Devices, Path: n.Path(), Err: cause}); err != nil {
		return err
	}
	if !s.mayBeTaken(n) {
		return nil
	}
	return s.Remove(n)
}

// mayBeTaken reports whether a file that answers to n's name is one to replace.
func (s *Sink) mayBeTaken(n *tree.Node) bool { return s.isFlat() || n.Parent().Holds(n.Name()) }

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
	if err := s.checkSpelling(n); err != nil {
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
	linkAs := func(name string) error {
		return os.NewSyscallError("linkat", unix.Linkat(from.fd, target.Name(), to.fd, name, 0))
	}
	err = linkAs(n.Name())
	if !errors.Is(err, unix.EEXIST) || !s.mayBeTaken(n) {
		return explainTaken(err)
	}
	return s.replace(to.fd, n.Name(), func(spare string) error {
		if err := linkAs(spare); err != nil { // first, since the target may lie inside what is in the way
			return err
		}
		return s.MakeRoom(n)
	})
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
