package tree

import (
	"iter"
	"slices"
	"strings"
)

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
