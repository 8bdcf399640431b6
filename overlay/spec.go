package overlay

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"os"
	"slices"
	"strings"

	pkgerrors "github.com/pkg/errors"

	"github.com/unionkit/unionkit/unionmount"
)

const (
	fsType       = "overlay"
	sourcePrefix = "overlay-"
)

// Linux's MS_* values, for planning on any system. MOUNT_ATTR_* are the same.
const (
	flagReadOnly = 1 << iota
	flagNoSuid
	flagNoDev
	flagNoExec
)

// A role is what a directory does in a stack. Verify depends on the values
// staying as they are, since they go into the digest of running mounts.
type role byte

const (
	roleUpper role = 'u'
	roleWork  role = 'w'
	roleLower role = 'l'
	roleData  role = 'd'
)

// key is the option that adds one directory in this role.
func (r role) key() string {
	switch r {
	case roleUpper:
		return "upperdir"
	case roleWork:
		return "workdir"
	case roleLower:
		return "lowerdir+"
	default:
		return "datadir+"
	}
}

func (r role) isLower() bool { return r == roleLower || r == roleData }

// A directory is one member of a stack.
type directory struct {
	role role
	path string   // as the caller spelled it
	name string   // as the kernel is told, before escaping
	id   identity // zero until it has been looked up
}

type identity struct{ dev, ino uint64 }

// A spec is a Stack that has been checked and put in one form.
type spec struct {
	stack   Stack       // with the fields that have no effect cleared
	dirs    []directory // upper, work, lowers, data-only lowers
	options string      // all but the label and the directories, joined by commas
	flags   uintptr
}

// newSpec checks s and drops lowers that are spelled twice. Relative paths are
// joined to base, if there is one.
func newSpec(s Stack, base string) (*spec, error) {
	if err := s.check(); err != nil {
		return nil, err
	}
	if s.Metacopy || s.Upper == "" && s.RedirectDir == RedirectFollow {
		s.RedirectDir = RedirectOn
	}
	if s.Upper == "" {
		s.ReadOnly, s.Volatile, s.Index = true, false, false
	}
	p := &spec{stack: s, options: s.options(), flags: s.flags()}
	p.dirs = make([]directory, 0, len(s.Lowers)+len(s.DataLowers)+2)
	add := func(r role, paths ...string) {
		for _, path := range paths {
			p.dirs = append(p.dirs, directory{role: r, path: path, name: tidy(base, path)})
		}
	}
	if s.Upper != "" {
		add(roleUpper, s.Upper)
		add(roleWork, s.Work)
	}
	add(roleLower, s.Lowers...)
	add(roleData, s.DataLowers...)
	for _, dir := range p.dirs {
		if dir.path == "" || strings.Contains(dir.path, "\x00") {
			return nil, invalidf("path %q is empty or has a NUL", dir.path)
		}
	}
	p.dirs = dropRepeats(p.dirs, func(dir directory) string { return dir.name })
	return p, nil
}

// resolvePaths is newSpec for this process's working directory.
func (s Stack) resolvePaths() (*spec, error) {
	p, err := newSpec(s, "")
	if err != nil || !slices.ContainsFunc(p.dirs, func(dir directory) bool { return dir.name[0] != '/' }) {
		return p, err
	}
	base, err := os.Getwd()
	if err != nil {
		return nil, pkgerrors.WithStack(err)
	}
	return newSpec(s, base)
}

func (s Stack) check() error {
	mapped := len(s.UIDMap) > 0
	switch {
	case len(s.Lowers) == 0:
		return invalidf("no Lowers")
	case (s.Upper == "") != (s.Work == ""):
		return invalidf("Upper and Work go together")
	case mapped != (len(s.GIDMap) > 0):
		return invalidf("UIDMap and GIDMap go together")
	case !slices.Contains([]RedirectMode{RedirectOff, RedirectFollow, RedirectOn}, s.RedirectDir):
		return invalidf("RedirectDir %q", s.RedirectDir)
	case !slices.Contains([]XinoMode{XinoDefault, XinoOff, XinoAuto, XinoOn}, s.Xino):
		return invalidf("Xino %q", s.Xino)
	case s.UserXattr && (s.Metacopy || s.RedirectDir != RedirectOff):
		return invalidf("UserXattr rules out Metacopy and RedirectDir")
	case s.Metacopy && s.RedirectDir == RedirectFollow && s.Upper != "":
		return invalidf("Metacopy with an Upper needs RedirectOn")
	case s.FUSEProgram != "" && (len(s.DataLowers) > 0 || s.Index || s.Metacopy ||
		s.RedirectDir != RedirectOff || s.Xino != XinoDefault || len(s.Options) > 0 || mapped):
		return invalidf("FUSEProgram rules out DataLowers, Index, Metacopy, RedirectDir, Xino, Options and id maps")
	}
	for _, option := range s.Options {
		if err := checkOption(option); err != nil {
			return err
		}
	}
	_, err := unionmount.NewData(unionmount.DataOptions{PageSize: s.PageSize, Label: s.Label})
	return err
}

func checkOption(option string) error {
	key, _, _ := strings.Cut(option, "=")
	if key == "" || strings.ContainsAny(option, ",\\\"\x00") {
		return invalidf("%q is not one plain option", option)
	}
	switch key {
	case "lowerdir", "lowerdir+", "datadir+", "upperdir", "workdir", "source", "ro", "rw", "nosuid", "nodev",
		"noexec", "context", "userxattr", "volatile", "fsync", "index", "metacopy", "redirect_dir", "xino":
		return invalidf("option %q is set through a field of Stack", option)
	}
	return nil
}

func (s Stack) options() string {
	// "nofollow" because "off" follows redirects if the module says so.
	options := "index=" + onOff(s.Index) + ",metacopy=" + onOff(s.Metacopy) +
		",redirect_dir=" + cmp.Or(string(s.RedirectDir), "nofollow")
	if s.Xino != XinoDefault {
		options += ",xino=" + string(s.Xino)
	}
	if s.UserXattr {
		options += ",userxattr"
	}
	if s.Volatile {
		options += ",volatile"
	}
	for _, option := range s.Options {
		options += "," + option
	}
	return options
}

func onOff(on bool) string {
	if on {
		return "on"
	}
	return "off"
}

func (s Stack) flags() uintptr {
	var flags uintptr
	if s.ReadOnly {
		flags |= flagReadOnly
	}
	if s.NoSuid {
		flags |= flagNoSuid
	}
	if s.NoDev {
		flags |= flagNoDev
	}
	if s.NoExec {
		flags |= flagNoExec
	}
	return flags
}

// source returns the name under which p is mounted: sourcePrefix, a digest of its
// settings, and one of its paths and of their identities if those have been looked
// up. It is the only record that every route can leave in the mount table, and it
// goes when the mount does. The flags are left out, since a remount can change them.
//
// Mounts outlive the program that made them, so the result must never change.
func (p *spec) source() string {
	s := p.stack
	text := make([]byte, 0, 1024)
	for _, setting := range []string{p.options, s.Label, idMapText(s.UIDMap), idMapText(s.GIDMap), onOff(s.FUSEProgram != "")} {
		text = append(append(text, setting...), 0)
	}
	settings := sha256.Sum256(text)
	text = slices.Grow(text[:0], p.nameBytes()+2*len(p.dirs))
	for _, dir := range p.dirs {
		text = append(append(append(text, byte(dir.role)), dir.name...), 0)
		if dir.id != (identity{}) {
			text = fmt.Appendf(text, "%d:%d\x00", dir.id.dev, dir.id.ino)
		}
	}
	paths := sha256.Sum256(text)
	return sourcePrefix + hex.EncodeToString(settings[:8]) + "." + hex.EncodeToString(paths[:16])
}

func (p *spec) nameBytes() int {
	total := 0
	for _, dir := range p.dirs {
		total += len(dir.name)
	}
	return total
}

// idMapText returns ranges in the format of /proc/PID/uid_map.
func idMapText(ranges []IDMap) string {
	if len(ranges) == 0 {
		return ""
	}
	var text []byte
	byID := func(a, b IDMap) int { return cmp.Compare(a.ContainerID, b.ContainerID) }
	for _, r := range slices.SortedFunc(slices.Values(ranges), byID) {
		text = fmt.Appendf(text, "%d %d %d\n", r.ContainerID, r.HostID, r.Size)
	}
	return string(text)
}

// lowers returns the part of p.dirs that is not Upper or Work.
func (p *spec) lowers() []directory {
	if p.stack.Upper == "" {
		return p.dirs
	}
	return p.dirs[2:]
}

// needsFiller reports whether p is one lower alone, which the kernel refuses.
// An empty directory below it changes nothing that can be seen.
func (p *spec) needsFiller() bool { return len(p.dirs) == 1 }

func (p *spec) checkDepth() error {
	if n := len(p.lowers()); n > MaxLowers {
		return pkgerrors.Wrapf(unionmount.ErrTooManyLayers, "%d lowers where overlay takes %d", n, MaxLowers)
	}
	return nil
}

// dropRepeats keeps only the topmost of lowers that have the same key.
func dropRepeats[K comparable](dirs []directory, key func(directory) K) []directory {
	seen := make(map[K]struct{}, len(dirs))
	kept := dirs[:0]
	for _, dir := range dirs {
		if dir.role.isLower() {
			before := len(seen)
			if seen[key(dir)] = struct{}{}; len(seen) == before {
				continue
			}
		}
		kept = append(kept, dir)
	}
	return kept
}

// tidy joins a relative path to base, if there is one, and drops empty and "."
// elements. Unlike path.Clean it keeps "..", whose meaning depends on symlinks.
func tidy(base, path string) string {
	if base != "" && !strings.HasPrefix(path, "/") {
		path = base + "/" + path
	}
	for strings.Contains(path, "//") || strings.Contains(path, "./") && strings.Contains(path, "/./") {
		path = strings.ReplaceAll(strings.ReplaceAll(path, "//", "/"), "/./", "/")
	}
	if strings.HasSuffix(path, "/.") {
		path = path[:len(path)-1]
	}
	if len(path) > 1 {
		path = strings.TrimSuffix(path, "/")
	}
	return path
}

// within reports whether the tidy path is dir or lies below it.
func within(path, dir string) bool {
	rest, found := strings.CutPrefix(path, dir)
	return found && (rest == "" || rest[0] == '/' || dir == "/")
}
