package mountsys

// This file reads the text of the mount table: its escapes, and overlay's directories.

import (
	"os"
	"slices"
	"strconv"
	"strings"
)

// An OverlayDir is a directory that overlay's options name.
type OverlayDir struct {
	Path string
	// Writable is for the upper and the work directory, and DataOnly for a lower that
	// holds only the data of metacopy files.
	Writable, IsWork, DataOnly bool
}

// OverlayDirs returns the directories in an overlay's options, as the mount table shows
// them. It leaves out those that were given as a descriptor's number.
func OverlayDirs(options string) (dirs []OverlayDir) {
	for option := range strings.SplitSeq(options, ",") {
		key, value, _ := strings.Cut(UnescapeOctal(option), "=")
		switch key {
		case "lowerdir":
			dirs = append(dirs, SplitLowerdir(value)...)
		case "lowerdir+", "datadir+":
			dirs = append(dirs, OverlayDir{Path: value, DataOnly: key == "datadir+"})
		case "upperdir", "workdir":
			dirs = append(dirs, OverlayDir{Path: UnescapeOverlayPath(value), Writable: true, IsWork: key == "workdir"})
		}
	}
	return slices.DeleteFunc(dirs, func(dir OverlayDir) bool { return namesDescriptor(dir.Path) })
}

func namesDescriptor(path string) bool {
	return strings.HasPrefix(path, "/proc/") || strings.Trim(path, "0123456789") == ""
}

// lowersNote is a file in the work directory of a mount whose line in the table does not
// show where all its lowers are. It has the mount's source and those paths, with NULs between.
const lowersNote = "/unionkit-lowers"

// NoteLowers writes that file.
func NoteLowers(work, source string, lowers []string) error {
	return os.WriteFile(work+lowersNote, []byte(source+"\x00"+strings.Join(lowers, "\x00")), 0o600)
}

// ForgetLowers removes it, if it is there.
func ForgetLowers(work string) { _ = os.Remove(work + lowersNote) }

// NotedLowers returns the paths in it, unless it is absent or was written for another mount.
func NotedLowers(work, source string) []string {
	note, _ := os.ReadFile(work + lowersNote)
	paths, isCurrent := strings.CutPrefix(string(note), source+"\x00")
	if !isCurrent {
		return nil
	}
	return slices.DeleteFunc(strings.Split(paths, "\x00"), namesDescriptor)
}

// SplitLowerdir parses the value of a lowerdir option. One colon separates lowers, and
// two come before each data-only lower. A stray colon gives an empty path.
func SplitLowerdir(list string) []OverlayDir {
	var dirs []OverlayDir
	start, dataOnly := 0, false
	for i := 0; i < len(list); i++ {
		switch list[i] {
		case '\\':
			i++
		case ':':
			dirs = append(dirs, OverlayDir{Path: UnescapeOverlayPath(list[start:i]), DataOnly: dataOnly})
			dataOnly = strings.HasPrefix(list[i:], "::")
			if dataOnly {
				i++
			}
			start = i + 1
		}
	}
	return append(dirs, OverlayDir{Path: UnescapeOverlayPath(list[start:]), DataOnly: dataOnly})
}

// UnescapeOverlayPath takes out the backslashes that protect commas, colons and backslashes.
func UnescapeOverlayPath(text string) string {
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

// UnescapeOctal replaces each backslash and three octal digits by that byte. Any
// other backslash stands for itself.
func UnescapeOctal(s string) string {
	if !strings.Contains(s, `\`) {
		return s
	}
	out := make([]byte, 0, len(s))
	for i := 0; i < len(s); i++ {
		c := s[i]
		if c == '\\' && i+3 < len(s) {
			n, err := strconv.ParseUint(s[i+1:i+4], 8, 8)
			if err == nil {
				c = byte(n)
				i += 3
			}
		}
		out = append(out, c)
	}
	return string(out)
}
