package whiteout

import (
	"archive/tar"
	"cmp"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tarstream"
)

// Kind says what an entry is for.
type Kind int

const (
	// Ordinary is a file, directory, link or device of the tree.
	Ordinary Kind = iota
	// Whiteout deletes a name from the lower layers.
	Whiteout
	// Opaque hides all that the lower layers have in a directory.
	Opaque
	// Bookkeeping never shows: aufs's own files, a tar's global headers and the
	// entries that Apply skips. An ordinary entry can be a hard link to a file in
	// .wh..wh.plnk.
	Bookkeeping
)

func (k Kind) String() string {
	if k < Ordinary || k > Bookkeeping {
		return fmt.Sprintf("Kind(%d)", int(k))
	}
	return [...]string{"ordinary", "whiteout", "opaque", "bookkeeping"}[k]
}

// Meaning is what an entry says, in no particular format.
type Meaning struct {
	Kind Kind
	// Path is the name that a whiteout deletes, the directory that is opaque, or
	// else the entry's own. It is clean and relative to the root, which is ".".
	Path string
}

// DirEntry is an entry of a layer directory, as far as translation cares.
type DirEntry struct {
	Path   string // relative to the layer's root
	Mode   fs.FileMode
	Size   int64
	Device uint64            // st_rdev
	Xattrs map[string]string // as stored
}

func decodeHeader(h *tar.Header) (*layer.Entry, error) {
	decoder := tarstream.Decoder{Limits: layer.DefaultLimits(), Irregular: new(layer.Irregularities)}
	entry, err := decoder.FromTar(h)
	if err != nil || entry.Kind == layer.Bookkeeping {
		return entry, err
	}
	err = layer.Flat.CheckPath(entry.Path)
	if err == nil && entry.Type == layer.TypeSymlink {
		err = layer.CheckSymlink(entry.Link)
	}
	if err != nil {
		return nil, layer.EntryError(h.Name, err)
	}
	return entry, nil
}

// ClassifyHeader says what an entry of a layer tar means, and refuses what Apply
// would refuse in any format. An entry that Apply skips is Bookkeeping. One header
// cannot tell that a directory beside a whiteout of its name is opaque; that is left
// to the caller.
func ClassifyHeader(h *tar.Header) (Meaning, error) {
	entry, err := decodeHeader(h)
	if err != nil {
		return Meaning{}, err
	}
	return Meaning{Kind(entry.Kind), cmp.Or(entry.Path, ".")}, nil
}

// HeaderXattrs returns the xattrs of a tar entry as the format stores them:
// decoded from every writer's records, without those that Linux never stores,
// and with overlay's own escaped so that they are not obeyed. A hard link, a
// whiteout and a marker have none.
func (f Format) HeaderXattrs(h *tar.Header) (map[string]string, error) {
	entry, err := decodeHeader(h)
	if err := cmp.Or(f.check(), err); err != nil {
		return nil, err
	}
	stored := map[string]string{}
	for _, x := range entry.Xattrs {
		if entry.Stored() && entry.Type != layer.TypeHardLink && x.StorableOn(entry.Type) {
			stored[f.onDisk().Escape(x.Name)] = x.Value
		}
	}
	return stored, nil
}

// Classify says what an entry of a directory in this format means, as Diff reads
// it. An overlay directory that is Opaque is also an entry in its own right. A root
// is never opaque, since kernels ignore that.
//
// It refuses what one entry cannot translate: a metacopy file or a renamed directory
// (ErrNeedsLowers), a pseudo-link or a root mounted with index=on (ErrHiddenLinks),
// and a .wh. name in any format but AUFS (ErrUnrepresentable).
func (f Format) Classify(e DirEntry) (Meaning, error) {
	path, err := layer.Clean(e.Path)
	if err := cmp.Or(f.check(), err); err != nil {
		return Meaning{}, err
	}
	var info layer.Info
	switch e.Mode.Type() &^ fs.ModeDevice {
	case fs.ModeDir:
		info.Type = layer.TypeDir
	case fs.ModeCharDevice:
		// Only whether the device is 0:0 matters.
		info.Type, info.DevMinor = layer.TypeChar, uint32(min(e.Device, 1))
	}
	if e.Mode.IsRegular() {
		info.Type, info.Size = layer.TypeFile, e.Size
	}
	var stored []layer.Xattr
	for name, value := range e.Xattrs {
		stored = append(stored, layer.Xattr{Name: name, Value: value})
	}
	f.onDisk().DecodeXattrs(&info, stored)
	kind, path, err := f.onDisk().ClassifyAlone(path, &info)
	if err != nil {
		return Meaning{}, layer.EntryError(e.Path, err)
	}
	return Meaning{Kind(kind), cmp.Or(path, ".")}, nil
}

// Spell returns the directory entry by which the format says m. For Ordinary, it
// checks the name and returns only that. For Opaque in the overlay formats, it is
// the directory itself with the xattr to add. Kernels ignore an opaque root, so
// that is ErrNeedsLowers; Flat has nothing but ordinary entries.
func (f Format) Spell(m Meaning) (DirEntry, error) {
	name, err := m.TarName()
	if err := cmp.Or(f.check(), err); err != nil {
		return DirEntry{}, err
	}
	path, _ := layer.Clean(m.Path)
	if err := f.onDisk().CheckPath(path); err != nil {
		return DirEntry{}, layer.EntryError(m.Path, err)
	}
	switch {
	case m.Kind == Ordinary:
		return DirEntry{Path: name}, nil
	case f == Flat:
		return DirEntry{}, layer.EntryError(m.Path, layer.Unrepresentable("Flat stores no "+m.Kind.String()))
	case path == "":
		return DirEntry{}, fmt.Errorf("%w: an opaque root takes a whiteout for each lower name", ErrNeedsLowers)
	case f == AUFS:
		return DirEntry{Path: name, Mode: layer.AUFSFileMode}, nil
	case m.Kind == Whiteout:
		return DirEntry{Path: path, Mode: fs.ModeDevice | fs.ModeCharDevice}, nil
	}
	return DirEntry{Path: path, Mode: fs.ModeDir, Xattrs: map[string]string{f.onDisk().Xattr(layer.OpaqueXattr): layer.OpaqueValue}}, nil
}

// TarName returns the name by which a layer tar says m. Whiteouts and markers are
// empty regular files there. Bookkeeping has no counterpart.
func (m Meaning) TarName() (string, error) {
	path, err := layer.Clean(m.Path)
	if err != nil {
		return "", layer.EntryError(m.Path, err)
	}
	switch {
	case m.Kind < Ordinary || m.Kind >= Bookkeeping:
		err = layer.Unrepresentable("a layer has no counterpart of " + m.Kind.String())
	case slices.ContainsFunc(strings.Split(path, "/"), layer.IsReserved):
		err = layer.ErrReservedName
	case m.Kind == Whiteout && path == "":
		err = layer.Unrepresentable("the root cannot be deleted")
	default:
		return cmp.Or(layer.TarName(layer.Kind(m.Kind), path), "."), nil
	}
	return "", layer.EntryError(m.Path, err)
}
