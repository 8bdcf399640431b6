package overlay

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/internal/record"
)

// MountOptions returns s as a list of mount options, one to an element, for a
// program that mounts type "overlay" itself, such as containerd's shim. The list
// includes the flags ("nodev"), the label, and id maps as containerd's "uidmap="
// and "gidmap=". It may be longer than a page.
//
// On Linux it completes and refuses a stack by its records as [Stack.Mount] does, but
// writes none, and cannot know whether Upper will be in use.
//
// What a list cannot carry safely is an error that matches [io/fs.ErrInvalid]:
//   - a relative path, since the other program has its own working directory;
//   - a path with a comma, colon, backslash or double quote, since containerd
//     and podman split lists and paths without regard to escapes;
//   - a stack of one directory, which the kernel refuses (use a bind mount);
//   - FUSEProgram.
//
// [Stack.Mount] has none of these limits.
func (s Stack) MountOptions() ([]string, error) {
	list, err := mountOptions(s)
	return list, publicError("render", "mount options", err)
}

func mountOptions(s Stack) ([]string, error) {
	p, err := newSpec(s, "")
	if err != nil {
		return nil, err
	}
	if err := p.checkListable(); err != nil {
		return nil, err
	}
	p, err = p.asListed()
	if err != nil {
		return nil, err
	}
	if err := p.checkMountable(); err != nil {
		return nil, err
	}
	s = p.stack
	var lowers strings.Builder
	p.writeLowers(&lowers)
	options := append(p.options, keyValue("lowerdir", lowers.String()))
	for _, dir := range p.upperAndWork() {
		options = append(options, keyValue(dir.role.key(), dir.name))
	}
	if s.Label != "" {
		options = append(options, keyValue("context", `"`+s.Label+`"`))
	}
	if len(s.UIDMap) > 0 {
		options = append(options, keyValue("uidmap", joinIDMap(s.UIDMap, ",")), keyValue("gidmap", joinIDMap(s.GIDMap, ",")))
	}
	var list []string
	for _, o := range options {
		list = append(list, o.String())
	}
	for _, flag := range p.stack.flagFields() {
		if *flag.field {
			list = append(list, flag.name)
		}
	}
	return list, nil
}

func (p *spec) checkListable() error {
	switch {
	case p.stack.FUSEProgram != "":
		return invalidf("FUSEProgram is not a mount option; use Mount")
	case p.needsFiller():
		return invalidf("the kernel cannot mount an overlay of one directory; use a bind mount, or Mount")
	case strings.Contains(p.stack.Label, `\`):
		return invalidf("label %q contains a backslash; use Mount", p.stack.Label)
	}
	for _, dir := range p.dirs {
		if dir.isRelative() || isShortName(dir.name) {
			return invalidf("path %q has no meaning in another process; use an absolute path", dir.path)
		}
		if strings.ContainsAny(dir.name, `,:\"`) {
			return invalidf(`an option list cannot contain ',', ':', '\' or '"' in path %q; use Mount`, dir.path)
		}
	}
	return cmp.Or(p.checkDepth(), checkIDMaps(p.stack), checkNoMountCommands(p.stack.Options))
}

// checkNoMountCommands refuses words that mount programs act on themselves, and
// that would make the result something other than the overlay described.
func checkNoMountCommands(options []string) error {
	for _, text := range options {
		switch parseOption(text).key {
		case "bind", "rbind", "move", "remount", "loop", "defaults", "idmapped", "uidmapping", "gidmapping",
			"shared", "rshared", "private", "rprivate", "slave", "rslave", "unbindable", "runbindable",
			"mand", "nomand", "nosymfollow", "async":
			return invalidf("%q is not an option that a Stack can hold", text)
		}
	}
	return nil
}

// ParseOptions is the inverse of [Stack.MountOptions]. It also reads the lists of
// containerd and podman, and a mount table's options split at every comma:
//
//	overlay.ParseOptions(strings.Split(info.Options+","+info.VFSOptions, ","))
//
// Each element is one option, and white space around it is ignored except at the
// end of a path. The list need not name any directory, and those that it names
// are not looked up. An option without a field goes into Options.
// A feature that the list leaves out is off, although in a mount table that means
// the module's default.
//
// The error matches [io/fs.ErrInvalid]. It is for options that are malformed or
// contradict each other, for those of another kind of mount ("rbind"), and for the
// short names that [Stack.Mount] may leave in the table in place of paths.
func ParseOptions(options []string) (Stack, error) {
	s, err := parseStack(options)
	if err != nil {
		return Stack{}, publicError("parse", "mount options", err)
	}
	return s, nil
}

func parseStack(items []string) (Stack, error) {
	list, err := parseList(items)
	if err != nil {
		return Stack{}, err
	}
	var s Stack
	for _, dir := range list.dirs {
		if err := s.addDirectory(dir); err != nil {
			return Stack{}, err
		}
	}
	// A table's list starts with "rw" or "ro", and has neither after its layers.
	lowersAt := slices.IndexFunc(items, func(item string) bool { return strings.HasPrefix(item, "lowerdir") })
	isTable := lowersAt > 0 && (items[0] == "rw" || items[0] == "ro") && !slices.Contains(items[lowersAt:], "rw")
	for _, o := range list.others {
		// The table shows the uuid mode that the kernel chose, and will choose again.
		if isTable && s.Upper != "" && (o == keyValue("uuid", "on") || o == keyValue("uuid", "null")) {
			continue
		}
		if err := s.setOption(o); err != nil {
			return Stack{}, err
		}
	}
	if isTable && items[0] == "ro" { // a later "rw" is the filesystem's, not this mount's
		s.ReadOnly = true
	}
	// The kernel turns the index on for an export. A list without directories may yet get an upper.
	if list.has("nfs_export=on") && list.value("index") == "" && (s.Upper != "" || len(s.Lowers) == 0) {
		s.Index = true
	}
	if s.StrictAtime { // it wins in the kernel too
		s.NoAtime = false
	}
	if s.Metacopy && s.RedirectDir == RedirectOff && list.value("redirect_dir") != "" {
		return Stack{}, invalidf("metacopy=on contradicts redirect_dir=%s", list.value("redirect_dir"))
	}
	return s, cmp.Or(s.checkSettings(), checkIDMaps(s), checkNoMountCommands(s.Options))
}

func (s *Stack) addDirectory(dir directory) error {
	if err := checkPath(dir.name); err != nil {
		return err
	}
	if isShortName(dir.name) {
		return invalidf("%q is a short name that only the mounting process could use, and the real path is not known", dir.name)
	}
	switch dir.role {
	case roleUpper:
		s.Upper = dir.name
	case roleWork:
		s.Work = dir.name
	case roleLower:
		s.Lowers = append(s.Lowers, dir.name)
	case roleData:
		s.DataLowers = append(s.DataLowers, dir.name)
	}
	return nil
}

// isShortName reports whether name refers to a descriptor, as Mount's short names do.
func isShortName(name string) bool {
	_, err := strconv.ParseUint(strings.TrimPrefix(name, descriptorDir+"/"), 10, 31)
	return err == nil
}

// setOption sets the field for one option that is not a directory. The last of
// two that set the same field wins.
func (s *Stack) setOption(o option) error {
	text := o.String()
	for _, flag := range s.flagFields() {
		if text == flag.name || text == flag.opposite {
			*flag.field = text == flag.name
			return nil
		}
	}
	if text == "volatile" || o.key == "fsync" {
		s.Volatile = false
		s.Options = append([]string(nil), slices.DeleteFunc(s.Options, isFsyncOption)...) // nil if none is left
	}
	var err error
	switch {
	case slices.Contains([]string{"", "defaults", "relatime", "norelatime", "seclabel"}, text):
	case text == "userxattr", text == "nouserxattr": // Ubuntu's kernels show the latter
		s.UserXattr = text == "userxattr"
	case text == "volatile", text == "fsync=volatile", text == "fsync=0": // the last is fuse-overlayfs's
		s.Volatile = true
	case text == "fsync=auto", text == "fsync=1":
	case text == "index=on", text == "index=off":
		s.Index = o.value == "on"
	case text == "metacopy=on", text == "metacopy=off":
		s.Metacopy = o.value == "on"
	case text == "redirect_dir=off", text == "redirect_dir=nofollow":
		s.RedirectDir = RedirectOff
	case o.key == "redirect_dir" && o.value != "":
		s.RedirectDir = RedirectMode(o.value)
	case o.key == "xino" && o.value != "":
		s.Xino = XinoMode(o.value)
	case o.key == "context" && unquote(o.value) != "":
		s.Label = unquote(o.value)
	case o.key == "uidmap":
		s.UIDMap, err = parseIDMap(o.value)
	case o.key == "gidmap":
		s.GIDMap, err = parseIDMap(o.value)
	case checkOption(text) != nil:
		return invalidf("option %q is malformed, or not one that a Stack can hold", text)
	default:
		s.Options = append(s.Options, text)
	}
	return err
}

// joinIDMap returns CONTAINER:HOST:SIZE for each range, with separator between them.
func joinIDMap(ranges []IDMap, separator string) string {
	var texts []string
	for _, r := range ranges {
		texts = append(texts, fmt.Sprintf("%d:%d:%d", r.ContainerID, r.HostID, r.Size))
	}
	return strings.Join(texts, separator)
}

func parseIDMap(text string) ([]IDMap, error) {
	var ranges []IDMap
	for item := range strings.SplitSeq(text, ",") {
		var numbers [3]uint32
		fields := strings.Split(item, ":")
		for i, field := range fields {
			n, err := strconv.ParseUint(field, 10, 32)
			if err != nil || len(fields) != len(numbers) {
				return nil, invalidf("id range %q is not CONTAINER:HOST:SIZE", item)
			}
			numbers[i] = uint32(n)
		}
		ranges = append(ranges, IDMap{ContainerID: numbers[0], HostID: numbers[1], Size: numbers[2]})
	}
	return ranges, nil
}

// checkIDMaps applies the kernel's rules to maps that are not given to the kernel.
func checkIDMaps(s Stack) error {
	return cmp.Or(checkIDMap("UIDMap", s.UIDMap), checkIDMap("GIDMap", s.GIDMap))
}

func checkIDMap(name string, ranges []IDMap) error {
	const maxRanges = 340 // the kernel's limit
	if len(ranges) > maxRanges {
		return invalidf("%s has more than %d ranges", name, maxRanges)
	}
	if err := record.CheckIDMap(ranges); err != nil {
		return invalidf("%s: %v", name, err)
	}
	return nil
}

// An optionList is a parsed list of mount options, such as the mount table shows.
type optionList struct {
	dirs   []directory // in the order of a spec
	others []option
}

// parseTableOptions parses the options of one line of the mount table.
func parseTableOptions(text string) (optionList, error) { return parseList(strings.Split(text, ",")) }

// parseList parses options that are escaped either for mount(2) or by the mount table.
func parseList(items []string) (optionList, error) {
	var list optionList
	var upperAndWork, lowers []directory
	seen := map[string]bool{}
	for _, item := range rejoinLabels(items) {
		text := strings.TrimLeftFunc(undoTableEscapes(item), unicode.IsSpace)
		o := parseOption(text)
		if o.key == "lowerdir" || o.key == roleUpper.key() || o.key == roleWork.key() {
			if seen[o.key] {
				return optionList{}, invalidf("%s is given twice", o.key)
			}
			if err := checkEscapes(item); err != nil {
				return optionList{}, err
			}
		}
		seen[o.key] = true
		switch o.key {
		case "lowerdir":
			lowers = append(lowers, splitLowers(o.value)...)
		case roleLower.key():
			lowers = append(lowers, directory{role: roleLower, name: o.value})
		case roleData.key():
			lowers = append(lowers, directory{role: roleData, name: o.value})
		case roleUpper.key():
			upperAndWork = slices.Insert(upperAndWork, 0, directory{role: roleUpper, name: mountsys.UnescapeOverlayPath(o.value)})
		case roleWork.key():
			upperAndWork = append(upperAndWork, directory{role: roleWork, name: mountsys.UnescapeOverlayPath(o.value)})
		default:
			list.others = append(list.others, parseOption(strings.TrimSpace(text)))
		}
	}
	if seen["lowerdir"] && (seen[roleLower.key()] || seen[roleData.key()]) {
		return optionList{}, invalidf("lowerdir cannot be mixed with lowerdir+ or datadir+")
	}
	for i := 1; i < len(lowers); i++ {
		if lowers[i-1].role == roleData && lowers[i].role == roleLower {
			return optionList{}, invalidf("lower %q comes after a data-only lower", lowers[i].name)
		}
	}
	list.dirs = append(upperAndWork, lowers...)
	return list, nil
}

// checkEscapes refuses an option whose path a mount program would cut short.
func checkEscapes(item string) error {
	for i := 0; i < len(item); i++ {
		switch {
		case item[i] == ',':
			return invalidf("%q has an unescaped comma; give one option in each element", item)
		case item[i] == '\\' && i == len(item)-1:
			return invalidf("%q ends in the middle of an escape", item)
		case item[i] == '\\':
			i++
		}
	}
	return nil
}

// undoTableEscapes decodes item if it comes from the mount table. There every
// backslash begins an octal escape, while in mount(2)'s data the first never does.
func undoTableEscapes(item string) string {
	_, afterBackslash, _ := strings.Cut(item, `\`)
	if len(afterBackslash) >= 3 && strings.Trim(afterBackslash[:3], "01234567") == "" {
		return mountsys.UnescapeOctal(item)
	}
	return item
}

// rejoinLabels repairs a list that was split at every comma. The mount table
// puts an SELinux label with commas in quotes, and does not escape them.
func rejoinLabels(items []string) []string {
	var joined []string
	for start := 0; start < len(items); start++ {
		first, end := parseOption(items[start]), start
		if strings.HasSuffix(first.key, "context") && strings.Count(first.value, `"`) == 1 {
			for end+1 < len(items) && !strings.HasSuffix(items[end], `"`) {
				end++
			}
		}
		joined = append(joined, strings.Join(items[start:end+1], ","))
		start = end
	}
	return joined
}

// splitLowers parses the value of a lowerdir option.
func splitLowers(list string) []directory {
	var dirs []directory
	for _, lower := range mountsys.SplitLowerdir(list) {
		dir := directory{role: roleLower, name: lower.Path}
		if lower.DataOnly {
			dir.role = roleData
		}
		dirs = append(dirs, dir)
	}
	return dirs
}

func (l optionList) has(text string) bool { return slices.Contains(l.others, parseOption(text)) }

// value returns the value of the option with the given key, or "".
func (l optionList) value(key string) string {
	for _, o := range l.others {
		if o.key == key {
			return o.value
		}
	}
	return ""
}

func unquote(text string) string {
	if len(text) >= 2 && text[0] == '"' && text[len(text)-1] == '"' {
		return text[1 : len(text)-1]
	}
	return text
}
