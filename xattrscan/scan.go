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

// Limits bound what a layer may ask of the scanner. A zero field means its
// default. They are the same as package whiteout's, and convert to them.
type Limits struct {
	PathBytes   int64 // of a name or link target; 16 KiB
	PathDepth   int64 // components of a name; 2048
	Entries     int64 // implied directories included; 4 Mi
	HeaderBytes int64 // of one extended header or sparse map; 4 MiB
	XattrBytes  int64 // of one entry's xattrs; 1 MiB
	TotalBytes  int64 // of the uncompressed tar, with the holes of sparse files; 1 TiB
	IndexBytes  int64 // of memory for remembering names; 1 GiB
	ZstdWindow  int64 // 512 MiB
}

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

	// IrregularCount is how many things Strict would have refused. Irregularities
	// has a line for each, up to about 1 MiB: the quoted path, a colon and the
	// cause. It is text so that reports can be compared with ==.
	IrregularCount int64
	Irregularities string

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
