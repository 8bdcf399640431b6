package unpack

// This file says how the inode that is on the disk differs from the one that Apply was
// to make. It allows for what the kernel rewrites, and for the losses that were allowed.

import (
	"fmt"
	"slices"
	"strings"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/record"
)

// Damage is exported as whiteout.Damage, which documents it.
type Damage struct{ Path, Problem string }

var typeNames = map[byte]string{
	layer.TypeFile: "a regular file", layer.TypeDir: "a directory", layer.TypeSymlink: "a symlink", layer.TypeFIFO: "a FIFO",
	layer.TypeChar: "a character device", layer.TypeBlock: "a block device", layer.TypeSocket: "a socket",
}

// comparison knows what may differ without being damage.
type comparison struct {
	format  layer.Format
	allowed LossKind
	// maker is who owns a file that could not be given away.
	maker uint32
}

// inodes compares all but a file's data. found has its xattrs as they are stored.
func (c comparison) inodes(want, found *layer.Entry) (problems []string) {
	switch {
	case c.format.IsDeviceWhiteout(found):
		return []string{"it has been replaced by a whiteout"}
	case found.Type != want.Type:
		return []string{fmt.Sprintf("it is %s, not %s", typeNames[found.Type], typeNames[want.Type])}
	case found.Size != want.Size:
		problems = append(problems, fmt.Sprintf("it has %d bytes, not %d", found.Size, want.Size))
	case found.Link != want.Link:
		problems = append(problems, fmt.Sprintf("it points to %q, not %q", found.Link, want.Link))
	case isDevice(want.Type) && (found.DevMajor != want.DevMajor || found.DevMinor != want.DevMinor):
		problems = append(problems, fmt.Sprintf("it is the device %d:%d, not %d:%d", found.DevMajor, found.DevMinor, want.DevMajor, want.DevMinor))
	}
	ownerWasLost := c.allowed&Owners != 0 && found.UID == c.maker
	if (found.UID != want.UID || found.GID != want.GID) && !ownerWasLost {
		problems = append(problems, fmt.Sprintf("its owner is %d:%d, not %d:%d", found.UID, found.GID, want.UID, want.GID))
	}
	mode, xattrs := c.asStored(&want.Attrs, found.Xattrs)
	const setgid = 0o2000
	setgidWasLost := c.allowed&Owners != 0 && found.Mode == mode&^setgid
	if want.Type != layer.TypeSymlink && found.Mode != mode && !setgidWasLost {
		problems = append(problems, fmt.Sprintf("its mode is %04o, not %04o", found.Mode, mode))
	}
	return append(problems, c.xattrs(xattrs, found.Xattrs)...)
}

func isDevice(entryType byte) bool {
	return entryType == layer.TypeChar || entryType == layer.TypeBlock
}

// asStored returns the mode and the xattrs that setting attrs leaves. Only the xattrs
// that were found tell which were lost.
func (c comparison) asStored(attrs *layer.Attrs, found []layer.Xattr) (mode uint32, xattrs []layer.Xattr) {
	mode = attrs.Mode
	for _, x := range attrs.Xattrs {
		x.Name = c.format.Escape(x.Name)
		mayBeLost := c.allowed&Xattrs != 0 && findXattr(found, x.Name) == nil
		if x.Name == layer.AccessACL {
			permissions, isAll := layer.ModeOfACL(x.Value)
			if isAll { // the kernel keeps only the mode
				mode = mode&^0o777 | permissions
				continue
			}
			if mayBeLost {
				mode = layer.ModeWithoutACL(mode, x.Value)
			} else {
				mode = mode&^0o777 | permissions
			}
		}
		if !mayBeLost {
			xattrs = append(xattrs, x)
		}
	}
	return mode, xattrs
}

func findXattr(xattrs []layer.Xattr, name string) *layer.Xattr {
	index := slices.IndexFunc(xattrs, func(x layer.Xattr) bool { return x.Name == name })
	if index < 0 {
		return nil
	}
	return &xattrs[index]
}

func (c comparison) xattrs(want, found []layer.Xattr) (problems []string) {
	if len(want)+len(found) == 0 {
		return nil
	}
	unexpected := make(map[string]layer.Xattr, len(found))
	for _, x := range found {
		unexpected[x.Name] = x
	}
	for _, x := range want {
		stored, exists := unexpected[x.Name]
		delete(unexpected, x.Name)
		switch {
		case !exists && x.Err == nil && !layer.IsEmptyACL(x):
			problems = append(problems, fmt.Sprintf("the xattr %q is missing", x.Name))
		case exists && layer.CanonicalValue(stored) != layer.CanonicalValue(x):
			problems = append(problems, fmt.Sprintf("the xattr %q has another value", x.Name))
		}
	}
	for _, x := range found {
		if _, isUnexpected := unexpected[x.Name]; isUnexpected && !c.isHarmless(x.Name) {
			problems = append(problems, fmt.Sprintf("the xattr %q has been added", x.Name))
		}
	}
	return problems
}

// isHarmless reports whether a host may add the xattr to a sound layer.
func (c comparison) isHarmless(name string) bool {
	return name == "security.ima" || record.IsXattr(name) || c.format.IsHint(name)
}

// damageLog gathers the problems of each path.
type damageLog struct {
	budget   *layer.Budget
	problems map[string][]string
}

func (l *damageLog) add(path string, problems ...string) error {
	for _, problem := range problems {
		if slices.Contains(l.problems[path], problem) {
			continue
		}
		if err := l.budget.Remember(path + problem); err != nil {
			return err
		}
		l.problems[path] = append(l.problems[path], problem)
	}
	return nil
}

func (l *damageLog) sorted() (damage []Damage) {
	for path, problems := range l.problems {
		damage = append(damage, Damage{Path: path, Problem: strings.Join(problems, "; ")})
	}
	slices.SortFunc(damage, func(a, b Damage) int { return strings.Compare(a.Path, b.Path) })
	return damage
}
