package tree

import (
	"strings"

	"github.com/unionkit/unionkit/internal/layer"
)

// state says what the layer has put at a path.
type state uint8

const (
	untouched state = iota
	directory       // listed or implied
	file            // anything else
	copiedUp        // a lower layer's file, here so that a hard link can share it
	lost            // a device that could not be made
)

// Node is a path that the layer has mentioned. Name, Parent, Depth and Path never
// change, so any goroutine may call them.
type Node struct {
	name                    string
	parent                  *Node
	firstChild, nextSibling *Node
	details                 *details
	depth                   int32
	state                   state

	deleted   bool // by a whiteout
	replaced  bool // by a file, even if a directory has since replaced that
	hasMarker bool // an opaque one
	listed    bool // as a directory with attributes
	made      bool // as a directory in the Store

	holdsMarker   bool // here or further down
	holdsWhiteout bool // further down

	lookedUp bool // in the lower layers
	walked   bool // on the way to another path
	unsorted bool // its children were not made in order of name
}

// details is what most nodes can do without.
type details struct {
	link     string // the text of the layer's own symlink
	lower    Lower
	children map[string]*Node // see findChild
}

const detailsBytes = 48

func (n *Node) ensureDetails() *details {
	if n.details == nil {
		n.details = new(details)
	}
	return n.details
}

// Name returns the last component of the path.
func (n *Node) Name() string { return n.name }

// Parent returns nil for the root.
func (n *Node) Parent() *Node { return n.parent }

// Depth returns the number of components in the path.
func (n *Node) Depth() int { return int(n.depth) }

// Path returns the path, which holds no symlink. The root's is ".".
func (n *Node) Path() string {
	if n.parent == nil {
		return "."
	}
	names := make([]string, n.depth)
	for ; n.parent != nil; n = n.parent {
		names[n.depth-1] = n.name
	}
	return strings.Join(names, "/")
}

// Lost reports whether n is a device that the Store has left out.
func (n *Node) Lost() bool { return n.state == lost }

// IsStored reports whether the Store has something at n.
func (n *Node) IsStored() bool { return n.state == file || n.state == copiedUp || n.made }

func (n *Node) isOwnFile() bool { return n.state == file || n.state == lost }

func (n *Node) link() string {
	if n.details == nil {
		return ""
	}
	return n.details.link
}

func (n *Node) knownLower() Lower {
	if n.details == nil {
		return nil
	}
	return n.details.lower
}

func isDir(lower Lower) bool { return lower != nil && lower.Entry().Type == layer.TypeDir }

func isSymlink(lower Lower) bool { return lower != nil && lower.Entry().Type == layer.TypeSymlink }

// occupy records that something other than a directory is at n now.
func (t *Tree) occupy(n *Node, s state, link string) error {
	t.forgetContents(n)
	n.state, n.replaced = s, true
	if link == "" {
		return nil
	}
	n.ensureDetails().link = strings.Clone(link)
	return t.opts.Budget.AddSymlink(link)
}

// forgetContents drops all that is known of n but whether the layer hides it.
func (t *Tree) forgetContents(n *Node) {
	t.resolver.forget(n)
	n.firstChild, n.details, n.state, n.unsorted = nil, nil, untouched, false
	n.hasMarker, n.listed, n.made, n.lookedUp = false, false, false, false
	n.holdsMarker, n.holdsWhiteout = false, false
}

// Lower returns what the lower layers show at n, or nil, as if the layer had no
// whiteouts or markers.
func (t *Tree) Lower(n *Node) (Lower, error) {
	if n.replaced {
		return nil, nil
	}
	if n.lookedUp {
		return n.knownLower(), nil
	}
	dir, err := t.Lower(n.parent)
	if err != nil {
		return nil, err
	}
	if !isDir(dir) {
		n.lookedUp = true
		return nil, nil
	}
	if err := t.ctx.Err(); err != nil {
		return nil, err
	}
	if t.opts.InPlace {
		if err := t.makeDir(n.parent); err != nil {
			return nil, err
		}
	}
	lower, err := dir.Lookup(n.name)
	if err != nil {
		return nil, err
	}
	n.lookedUp = true
	if lower == nil {
		return nil, nil
	}
	n.ensureDetails().lower = lower
	return lower, t.opts.Budget.AddBytes(detailsBytes + lower.Footprint())
}
