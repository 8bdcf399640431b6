package xattrscan

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"

	pkgerrors "github.com/pkg/errors"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tarstream"
	"github.com/unionkit/unionkit/internal/tree"
)

// Scanner is Scan for a caller who is already reading the layer. The zero
// Scanner has the default limits.
type Scanner struct {
	limits    layer.Limits
	irregular layer.Irregularities
	tree      *tree.Tree
	report    Report
	err       error
}

// NewScanner returns a Scanner with the limits and the strictness of opts.
func NewScanner(opts Options) *Scanner {
	return &Scanner{limits: opts.Limits, irregular: layer.Irregularities{Strict: opts.Strict}}
}

// Add takes the layer's next header. After an error, every call returns it.
func (s *Scanner) Add(h *tar.Header) error {
	if s.err == nil {
		s.err = pkgerrors.Wrap(s.addHeader(h), "scan layer")
	}
	return s.err
}

// Finish returns the verdict. Call it only if every header has been added and
// the layer was read to its end without an error.
func (s *Scanner) Finish() (Report, error) {
	if s.err != nil {
		return Report{}, s.err
	}
	report := s.findings()
	report.Complete = true
	return report, nil
}

func (s *Scanner) findings() Report {
	report := s.report
	report.IrregularCount, report.Irregularities = s.irregular.Count, s.irregular.List
	return report
}

func (s *Scanner) prepare() error {
	if s.tree != nil {
		return nil
	}
	limits, err := layer.WithDefaults(s.limits)
	if err != nil {
		return err
	}
	s.limits = *limits
	// With no lowers to look in and no Finish, the tree has nothing to cancel.
	s.tree = tree.New(context.Background(), tree.Discard{}, tree.Options{
		LowersUnknown: true, GuessParents: true, Budget: &layer.Budget{Limits: &s.limits}, Irregular: &s.irregular,
	})
	return nil
}

func (s *Scanner) decoder() tarstream.Decoder {
	return tarstream.Decoder{Limits: &s.limits, Irregular: &s.irregular}
}

func (s *Scanner) addHeader(h *tar.Header) error {
	if err := s.prepare(); err != nil {
		return err
	}
	entry, err := s.decoder().FromTar(h)
	if err != nil {
		return err
	}
	return layer.EntryError(h.Name, s.add(entry))
}

func (s *Scanner) add(e *layer.Entry) error {
	r := &s.report
	if len(e.Xattrs) > 0 && !r.Xattrs {
		r.Xattrs, r.XattrsPath = true, cmp.Or(e.Path, ".")
	}
	if e.Kind == layer.Whiteout && !r.Whiteouts {
		r.Whiteouts, r.WhiteoutsPath = true, e.Path
	}
	if e.Kind == layer.Opaque {
		s.noteOpaque(cmp.Or(e.Path, "."))
		return nil
	}
	err := s.tree.Add(e)
	if errors.Is(err, tree.ErrLinkTarget) && !errors.Is(err, layer.ErrLimit) {
		// Whether the target exists depends on the other layers. It is no directory.
		err = s.tree.Add(&layer.Entry{Kind: e.Kind, Path: e.Path, Type: layer.TypeFile})
	}
	opaque := s.tree.FirstOpaque()
	if opaque != nil && !r.Opaque {
		s.noteOpaque(opaque.Path())
	}
	return err
}

func (s *Scanner) noteOpaque(path string) {
	if !s.report.Opaque {
		s.report.Opaque, s.report.OpaquePath = true, path
	}
}
