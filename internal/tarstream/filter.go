package tarstream

import (
	"archive/tar"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"github.com/unionkit/unionkit/internal/layer"
)

// Filter lets the caller's filter drop or edit the entries of a source that walks
// directories. An edited header must pass Strict's checks and keep its Kind.
func Filter(next layer.Sink, filter func(*tar.Header) (bool, error), limits *layer.Limits) layer.Sink {
	if filter == nil {
		return next
	}
	decoder := Decoder{Limits: limits, Irregular: &layer.Irregularities{Strict: true}}
	return layer.SinkFunc(func(e *layer.Entry) error {
		if layer.CheckUnreserved(e.Path) != nil {
			return filterReserved(next, e, filter, decoder)
		}
		kind := e.Kind
		keep, err := edit(e, filter, decoder)
		switch {
		case err != nil:
			return err
		case !keep && holdsEntries(e):
			return layer.ErrSkipDir
		case !keep:
			return nil
		case e.Kind != kind:
			return layer.Unrepresentable("the filter added or removed the .wh. prefix of a name")
		}
		return addEdited(next, e)
	})
}

func addEdited(next layer.Sink, e *layer.Entry) error {
	if e.Kind == layer.Ordinary && e.Type != layer.TypeDir && e.Disk.Links > 1 {
		e.Disk.Variant += variantOf(e)
	}
	return next.Add(e)
}

// filterReserved is for a path that a tar would read as a whiteout. Unless the filter
// drops or renames the entry, it goes on as it is, for the sink to take or refuse.
func filterReserved(next layer.Sink, e *layer.Entry, filter func(*tar.Header) (bool, error), decoder Decoder) error {
	isKeptAsItIs := false
	dropUnlessRenamed := func(h *tar.Header) (bool, error) {
		keep, err := filter(h)
		isKeptAsItIs = keep && (layer.CheckUnreserved(h.Name) != nil || e.Kind != layer.Ordinary)
		return keep && !isKeptAsItIs, err
	}
	renamed, err := edit(e, dropUnlessRenamed, decoder)
	switch {
	case err != nil:
		return err
	case renamed || isKeptAsItIs:
		return addEdited(next, e)
	case holdsEntries(e):
		return layer.ErrSkipDir
	}
	return nil
}

// variantOf sums up what a hard link would take from its target. The time is left
// out, so that a filter which reads the clock does not part every link.
func variantOf(e *layer.Entry) string {
	sum := sha256.New()
	fmt.Fprintf(sum, "%d %d %d %d %d %q", e.Mode, e.UID, e.GID, e.DevMajor, e.DevMinor, e.Link)
	for _, x := range e.Xattrs {
		fmt.Fprintf(sum, "%q%q", x.Name, x.Value)
	}
	return string(sum.Sum(nil))
}

// holdsEntries reports whether dropping e drops others. The root's entry stands
// for its attributes alone, since many layers do not have one.
func holdsEntries(e *layer.Entry) bool {
	return e.Kind == layer.Ordinary && e.Type == layer.TypeDir && e.Path != ""
}

// edit shows e to the filter and, if that keeps it, takes over its changes.
func edit(e *layer.Entry, filter func(*tar.Header) (bool, error), decoder Decoder) (keep bool, err error) {
	h := ToTar(e)
	shown := *h
	keep, err = filter(h)
	if err != nil {
		return false, fmt.Errorf("filter: %w", err)
	}
	if !keep {
		return false, nil
	}
	if h.ModTime.IsZero() && !shown.ModTime.IsZero() {
		h.ModTime = time.Unix(0, 0) // as archive/tar takes it
	}
	edited, err := decoder.FromTar(withUnsignedIDs(h, &shown))
	if err != nil {
		return false, fmt.Errorf("after the filter: %w", err)
	}
	if edited.Type != shown.Typeflag || edited.Size != shown.Size {
		return false, fmt.Errorf("%w: a filter cannot change an entry's type or size", fs.ErrInvalid)
	}
	if h.Uid == shown.Uid {
		edited.UID = e.UID
	}
	if h.Gid == shown.Gid {
		edited.GID = e.GID
	}
	if e.Stored() {
		edited.Data, edited.Sparse, edited.Extents = e.Data, e.Sparse, e.Extents
	}
	edited.DataOffset, edited.Disk = e.DataOffset, e.Disk
	*e = *edited
	return true, nil
}

// withUnsignedIDs hides the ids that the filter has left alone from the decoder.
// Where an int has 32 bits, it would take the large ones for negative.
func withUnsignedIDs(edited, shown *tar.Header) *tar.Header {
	h := *edited
	if h.Uid == shown.Uid {
		h.Uid = max(h.Uid, 0)
	}
	if h.Gid == shown.Gid {
		h.Gid = max(h.Gid, 0)
	}
	return &h
}

// tarFilter is Filter for a tar, whose entries come in any order. It remembers
// what was dropped or renamed, and the directories in which something was kept, all
// by the names that the tar has.
type tarFilter struct {
	next    layer.Sink
	filter  func(*tar.Header) (bool, error)
	decoder Decoder
	budget  *layer.Budget
	root    filteredPath
	paths   map[filteredName]*filteredPath
}

type filteredName struct {
	dir  *filteredPath
	name string
}

type filteredPath struct {
	droppedDir  bool
	droppedFile bool
	renamedFile bool
	holdsKept   bool
}

// FilterTar lets the caller's filter drop or edit the entries of a tar.
func FilterTar(next layer.Sink, filter func(*tar.Header) (bool, error), decoder Decoder, budget *layer.Budget) layer.Sink {
	if filter == nil {
		return next
	}
	return &tarFilter{next: next, filter: filter, decoder: decoder, budget: budget, paths: map[filteredName]*filteredPath{}}
}

func (f *tarFilter) Add(e *layer.Entry) error {
	if e.Kind == layer.Bookkeeping && !e.Stored() {
		return f.next.Add(e)
	}
	name, link := layer.TarName(e.Kind, e.Path), e.Link
	wasFile := e.Stored() && e.Type != layer.TypeDir
	inDroppedDir, known := f.find(name)
	if inDroppedDir {
		return nil
	}
	keep, err := edit(e, f.filter, f.decoder)
	if err != nil {
		return err
	}
	if !keep {
		return f.drop(e, name)
	}
	if e.Stored() && e.Type == layer.TypeHardLink {
		if err := f.checkTarget(link, e.Link != link); err != nil {
			return err
		}
	}
	if known != nil {
		*known = filteredPath{holdsKept: known.holdsKept}
	}
	dir, _ := layer.Split(name)
	if _, err := f.record(dir, true); err != nil {
		return err
	}
	if wasFile && e.Path != name {
		path, err := f.record(name, false)
		if err != nil {
			return err
		}
		path.renamedFile = true
	}
	return f.next.Add(e)
}

// checkTarget refuses a hard link whose target, named as in the tar, is no longer
// there. A lower file of that name would silently take its place.
func (f *tarFilter) checkTarget(name string, linkEdited bool) error {
	inDroppedDir, target := f.find(name)
	switch {
	case inDroppedDir || target != nil && target.droppedFile:
		return fmt.Errorf("%w: the filter kept this hard link but dropped its target %q; keep or drop both", fs.ErrInvalid, name)
	case target != nil && target.renamedFile && !linkEdited:
		return fmt.Errorf("%w: the filter renamed this hard link's target %q; change Linkname too", fs.ErrInvalid, name)
	}
	return nil
}

func (f *tarFilter) drop(e *layer.Entry, name string) error {
	if !e.Stored() || name == "" {
		return nil
	}
	path, err := f.record(name, false)
	switch {
	case err != nil:
		return err
	case !holdsEntries(e):
		path.droppedFile = true
	case path.holdsKept:
		return fmt.Errorf("%w: the filter dropped this directory after keeping entries in it; drop those too", fs.ErrInvalid)
	default:
		path.droppedDir = true
	}
	return nil
}

// find returns what is known of a path, or nil.
func (f *tarFilter) find(name string) (inDroppedDir bool, path *filteredPath) {
	path = &f.root
	for component := range strings.SplitSeq(name, "/") {
		if path.droppedDir {
			return true, nil
		}
		path = f.paths[filteredName{path, component}]
		if path == nil {
			break
		}
	}
	return false, path
}

// record remembers a path and its parents.
func (f *tarFilter) record(name string, holdsKept bool) (*filteredPath, error) {
	const pathBytes = 96
	path := &f.root
	for component := range strings.SplitSeq(name, "/") {
		parent := path
		path = f.paths[filteredName{parent, component}]
		if path == nil {
			if err := f.budget.AddBytes(pathBytes + len(component)); err != nil {
				return nil, err
			}
			path = new(filteredPath)
			f.paths[filteredName{parent, strings.Clone(component)}] = path
		}
		path.holdsKept = path.holdsKept || holdsKept
	}
	return path, nil
}
