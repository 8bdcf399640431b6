package tree

import (
	"errors"
	"fmt"
	"strings"

	"github.com/unionkit/unionkit/internal/layer"
)

// Whiteouts and markers, together called deletions, hide what the lowers have.
//
// A deletion follows a lower's symlink unless the layer replaces or deletes that
// symlink, which a later entry can do. So a deletion that meets no symlink is final at
// once, while one that does is indirect: it is resolved again in Finish. Until
// then it hides its target provisionally, so that later entries do not go through
// a symlink that it deletes.

// deletion is a whiteout of path, or a marker in the directory path.
type deletion struct {
	kind layer.Kind
	path string
}

// deletionTarget is a deletion whose path has been resolved.
type deletionTarget struct {
	kind layer.Kind
	node *Node // nil if the deletion is ignored
}

type indirectDeletions struct {
	deletions []deletion
	seen      map[deletion]bool
	// hiding counts the deletions that provisionally hide each node.
	hiding map[deletionTarget]int
}

const indirectDeletionBytes = 192

// hides reports whether a whiteout of n, or a marker beside it, counts for the purpose.
func (t *Tree) hides(n *Node, why purpose) bool {
	hiding := t.indirect.hiding
	switch {
	case why == forLinkTarget:
		return false
	case n.deleted || n.parent.hasMarker:
		return true
	case why == forDeletion || len(hiding) == 0:
		return false
	}
	return hiding[deletionTarget{layer.Whiteout, n}] > 0 || hiding[deletionTarget{layer.Opaque, n.parent}] > 0
}

func (t *Tree) addDeletion(d deletion) error {
	if d.path == "" && t.opts.LowersUnknown {
		return fmt.Errorf("%w: no kernel obeys a marker in the root, so each lower name needs a whiteout", layer.ErrNeedsLowers)
	}
	target, isIndirect, err := t.resolveDeletion(d, forDeletion)
	if err != nil {
		return err
	}
	if !isIndirect {
		t.setDeletion(target)
		return nil
	}
	indirect := &t.indirect
	if indirect.seen[d] {
		return nil
	}
	if indirect.seen == nil {
		indirect.seen, indirect.hiding = map[deletion]bool{}, map[deletionTarget]int{}
	}
	d.path = strings.Clone(d.path)
	indirect.seen[d] = true
	indirect.deletions = append(indirect.deletions, d)
	t.hideProvisionally(target, +1)
	return t.opts.Budget.AddBytes(indirectDeletionBytes + len(d.path))
}

// resolveDeletion finds the node that a deletion hides. A deletion under one of the layer's
// own files, or behind a symlink that leads nowhere, has none.
func (t *Tree) resolveDeletion(d deletion, why purpose) (target deletionTarget, isIndirect bool, err error) {
	dir, name := d.path, ""
	if d.kind == layer.Whiteout {
		dir, name = layer.Split(d.path)
	}
	followed := t.resolver.followed
	at, err := t.resolve(dir, why)
	isIndirect = t.resolver.followed != followed
	switch {
	case errors.Is(err, errOwnFile) || errors.Is(err, errSymlinkLoop) || errors.Is(err, errReservedName):
		return deletionTarget{}, isIndirect, nil
	case err != nil:
		return deletionTarget{}, false, err
	}
	target = deletionTarget{d.kind, at.node}
	if d.kind == layer.Whiteout {
		target.node, err = t.child(at.node, name)
	}
	return target, isIndirect, err
}

func (t *Tree) hideProvisionally(target deletionTarget, change int) {
	if target.node != nil {
		t.indirect.hiding[target] += change
		t.resolver.forget(target.node)
	}
}

// setDeletion makes a deletion final.
func (t *Tree) setDeletion(target deletionTarget) {
	n := target.node
	if n == nil {
		return
	}
	t.resolver.forget(n)
	if target.kind == layer.Opaque {
		n.hasMarker = true
		for ; n != nil && !n.holdsMarker; n = n.parent {
			n.holdsMarker = true
		}
		return
	}
	n.deleted = true
	t.noteIfOpaque(n)
	for n = n.parent; n != nil && !n.holdsWhiteout; n = n.parent {
		n.holdsWhiteout = true
		t.noteIfOpaque(n)
	}
}

// setIndirectDeletions resolves the indirect deletions twice: to learn what they hide now
// that all entries are in, and again so that none follows a symlink that another
// deletes. Neither pass depends on their order.
func (t *Tree) setIndirectDeletions() error {
	indirect := &t.indirect
	targets := make([]deletionTarget, len(indirect.deletions))
	clear(indirect.hiding)
	for i, d := range indirect.deletions {
		target, err := t.resolveAgain(d, forDeletion)
		if err != nil {
			return err
		}
		targets[i] = target
		t.hideProvisionally(target, +1)
	}
	for i, d := range indirect.deletions {
		t.hideProvisionally(targets[i], -1) // a deletion may delete the symlink that it came through
		final, err := t.resolveAgain(d, forFinalDeletion)
		if err != nil {
			return err
		}
		t.hideProvisionally(targets[i], +1)
		targets[i] = final
	}
	for _, target := range targets {
		t.setDeletion(target)
	}
	return nil
}

// resolveAgain is resolveDeletion for Finish, where no source names the entry in an
// error or watches the context.
func (t *Tree) resolveAgain(d deletion, why purpose) (deletionTarget, error) {
	target, _, err := t.resolveDeletion(d, why)
	err = errors.Join(err, t.ctx.Err())
	if err != nil {
		return deletionTarget{}, layer.EntryError(layer.TarName(d.kind, d.path), err)
	}
	return target, nil
}

// spreadRootMarker replaces a marker in the root, which kernels ignore, with a
// whiteout for every name.
func (t *Tree) spreadRootMarker() error {
	if t.opts.Lower != nil {
		names, err := t.opts.Lower.Names()
		if err != nil {
			return err
		}
		for _, name := range names {
			if _, err := t.child(t.root, name); err != nil {
				return err
			}
		}
	}
	for n := t.root.firstChild; n != nil; n = n.nextSibling {
		n.deleted = true
	}
	t.root.hasMarker = false
	return nil
}
