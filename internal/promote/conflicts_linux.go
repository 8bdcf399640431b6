package promote

// Nobody kept what the tree was like when the layers were begun, so this file infers who
// changed a path:
//
//   - The host changed a file if its ctime is no earlier than that beginning.
//   - The layers left a file alone if it is a copy-up with an earlier mtime, and nothing
//     suggests that they moved it there or set that time.
//   - The host deleted a file if the layers have a copy-up of it, the tree lacks it, and
//     the host has changed its directory.

import (
	"slices"
	"time"

	"github.com/unionkit/unionkit/internal/view"
)

// isSinceBegun allows for a filesystem that keeps whole seconds.
func (p *planner) isSinceBegun(t time.Time) bool {
	if t.Nanosecond() == 0 {
		return t.Unix() >= p.begun.Unix()
	}
	return !t.Before(p.begun)
}

func (p *planner) hostChanged(file *view.File, inMovedDir bool) bool {
	return inMovedDir || p.isSinceBegun(time.Unix(0, file.ChangeTime))
}

// namesChanged reports whether the host may have added or deleted a name in a directory.
func (p *planner) namesChanged(dir *change) bool {
	switch {
	case dir.parent == nil: // a promotion that fails changes the root's ctime
		return p.isSinceBegun(dir.host.ModTime)
	case !dir.host.IsDir():
		return true
	}
	return p.hostChanged(dir.host, dir.moved)
}

// mayHaveMoved looks for what a rename leaves on a directory, whose files keep their
// ctimes: a ctime that no new or deleted name explains.
func (p *planner) mayHaveMoved(c *change) bool {
	return c.host.IsDir() && p.hostChanged(c.host, false) && c.host.ChangeTime != c.host.ModTime.UnixNano() && p.namesChanged(c.parent)
}

// findConflicts settles the changes at paths that the host may have changed too.
func (p *planner) findConflicts() error {
	for _, c := range p.changes {
		if err := p.settleCopiedUp(c); err != nil {
			return err
		}
	}
	for _, c := range slices.Backward(p.changes) { // a directory after its contents
		if c.needed && c.copiedUp && !c.keepsDir() {
			p.judge(c)
		}
		c.parent.hasNeeded = c.parent.hasNeeded || c.needed || c.hasNeeded
	}
	return nil
}

// settleCopiedUp sets copiedUp where it can make a difference.
func (p *planner) settleCopiedUp(c *change) (err error) {
	switch {
	case c.shown == nil || !c.parent.inherits || !c.parent.copiedUp:
		return nil
	case c.keepsDir():
		c.copiedUp = true
		return nil
	case !c.shown.Private.MarksCopy() || c.shown.IsDir() && !c.inherits:
		return nil
	case c.host != nil && len(c.conflicts) == 0:
		return nil
	case c.host == nil && !p.namesChanged(c.parent):
		return nil
	}
	if p.origins == nil {
		p.origins, err = p.stack.FindOrigins(p.removed)
		if err != nil {
			return err
		}
	}
	c.copiedUp, err = p.origins.IsCopyUp(c.shown)
	return err
}

// judge is for a copy-up of a file that the host has changed or deleted.
func (p *planner) judge(c *change) {
	isIdle := p.isIdle(c)
	c.needed, c.givesWay = !isIdle, isIdle
	if c.host == nil && c.parent.host.IsDir() { // the directory stands for its contents
		c.conflicts = []Change{{Path: c.path, Remains: true}}
	}
}

// isIdle reports whether the layers have left a copy-up as it was. It is then dropped, so
// any doubt must make a conflict of it.
func (p *planner) isIdle(c *change) bool {
	switch {
	case c.hasNeeded || p.isSinceBegun(c.shown.ModTime) || c.shown.Private.Metacopy:
		return false
	case c.host == nil: // a rename or a link would look the same
		return c.shown.IsDir() || !p.mayRename && !c.shown.IsLinked()
	}
	// Unless the host's mtime shows that it wrote, either may have, as with cp -p. A chmod
	// could be either's too.
	return p.isSinceBegun(c.host.ModTime) && p.stack.SameAttrs(c.shown, c.host)
}
