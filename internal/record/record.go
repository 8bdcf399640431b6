// Package record reads and writes what a layer directory says about itself, so that
// no caller has to repeat it. docs/formats.md describes the encoding.
package record

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"time"
)

// The places on a layer's root where its record can be. Each is hidden by the mounts
// that read that format.
const (
	TrustedXattr = "trusted.overlay.unionkit"
	UserXattr    = "user.overlay.unionkit"
	File         = ".wh..wh.unionkit"
)

// IsXattr reports whether an xattr on a layer's root would be its record.
func IsXattr(name string) bool { return name == TrustedXattr || name == UserXattr }

const version = 2

// ErrUnfinished is the error for a directory whose writer has not finished.
var ErrUnfinished = errors.New("the layer is unfinished: it is being written, or its writer was killed; apply it again, or remove it")

// ErrPromoted is the error for a use of a promoted layer that would lose or repeat changes.
var ErrPromoted = fmt.Errorf("%w: it has been promoted, so its changes are in the tree now; remove it", fs.ErrInvalid)

// A Format is a name that whiteout.ParseFormat takes.
type Format string

// The formats that have a record.
const (
	Overlay     Format = "Overlay"
	OverlayUser Format = "OverlayUser"
	AUFS        Format = "AUFS"
)

// Traits are what makes some mounts misread a layer.
type Traits uint8

const (
	// FUSE says that fuse-overlayfs wrote the layer, with marks that the kernel ignores.
	FUSE Traits = 1 << iota
	// Redirects says that it has been the upper of a mount with redirect_dir=on.
	Redirects
	// Metacopy says the same of metacopy=on.
	Metacopy
	// Index says the same of index=on.
	Index
	// ForeignMarks says that its files have xattrs which fuse-overlayfs would obey.
	ForeignMarks
)

// traitNames is in the order of the bits.
var traitNames = []string{"fuse", "redirects", "metacopy", "index", "foreign-marks"}

// A Record describes one directory. The zero Record stands for none.
type Record struct {
	Format     Format
	Unfinished bool
	// OnLowers says that the layer was made over lowers, and Base that it was made
	// over none. With neither, its writer did not know.
	OnLowers, Base bool
	// Shared says that its files are hard links to another directory's.
	Shared bool
	// Mounted says that it has been the upper of a mount, which may still exist.
	Mounted bool
	// Own are its traits, and Below those of all the layers that it was made over.
	// So a stack's topmost record speaks for the whole stack.
	Own, Below Traits
	// UIDMap and GIDMap say that it holds host ids. IDMappedLowers says that its
	// lowers hold container ids all the same.
	UIDMap, GIDMap []IDMap
	IDMappedLowers bool
	// Begun is when an upper was made, or the oldest of those merged into the layer.
	Begun time.Time
	// PromotedTo identifies the tree that the layer and those below it were written into.
	PromotedTo uint64
}

// Exists reports whether the directory has a record.
func (r Record) Exists() bool { return r.Format != "" }

// Traits returns those of the layer and of all that lie below it.
func (r Record) Traits() Traits { return r.Own | r.Below }

type flag struct {
	word  string
	value *bool
}

func (r *Record) flags() []flag {
	return []flag{
		{"unfinished", &r.Unfinished}, {"lowers", &r.OnLowers}, {"base", &r.Base},
		{"shared", &r.Shared}, {"mounted", &r.Mounted}, {"idmapped-lowers", &r.IDMappedLowers},
	}
}

// String returns the stored form: one line of words. It is short, because ext4 has
// room for about 60 bytes in the inode itself.
func (r Record) String() string {
	words := []string{strconv.Itoa(version), string(r.Format)}
	for _, f := range r.flags() {
		if *f.value {
			words = append(words, f.word)
		}
	}
	for bit, name := range traitNames {
		if r.Own&(1<<bit) != 0 {
			words = append(words, name)
		}
		if r.Below&(1<<bit) != 0 {
			words = append(words, "below="+name)
		}
	}
	for _, m := range r.UIDMap {
		words = append(words, fmt.Sprintf("uid=%d:%d:%d", m.ContainerID, m.HostID, m.Size))
	}
	for _, m := range r.GIDMap {
		words = append(words, fmt.Sprintf("gid=%d:%d:%d", m.ContainerID, m.HostID, m.Size))
	}
	if !r.Begun.IsZero() {
		words = append(words, fmt.Sprint("begun=", r.Begun.UnixNano()))
	}
	if r.PromotedTo != 0 {
		words = append(words, fmt.Sprint("promoted=", r.PromotedTo))
	}
	return strings.Join(words, " ") + "\n"
}

// Parse is the reverse of String. It ignores what follows the first line.
func Parse(text string) (Record, error) {
	line, _, isWhole := strings.Cut(text, "\n")
	words := strings.Split(line, " ")
	stored, err := strconv.Atoi(words[0])
	if err == nil && stored > version {
		return Record{}, fmt.Errorf("%w: the layer's record has version %d, and this unionkit reads version %d; upgrade it",
			errors.ErrUnsupported, stored, version)
	}
	if stored != version || !isWhole || len(words) < 2 {
		return Record{}, damaged(text)
	}
	r := Record{Format: Format(words[1])}
	if !slices.Contains([]Format{Overlay, OverlayUser, AUFS}, r.Format) {
		return Record{}, damaged(text)
	}
	for _, word := range words[2:] {
		if !r.add(word) {
			return Record{}, damaged(text)
		}
	}
	if CheckIDMap(r.UIDMap) != nil || CheckIDMap(r.GIDMap) != nil {
		return Record{}, damaged(text)
	}
	return r, nil
}

func damaged(text string) error {
	return fmt.Errorf("%w: the layer's record is damaged: %.100q", fs.ErrInvalid, text)
}

// add takes over what one word says, and reports whether it is known.
func (r *Record) add(word string) bool {
	for _, f := range r.flags() {
		if word == f.word {
			*f.value = true
			return true
		}
	}
	key, value, _ := strings.Cut(word, "=")
	switch key {
	case "below":
		return r.Below.add(value)
	case "uid":
		return addRange(&r.UIDMap, value)
	case "gid":
		return addRange(&r.GIDMap, value)
	case "begun":
		nanoseconds, err := strconv.ParseInt(value, 10, 64)
		r.Begun = time.Unix(0, nanoseconds)
		return err == nil
	case "promoted":
		tree, err := strconv.ParseUint(value, 10, 64)
		r.PromotedTo = tree
		return err == nil
	}
	return r.Own.add(word)
}

func (t *Traits) add(name string) bool {
	bit := slices.Index(traitNames, name)
	if bit >= 0 {
		*t |= 1 << bit
	}
	return bit >= 0
}

func addRange(ranges *[]IDMap, text string) bool {
	var numbers []uint32
	for field := range strings.SplitSeq(text, ":") {
		number, err := strconv.ParseUint(field, 10, 32)
		if err != nil {
			return false
		}
		numbers = append(numbers, uint32(number))
	}
	if len(numbers) != 3 {
		return false
	}
	*ranges = append(*ranges, IDMap{ContainerID: numbers[0], HostID: numbers[1], Size: numbers[2]})
	return true
}

// An IDMap maps Size consecutive user or group ids.
type IDMap struct {
	ContainerID, HostID, Size uint32
}

// CheckIDMap refuses what the kernel refuses in an id map: ranges that are empty,
// go past the highest id or overlap.
func CheckIDMap(ranges []IDMap) error {
	for i, a := range ranges {
		if a.Size == 0 || a.ContainerID+a.Size < a.ContainerID || a.HostID+a.Size < a.HostID {
			return fmt.Errorf("the range %v is empty or goes past the highest id", a)
		}
		for _, b := range ranges[:i] {
			inContainer := a.ContainerID < b.ContainerID+b.Size && b.ContainerID < a.ContainerID+a.Size
			onHost := a.HostID < b.HostID+b.Size && b.HostID < a.HostID+a.Size
			if inContainer || onHost {
				return fmt.Errorf("the ranges %v and %v overlap", b, a)
			}
		}
	}
	return nil
}

// SameIDMap reports whether two valid maps translate alike, however their ranges
// are ordered and divided.
func SameIDMap(a, b []IDMap) bool { return slices.Equal(joinRanges(a), joinRanges(b)) }

func joinRanges(ranges []IDMap) (joined []IDMap) {
	byContainerID := func(a, b IDMap) int { return cmp.Compare(a.ContainerID, b.ContainerID) }
	for _, next := range slices.SortedFunc(slices.Values(ranges), byContainerID) {
		if len(joined) > 0 {
			last := &joined[len(joined)-1]
			if last.ContainerID+last.Size == next.ContainerID && last.HostID+last.Size == next.HostID {
				last.Size += next.Size
				continue
			}
		}
		joined = append(joined, next)
	}
	return joined
}
