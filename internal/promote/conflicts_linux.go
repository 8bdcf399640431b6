package promote

// Nobody kept what the tree was like when the layers were begun, so this file infers who
// changed a path:
//
//   - The host changed a file if its ctime is no earlier than that beginning.
//   - The layers left a file alone if it is a copy-up with an earlier mtime.
//   - The host deleted a file if the layers have a copy-up of it, the tree lacks it, and
//     the host has changed its directory.
//
// Overlay marks a copy-up with an origin, but keeps the mark through a rename and also
// sets it on a copy from an earlier layer. So a marked file is not taken for a copy-up
// if it equals a file that the layers remove from the tree, or one that they made.

import (
	"slices"
	"time"

	"github.com/unionkit/unionkit/internal/layer"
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
func (p *planner) settleCopiedUp(c *change) error {
	switch {
	case c.shown == nil || !c.parent.inherits || !c.parent.copiedUp:
		return nil
	case c.keepsDir():
		c.copiedUp = true
		return nil
	case !isMarkedAsCopy(c.shown) || c.shown.IsDir() && !c.inherits:
		return nil
	case c.host != nil && len(c.conflicts) == 0:
		return nil
	case c.host == nil && (!p.namesChanged(c.parent) || p.isInMergedLayer(c.shown)):
		return nil
	}
	if p.born == nil {
		if err := p.findBirths(); err != nil {
			return err
		}
	}
	isNew, err := p.isMadeOrMoved(c.shown)
	c.copiedUp = !isNew
	return err
}

// isInMergedLayer reports whether the file's layer has lost track of which files its
// lower sources made.
func (p *planner) isInMergedLayer(file *view.File) bool {
	r := p.stack.Record(file.Identity.Layer)
	return r.Shared && !r.Mounted
}

// judge is for a copy-up of a file that the host has changed or deleted.
func (p *planner) judge(c *change) {
	isIdle := !c.hasNeeded && !p.isSinceBegun(c.shown.ModTime) && !c.shown.Private.Metacopy
	if c.host != nil {
		isIdle = isIdle && p.stack.SameAttrs(c.shown, c.host) // or a chmod could be either's
	}
	c.needed, c.givesWay = !isIdle, isIdle
	if c.host == nil && c.parent.host.IsDir() { // the directory stands for its contents
		c.conflicts = []Change{{Path: c.path, Remains: true}}
	}
}

func isMarkedAsCopy(file *view.File) bool {
	return file.Private.Origin || file.Private.FUSEOrigin != ""
}

// births are the files that some layer made or moved, and their later copies.
type births struct {
	paths map[string]bool
	files fileSet
}

func (p *planner) findBirths() error {
	p.born = &births{paths: map[string]bool{}, files: fileSet{}}
	for index := p.stack.Top() - 1; index >= 0; index-- {
		err := p.stack.EachInLayer(index, func(path string, file *view.File) error {
			isNew, err := p.isMadeOrMoved(file)
			if !isNew {
				return err
			}
			p.born.paths[path] = true
			p.born.files.add(file)
			return p.stack.Budget().AddBytes(file.Footprint() + len(path))
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (p *planner) isMadeOrMoved(file *view.File) (bool, error) {
	if !isMarkedAsCopy(file) || p.born.paths[file.StoredPath()] {
		return true, nil
	}
	for _, other := range slices.Concat(p.born.files.like(file), p.removed.like(file)) {
		if other.StoredPath() == file.StoredPath() {
			continue
		}
		same, err := p.stack.SameContents(file, other)
		if same || err != nil {
			return same, err
		}
	}
	return false, nil
}

// fileSet finds files by what a rename keeps.
type fileSet map[sizeAndTime][]*view.File

type sizeAndTime struct{ size, modTime int64 }

func (s fileSet) like(file *view.File) []*view.File {
	return s[sizeAndTime{file.Size, file.ModTime.UnixNano()}]
}

func (s fileSet) add(file *view.File) {
	if file.Type != layer.TypeDir {
		s[sizeAndTime{file.Size, file.ModTime.UnixNano()}] = append(s.like(file), file)
	}
}
