package overlay

import (
	"slices"
	"strings"
	"unicode"

	"github.com/unionkit/unionkit/internal/mountsys"
)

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
