package unpack

import (
	"context"
	"errors"
	"os"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/recipe"
	"github.com/unionkit/unionkit/internal/tree"
	"github.com/unionkit/unionkit/internal/view"
)

// Sink writes one layer. It is a layer.Sink to its caller and a tree.Store to its
// tree. Its methods are for one goroutine.
type Sink struct {
	ctx    context.Context
	opts   Options
	euid   int
	rootFD int
	tree   *tree.Tree

	lowers     *view.View
	lowerRoot  *view.File
	lowerLinks *view.HardLinks // nil until needed

	dirs      map[*tree.Node]*dirState
	openDirs  openDirs
	opacities []opacity // of the directories that Finish is in
	workers   *workers
	recipe    *recipe.Recorder // may be nil
	losses    lossLog
	size      int64
	buffer    []byte

	hasPseudoLinks bool
}

// NewSink returns a Sink for the open directory root, which existed before or was
// made for the layer. The caller must call Close.
func NewSink(ctx context.Context, root int, existed bool, opts Options) (*Sink, error) {
	lowers, err := view.New(ctx, view.Options{Format: opts.Format, Layers: opts.Lowers, Limits: opts.Budget.Limits, Lazy: true})
	if err != nil {
		return nil, err
	}
	s := &Sink{ctx: ctx, opts: opts, euid: os.Geteuid(), rootFD: root, lowers: lowers, dirs: map[*tree.Node]*dirState{}}
	s.losses = lossLog{allowed: opts.AllowLoss | ForeignXattrs, budget: layer.Budget{Limits: opts.Budget.Limits}}
	s.workers = newWorkers(ctx, opts.Workers, s.runQueued)
	if err := s.start(existed); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Sink) start(existed bool) error {
	var err error
	s.lowerRoot, err = s.lowers.Root(0)
	if err != nil {
		return err
	}
	s.tree = tree.New(s.ctx, s, tree.Options{
		Lower:         s.asLower(s.lowerRoot),
		LowersUnknown: len(s.opts.Lowers) == 0 && !s.opts.Base,
		InPlace:       s.isFlat(),
		IgnoreRoot:    s.opts.IgnoreRoot,
		Budget:        s.opts.Budget,
		Irregular:     s.opts.Irregular,
	})
	root := s.tree.Root()
	if existed {
		inode := dirfd.Inode{FD: s.rootFD}
		before, err := view.Inspect(layer.Flat, inode, 0)
		if err != nil {
			return err
		}
		if err := s.adoptDir(root, inode, &before.Attrs); err != nil {
			return err
		}
	}
	s.openDirs.start(root, s.rootFD)
	return nil
}

func (s *Sink) isFlat() bool { return s.opts.Format == layer.Flat }

// Record has the Sink tell the recorder where it stores each file's data, and hand
// it the files that later entries replace. It lasts until Flush.
func (s *Sink) Record(recorder *recipe.Recorder) { s.recipe = recorder }

var errGlobal = errors.New("in a global header, which applies to no file")

// Add takes the next entry.
func (s *Sink) Add(e *layer.Entry) error {
	if err := s.workers.failure(); err != nil {
		return err
	}
	if e.Type != layer.TypeGlobal {
		return s.tree.Add(e)
	}
	for _, x := range e.Xattrs {
		if err := s.losses.addXattr(ForeignXattrs, ".", x.Name, errGlobal); err != nil {
			return err
		}
	}
	return nil
}

// Failure returns the first error of a worker, which names its own entry. It
// takes precedence over the error of a walk, which would name a later one.
func (s *Sink) Failure() error { return s.workers.failure() }

// Flush returns when every entry so far is in the directory.
func (s *Sink) Flush() error {
	s.recipe = nil
	return s.workers.drain()
}

// Finish gives effect to the whiteouts and sets the directories' attributes.
func (s *Sink) Finish() (Result, error) {
	if err := s.Flush(); err != nil {
		return Result{}, err
	}
	if err := s.tree.Finish(); err != nil {
		return Result{}, err
	}
	s.hasPseudoLinks = false
	if err := s.lowers.CheckLayers(0); err != nil {
		return Result{}, err
	}
	return Result{Size: s.size, Losses: s.losses.sorted(), GuessedParents: s.tree.GuessedParents()}, nil
}

// Close stops the workers, so that nothing is written after it.
func (s *Sink) Close() {
	s.workers.stop()
	if s.hasPseudoLinks { // Finish has failed or was not reached, so there is an error already
		_ = dirfd.RemoveAll(context.WithoutCancel(s.ctx), s.rootFD, s.rootFD, layer.PseudoLinkDir)
	}
	s.openDirs.closeFrom(0)
	s.lowers.Close()
}
