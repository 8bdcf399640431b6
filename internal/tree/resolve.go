package tree

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"syscall"

	"github.com/unionkit/unionkit/internal/layer"
)

// A path is resolved as the kernel would resolve it in the finished tree, with
// the layer's root for "/", but against the nodes alone. So no symlink is ever
// followed on disk, and none can lead outside.

// purpose says why a path is resolved, which decides the symlinks that count.
type purpose uint8

const (
	// forEntry follows the layer's own symlinks, and those of the lowers that the
	// layer has not hidden so far.
	forEntry purpose = iota
	// forLinkTarget sees past the layer's whiteouts, as it would if they came later.
	forLinkTarget
	// forDeletion follows only the lowers' symlinks, and stops at the layer's own files.
	forDeletion
	// forFinalDeletion is forDeletion once it is known what other deletions hide through symlinks.
	forFinalDeletion
)

func (p purpose) isDeletion() bool { return p == forDeletion || p == forFinalDeletion }

var (
	errReservedName = layer.Unrepresentable("a symlink leads to a name that is reserved for whiteouts")
	errSymlinkLoop  = fmt.Errorf("%w: %w", layer.ErrDamaged, syscall.ELOOP)
	errOwnFile      = errors.New("the layer has a file on the way")
)

// position is how far a path has been resolved.
type position struct {
	node *Node
	// hiddenFrom is the depth from which the layer hides the lowers, or 0.
	hiddenFrom int32
	symlinks   int
}

// resolver remembers where symlinks led, since a chain of long ones takes 65,000
// steps. A layer that keeps changing them runs out of its allowance of steps.
type resolver struct {
	targets map[symlinkUse]position // position.symlinks counts only from that link on

	// The previous entry's parent, which the next one usually shares.
	lastDir    string
	lastParent *Node

	entries, steps int64
	followed       int64 // symlinks, in all
}

type symlinkUse struct {
	symlink *Node
	why     purpose
}

const (
	freeSteps     = 1 << 21
	stepsPerEntry = 64
	// maxTargets bounds the memory of the resolver.
	maxTargets = 4096
)

// forget must be called when n becomes or ceases to be a symlink, or is hidden.
func (r *resolver) forget(n *Node) {
	if n.walked || n.parent == nil {
		r.targets, r.lastParent = nil, nil
	}
}

// resolveParent returns the node of the directory in which an entry belongs.
func (t *Tree) resolveParent(dir string) (*Node, error) {
	r := &t.resolver
	if r.lastParent != nil && dir == r.lastDir {
		return r.lastParent, nil
	}
	at, err := t.resolve(dir, forEntry)
	if err != nil {
		return nil, err
	}
	r.lastDir, r.lastParent = dir, at.node
	return at.node, nil
}

// resolve follows a path from the root, its last component included.
func (t *Tree) resolve(path string, why purpose) (position, error) {
	return t.walk(position{node: t.root}, path, why)
}

func (t *Tree) walk(at position, path string, why purpose) (position, error) {
	for name := range strings.SplitSeq(path, "/") {
		var err error
		switch name {
		case "", ".":
		case "..":
			at = at.up()
		default:
			at, err = t.step(at, name, why)
		}
		if err != nil {
			return at, err
		}
	}
	return at, nil
}

func (at position) up() position {
	if at.node.parent != nil {
		at.node = at.node.parent
	}
	if at.node.depth < at.hiddenFrom {
		at.hiddenFrom = 0
	}
	return at
}

// step goes from a directory to a name in it, and on if that is a symlink.
func (t *Tree) step(dir position, name string, why purpose) (position, error) {
	if why != forLinkTarget && !t.opts.AnyName && strings.HasPrefix(name, layer.WhiteoutPrefix) {
		return dir, errReservedName
	}
	n, err := t.child(dir.node, name)
	if err != nil {
		return dir, err
	}
	n.walked = true
	if why.isDeletion() && n.isOwnFile() {
		return dir, errOwnFile
	}
	next := dir
	next.node = n
	if next.hiddenFrom == 0 && t.hides(n, why) {
		next.hiddenFrom = n.depth
	}
	link, err := t.symlinkAt(next, why)
	if err != nil || link == "" {
		return next, err
	}
	return t.follow(dir, symlinkUse{n, why}, link)
}

// symlinkAt returns the text of the symlink that counts at a position, or "".
func (t *Tree) symlinkAt(at position, why purpose) (string, error) {
	n := at.node
	if n.state != untouched && n.state != copiedUp {
		return n.link(), nil
	}
	if at.hiddenFrom > 0 {
		return "", nil
	}
	if t.opts.LowersUnknown && !why.isDeletion() {
		return "", t.guessParent(n) // that it is no symlink, even if it is listed later
	}
	lower, err := t.Lower(n)
	if why.isDeletion() && errors.Is(err, fs.ErrPermission) {
		return "", nil // Finish looks again, unless the layer has made that needless
	}
	if err != nil || !isSymlink(lower) {
		return "", err
	}
	return lower.Entry().Link, nil
}

// follow resolves the text of a symlink that lies in dir.
func (t *Tree) follow(dir position, use symlinkUse, link string) (position, error) {
	r := &t.resolver
	r.followed++
	target, known := r.targets[use]
	if !known {
		var err error
		target, err = t.walkLink(dir, link, use.why)
		if err != nil {
			return dir, err
		}
		target.symlinks -= dir.symlinks
		if r.targets == nil || len(r.targets) == maxTargets {
			r.targets = map[symlinkUse]position{}
		}
		r.targets[use] = target
	}
	target.symlinks += dir.symlinks
	if target.symlinks > layer.MaxSymlinks {
		return dir, errSymlinkLoop
	}
	return target, nil
}

func (t *Tree) walkLink(dir position, link string, why purpose) (position, error) {
	if dir.symlinks == layer.MaxSymlinks {
		return dir, errSymlinkLoop
	}
	r := &t.resolver
	r.steps += int64(strings.Count(link, "/")) + 1
	if r.steps > freeSteps+stepsPerEntry*r.entries {
		return dir, fmt.Errorf("%w: the layer's symlinks take over %d steps for each entry to follow", layer.ErrLimit, stepsPerEntry)
	}
	start := dir
	start.symlinks++
	if link[0] == '/' {
		start.node, start.hiddenFrom = t.root, 0
	}
	return t.walk(start, link, why)
}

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
