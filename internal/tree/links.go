package tree

import (
	"errors"
	"fmt"
	"strings"
	"syscall"

	"github.com/unionkit/unionkit/internal/layer"
)

// A hard link's target may lie in a lower layer. A link to that inode would change
// the lower layer, so the file is copied up first. Its other names come along, or
// they would stay with the old inode. A name that is copied up still counts as the
// lower's: the layer's whiteouts delete it, wherever they stand.

// ErrLinkTarget is matched by every error in finding or copying up a hard link's target.
var ErrLinkTarget = errors.New("hard link to")

var errLinkToDir = layer.Damaged("the target is a directory")

func (t *Tree) addHardLink(n *Node, targetPath string) error {
	target, err := t.findTarget(targetPath)
	if err != nil {
		return fmt.Errorf("%w %q: %w", ErrLinkTarget, targetPath, err)
	}
	if target != n { // tar links a file to itself when told to archive it twice
		if err := t.store.Link(target, n); err != nil {
			return err
		}
	}
	switch target.state {
	case lost:
		return t.occupy(n, lost, "")
	case copiedUp:
		return t.occupy(n, file, target.knownLower().Entry().Link)
	}
	return t.occupy(n, file, target.link())
}

// findTarget returns the node of a hard link's target, copied up if need be.
func (t *Tree) findTarget(path string) (*Node, error) {
	if path == "" {
		return nil, errLinkToDir
	}
	dir, name := layer.Split(path)
	parent, err := t.resolve(dir, forLinkTarget)
	if err != nil {
		return nil, err
	}
	target, err := t.child(parent.node, name)
	switch {
	case err != nil:
		return nil, err
	case target.state == directory:
		return nil, errLinkToDir
	case target.state != untouched:
		return target, nil
	}
	lower, err := t.Lower(target)
	switch {
	case err != nil:
		return nil, err
	case isDir(lower):
		return nil, errLinkToDir
	case lower != nil:
		return target, t.copyUp(target, lower)
	case t.opts.LowersUnknown:
		return nil, fmt.Errorf("%w: the target is not in this layer", layer.ErrNeedsLowers)
	}
	return nil, fmt.Errorf("%w: %w", layer.ErrDamaged, syscall.ENOENT)
}

func (t *Tree) copyUp(n *Node, lower Lower) error {
	if err := t.makeDir(n.parent); err != nil {
		return err
	}
	n.state = copiedUp
	if err := t.store.CopyUp(n, lower); err != nil {
		return err
	}
	paths, err := lower.LinkedPaths()
	if err != nil {
		return err
	}
	for _, path := range paths {
		if err := t.copyUpName(n, path); err != nil {
			return err
		}
	}
	return nil
}

// copyUpName links one more of a lower file's names to its copy, unless the layer
// has put something else there or on the way there.
func (t *Tree) copyUpName(target *Node, path string) error {
	n := t.root
	for name := range strings.SplitSeq(path, "/") {
		var err error
		n, err = t.child(n, name)
		if err != nil || n.replaced {
			return err
		}
	}
	if n.state != untouched {
		return nil
	}
	lower, err := t.Lower(n)
	if err != nil || lower == nil {
		return err
	}
	if err := t.makeDir(n.parent); err != nil {
		return err
	}
	n.state = copiedUp
	return t.store.Link(target, n)
}
