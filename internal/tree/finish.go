package tree

import (
	"errors"
	"io/fs"

	"github.com/unionkit/unionkit/internal/layer"
)

// Dir is a directory of the finished layer.
type Dir struct {
	Node *Node
	// Hidden says that the layer hides the lower directory itself: by a whiteout or
	// a file at its path, or through a parent.
	Hidden bool
	// Emptied says that nothing of the lowers may show in the directory. Opaque says
	// that it has a marker, or that its own name was deleted or replaced.
	Emptied, Opaque bool
	// Inherits is the lower directory whose attributes this one keeps, because the
	// layer neither lists nor hides it. Otherwise it is nil.
	Inherits Lower
}

// Finish gives effect to the whiteouts and markers, and hands each directory to
// the Store from the leaves up: filling a directory changes its time, and may need
// permissions that it is about to lose.
func (t *Tree) Finish() error {
	pseudoLinks := t.root.findChild(layer.PseudoLinkDir)
	if pseudoLinks != nil && pseudoLinks.made && !t.opts.AnyName {
		if err := t.discard(pseudoLinks); err != nil {
			return err
		}
	}
	if err := t.setIndirectDeletions(); err != nil {
		return err
	}
	if t.root.hasMarker {
		if err := t.spreadRootMarker(); err != nil {
			return err
		}
	}
	return t.finishDir(t.root, false)
}

func (t *Tree) discard(n *Node) error {
	t.forgetContents(n)
	return t.store.Remove(n)
}

func (t *Tree) finishDir(n *Node, hidden bool) error {
	dir, err := t.describe(n, hidden)
	if err == nil {
		err = t.store.EnterDir(dir)
	}
	if err != nil {
		return layer.EntryError(n.Path(), err)
	}
	for _, child := range n.unfinishedChildren() {
		if err := t.finishChild(child, dir.Emptied); err != nil {
			return err
		}
	}
	if err := t.store.LeaveDir(dir); err != nil {
		return layer.EntryError(n.Path(), err)
	}
	return nil
}

func (t *Tree) describe(n *Node, hidden bool) (Dir, error) {
	dir := Dir{Node: n, Hidden: hidden, Emptied: hidden || n.hasMarker, Opaque: n.hasMarker || n.deleted || n.replaced}
	if n.listed || hidden {
		return dir, nil
	}
	if t.opts.LowersUnknown && n != t.root {
		return dir, t.guessParent(n)
	}
	lower, err := t.Lower(n)
	if isDir(lower) {
		dir.Inherits = lower
	}
	return dir, err
}

func (t *Tree) finishChild(n *Node, parentEmptied bool) error {
	if err := t.ctx.Err(); err != nil {
		return err
	}
	hidden := parentEmptied || n.deleted || n.replaced
	isDir, err := t.endsAsDir(n, hidden)
	switch {
	case err != nil:
	case isDir:
		err = t.makeDir(n)
	case hidden:
		err = t.deleteName(n, parentEmptied)
	}
	if err != nil {
		return layer.EntryError(n.Path(), err)
	}
	if isDir {
		return t.finishDir(n, hidden)
	}
	return nil
}

// endsAsDir reports whether the finished layer has a directory at n.
func (t *Tree) endsAsDir(n *Node, hidden bool) (bool, error) {
	if n.state == copiedUp && hidden {
		if err := t.removeFile(n); err != nil {
			return false, err
		}
	}
	switch {
	case n.state != untouched:
		return n.state == directory, nil
	case hidden:
		// Whiteouts under a deleted directory are stale; a marker means a new one.
		return n.holdsMarker, nil
	case n.made:
		return true, nil
	case n.holdsMarker || n.holdsWhiteout:
		// Deletions under a lower file hide nothing, and must not replace it.
		lower, err := t.Lower(n)
		return lower == nil || isDir(lower), err
	}
	return false, nil
}

// deleteName leaves nothing visible at n.
func (t *Tree) deleteName(n *Node, parentEmptied bool) error {
	if n.made { // for a copy-up or a lookup only
		if err := t.discard(n); err != nil {
			return err
		}
	}
	if parentEmptied {
		return nil
	}
	n.replaced = false // by a lost device, which still hides the lower file
	lower, err := t.Lower(n)
	switch {
	case t.opts.LowersUnknown || errors.Is(err, fs.ErrPermission):
		return t.store.Hide(n, false)
	case err != nil || lower == nil:
		return err
	}
	return t.store.Hide(n, true)
}
