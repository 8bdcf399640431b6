package unpack

import (
	"context"
	"io"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/recipe"
	"github.com/unionkit/unionkit/internal/record"
)

// Sink writes one layer. It is a layer.Sink to its caller and a tree.Store to its
// tree. Its methods are for one goroutine.
type Sink struct {
	planner
	rootFD     int
	rootBefore *layer.Attrs // nil if the root was made for the layer
	openDirs   openDirs
	workers    *workers
	flush      *flusher
	recipe     *recipe.Recorder // may be nil
	sharing    sharing
	result     Result
	buffer     []byte

	// spellings is nil unless the directory is Flat and ignores case.
	spellings      map[spelling]bool
	isPrivate      bool // known to be out of other users' reach
	hasPseudoLinks bool
}

// newSink returns a Sink for the open directory root. The caller must call close.
func newSink(ctx context.Context, root int, before *layer.Attrs, flush *flusher, opts Options) (*Sink, error) {
	s := &Sink{rootFD: root, rootBefore: before, flush: flush}
	if err := s.start(ctx, s, opts); err != nil {
		return nil, err
	}
	s.workers = newWorkers(ctx, opts.Workers, s.runQueued)
	s.openDirs.start(s.tree.Root(), root)
	if err := s.adoptRoot(); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *Sink) adoptRoot() error {
	if s.rootBefore != nil {
		if err := s.adoptDir(s.tree.Root(), dirfd.Inode{FD: s.rootFD}, s.rootBefore); err != nil {
			return err
		}
	}
	if s.isFlat() && s.ignoresCase() {
		s.spellings = map[spelling]bool{}
	}
	if err := s.learnSpellings(s.tree.Root()); err != nil {
		return err
	}
	return s.startSharing()
}

// Add takes the next entry.
func (s *Sink) Add(e *layer.Entry) error {
	if err := s.workers.failure(); err != nil {
		return err
	}
	_, name := layer.Split(e.Path)
	if len(s.opts.Sources) > 0 && s.opts.Format == layer.AUFS && layer.IsReserved(name) {
		return layer.ErrReservedName
	}
	return s.add(e)
}

// StartRecipe returns the recorder that must get every byte of the tar.
func (s *Sink) StartRecipe() (io.Writer, error) {
	var err error
	s.recipe, err = recipe.NewRecorder(s.ctx, s.rootFD, s.opts.Budget)
	return s.recipe, err
}

// FinishRecipe writes the recipe after the last entry. If w is a file, that will be on
// the disk before the layer appears.
func (s *Sink) FinishRecipe(w io.Writer, tarSize int64, digest []byte) error {
	if err := s.workers.drain(); err != nil {
		return err
	}
	recorder := s.recipe
	s.recipe = nil
	defer recorder.Close()
	if err := recorder.Finish(w, tarSize, digest); err != nil {
		return err
	}
	return s.flush.include(w)
}

// admit is for the attributes of each inode, before it gets them.
func (s *Sink) admit(entryType byte, attrs *layer.Attrs) error {
	for _, x := range attrs.Xattrs {
		if entryType == layer.TypeDir && s.opts.Format.MisleadsFUSE(x) {
			s.result.traits |= record.ForeignMarks
		}
	}
	return s.checkReach(entryType, attrs)
}

// finish gives effect to the whiteouts and sets the directories' attributes.
func (s *Sink) finish() (Result, error) {
	if err := s.workers.drain(); err != nil {
		return Result{}, err
	}
	if err := s.tree.Finish(); err != nil {
		return Result{}, err
	}
	s.hasPseudoLinks = false
	if err := s.lowers.CheckLayers(); err != nil {
		return Result{}, err
	}
	s.result.Losses, s.result.GuessedParents = s.losses.sorted(), s.tree.GuessedParents()
	return s.result, nil
}

// close stops the workers, so that nothing is written after it.
func (s *Sink) close() {
	s.workers.stop()
	if s.recipe != nil {
		s.recipe.Close()
	}
	if s.hasPseudoLinks { // finish has failed or was not reached, so there is an error already
		_ = dirfd.RemoveAll(context.WithoutCancel(s.ctx), s.rootFD, s.rootFD, layer.PseudoLinkDir)
	}
	s.openDirs.closeFrom(0)
	s.lowers.Close()
}
