package overlay

import (
	"cmp"
	"slices"
	"strings"
)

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
