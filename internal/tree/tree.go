// Package tree holds the rules for what a layer's entries mean. It makes no system
// calls: it asks a Lower what lies beneath the layer, and tells a Store what to do.
//
// A Tree has a Node for each path that the layer has mentioned. An entry takes
// effect when it is added: its parent is resolved through symlinks, inside the
// root, and it replaces whatever the layer had put at its path. A whiteout or a
// marker is only recorded. Those take effect in Finish, as do the attributes of
// directories, which is why their place among the entries cannot matter.
//
// resolve.go follows paths and hard links, whiteouts.go records whiteouts and markers,
// and finish.go ends the layer.
package tree

import (
	"context"
	"errors"
	"fmt"

	"github.com/unionkit/unionkit/internal/layer"
)

// Lower is a file that the layers beneath show.
type Lower interface {
	// Entry gives the file's type and attributes.
	Entry() *layer.Entry
	// Lookup returns what a directory shows as name, or nil.
	Lookup(name string) (Lower, error)
	// Names lists a directory.
	Names() ([]string, error)
	// LinkedPaths returns the paths that must be copied up together with the file
	// if they are to stay one inode. It may include the file's own.
	LinkedPaths() ([]string, error)
	// Footprint estimates the memory that the Lower takes.
	Footprint() int
}

// Store carries out what a Tree decides. A node's parent is always a directory
// that the Store has been told to make.
type Store interface {
	// SetDirAttrs gives the attributes of a directory that the layer lists. It comes
	// before MakeDir if there is no such directory yet.
	SetDirAttrs(n *Node, attrs layer.Attrs) error
	MakeDir(n *Node) error
	// Create makes anything but a directory or a hard link, at a name that the
	// layer has left free. It may leave a device out, and then reports it lost.
	Create(n *Node, e *layer.Entry) (lost bool, err error)
	// Link gives target the name n, in place of whatever has it. The target may
	// lie inside n, or be lost.
	Link(target, n *Node) error
	// CopyUp brings a lower file into the layer, so that it can be linked to.
	CopyUp(n *Node, lower Lower) error
	// Remove takes away what the Store has put at n, with all that is in it.
	Remove(n *Node) error
	// MakeRoom is Remove when Create follows, so it may leave the replacing to that.
	MakeRoom(n *Node) error

	// Finish calls EnterDir and LeaveDir for each directory, around the calls for
	// what is in it.
	EnterDir(dir Dir) error
	LeaveDir(dir Dir) error
	// Hide deletes what the lower layers show at n. Unless certain, they may show
	// nothing.
	Hide(n *Node, certain bool) error
}

// Options describe what the layer is applied to.
type Options struct {
	// Lower is the root of the layers beneath, or nil.
	Lower Lower
	// LowersUnknown says that there may be layers beneath although Lower is nil.
	LowersUnknown bool
	// GuessParents then allows a directory that the layer uses without listing it first.
	GuessParents bool
	// InPlace says that Lower is the very directory that the Store changes. The
	// Store is then told to make a directory before anything is looked up in it,
	// which lets it open one that denies its owner access.
	InPlace bool
	// ApplyRoot takes the root's entry, which is otherwise passed over.
	ApplyRoot bool
	// AnyName says that the entries come from directories, where no name is reserved.
	AnyName bool

	Budget    *layer.Budget
	Irregular *layer.Irregularities
}

// Tree is a layer.Sink for one layer. Its methods are for one goroutine.
type Tree struct {
	ctx   context.Context
	store Store
	opts  Options

	root *Node

	resolver resolver
	indirect indirectDeletions

	guessedParents bool
	firstOpaque    *Node
}

// New returns the Tree of a layer with no entries. The Store's root must exist.
func New(ctx context.Context, store Store, opts Options) *Tree {
	root := &Node{state: directory, made: true, lookedUp: true, details: &details{lower: opts.Lower}}
	return &Tree{ctx: ctx, store: store, opts: opts, root: root}
}

// Root returns the root's node.
func (t *Tree) Root() *Node { return t.root }

// GuessedParents reports whether, with the lowers unknown, the layer has used a
// directory without listing it first. It is complete after Finish.
func (t *Tree) GuessedParents() bool { return t.guessedParents }

// guessParent takes n for a plain directory, although the lowers are unknown.
func (t *Tree) guessParent(n *Node) error {
	t.guessedParents = true
	if t.opts.GuessParents {
		return nil
	}
	return fmt.Errorf("%w: the layer uses the directory %q without listing it first; give Lowers, or set Base if nothing lies below, "+
		"or GuessParents", layer.ErrNeedsLowers, n.Path())
}

// FirstOpaque returns the first directory found to be opaque without a marker, or
// nil: the layer also deletes its name, or has used that for something else. A
// directory that only holds whiteouts counts, since a tar that is served as it is
// would show it.
func (t *Tree) FirstOpaque() *Node { return t.firstOpaque }

// Add takes the layer's next entry.
func (t *Tree) Add(e *layer.Entry) error {
	t.resolver.entries++
	switch {
	case e.Kind == layer.Whiteout || e.Kind == layer.Opaque:
		return t.addDeletion(deletion{e.Kind, e.Path})
	case !e.Stored(), e.Path == "" && !t.opts.ApplyRoot:
		return nil
	case e.Path == "":
		return t.addDir(t.root, e)
	}
	n, err := t.nodeFor(e)
	switch {
	case errors.Is(err, errReservedName):
		return t.opts.Irregular.Tolerate(e.Path, err)
	case err != nil:
		return err
	case e.Type == layer.TypeDir:
		return t.addDir(n, e)
	case e.Type == layer.TypeHardLink:
		return t.addHardLink(n, e.Link)
	}
	return t.addFile(n, e)
}

// nodeFor returns the node for an entry, having made its parents.
func (t *Tree) nodeFor(e *layer.Entry) (*Node, error) {
	dir, name := layer.Split(e.Path)
	var parent *Node
	var err error
	if e.Kind == layer.Bookkeeping { // a pseudo-link, which is kept until Finish
		parent, err = t.child(t.root, dir)
	} else {
		parent, err = t.resolveParent(dir)
	}
	if err != nil {
		return nil, err
	}
	if err := t.claimDir(parent); err != nil {
		return nil, err
	}
	return t.child(parent, name)
}

func (t *Tree) addDir(n *Node, e *layer.Entry) error {
	if err := t.removeFile(n); err != nil {
		return err
	}
	n.listed = true
	if err := t.store.SetDirAttrs(n, e.Attrs); err != nil {
		return err
	}
	return t.claimDir(n)
}

func (t *Tree) addFile(n *Node, e *layer.Entry) error {
	if n.IsStored() {
		if err := t.store.MakeRoom(n); err != nil {
			return err
		}
	}
	if err := t.occupy(n, file, e.Link); err != nil {
		return err
	}
	isLost, err := t.store.Create(n, e)
	if isLost {
		n.state = lost
	}
	return err
}

// claimDir makes n, and its parents, directories of this layer.
func (t *Tree) claimDir(n *Node) error {
	if n.state == directory {
		return nil
	}
	if err := t.claimDir(n.parent); err != nil {
		return err
	}
	if err := t.removeFile(n); err != nil {
		return err
	}
	if isSymlink(n.knownLower()) {
		t.resolver.forget(n)
	}
	n.state = directory
	t.noteIfOpaque(n)
	return t.makeDir(n)
}

// removeFile makes room for a directory.
func (t *Tree) removeFile(n *Node) error {
	if n.state != file && n.state != copiedUp {
		return nil
	}
	t.resolver.forget(n)
	n.state = untouched
	if n.details != nil {
		n.details.link = ""
	}
	return t.store.Remove(n)
}

// makeDir has the Store make n and its parents, without claiming them: a whiteout
// may still delete them.
func (t *Tree) makeDir(n *Node) error {
	if n.made {
		return nil
	}
	if err := t.makeDir(n.parent); err != nil {
		return err
	}
	if err := t.store.MakeDir(n); err != nil {
		return err
	}
	n.made = true
	return nil
}

func (t *Tree) noteIfOpaque(n *Node) {
	isDir := n.state == directory || n.holdsWhiteout
	if t.firstOpaque == nil && isDir && (n.deleted || n.replaced) {
		t.firstOpaque = n
	}
}

// Discard is a Store that does nothing, for a caller who only asks the Tree.
type Discard struct{}

//revive:disable:exported Store documents these.

func (Discard) SetDirAttrs(*Node, layer.Attrs) error     { return nil }
func (Discard) MakeDir(*Node) error                      { return nil }
func (Discard) Create(*Node, *layer.Entry) (bool, error) { return false, nil }
func (Discard) Link(*Node, *Node) error                  { return nil }
func (Discard) CopyUp(*Node, Lower) error                { return nil }
func (Discard) Remove(*Node) error                       { return nil }
func (Discard) MakeRoom(*Node) error                     { return nil }
func (Discard) EnterDir(Dir) error                       { return nil }
func (Discard) LeaveDir(Dir) error                       { return nil }
func (Discard) Hide(*Node, bool) error                   { return nil }
