package unpack

// This file decides what a layer directory must hold, beyond what package tree decides.
// It reads the lowers and writes nothing, so that the writer and Verify cannot disagree.

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/tree"
	"github.com/unionkit/unionkit/internal/view"
)

// planner is the part of a tree.Store that the Sink and the verifier share.
type planner struct {
	ctx  context.Context
	opts Options
	euid int
	tree *tree.Tree

	lowers     *view.View
	lowerRoot  *view.File
	lowerLinks *view.HardLinks // nil until needed

	dirs      map[*tree.Node]*dirState
	opacities []opacity // of the directories that the tree's Finish is in
	losses    lossLog
}

// start opens the lowers, which the caller must close, and makes the tree for a store.
func (p *planner) start(ctx context.Context, store tree.Store, opts Options) (err error) {
	p.ctx, p.opts, p.euid, p.dirs = ctx, opts, os.Geteuid(), map[*tree.Node]*dirState{}
	p.losses = lossLog{allowed: opts.AllowLoss | ForeignXattrs | Times, budget: opts.Budget}
	p.lowers, err = view.Open(ctx, view.Options{Format: opts.Format, FUSE: opts.FUSE, Layers: opts.Lowers, Budget: opts.Budget, Lazy: true})
	if err != nil {
		return err
	}
	p.lowerRoot, err = p.lowers.Root(0)
	if err != nil {
		p.lowers.Close()
		return err
	}
	p.tree = tree.New(ctx, store, tree.Options{
		Lower:         p.asLower(p.lowerRoot),
		LowersUnknown: len(opts.Lowers) == 0 && !opts.Base,
		GuessParents:  opts.GuessParents,
		InPlace:       p.isFlat(),
		ApplyRoot:     opts.ApplyRoot,
		AnyName:       len(opts.Sources) > 0,
		Budget:        opts.Budget,
		Irregular:     opts.Irregular,
	})
	return nil
}

func (p *planner) isFlat() bool { return p.opts.Format == layer.Flat }

// add takes the next entry.
func (p *planner) add(e *layer.Entry) error {
	if e.Type != layer.TypeGlobal {
		return p.tree.Add(e)
	}
	for _, x := range e.Xattrs {
		if err := p.losses.addXattr(ForeignXattrs, ".", x.Name, errGlobal); err != nil {
			return err
		}
	}
	return nil
}

var (
	errNeverStored   = errors.New("not an xattr that every Linux host stores on such a file, or not in a form that it takes")
	errWouldBeRecord = errors.New("it would pass for the directory's record")
	errGlobal        = errors.New("in a global header, which applies to no file")
)

// hostAttrs maps an entry's ids and drops the xattrs that cannot be set.
func (p *planner) hostAttrs(n *tree.Node, entryType byte, attrs layer.Attrs) (layer.Attrs, error) {
	ids := p.opts.IDs
	uid, uidErr := ids.UIDs.Lookup(attrs.UID)
	if uidErr != nil {
		uid = fallbackID(ids.UIDs, p.euid)
	}
	gid, gidErr := ids.GIDs.Lookup(attrs.GID)
	if gidErr != nil {
		gid = fallbackID(ids.GIDs, os.Getegid())
	}
	if uidErr != nil || gidErr != nil {
		if err := p.loseOwner(n, cmp.Or(uidErr, gidErr)); err != nil {
			return attrs, err
		}
	}
	given := attrs.Xattrs
	attrs.UID, attrs.GID, attrs.Xattrs = uid, gid, nil
	for _, x := range given {
		var err error
		mapped := ids.Xattr(x)
		switch {
		case x.Err == nil && !x.StorableOn(entryType):
			err = p.losses.addXattr(ForeignXattrs, n.Path(), x.Name, errNeverStored)
		case n.Parent() == nil && record.IsXattr(p.opts.Format.Escape(x.Name)):
			err = p.losses.addXattr(ForeignXattrs, n.Path(), x.Name, errWouldBeRecord)
		case mapped.Err != nil:
			if x.Name == layer.AccessACL {
				attrs.Mode = layer.ModeWithoutACL(attrs.Mode, x.Value)
			}
			err = p.losses.addXattr(Xattrs, n.Path(), x.Name, mapped.Err)
		default:
			attrs.Xattrs = append(attrs.Xattrs, mapped)
		}
		if err != nil {
			return attrs, err
		}
	}
	return attrs, nil
}

// fallbackID gives what has no id in the map to the container's root.
func fallbackID(ranges layer.IDRanges, own int) uint32 {
	root, err := ranges.Lookup(0)
	if err != nil {
		return uint32(own)
	}
	return root
}

func (p *planner) loseOwner(n *tree.Node, cause error) error {
	return p.losses.add("the owner", Loss{Kind: Owners, Path: n.Path(), Err: cause})
}

// lowerAttrs returns the attributes for a copy of a lower file or directory.
func (p *planner) lowerAttrs(n *tree.Node, lower *view.File) (layer.Attrs, error) {
	attrs := lower.Attrs
	if lower.OwnerErr != nil {
		if err := p.loseOwner(n, lower.OwnerErr); err != nil {
			return attrs, err
		}
		attrs.UID, attrs.GID = 0, 0
		if !p.opts.IDMappedLowers {
			attrs.UID, attrs.GID = uint32(p.euid), uint32(os.Getegid())
		}
	}
	if p.opts.IDMappedLowers {
		return p.hostAttrs(n, lower.Type, attrs)
	}
	if n.Parent() == nil {
		attrs.Xattrs = slices.DeleteFunc(slices.Clone(attrs.Xattrs), func(x layer.Xattr) bool { return record.IsXattr(p.opts.Format.Escape(x.Name)) })
	}
	return attrs, nil
}

// dirState is what is kept until Finish about a directory that is listed or was
// there before the layer.
type dirState struct {
	listed *layer.Attrs // with the host's ids
	before *layer.Attrs
	// hasDefaultACL says that new files inherit an ACL, which must be taken off them.
	hasDefaultACL bool
}

func (p *planner) stateOf(n *tree.Node) *dirState {
	state := p.dirs[n]
	if state == nil {
		state = new(dirState)
		p.dirs[n] = state
	}
	return state
}

// SetDirAttrs keeps a directory's attributes for LeaveDir.
func (p *planner) SetDirAttrs(n *tree.Node, attrs layer.Attrs) error {
	attrs, err := p.hostAttrs(n, layer.TypeDir, attrs)
	if err != nil {
		return err
	}
	p.stateOf(n).listed = &attrs
	return p.opts.Budget.AddDir(attrs.Xattrs)
}

// keepsOwnAttrs reports whether a directory was there before the layer and stays as it was.
func (p *planner) keepsOwnAttrs(dir tree.Dir, state *dirState) bool {
	switch {
	case state.before == nil || state.listed != nil || dir.Hidden:
		return false
	case p.isFlat() || !p.opts.ApplyRoot:
		return true
	}
	// This is a layer's root, made by the caller. Does nothing ask for other attributes?
	return dir.Inherits == nil && p.opts.IDs.IsIdentity()
}

func (p *planner) dirAttrs(dir tree.Dir, state *dirState) (layer.Attrs, error) {
	implied := layer.Attrs{Mode: 0o755, ModTime: time.Unix(0, 0)}
	switch {
	case state.listed != nil:
		return *state.listed, nil
	case dir.Inherits != nil && !p.isFlat():
		return p.lowerAttrs(dir.Node, fileOf(dir.Inherits))
	case dir.Node == p.tree.Root() && p.opts.IDs.IsIdentity(): // nothing asks for another owner than the caller
		implied.UID, implied.GID = uint32(p.euid), uint32(os.Getegid())
		return implied, nil
	}
	return p.hostAttrs(dir.Node, layer.TypeDir, implied)
}

// opacity says how a directory hides what lies below it.
type opacity struct {
	opaque bool
	// hasStrayWhiteouts says that some of its whiteouts may hide nothing.
	hasStrayWhiteouts bool
	// under is what aufs will merge with the directory, marker or not.
	under *view.File
}

func (p *planner) innermostOpacity() *opacity { return &p.opacities[len(p.opacities)-1] }

// planOpacity makes up for two faults of aufs. It merges directories across a layer
// in which their name is a file, and of several markers it obeys only the lowest.
// So a directory gets a marker wherever aufs would find something to hide, and
// nowhere else; and if there is a marker further down, a whiteout for each name.
func (p *planner) planOpacity(dir tree.Dir) (opacity, error) {
	plain := opacity{opaque: dir.Opaque}
	if p.opts.Format != layer.AUFS || p.opts.FUSE || len(p.opts.Lowers) == 0 {
		return plain, nil
	}
	if dir.Node == p.tree.Root() {
		return opacity{under: p.lowerRoot}, nil
	}
	under, err := p.lowers.Under(p.innermostOpacity().under, dir.Node.Name())
	if errors.Is(err, unix.EACCES) {
		return plain, nil
	}
	if err != nil || under == nil {
		return opacity{}, err
	}
	lower, err := p.tree.Lower(dir.Node)
	opaque := dir.Emptied || !fileOf(lower).IsDir()
	if opaque && !under.Private.Opaque {
		under = nil // this marker is the lowest
	}
	return opacity{opaque: opaque, under: under}, err
}

// EnterDir plans how a directory will hide what lies below it.
func (p *planner) EnterDir(dir tree.Dir) error {
	plan, err := p.planOpacity(dir)
	p.opacities = append(p.opacities, plan)
	return err
}

// leaveOpacity returns the plan of the directory that is being left.
func (p *planner) leaveOpacity() opacity {
	plan := *p.innermostOpacity()
	p.opacities = p.opacities[:len(p.opacities)-1]
	return plan
}

// lowerFile shows the tree a file of the merged lowers.
type lowerFile struct {
	planner *planner
	file    *view.File
}

const lowerFileBytes = 48

func (p *planner) asLower(file *view.File) tree.Lower {
	if file == nil {
		return nil
	}
	return &lowerFile{planner: p, file: file}
}

// fileOf is the reverse of asLower.
func fileOf(lower tree.Lower) *view.File {
	if lower == nil {
		return nil
	}
	return lower.(*lowerFile).file
}

func (l *lowerFile) Entry() *layer.Entry { return &l.file.Entry }

func (l *lowerFile) Footprint() int { return lowerFileBytes + l.file.Footprint() }

func (l *lowerFile) Lookup(name string) (tree.Lower, error) {
	file, err := l.planner.lowers.Lookup(l.file, name)
	return l.planner.asLower(file), err
}

func (l *lowerFile) Names() ([]string, error) {
	var names []string
	err := l.planner.lowers.Each(l.file, func(name string, _ *view.File) error {
		names = append(names, name)
		return nil
	})
	return names, err
}

func (l *lowerFile) LinkedPaths() ([]string, error) {
	p := l.planner
	if p.isFlat() || !l.file.IsLinked() { // Flat links to the file itself
		return nil, nil
	}
	if p.lowerLinks == nil {
		links, err := p.lowers.FindHardLinks(p.lowerRoot)
		if err != nil {
			return nil, err
		}
		p.lowerLinks = links
	}
	return p.lowerLinks.Of(&l.file.Info)
}
