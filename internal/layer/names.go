package layer

import (
	"context"
	"path"
	"slices"
	"strings"
)

// The names that OCI layers and aufs branches reserve.
const (
	WhiteoutPrefix    = ".wh."
	BookkeepingPrefix = ".wh..wh."
	OpaqueName        = ".wh..wh..opq"
	// PseudoLinkDir is where aufs keeps copied-up files that have other names.
	PseudoLinkDir = ".wh..wh.plnk"
)

// Kind has the values of whiteout.Kind, which documents them.
type Kind int

// The kinds of name.
const (
	Ordinary Kind = iota
	Whiteout
	Opaque
	Bookkeeping
)

// The irregular names. Readers of a tar tolerate them.
var (
	ErrAboveRoot      = Damaged("a name leads out of the layer")
	ErrInsideWhiteout = Unrepresentable("an entry lies inside a whiteout")
)

// Clean returns name relative to the layer's root, which is "". If ".." climbs
// above the root, it returns ErrAboveRoot with the path that results from taking
// the root for its own parent.
func Clean(name string) (string, error) {
	if strings.IndexByte(name, 0) >= 0 {
		return "", Damaged("a name holds a NUL byte")
	}
	name = path.Clean(strings.TrimLeft(name, "/"))
	switch {
	case name == ".":
		return "", nil
	case name == ".." || strings.HasPrefix(name, "../"):
		return path.Clean("/" + name)[1:], ErrAboveRoot
	}
	return name, nil
}

// TrimPlain does the work of Clean and Classify for most names, which are ordinary
// and have no component that is empty or starts with a dot.
func TrimPlain(name string) (_ string, ok bool) {
	name = strings.TrimSuffix(strings.TrimPrefix(name, "./"), "/")
	if strings.IndexByte(name, 0) >= 0 || strings.Contains(name, "//") || strings.Contains(name, "/.") {
		return "", false
	}
	return name, name != "" && name[0] != '.' && name[0] != '/' && name[len(name)-1] != '/'
}

// Split cuts a clean path at its last slash.
func Split(name string) (dir, base string) {
	slash := strings.LastIndexByte(name, '/')
	return name[:max(slash, 0)], name[slash+1:]
}

// Join is the reverse of Split.
func Join(dir, base string) string {
	if dir == "" {
		return base
	}
	return dir + "/" + base
}

// Classify says what a clean path means and to which path it applies: the name
// that a whiteout deletes, the directory that a marker empties, or itself.
func Classify(name string) (kind Kind, subject string, err error) {
	// start is where the first reserved component begins.
	start := strings.Index("/"+name, "/"+WhiteoutPrefix)
	if start < 0 {
		return Ordinary, name, nil
	}
	reserved, _, nested := strings.Cut(name[start:], "/")
	dir, base := Split(name)
	switch {
	case !nested && reserved == OpaqueName:
		return Opaque, dir, nil
	case strings.HasPrefix(reserved, BookkeepingPrefix):
		return Bookkeeping, name, nil
	case nested:
		return Bookkeeping, name, ErrInsideWhiteout
	}
	deleted := base[len(WhiteoutPrefix):]
	if deleted == "" || deleted == "." || deleted == ".." {
		return 0, "", Damaged("a whiteout names nothing")
	}
	return Whiteout, Join(dir, deleted), nil
}

// TarName is the reverse of Classify.
func TarName(kind Kind, subject string) string {
	switch kind {
	case Whiteout:
		dir, base := Split(subject)
		return Join(dir, WhiteoutPrefix+base)
	case Opaque:
		return Join(subject, OpaqueName)
	}
	return subject
}

// IsPseudoLink reports whether name is a file in aufs's pseudo-link directory,
// to which other entries may be hard links.
func IsPseudoLink(name string) bool {
	dir, base := Split(name)
	return dir == PseudoLinkDir && !strings.HasPrefix(base, WhiteoutPrefix)
}

// MaxSymlinks is how many symlinks one path may pass through, as in Linux.
const MaxSymlinks = 40

// Sort is slices.SortFunc for lists that can take seconds. Once ctx has ended it
// soon returns, with the list in no particular order.
func Sort[E any](ctx context.Context, list []E, compare func(a, b E) int) error {
	const checkEvery = 1 << 12
	var calls uint
	var err error
	slices.SortFunc(list, func(a, b E) int {
		calls++
		if calls%checkEvery == 0 {
			err = ctx.Err()
		}
		if err != nil {
			return 0 // a list of equal elements is sorted in one pass
		}
		return compare(a, b)
	})
	return err
}
