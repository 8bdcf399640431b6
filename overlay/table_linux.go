package overlay

import (
	"os"
	"slices"
	"strings"

	"github.com/unionkit/unionkit/internal/octal"
)

// tableOptions are an overlay's options as the mount table shows them.
type tableOptions struct {
	dirs   []directory // in the order of a spec
	others []string
}

func parseOptions(text string) tableOptions {
	var shown tableOptions
	var lowers []directory
	for option := range strings.SplitSeq(text, ",") {
		option = octal.Unescape(option)
		switch key, value, _ := strings.Cut(option, "="); key {
		case "lowerdir":
			lowers = append(lowers, splitLowers(value)...)
		case roleLower.key():
			lowers = append(lowers, directory{role: roleLower, name: value})
		case roleData.key():
			lowers = append(lowers, directory{role: roleData, name: value})
		case roleUpper.key():
			shown.dirs = append(shown.dirs, directory{role: roleUpper, name: unescape(value)})
		case roleWork.key():
			shown.dirs = append(shown.dirs, directory{role: roleWork, name: unescape(value)})
		default:
			shown.others = append(shown.others, option)
		}
	}
	shown.dirs = append(shown.dirs, lowers...)
	return shown
}

// splitLowers parses the value of a lowerdir option.
func splitLowers(list string) []directory {
	var dirs []directory
	start, kind := 0, roleLower
	for i := 0; i <= len(list); i++ {
		switch {
		case i+1 < len(list) && list[i] == '\\':
			i++
		case i < len(list) && list[i] != ':':
		case i == start: // the second colon of two
			start, kind = i+1, roleData
		default:
			dirs = append(dirs, directory{role: kind, name: unescape(list[start:i])})
			start = i + 1
		}
	}
	return dirs
}

// unescape undoes escape.
func unescape(text string) string {
	path := make([]byte, 0, len(text))
	for i := 0; i < len(text); i++ {
		if text[i] == '\\' {
			i++
		}
		if i < len(text) {
			path = append(path, text[i])
		}
	}
	return string(path)
}

func (t tableOptions) has(option string) bool { return slices.Contains(t.others, option) }

// value returns what a feature is set to. The table leaves out one that is at
// the module's default; if that cannot be read either, the result is empty.
func (t tableOptions) value(feature string) string {
	for _, option := range t.others {
		if value, found := strings.CutPrefix(option, feature+"="); found {
			return value
		}
	}
	on, err := moduleParameter(feature)
	if err != nil {
		return ""
	}
	if feature == "redirect_dir" && !on {
		if follows, _ := moduleParameter("redirect_always_follow"); follows {
			return string(RedirectFollow)
		}
	}
	return onOff(on)
}

// isTurnedOff reports whether option asks for a feature that is known to be off.
func (t tableOptions) isTurnedOff(option string) bool {
	switch option {
	case "index=on", "metacopy=on", "nfs_export=on", "redirect_dir=on", "redirect_dir=follow":
		feature, _, _ := strings.Cut(option, "=")
		value := t.value(feature)
		return value == "off" || value == "nofollow"
	}
	return false
}

func moduleParameter(name string) (bool, error) {
	text, err := os.ReadFile("/sys/module/overlay/parameters/" + name)
	return strings.HasPrefix(string(text), "Y"), err
}
