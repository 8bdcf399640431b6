package overlay

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/unionmount"
)

// paddedSource marks a planned mount whose bottom layer is an empty tmpfs.
const paddedSource = "padded-overlay"

// Plan returns the calls that mount s on target, for callers who mount
// elsewhere. It touches no file, so it reads no record, recognizes a repeated
// lower only by its path, and leaves relative paths relative.
//
// There is one call, except for a stack of a single layer. The kernel wants
// two, so an empty tmpfs goes on target first to be the other; both mounts are
// removed by [unionmount.Unmount], but only one by each [unionmount.Manager.Put].
//
// A stack that does not fit a page is an error that matches
// [unionmount.ErrDataTooLong]. Id maps and FUSEProgram cannot be expressed as
// calls, and match [io/fs.ErrInvalid]. [Stack.Mount] has none of these limits.
func (s Stack) Plan(target string) ([]unionmount.Call, error) {
	calls, err := plan(s, target)
	return calls, publicError("plan", target, err)
}

func plan(s Stack, target string) ([]unionmount.Call, error) {
	p, err := newSpec(s, "")
	if err != nil {
		return nil, err
	}
	if err := p.checkDepth(); err != nil {
		return nil, err
	}
	if err := p.checkMountable(); err != nil {
		return nil, err
	}
	if len(s.UIDMap) > 0 || s.FUSEProgram != "" {
		return nil, invalidf("id maps and FUSEProgram need Mount")
	}
	if err := checkPath(target); err != nil {
		return nil, err
	}
	var calls []unionmount.Call
	source := fsType
	if p.needsFiller() {
		filler := mountsys.TidyPath(target)
		if slices.ContainsFunc(p.dirs, func(dir directory) bool { return mountsys.PathWithin(dir.name, filler) }) {
			return nil, invalidf("a single layer that the target covers needs Mount")
		}
		calls = append(calls, unionmount.Call{Source: "tmpfs", Target: target, FSType: "tmpfs", Flags: flagReadOnly})
		p.dirs = append(p.dirs, directory{role: roleLower, path: target, name: filler})
		source = paddedSource
	}
	call, err := p.call(source, target)
	if err != nil {
		return nil, err
	}
	return append(calls, call), nil
}

// call returns the one mount(2) that names all of p.dirs.
func (p *spec) call(source, target string) (unionmount.Call, error) {
	data, err := unionmount.NewData(unionmount.DataOptions{PageSize: p.stack.PageSize, Label: p.stack.Label})
	if err != nil {
		return unionmount.Call{}, err
	}
	text := p.render()
	if err := data.Add(text); err != nil {
		return unionmount.Call{}, err
	}
	// Only pages of 16 KiB and more can hold this much.
	budget := p.lineBudget(target)
	if len(text)*widestEscape > budget && tableWidth(text) > budget {
		return unionmount.Call{}, fmt.Errorf("%w: the mount table would get a line over 64 KiB", unionmount.ErrDataTooLong)
	}
	return unionmount.Call{Source: source, Target: target, FSType: fsType, Flags: p.flags, Data: data.String()}, nil
}

// render returns the data for mount(2). The paths come last, because SELinux
// pairs up quotes and would miss an option that follows a path with one.
//
// Copying the paths is most of what a mount costs outside the kernel, so they are
// written straight into the result.
func (p *spec) render() string {
	options := appendOptions(make([]byte, 0, 128), p.options)
	var text strings.Builder
	text.Grow(len(options) + p.nameBytes() + len(p.dirs) + len(",lowerdir=,upperdir=,workdir="))
	text.Write(options)
	text.WriteString(",lowerdir=")
	p.writeLowers(&text)
	for _, dir := range p.upperAndWork() {
		text.WriteString("," + dir.role.key() + "=")
		text.WriteString(escape(dir.name))
	}
	return text.String()
}

// writeLowers writes the value of the lowerdir option.
func (p *spec) writeLowers(text *strings.Builder) {
	for i, dir := range p.lowers() {
		switch {
		case dir.role == roleData:
			text.WriteString("::")
		case i > 0:
			text.WriteString(":")
		}
		text.WriteString(escape(dir.name))
	}
}

// escape encodes a path for mount(2)'s data.
func escape(path string) string {
	// Three searches for one byte are faster than one for any of three.
	if !strings.Contains(path, `\`) && !strings.Contains(path, ",") && !strings.Contains(path, ":") {
		return path
	}
	var escaped strings.Builder
	for i := range len(path) {
		// Security modules see the data first, split it at every comma, escaped or
		// not, and take out what they know. They do not know `\context=`.
		looksLikeOption := i > 0 && path[i-1] == ',' && startsLikeSecurityOption(path[i:])
		if looksLikeOption || strings.IndexByte(`\,:`, path[i]) >= 0 {
			escaped.WriteByte('\\')
		}
		escaped.WriteByte(path[i])
	}
	return escaped.String()
}

func startsLikeSecurityOption(text string) bool {
	for _, key := range []string{"context", "fscontext", "defcontext", "rootcontext", "seclabel", "smackfs"} {
		if strings.HasPrefix(text, key) {
			return true
		}
	}
	return false
}

// lineBudget returns how many bytes of the mount table p's directories may take.
// One line over 64 KiB makes the whole table unreadable to containerd, moby and
// podman.
func (p *spec) lineBudget(target string) int {
	const (
		maxLine = 64 << 10
		// For the other fields, and for the lines of bind mounts of this one, which
		// repeat its options beside a root and a mount point of their own.
		reserve = 4 << 10
	)
	return maxLine - reserve - tableWidth(target) - tableWidth(p.stack.Label) - p.optionBytes()
}

func (p *spec) optionBytes() int { return len(appendOptions(make([]byte, 0, 128), p.options)) }

const widestEscape = len(`\040`)

// tableWidth returns the length of text with the mount table's octal escapes.
func tableWidth(text string) int {
	escapes := 0
	for i := range len(text) {
		escapes += int(escapedInTable[text[i]])
	}
	return len(text) + escapes*(widestEscape-1)
}

var escapedInTable = [256]uint8{' ': 1, '\t': 1, '\n': 1, '\\': 1, ',': 1}

// A mount's source is free text that the mount table shows, whichever way the
// mount was made, and that disappears with the mount. Mount stores digests of
// the stack there, so that Verify needs no state on disk:
//
//	overlay-SETTINGS.PATHS[+DATA]
//
// Mounts outlive the program that made them, so the digests must stay as they are.
const (
	sourcePrefix  = "overlay-"
	dataSeparator = "+" // see dataDigest
)

// source returns overlay-SETTINGS.PATHS.
func (p *spec) source() string { return sourcePrefix + p.settingsDigest() + "." + p.pathsDigest() }

// settingsDigest leaves out the access flags, since a remount can change them.
func (p *spec) settingsDigest() string {
	s := &p.stack
	text := appendOptions(make([]byte, 0, 256), s.options())
	text = append(text, 0)
	for _, setting := range []string{mountsys.CanonicalLabel(s.Label), idMapText(s.UIDMap), idMapText(s.GIDMap), onOff(s.FUSEProgram != "")} {
		text = append(text, setting...)
		text = append(text, 0)
	}
	if p.flags&^accessFlags != 0 {
		text = strconv.AppendUint(text, uint64(p.flags&^accessFlags), 16)
	}
	digest := sha256.Sum256(text)
	return hex.EncodeToString(digest[:8])
}

// pathsDigest includes the directories' identities if they have been looked up.
func (p *spec) pathsDigest() string {
	text := make([]byte, 0, 2<<10) // on the stack, and enough for most
	text = slices.Grow(text, p.nameBytes()+2*len(p.dirs))
	for _, dir := range p.dirs {
		text = append(text, byte(dir.role))
		text = append(text, dir.name...)
		text = append(text, 0)
		if dir.id != (identity{}) {
			text = dir.id.appendTo(text)
		}
	}
	digest := sha256.Sum256(text)
	return hex.EncodeToString(digest[:16])
}

func (id identity) appendTo(text []byte) []byte {
	text = strconv.AppendUint(text, id.dev, 10)
	text = append(text, ':')
	text = strconv.AppendUint(text, id.ino, 10)
	return append(text, 0)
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
