package overlay

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"

	"github.com/unionkit/unionkit/internal/mountsys"
)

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
