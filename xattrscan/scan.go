// Package xattrscan says whether an OCI layer needs extended attributes.
//
// A FUSE filesystem that serves a layer under overlayfs saves a large part of
// its work by answering xattr requests with ENOSYS. That is safe only if the
// layer has no xattrs and no opaque directory, since overlayfs learns of those
// through an xattr and would otherwise show the files that they delete.
//
// The verdict is about the tar itself, served as a lower layer with character
// devices for whiteouts. It never says "no xattrs needed" wrongly: whatever is
// in doubt counts as a finding, and a damaged layer gets an error. It does not
// say that the layer can be applied, nor what its entries inherit from other
// layers.
//
// Scan is safe for concurrent use; a Scanner is not. The package works on every
// operating system.
package xattrscan

import (
	"context"
	"errors"
	"io"

	pkgerrors "github.com/pkg/errors"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tarstream"
)

// The errors are the same values as package whiteout's.
var (
	// ErrDamaged matches input that is not a sound layer.
	ErrDamaged = layer.ErrDamaged
	// ErrCompression matches a compression other than gzip, zstd and bzip2.
	ErrCompression = layer.ErrCompression
	// ErrLimit matches a layer that is over one of the Limits.
	ErrLimit = layer.ErrLimit
	// ErrUnrepresentable matches an entry that no Linux filesystem can hold.
	ErrUnrepresentable = layer.ErrUnrepresentable
)

// Options configure a scan.
type Options struct {
	// StopEarly makes Scan return at the first xattr or opaque directory, which
	// settles the verdict. The rest of the layer is neither read nor checked.
	StopEarly bool
	// Strict refuses the irregular layers that container runtimes tolerate, as
	// whiteout.ApplyOptions.Strict does.
	Strict bool
	Limits Limits
}

// Limits bound what a layer may ask of the scanner. It is the same type as
// whiteout.Limits, which lists the fields and their defaults.
type Limits = layer.Limits

// An Irregularity has the fields Path and Err. It is the same type as
// whiteout.Irregularity.
type Irregularity = layer.Irregularity

// Report is what a scan found. Paths are relative to the layer's root, which
// is ".".
type Report struct {
	// Xattrs says that an entry has an xattr or an ACL.
	Xattrs bool
	// Opaque says that a directory hides the lower layers: it holds a marker, or
	// it stands beside a whiteout or replaces a file of the same name.
	Opaque bool
	// Whiteouts says that the layer deletes a name. That needs no xattrs.
	Whiteouts bool

	// The first entry with xattrs, opaque directory and deleted name.
	XattrsPath, OpaquePath, WhiteoutsPath string

	// Irregularities are what Strict would have refused, in the layer's order. The
	// list stops at 1 MiB; IrregularCount goes on.
	Irregularities []Irregularity
	IrregularCount int64

	// Complete says that the whole layer was seen, and was sound.
	Complete bool
}

// CanDisableXattrs reports whether the layer is known to need no xattrs. It is
// false for the zero Report, and so after any error.
func (r Report) CanDisableXattrs() bool { return r.Complete && !r.Xattrs && !r.Opaque }

// Scan reads a plain, gzip, zstd or bzip2 layer to its end, so that checksums are
// verified. If the layer is plain and an io.Seeker, Scan seeks past file data.
//
// When Scan returns before the end, no further Read of layer begins, but one
// that is blocked is left to return on its own.
func Scan(ctx context.Context, layer io.Reader, opts Options) (Report, error) {
	report, err := NewScanner(opts).scan(ctx, layer, opts.StopEarly)
	return report, pkgerrors.Wrap(err, "scan layer")
}

var errVerdictSettled = errors.New("the verdict is settled")

func (s *Scanner) scan(ctx context.Context, input io.Reader, stopEarly bool) (Report, error) {
	if err := s.prepare(); err != nil {
		return Report{}, err
	}
	source, err := tarstream.OpenHeaders(ctx, input, s.decoder())
	if err != nil {
		return Report{}, err
	}
	defer source.Close()
	err = source.Walk(layer.SinkFunc(func(e *layer.Entry) error {
		err := s.add(e)
		if err == nil && stopEarly && (s.report.Xattrs || s.report.Opaque) {
			return errVerdictSettled
		}
		return err
	}))
	switch {
	case errors.Is(err, errVerdictSettled):
		return s.findings(), nil
	case err != nil:
		return Report{}, err
	}
	return s.Finish()
}
