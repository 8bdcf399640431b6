package main

import (
	"cmp"
	"maps"
	"os"
	"path"
	"reflect"
	"slices"
	"strings"
	"testing"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/whiteout"
)

// An exception is a way in which we differ from the runtimes on purpose. It is asked
// only about a stack that cannot be cut down further, and checks both the stack's
// shape and that our result is the one that the rule calls for. differences.md has
// the reasons.
type exception struct {
	name    string
	applies func(lab, comparison) bool
}

func exceptions() []exception {
	return []exception{
		{"Entry inside a whiteout", entryInsideWhiteout},
		{"Whiteout under a file or a new symlink", whiteoutUnderNonDirectory},
		{"Whiteout under a deleted directory", whiteoutUnderDeleted},
		{"Whiteout under a replaced symlink", whiteoutUnderReplacedSymlink},
		{"Whiteout after an entry", whiteoutAfterEntry},
		{"Hard link's own attributes", hardLinkAttributes},
		{"Directory's old xattrs", oldDirectoryXattrs},
		{"Directory's old owner", oldDirectoryOwner},
		{"Replaced directory's time", replacedDirectoryTime},
		{"Time through a replaced symlink", timeThroughReplacedSymlink},
		{"Time before 1970", timeBefore1970},
		{"LIBARCHIVE xattr", libarchiveXattr},
		{"Overlay's own xattr", overlayXattr},
		{"0:0 device", zeroDevice},
		{"Whiteout that hides nothing", inOverlayOnly(listsWhiteout)},
		{"Hard link to a whiteout", inOverlayOnly(linksToWhiteout)},
		{"Marker in the root", inOverlayOnly(hasRootMarker)},
		{"Path through a lower symlink", inOverlayOnly(hasLowerSymlink)},
		{"File replaced by a directory", inOverlayOnly(replacesOwnFile)},
	}
}

// excuse returns the name of the first exception that applies, or "".
func (l lab) excuse(c comparison) string {
	for _, e := range exceptions() {
		if e.applies(l, c) {
			return e.name
		}
	}
	return ""
}

// Each row of the guide's table is an exception, and its example is a stack on which
// we do differ in that way.
func TestExceptionsAreThoseOfTheGuide(t *testing.T) {
	l := newLab(t)
	table, err := os.ReadFile("differences.md")
	assert.NilError(t, err)
	var listed, want []string
	for line := range strings.Lines(string(table)) {
		cells := strings.Split(strings.TrimPrefix(line, "| "), " | ")
		if len(cells) < 3 || !strings.HasPrefix(cells[2], "`") {
			continue
		}
		name, forms, example := cells[0], cells[1], parseScript(cells[2])
		listed = append(listed, name)
		for form, format := range map[string]whiteout.Format{"flat": whiteout.Flat, "overlay": whiteout.Overlay} {
			c := l.compare(example, format)
			assert.Check(t, c.differs() == (forms == form || forms == "both"), "%s: %v", name, c)
			if c.differs() {
				assert.Check(t, l.excuse(c) == name, "%s: %v", name, c)
			}
		}
	}
	for _, e := range exceptions() {
		want = append(want, e.name)
	}
	assert.DeepEqual(t, listed, want)
}

func nameOf(entry string) string { return path.Join("/", strings.Fields(entry)[0]) }

func isDirective(entry string) bool { return entry[0] == '<' }
func isDirectory(entry string) bool {
	return strings.HasSuffix(strings.Fields(entry)[0], "/") || strings.HasSuffix(entry, "type=5")
}
func isSymlink(entry string) bool  { return strings.Contains(entry, " link=") }
func isHardLink(entry string) bool { return strings.Contains(entry, " hard=") }

// isWhiteout is true of opaque markers too.
func isWhiteout(entry string) bool { return strings.HasPrefix(path.Base(nameOf(entry)), ".wh.") }

func isNonDirectory(entry string) bool {
	return !isDirective(entry) && !isDirectory(entry) && !isWhiteout(entry)
}

func (s script) has(is func(string) bool) bool { return slices.ContainsFunc(slices.Concat(s...), is) }

func (s script) mentions(text string) bool { return strings.Contains(s.String(), text) }

// sameForUs reports whether we make of another stack what we made of c's.
func (l lab) sameForUs(c comparison, other script) bool {
	return c.ours.equal(l.unpack(ourApplier, other.tars(l.t), c.format))
}

func (o outcome) equal(other outcome) bool {
	return (o.err == nil) == (other.err == nil) && reflect.DeepEqual(o.tree, other.tree)
}

// ignores reports whether the stack has an entry of some kind that changes nothing
// for us. Without it we do not differ, or the stack would have been cut down further.
func (l lab) ignores(c comparison, is func(layer, index int) bool) bool {
	for layer, entries := range c.script {
		for index := range entries {
			if is(layer, index) && l.sameForUs(c, c.script.without(layer, index)) {
				return true
			}
		}
	}
	return false
}

// agreesOrIsExcused follows a difference into an equivalent stack.
func (l lab) agreesOrIsExcused(c comparison) bool {
	return !c.differs() || l.excuse(l.shrink(c)) != ""
}

// differsOnlyIn reports whether each differing path would be equal after adjust.
func (c comparison) differsOnlyIn(adjust func(name string, ours *layertest.File, theirs layertest.File)) bool {
	if c.ours.err != nil {
		return false
	}
	adjusted := maps.Clone(c.ours.tree)
	for name, file := range adjusted {
		adjust(name, &file, c.moby.tree[name])
		adjusted[name] = file
	}
	return len(differingPaths(adjusted, c.moby.tree)) == 0
}

func entryInsideWhiteout(l lab, c comparison) bool {
	return l.ignores(c, func(layer, index int) bool {
		entry := c.script[layer][index]
		name := nameOf(entry)
		isBookkeeping := strings.HasPrefix(name, "/.wh..wh.") && name != "/.wh..wh..opq"
		return isBookkeeping || strings.Contains(path.Dir(name), "/.wh.")
	})
}

func whiteoutUnderNonDirectory(l lab, c comparison) bool {
	return l.ignores(c, func(layer, index int) bool {
		entry := c.script[layer][index]
		isAbove := func(other string) bool {
			return isNonDirectory(other) && strings.HasPrefix(nameOf(entry), nameOf(other)+"/")
		}
		isFileAbove := func(other string) bool { return isAbove(other) && !isSymlink(other) }
		return isWhiteout(entry) && (slices.ContainsFunc(c.script[layer], isAbove) || c.script[:layer].has(isFileAbove))
	})
}

func whiteoutUnderDeleted(l lab, c comparison) bool {
	return l.ignores(c, func(layer, index int) bool {
		dir := path.Dir(nameOf(c.script[layer][index]))
		deletesDir := func(other string) bool {
			parent, base := path.Split(nameOf(other))
			if base == ".wh..wh..opq" {
				return dir+"/" != parent && dir != parent && strings.HasPrefix(dir, parent)
			}
			return isWhiteout(other) && strings.HasPrefix(dir+"/", parent+strings.TrimPrefix(base, ".wh.")+"/")
		}
		return isWhiteout(c.script[layer][index]) && slices.ContainsFunc(c.script[layer], deletesDir)
	})
}

// throughReplacedSymlink reports whether some entry of a kind, whose path goes through a
// symlink that its layer replaces or deletes afterwards, passes a check. That is given
// the entry's name, and the stack with the replacement moved before the entry.
func (s script) throughReplacedSymlink(is func(string) bool, check func(name string, moved script) bool) bool {
	for layer, entries := range s {
		for index, entry := range entries {
			for later := index + 1; is(entry) && later < len(entries); later++ {
				replaced := strings.Replace(nameOf(entries[later]), "/.wh.", "/", 1)
				wasSymlink := s[:layer+1].has(func(other string) bool { return isSymlink(other) && nameOf(other) == replaced })
				moved := slices.Clone(s)
				moved[layer] = slices.Concat(entries[:index], entries[later:later+1], entries[index:later], entries[later+1:])
				if wasSymlink && strings.HasPrefix(nameOf(entry), replaced+"/") && check(nameOf(entry), moved) {
					return true
				}
			}
		}
	}
	return false
}

// We must show what the runtimes show when the replacement comes first.
func whiteoutUnderReplacedSymlink(l lab, c comparison) bool {
	return c.script.throughReplacedSymlink(isWhiteout, func(_ string, moved script) bool {
		return l.sameForUs(c, moved) && l.agreesOrIsExcused(l.compare(moved, c.format))
	})
}

// Only the time of what now has the entry's own path may differ.
func timeThroughReplacedSymlink(_ lab, c comparison) bool {
	return c.script.throughReplacedSymlink(isDirectory, func(dir string, _ script) bool {
		return c.differsOnlyIn(func(name string, ours *layertest.File, theirs layertest.File) {
			if path.Join("/", name) == dir {
				ours.MTime = theirs.MTime
			}
		})
	})
}

// We must show what the runtimes show when each layer's whiteouts come first, from
// the root down.
func whiteoutAfterEntry(l lab, c comparison) bool {
	var reordered script
	for _, entries := range c.script {
		whiteouts := slices.DeleteFunc(slices.Clone(entries), func(entry string) bool { return !isWhiteout(entry) })
		slices.SortStableFunc(whiteouts, func(a, b string) int { return strings.Count(nameOf(a), "/") - strings.Count(nameOf(b), "/") })
		reordered = append(reordered, append(whiteouts, slices.DeleteFunc(slices.Clone(entries), isWhiteout)...))
	}
	return reordered.String() != c.script.String() && l.sameForUs(c, reordered) && l.agreesOrIsExcused(l.compare(reordered, c.format))
}

// The linked file must be as it is without the link.
func hardLinkAttributes(l lab, c comparison) bool {
	var unlinked script
	for _, entries := range c.script {
		unlinked = append(unlinked, slices.DeleteFunc(slices.Clone(entries), isHardLink))
	}
	targets := slices.Collect(maps.Values(l.unpack(ourApplier, unlinked.tars(l.t), c.format).tree))
	return c.script.has(isHardLink) && c.differsOnlyIn(func(_ string, ours *layertest.File, theirs layertest.File) {
		file := *ours
		file.SameInode = ""
		if file.Type != "dir" && slices.ContainsFunc(targets, func(target layertest.File) bool { return reflect.DeepEqual(target, file) }) {
			ours.Mode, ours.UID, ours.GID, ours.MTime, ours.Xattrs = theirs.Mode, theirs.UID, theirs.GID, theirs.MTime, theirs.Xattrs
		}
	})
}

// The directory must be listed twice, and have no xattrs the second time.
func oldDirectoryXattrs(_ lab, c comparison) bool {
	dirs := slices.DeleteFunc(slices.Concat(c.script...), func(entry string) bool { return !isDirectory(entry) })
	if len(dirs) < 2 || strings.Contains(dirs[len(dirs)-1], " x:") {
		return false
	}
	return c.differsOnlyIn(func(_ string, ours *layertest.File, theirs layertest.File) {
		if ours.Type == "dir" && len(ours.Xattrs) == 0 {
			ours.Xattrs = theirs.Xattrs
		}
	})
}

// An id of -1 must be root's, where chown takes it to mean no change.
func oldDirectoryOwner(_ lab, c comparison) bool {
	hasNoID := func(entry string) bool {
		return isDirectory(entry) && (strings.Contains(entry, "id=-1") || strings.Contains(entry, "id=4294967295"))
	}
	return c.script.has(hasNoID) && c.differsOnlyIn(func(_ string, ours *layertest.File, theirs layertest.File) {
		if ours.Type == "dir" {
			ours.UID, ours.GID = cmp.Or(ours.UID, theirs.UID), cmp.Or(ours.GID, theirs.GID)
		}
	})
}

// followedBy reports whether a layer has an entry of one kind, and later one of another.
func (s script) followedBy(first, second func(string) bool) bool {
	return slices.ContainsFunc(s, func(entries []string) bool {
		i := slices.IndexFunc(entries, first)
		return i >= 0 && slices.ContainsFunc(entries[i+1:], second)
	})
}

// The directory must be gone for us: its entry changes nothing but implied parents.
func replacedDirectoryTime(l lab, c comparison) bool {
	onlyTimes := c.differsOnlyIn(func(_ string, ours *layertest.File, theirs layertest.File) { ours.MTime = theirs.MTime })
	return onlyTimes && c.script.followedBy(isDirectory, isNonDirectory) &&
		l.ignores(c, func(layer, index int) bool { return isDirectory(c.script[layer][index]) })
}

func timeBefore1970(_ lab, c comparison) bool {
	return c.differsOnlyIn(func(_ string, ours *layertest.File, _ layertest.File) { ours.MTime = max(ours.MTime, 0) })
}

// differsOnlyInXattr reports whether all that the runtimes lack is xattrs of a prefix.
func (c comparison) differsOnlyInXattr(prefix string) bool {
	return c.differsOnlyIn(func(_ string, ours *layertest.File, _ layertest.File) {
		ours.Xattrs = maps.Clone(ours.Xattrs)
		maps.DeleteFunc(ours.Xattrs, func(name, _ string) bool { return strings.HasPrefix(name, prefix) })
	})
}

func libarchiveXattr(_ lab, c comparison) bool {
	return c.script.mentions("LIBARCHIVE.xattr.user.l=") && c.differsOnlyInXattr("user.l")
}

func overlayXattr(_ lab, c comparison) bool {
	return c.format == whiteout.Overlay && c.differsOnlyInXattr("trusted.overlay.")
}

func zeroDevice(_ lab, c comparison) bool {
	return c.format == whiteout.Overlay && c.script.mentions(" char=0:0") && listsWhiteout(c)
}

// inOverlayOnly is for stacks of which the runtimes make another tree in overlay form
// than in flat form. We must make the flat one in both.
func inOverlayOnly(hasShape func(comparison) bool) func(lab, comparison) bool {
	return func(l lab, c comparison) bool {
		if c.format != whiteout.Overlay || !hasShape(c) {
			return false
		}
		flat := l.compare(c.script, whiteout.Flat)
		return flat.ours.equal(c.ours) && l.agreesOrIsExcused(flat)
	}
}

func listsWhiteout(c comparison) bool {
	if !c.agreed() || c.ours.err != nil {
		return false
	}
	readable := maps.Clone(c.moby.tree)
	maps.DeleteFunc(readable, func(_ string, file layertest.File) bool { return file.Type == unreadable })
	return len(differingPaths(c.ours.tree, readable)) == 0
}

// We must refuse the link, or have a file where the runtimes have a whiteout.
func linksToWhiteout(c comparison) bool {
	hasFileInstead := c.differsOnlyIn(func(_ string, ours *layertest.File, theirs layertest.File) {
		if theirs.Type == unreadable && ours.Type != "dir" {
			*ours = theirs
		}
	})
	return (c.ours.err != nil || hasFileInstead) && c.script.followedBy(isWhiteout, isHardLink)
}

func hasRootMarker(c comparison) bool {
	return c.script.has(func(entry string) bool { return nameOf(entry) == "/.wh..wh..opq" })
}

func hasLowerSymlink(c comparison) bool {
	layers := slices.DeleteFunc(slices.Clone(c.script), func(entries []string) bool { return len(entries) == 0 })
	return len(layers) > 1 && layers[:len(layers)-1].has(isSymlink)
}

func replacesOwnFile(c comparison) bool { return c.script.followedBy(isNonDirectory, isDirectory) }
