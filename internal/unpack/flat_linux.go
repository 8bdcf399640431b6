package unpack

// This file has what it takes to write over a tree that is there already, as Flat does.

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tree"
)

// spareName returns a name that no entry can have, for what is about to replace name.
// It is always the same, so the next attempt finds what a killed one has left.
func spareName(name string) string {
	sum := sha256.Sum256([]byte(name))
	return fmt.Sprintf("%snew-%x", layer.BookkeepingPrefix, sum[:8])
}

// replace has create make an inode beside name, and then renames it. So the name has
// the old file or the whole new one at every moment.
func (s *Sink) replace(dir int, name string, create func(spare string) error) error {
	spare := spareName(name)
	if err := dirfd.RemoveAll(s.ctx, s.rootFD, dir, spare); err != nil { // which also refuses another mount
		return err
	}
	// A rename between two names of one inode leaves both.
	defer func() { _ = unix.Unlinkat(dir, spare, 0) }()
	if err := create(spare); err != nil {
		return err
	}
	err := unix.Renameat(dir, spare, dir, name)
	if errors.Is(err, unix.EISDIR) {
		if err := dirfd.RemoveAll(s.ctx, s.rootFD, dir, name); err != nil {
			return err
		}
		err = unix.Renameat(dir, spare, dir, name)
	}
	if errors.Is(err, unix.EBUSY) {
		return dirfd.ErrOtherMount
	}
	return os.NewSyscallError("renameat", err)
}

// removeOthers empties a Flat directory of all that this layer has not put there.
func (s *Sink) removeOthers(n *tree.Node, fd int) error {
	names, err := dirfd.List(fd)
	if err != nil {
		return err
	}
	for _, name := range names {
		// A disk that ignores case may list the layer's own files in another spelling.
		if n.Holds(name) || s.spellings != nil && !s.spellings[spelling{n, name}] {
			continue
		}
		if err := dirfd.RemoveAll(s.ctx, s.rootFD, fd, name); err != nil {
			return err
		}
	}
	return nil
}

var errFoldedName = layer.Unrepresentable("another file answers to this name, since the filesystem ignores case; use one that does not")

// spelling is a name that a directory is known to have exactly so.
type spelling struct {
	dir  *tree.Node
	name string
}

// ignoresCase reports whether the root's filesystem does. Nothing but a trial tells.
func (s *Sink) ignoresCase() bool {
	const letters = 32
	name := layer.BookkeepingPrefix + strings.Repeat("a", letters)
	fd, err := dirfd.Open(s.rootFD, name, unix.O_RDONLY|unix.O_CREAT, 0o600)
	if err != nil {
		return false // if the layer needs to write here, it will say why it cannot
	}
	unix.Close(fd)
	// A new spelling each time, since the kernel may remember where an earlier one led.
	bits := fmt.Sprintf("%0*b", letters, rand.Uint32()|1)
	other := layer.BookkeepingPrefix + strings.NewReplacer("0", "a", "1", "A").Replace(bits)
	_, err = dirfd.Inode{FD: s.rootFD, Name: other}.Stat()
	_ = unix.Unlinkat(s.rootFD, name, 0)
	return err == nil
}

// learnSpellings notes the names that a directory had before the layer.
func (s *Sink) learnSpellings(n *tree.Node) error {
	if s.spellings == nil {
		return nil
	}
	dir, err := s.open(n)
	if err != nil {
		return err
	}
	names, err := dirfd.List(dir.fd)
	if err != nil {
		return err
	}
	for _, name := range names {
		s.spellings[spelling{n, name}] = true
		if err := s.opts.Budget.Remember(name); err != nil {
			return err
		}
	}
	return nil
}

// checkSpelling refuses to let n stand for a file whose name differs in case.
func (s *Sink) checkSpelling(n *tree.Node) error {
	own := spelling{n.Parent(), n.Name()}
	if s.spellings == nil || s.spellings[own] {
		return nil
	}
	if err := s.requireAbsent(n); err != nil {
		return err
	}
	s.spellings[own] = true
	return nil
}

// requireAbsent is for a name that nothing should answer to.
func (s *Sink) requireAbsent(n *tree.Node) error {
	if err := s.workers.drain(); err != nil {
		return err
	}
	dir, err := s.open(n.Parent())
	if err != nil {
		return err
	}
	_, err = dirfd.Inode{FD: dir.fd, Name: n.Name()}.Stat()
	switch {
	case err == nil:
		return errFoldedName
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENAMETOOLONG):
		return nil
	}
	return err
}
