package overlay

// This file fits a stack to what its directories say about themselves.

import (
	"context"
	"errors"
	"io/fs"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/internal/record"
)

// A recordedDir is a directory and its record, which is zero if it has none.
type recordedDir struct {
	directory
	record.Record
}

// stackRecords speak for a whole stack, since each has the traits of all below it.
type stackRecords struct{ upper, lower recordedDir }

func readRecord(dir directory) (recordedDir, error) {
	r, err := mountsys.ReadRecord(dir.name)
	if err != nil {
		return recordedDir{}, mountError(dir.path, err)
	}
	return recordedDir{dir, r}, nil
}

// readRecords reads the topmost lower's record, or if neither that nor the upper has
// one, the bottom's.
func (p *spec) readRecords(upper recordedDir) (r stackRecords, err error) {
	r.upper = upper
	lowers := p.lowers()
	if len(lowers) == 0 {
		return r, nil
	}
	r.lower, err = readRecord(lowers[0])
	bottom := lowers[len(lowers)-1]
	if err == nil && !upper.Exists() && !r.lower.Exists() && len(lowers) > 1 && bottom.role == roleLower {
		r.lower, err = readRecord(bottom)
	}
	return r, err
}

// withRecords is completed for those who do not mount.
func (p *spec) withRecords() (*spec, stackRecords, error) {
	var upper recordedDir
	var err error
	if p.stack.Upper != "" {
		upper, err = readRecord(p.dirs[0])
		if err != nil {
			return nil, stackRecords{}, err
		}
	}
	r, err := p.readRecords(upper)
	if err != nil {
		return nil, r, err
	}
	p, err = p.completed(r)
	return p, r, err
}

// asMounted returns p as Mount would complete it, or unchanged if Mount would refuse.
func (p *spec) asMounted() *spec {
	completed, _, err := p.withRecords()
	if err != nil {
		return p
	}
	return completed
}

// asListed returns p as Mount would complete it, or Mount's refusal.
func (p *spec) asListed() (*spec, error) {
	p, r, err := p.withRecords()
	if err != nil {
		return nil, err
	}
	return p, p.checkRecords(context.Background(), r)
}

// completed returns p with the settings that it lacks and the records have.
func (p *spec) completed(r stackRecords) (*spec, error) {
	s := p.stack
	if s.FUSEProgram != "" { // it reads every format
		return p, nil
	}
	for _, dir := range []recordedDir{r.upper, r.lower} {
		if dir.Format != record.OverlayUser || s.UserXattr {
			continue
		}
		if s.Metacopy || s.RedirectDir != RedirectOff {
			return nil, mountError(dir.path, invalidf("it has the format %s, which rules out Metacopy and RedirectDir", dir.Format))
		}
		s.UserXattr = true
	}
	if r.upper.IDMappedLowers && len(s.UIDMap) == 0 && !s.ReadOnly {
		s.UIDMap, s.GIDMap = r.upper.UIDMap, r.upper.GIDMap
	}
	if s.UserXattr == p.stack.UserXattr && len(s.UIDMap) == len(p.stack.UIDMap) {
		return p, nil
	}
	return s.resolvePaths()
}

// format returns the format that the kernel reads and writes for s.
func (s Stack) format() record.Format {
	if s.UserXattr {
		return record.OverlayUser
	}
	return record.Overlay
}

// misreadTraits returns the traits of the layers that s may show wrongly.
func (s Stack) misreadTraits() record.Traits {
	traits := record.FUSE
	if s.FUSEProgram != "" {
		traits = record.ForeignMarks
	}
	if !s.Metacopy {
		traits |= record.Metacopy
	}
	if s.RedirectDir == RedirectOff {
		traits |= record.Redirects
	}
	return traits
}

// checkRecords refuses a stack that would misread a layer, or damage one.
func (p *spec) checkRecords(ctx context.Context, r stackRecords) error {
	if err := p.stack.checkUpper(ctx, r.upper); err != nil {
		return mountError(r.upper.path, err)
	}
	layers := []recordedDir{r.upper, r.lower}
	if (r.upper.Below|r.lower.Below)&p.stack.misreadTraits() != 0 {
		// Only their own records tell which of the lowers it is, if it is still among them.
		layers = layers[:1]
		for _, dir := range p.lowers() {
			layer, err := readRecord(dir)
			if err != nil {
				return err
			}
			layers = append(layers, layer)
		}
	}
	for _, layer := range layers {
		if err := p.stack.checkLayer(ctx, layer); err != nil {
			return mountError(layer.path, err)
		}
	}
	return nil
}

func (s Stack) checkUpper(ctx context.Context, r recordedDir) error {
	if r.Shared && !s.ReadOnly {
		if err := mountsys.CheckUnshared(ctx, r.name); err != nil {
			return err
		}
	}
	switch {
	case len(r.UIDMap) == 0:
		return nil
	case s.FUSEProgram != "" && (len(s.UIDMap) > 0 || r.IDMappedLowers):
		return errMapsUpperTwice
	case len(s.UIDMap) > 0 && (!record.SameIDMap(s.UIDMap, r.UIDMap) || !record.SameIDMap(s.GIDMap, r.GIDMap)):
		return invalidf("it holds host ids for UIDMap %v and GIDMap %v; give those", r.UIDMap, r.GIDMap)
	}
	return nil
}

var errMapsUpperTwice = invalidf("it holds host ids, but fuse-overlayfs maps Upper like the lowers; " +
	"make it without id maps, or mount without FUSEProgram")

func (s Stack) checkLayer(ctx context.Context, layer recordedDir) error {
	misread := layer.Own & s.misreadTraits()
	switch {
	case misread&record.FUSE != 0:
		return invalidf("fuse-overlayfs has written it, with marks that the kernel ignores; set FUSEProgram")
	case misread&record.ForeignMarks != 0:
		return invalidf("its files have xattrs that fuse-overlayfs would obey; mount it without FUSEProgram")
	case s.FUSEProgram != "" || !layer.Exists():
	case layer.Format == record.AUFS:
		return invalidf("it has the format AUFS, whose whiteouts the kernel's overlay ignores; set FUSEProgram, or convert it")
	case layer.Format != s.format():
		return invalidf("it has the format %s, but UserXattr or another layer calls for %s", layer.Format, s.format())
	}
	// These two traits only say what a mount was allowed to write.
	if misread&record.Metacopy != 0 {
		if err := refuseMark(ctx, layer.name, "metacopy", "has its data in a lower; mount it with the kernel's overlay and Metacopy"); err != nil {
			return err
		}
	}
	if misread&record.Redirects != 0 {
		return refuseMark(ctx, layer.name, "redirect", "was renamed from a lower; mount it with the kernel's overlay and RedirectDir")
	}
	return nil
}

// refuseMark fails if anything in a layer has one of overlay's trusted xattrs.
func refuseMark(ctx context.Context, layer, mark, problem string) error {
	return filepath.WalkDir(layer+"/.", func(path string, _ fs.DirEntry, err error) error {
		if err == nil {
			_, err = unix.Lgetxattr(path, "trusted.overlay."+mark, nil)
		}
		switch {
		case err == nil:
			return invalidf("%s %s", path, problem)
		case errors.Is(err, unix.ENODATA), errors.Is(err, unix.EOPNOTSUPP), errors.Is(err, fs.ErrNotExist):
			return ctx.Err()
		}
		return wrap(err, "look for "+mark+" xattrs")
	})
}

// stamp returns what a writable mount of p makes true of its upper.
func (p *spec) stamp(r stackRecords, upperIsNew bool) record.Record {
	s := p.stack
	stamp := record.Record{Format: s.format(), OnLowers: len(s.Lowers) > 0, Below: r.lower.Traits()}
	lowersAreShifted := len(r.lower.UIDMap) > 0 && !r.lower.IDMappedLowers
	switch {
	case s.FUSEProgram != "":
		stamp.Own = record.FUSE
		if r.lower.Exists() {
			stamp.Format = r.lower.Format
		}
	case len(s.UIDMap) > 0 && !lowersAreShifted:
		stamp.UIDMap, stamp.GIDMap, stamp.IDMappedLowers = s.UIDMap, s.GIDMap, true
	}
	if lowersAreShifted && len(s.UIDMap) == 0 && upperIsNew && !r.upper.Exists() {
		stamp.UIDMap, stamp.GIDMap = r.lower.UIDMap, r.lower.GIDMap
	}
	if s.Metacopy {
		stamp.Own |= record.Metacopy
	}
	if s.RedirectDir == RedirectOn {
		stamp.Own |= record.Redirects
	}
	if s.Index {
		stamp.Own |= record.Index
	}
	return stamp
}
