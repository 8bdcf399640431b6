package tree

import (
	"iter"
	"slices"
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

// A directory's children are in a list, newest first. Most tars are sorted, so a name
// is usually that of the newest child or comes after all of them, and one comparison
// settles a lookup. A directory gets a map only when a lookup has to go far down its
// list. That makes a scan a fifth quicker than a map of all names would.

// A lookup builds the map if it has tried longestSearch children. It does so sooner
// if it finds the name, since a layer can have that lookup repeated in every path.
const (
	longestSearch           = 128
	longestSuccessfulSearch = 8
)

// findChild returns the child of the given name, or nil.
func (n *Node) findChild(name string) *Node {
	if n.details != nil && n.details.children != nil {
		return n.details.children[name]
	}
	if n.firstChild == nil || !n.unsorted && name > n.firstChild.name {
		return nil
	}
	found, tried := n.firstChild, 1
	for found != nil && found.name != name && tried <= longestSearch {
		found = found.nextSibling
		tried++
	}
	if found == nil || tried <= longestSuccessfulSearch {
		return found
	}
	children := map[string]*Node{}
	for child := n.firstChild; child != nil; child = child.nextSibling {
		children[child.name] = child
	}
	n.ensureDetails().children = children
	return children[name]
}

// child returns the node for a name in parent, making one if there is none.
func (t *Tree) child(parent *Node, name string) (*Node, error) {
	n := parent.findChild(name)
	if n != nil {
		return n, nil
	}
	if err := t.opts.Budget.AddName(name, parent.Depth()+1); err != nil {
		return nil, err
	}
	// A clone, so that the node does not keep a whole header alive.
	n = &Node{name: strings.Clone(name), parent: parent, nextSibling: parent.firstChild, depth: parent.depth + 1}
	if n.nextSibling != nil && name < n.nextSibling.name {
		parent.unsorted = true
	}
	parent.firstChild = n
	if parent.details != nil && parent.details.children != nil {
		parent.details.children[n.name] = n
	}
	return n, nil
}

// Holds reports whether the layer has something called name in the directory.
func (n *Node) Holds(name string) bool {
	child := n.findChild(name)
	return child != nil && child.IsStored()
}

// Children yields the nodes in a directory, newest first.
func (n *Node) Children() iter.Seq[*Node] {
	return func(yield func(*Node) bool) {
		child := n.firstChild
		for child != nil && yield(child) {
			child = child.nextSibling
		}
	}
}

// unfinishedChildren returns the children that Finish must visit, in order of name.
func (n *Node) unfinishedChildren() []*Node {
	var children []*Node
	for child := range n.Children() {
		if child.state != file {
			children = append(children, child)
		}
	}
	slices.SortFunc(children, func(a, b *Node) int { return strings.Compare(a.name, b.name) })
	return children
}
