package xattrscan

import (
	"cmp"
	"strings"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/layer/fault"
	"github.com/unionkit/unionkit/internal/layer/tarfile"
)

// tree finds the directories that are opaque without a marker: those whose name
// the same layer also deletes, or has used for something else.
type tree struct {
	root   node
	index  layer.Index
	opaque *node // the first one found
}

type node struct {
	name     string
	parent   *node
	children map[string]*node
	link     string // if the node is a symlink
	depth    int32
	dir      bool
	other    bool // the node is now something other than a directory
	hides    bool // what lower layers have by this name
}

func (n *node) path() string {
	if n.parent == nil {
		return ""
	}
	return layer.Join(n.parent.path(), n.name)
}

func (t *tree) add(entry *layer.Entry) error {
	if !entry.Stored() && entry.Kind != layer.Whiteout || entry.Path == "" {
		return nil
	}
	link := entry.Link
	if entry.Type == tarfile.TypeHardLink {
		link = t.symlinkText(entry.Link)
	}
	dir, base := layer.Split(entry.Path)
	parent, err := t.walk(dir, entry.Kind != layer.Whiteout)
	if err != nil || parent == nil {
		return err
	}
	n, err := t.child(parent, base)
	if err != nil {
		return err
	}
	t.makeDir(parent)
	switch {
	case entry.Kind == layer.Whiteout:
		if n.hides = true; n.dir {
			t.opaque = n
		}
	case entry.Type == tarfile.TypeDir:
		t.makeDir(n)
	default:
		n.dir, n.other, n.hides, n.children, n.link = false, true, true, nil, strings.Clone(link)
	}
	return t.index.AddBytes(len(link))
}

// makeDir makes directories of n and its implied parents.
func (t *tree) makeDir(n *node) {
	for ; n != nil && !n.dir; n = n.parent {
		n.dir, n.other, n.link = true, false, ""
		if n.hides {
			t.opaque = n
		}
	}
}

// walk returns the node of a parent directory. Without follow, it returns nil
// if something else is in the way.
func (t *tree) walk(dir string, follow bool) (*node, error) {
	n := &t.root
	for symlinks := 0; dir != ""; {
		var name string
		if name, dir, _ = strings.Cut(dir, "/"); name == "" || name == "." {
			continue
		}
		if name == ".." {
			n = cmp.Or(n.parent, n)
			continue
		}
		next, err := t.child(n, name)
		switch {
		case err != nil || next.other && !follow:
			return nil, err
		case next.link == "":
			n = next
			continue
		}
		if symlinks++; symlinks > layer.MaxSymlinks {
			return nil, fault.Damaged("too many levels of symbolic links")
		}
		if dir = next.link + "/" + dir; next.link[0] == '/' {
			n = &t.root
		}
	}
	return n, nil
}

// symlinkText returns the text of a hard link's target, if that is a symlink.
func (t *tree) symlinkText(target string) string {
	dir, base := layer.Split(target)
	if parent, err := t.walk(dir, true); err == nil && parent.children[base] != nil {
		return parent.children[base].link
	}
	return ""
}

func (t *tree) child(parent *node, name string) (*node, error) {
	if n := parent.children[name]; n != nil {
		return n, nil
	}
	if parent.children == nil {
		parent.children = map[string]*node{}
	}
	// A clone, so that the node does not keep a whole header alive.
	n := &node{name: strings.Clone(name), parent: parent, depth: parent.depth + 1}
	parent.children[n.name] = n
	return n, t.index.AddName(name, int(n.depth))
}
