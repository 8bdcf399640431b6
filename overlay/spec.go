package overlay

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/unionmount"
)

const (
	fsType        = "overlay"
	descriptorDir = "/proc/self/fd"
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
	path string   // as the caller gave it
	name string   // as the kernel gets it, before escaping
	id   identity // zero until it has been looked up
}

func (d directory) isRelative() bool { return !strings.HasPrefix(d.name, "/") }

// An identity tells one directory from all others, whatever its name.
type identity struct{ dev, ino uint64 }

// A spec is a Stack that has been checked and normalized.
type spec struct {
	stack   Stack       // with the fields that have no effect cleared
	dirs    []directory // upper, work, lowers, data-only lowers
	options []option    // all but the label and the directories
	flags   uintptr
}

// newSpec checks s and drops lowers whose path is repeated. Relative paths are
// joined to base, if there is one.
func newSpec(s Stack, base string) (*spec, error) {
	if len(s.Lowers) == 0 && s.Upper == "" {
		return nil, invalidf("the stack has no Lowers and no Upper")
	}
	if err := s.checkSettings(); err != nil {
		return nil, err
	}
	// The kernel makes the same changes, and shows their result in the mount table.
	if s.Metacopy || (s.Upper == "" && s.RedirectDir == RedirectFollow) {
		s.RedirectDir = RedirectOn
	}
	if s.Upper == "" {
		s.ReadOnly, s.Volatile, s.Index = true, false, false
	}
	// An index has nothing to record without lowers, and would tie Upper to a
	// filler that is different on every mount.
	if len(s.Lowers) == 0 {
		s.Index = false
	}
	p := &spec{stack: s, options: s.options(), flags: s.flags()}
	if slices.Contains(s.Options, "nfs_export=on") && !s.Index {
		if s.Upper != "" {
			return nil, invalidf("nfs_export=on with an Upper needs Index and Lowers")
		}
		// Without an upper there is no index, but the kernel still refuses index=off.
		p.options = slices.DeleteFunc(p.options, func(o option) bool { return o.key == "index" })
	}
	p.dirs = make([]directory, 0, len(s.Lowers)+len(s.DataLowers)+2)
	add := func(r role, paths ...string) {
		for _, path := range paths {
			p.dirs = append(p.dirs, directory{role: r, path: path, name: mountsys.JoinPath(base, path)})
		}
	}
	if s.Upper != "" {
		add(roleUpper, s.Upper)
		add(roleWork, s.Work)
	}
	add(roleLower, s.Lowers...)
	add(roleData, s.DataLowers...)
	for _, dir := range p.dirs {
		if err := checkPath(dir.path); err != nil {
			return nil, err
		}
	}
	p.dirs = dropRepeats(p.dirs, func(dir *directory) string { return dir.name })
	return p, nil
}

// resolvePaths is newSpec for this process's working directory.
func (s Stack) resolvePaths() (*spec, error) {
	p, err := newSpec(s, "")
	if err != nil || !slices.ContainsFunc(p.dirs, directory.isRelative) {
		return p, err
	}
	base, err := os.Getwd()
	if err != nil {
		return nil, err
	}
	return newSpec(s, base)
}

func checkPath(path string) error {
	if path == "" || strings.Contains(path, "\x00") {
		return invalidf("path %q is empty or has a NUL", path)
	}
	return nil
}

// checkSettings finds fields that are invalid or contradict each other.
func (s Stack) checkSettings() error {
	mapped := len(s.UIDMap) > 0
	switch {
	case len(s.Lowers) == 0 && len(s.DataLowers) > 0:
		return invalidf("DataLowers are set, but no Lowers")
	case s.NoAtime && s.StrictAtime:
		return invalidf("NoAtime rules out StrictAtime")
	case (s.Upper == "") != (s.Work == ""):
		return invalidf("Upper and Work must be set together")
	case mapped != (len(s.GIDMap) > 0):
		return invalidf("UIDMap and GIDMap must be set together")
	case !slices.Contains([]RedirectMode{RedirectOff, RedirectFollow, RedirectOn}, s.RedirectDir):
		return invalidf("unknown RedirectDir %q", s.RedirectDir)
	case !slices.Contains([]XinoMode{XinoDefault, XinoOff, XinoAuto, XinoOn}, s.Xino):
		return invalidf("unknown Xino %q", s.Xino)
	case s.UserXattr && (s.Metacopy || s.RedirectDir != RedirectOff):
		return invalidf("UserXattr rules out Metacopy and RedirectDir")
	case s.Metacopy && s.RedirectDir == RedirectFollow && s.Upper != "":
		return invalidf("Metacopy with an Upper needs RedirectOn")
	case s.FUSEProgram != "" && (len(s.DataLowers) > 0 || s.Index || s.Metacopy ||
		s.RedirectDir != RedirectOff || s.Xino != XinoDefault):
		return invalidf("FUSEProgram rules out DataLowers, Index, Metacopy, RedirectDir and Xino")
	case s.Volatile && slices.ContainsFunc(s.Options, isFsyncOption):
		return invalidf("Volatile rules out the option fsync")
	}
	for _, text := range s.Options {
		if err := checkOption(text); err != nil {
			return err
		}
		// It ignores the options that it does not know, and others change what it stores.
		if s.FUSEProgram != "" && text != "noacl" {
			return invalidf("FUSEProgram rules out all Options but noacl, such as %q", text)
		}
	}
	_, err := unionmount.NewData(unionmount.DataOptions{PageSize: s.PageSize, Label: s.Label})
	return err
}

// checkMountable refuses settings that a running mount may have, but no new one.
func (p *spec) checkMountable() error {
	if p.stack.Index && p.stack.UserXattr {
		// A symlink or device cannot have the user xattr that its entry in the index needs.
		return invalidf("UserXattr rules out Index: the kernel could write an index that it then refuses to mount")
	}
	return nil
}

func (p *spec) nameBytes() int {
	total := 0
	for _, dir := range p.dirs {
		total += len(dir.name)
	}
	return total
}

func (p *spec) upperAndWork() []directory {
	if p.stack.Upper == "" {
		return nil
	}
	return p.dirs[:2]
}

// lowers returns the rest of p.dirs.
func (p *spec) lowers() []directory { return p.dirs[len(p.upperAndWork()):] }

// needsFiller reports whether p has only one layer, which the kernel refuses. An
// empty directory below it changes nothing that can be seen.
func (p *spec) needsFiller() bool { return len(p.dirs) == 1 || len(p.lowers()) == 0 }

func (p *spec) checkDepth() error {
	if len(p.lowers()) > MaxLowers {
		return fmt.Errorf("%w: the stack has %d lowers, and overlay takes at most %d", unionmount.ErrTooManyLayers, len(p.lowers()), MaxLowers)
	}
	return nil
}

// dropRepeats keeps only the topmost of lowers that have the same key.
func dropRepeats[K comparable](dirs []directory, key func(*directory) K) []directory {
	// Searching a short list costs less than filling a map.
	first := make([]K, 0, 16)
	rest := make(map[K]bool, max(0, len(dirs)-cap(first)))
	kept := dirs[:0]
	for i := range dirs {
		if dirs[i].role.isLower() {
			k := key(&dirs[i])
			switch {
			case slices.Contains(first, k) || rest[k]:
				continue
			case len(first) < cap(first):
				first = append(first, k)
			default:
				rest[k] = true
			}
		}
		kept = append(kept, dirs[i])
	}
	return kept
}

// An option is one mount option. Options stay in this form until they are
// handed to the kernel, so that nothing has to be split again.
type option struct {
	key, value string
	hasValue   bool // "key=" is not "key"
}

func keyValue(key, value string) option { return option{key: key, value: value, hasValue: true} }

func parseOption(text string) option {
	key, value, hasValue := strings.Cut(text, "=")
	return option{key: key, value: value, hasValue: hasValue}
}

func (o option) String() string { return string(o.appendTo(nil)) }

func (o option) appendTo(text []byte) []byte {
	text = append(text, o.key...)
	if o.hasValue {
		text = append(text, '=')
		text = append(text, o.value...)
	}
	return text
}

// appendOptions appends options to text, separated by commas.
func appendOptions(text []byte, options []option) []byte {
	for i, o := range options {
		if i > 0 {
			text = append(text, ',')
		}
		text = o.appendTo(text)
	}
	return text
}

// options returns the overlayfs options of s, except for its label and directories.
func (s Stack) options() []option {
	options := []option{
		keyValue("index", onOff(s.Index)),
		keyValue("metacopy", onOff(s.Metacopy)),
		// "off" would still follow redirects if a module parameter says so.
		keyValue("redirect_dir", cmp.Or(string(s.RedirectDir), "nofollow")),
	}
	if s.Xino != XinoDefault {
		options = append(options, keyValue("xino", string(s.Xino)))
	}
	if s.UserXattr {
		options = append(options, option{key: "userxattr"})
	}
	if s.Volatile {
		options = append(options, option{key: "volatile"})
	}
	for _, text := range s.Options {
		options = append(options, parseOption(text))
	}
	return options
}

func onOff(on bool) string {
	if on {
		return "on"
	}
	return "off"
}

// checkOption checks one element of Stack.Options.
func checkOption(text string) error {
	key := parseOption(text).key
	if key == "" || strings.ContainsAny(text, ",\\\"\x00") {
		return invalidf("%q is not one plain option", text)
	}
	switch key {
	case "lowerdir", "lowerdir+", "datadir+", "upperdir", "workdir", "source", "ro", "rw", "nosuid", "nodev",
		"noexec", "context", "userxattr", "volatile", "index", "metacopy", "redirect_dir", "xino",
		"suid", "dev", "exec", "atime", "noatime", "diratime", "nodiratime", "relatime", "norelatime",
		"strictatime", "nostrictatime", "uidmap", "gidmap":
		return invalidf("option %q is set through a field of Stack", text)
	}
	if isFsyncOption(text) && slices.Contains([]string{"", "volatile", "auto", "0", "1"}, parseOption(text).value) {
		return invalidf("option %q is set through the field Volatile", text)
	}
	return nil
}

func isFsyncOption(text string) bool { return parseOption(text).key == "fsync" }

// Linux's MS_* values, for planning on any system.
const (
	flagReadOnly    = 1 << 0
	flagNoSuid      = 1 << 1
	flagNoDev       = 1 << 2
	flagNoExec      = 1 << 3
	flagSync        = 1 << 4
	flagDirSync     = 1 << 7
	flagNoAtime     = 1 << 10
	flagNoDirAtime  = 1 << 11
	flagStrictAtime = 1 << 24

	// accessFlags say what may be done through a mount. Verify demands exactly
	// these. The others only tune it, and a mount may have more than were asked for.
	accessFlags = flagReadOnly | flagNoSuid | flagNoDev | flagNoExec
)

// A flagField ties a field of Stack to its mount flag.
type flagField struct {
	name, opposite string // in option lists and in the mount table
	bit            uintptr
	field          *bool
}

func (s *Stack) flagFields() [9]flagField {
	return [...]flagField{
		{"ro", "rw", flagReadOnly, &s.ReadOnly},
		{"nosuid", "suid", flagNoSuid, &s.NoSuid},
		{"nodev", "dev", flagNoDev, &s.NoDev},
		{"noexec", "exec", flagNoExec, &s.NoExec},
		{"sync", "async", flagSync, &s.Sync},
		{"dirsync", "nodirsync", flagDirSync, &s.DirSync},
		{"noatime", "atime", flagNoAtime, &s.NoAtime},
		{"nodiratime", "diratime", flagNoDirAtime, &s.NoDirAtime},
		{"strictatime", "nostrictatime", flagStrictAtime, &s.StrictAtime},
	}
}

func (s Stack) flags() uintptr {
	var flags uintptr
	for _, flag := range s.flagFields() {
		if *flag.field {
			flags |= flag.bit
		}
	}
	return flags
}
