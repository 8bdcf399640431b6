package promote

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/unpack"
	"github.com/unionkit/unionkit/internal/view"
)

// Options are whiteout.PromoteOptions, checked and completed.
type Options struct {
	Overwrite bool
	Budget    *layer.Budget
}

// A Change is what becomes of one path of the tree.
type Change struct {
	Path string
	// Existed says that the tree had the path, and Remains that it will have it.
	Existed, Remains bool
	Size             int64 // of a regular file, at its first name
}

// promotion is one call of Run.
type promotion struct {
	ctx    context.Context
	opts   Options
	tree   string
	root   int    // the tree, open and locked
	id     uint64 // see identify
	report []Change
}

// Run finishes what an earlier call has left unfinished in tree, and then promotes the
// layers, topmost first. With layer.ErrConflict it returns the changes that conflict.
func Run(ctx context.Context, tree string, layers []string, opts Options) ([]Change, error) {
	root, err := dirfd.OpenRoot(tree, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer unix.Close(root)
	if err := lock(root); err != nil {
		return nil, err
	}
	defer func() { _ = unix.Flock(root, unix.LOCK_UN) }() // a forked child can delay the last close
	id, err := identify(root)
	if err != nil {
		return nil, err
	}
	p := &promotion{ctx: ctx, opts: opts, tree: tree, root: root, id: id}
	if err := p.resume(); err != nil {
		return p.report, err
	}
	err = p.promote(layers)
	return p.report, err
}

// identify adds a tree's time of birth to its inode number, which a tree on another
// filesystem or a later one may share. The device, which a reboot can change, is second best.
func identify(root int) (uint64, error) {
	st, err := dirfd.Inode{FD: root}.Stat()
	var extended unix.Statx_t
	if unix.Statx(root, "", unix.AT_EMPTY_PATH, unix.STATX_BTIME, &extended) != nil || extended.Mask&unix.STATX_BTIME == 0 {
		return st.Ino + dirfd.IDOf(&st).Dev<<32, err
	}
	return st.Ino + uint64(time.Unix(extended.Btime.Sec, int64(extended.Btime.Nsec)).UnixNano()), err
}

// lock takes the lock that Apply takes on a Flat directory.
func lock(root int) error {
	err := unix.Flock(root, unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return fmt.Errorf("%w: another call is writing to the tree", layer.ErrInUse)
	}
	return os.NewSyscallError("flock", err)
}

func (p *promotion) promote(layers []string) error {
	layers, err := p.unpromoted(layers)
	if len(layers) == 0 || err != nil {
		return err
	}
	if err := unpack.CheckUnused(p.ctx, layers[0]); err != nil {
		return err
	}
	stack, err := view.Open(p.ctx, view.Options{Layers: layers, Lowers: []string{p.tree}, Budget: p.opts.Budget})
	if err != nil {
		return err
	}
	defer stack.Close()
	if stack.LacksLowers() {
		return fmt.Errorf("%w: it is no whole tree, but a layer that lies on others", fs.ErrInvalid)
	}
	begun, err := p.oldestBeginning(stack, layers)
	if err != nil {
		return err
	}
	changes, err := plan(stack, begun)
	if err != nil {
		return explainMissingSource(err)
	}
	if err := p.refuse(conflictsAmong(changes)); err != nil {
		return err
	}
	topmost, err := filepath.Abs(layers[0])
	if err != nil {
		return err
	}
	j := newJournal(topmost, stack.Record(0).Begun, changes)
	if err := p.stage(stack, changes, j); err != nil {
		return explainMissingSource(err)
	}
	return p.replay(j)
}

// unpromoted returns the layers above the topmost that is part of the tree already.
func (p *promotion) unpromoted(layers []string) ([]string, error) {
	for index, path := range layers {
		r, err := record.ReadPath(path)
		switch {
		case err != nil:
			return nil, err
		case !r.Exists():
			return nil, fmt.Errorf("%w: %s has no record that this user can see; make it with NewUpper", fs.ErrInvalid, path)
		case r.PromotedTo == p.id:
			return layers[:index], nil
		}
	}
	return layers, nil
}

// oldestBeginning returns the zero time if some layer was not begun as an upper.
func (p *promotion) oldestBeginning(stack *view.View, layers []string) (time.Time, error) {
	times := make([]time.Time, len(layers))
	for index, path := range layers {
		times[index] = stack.Record(index).Begun
		if times[index].IsZero() && !p.opts.Overwrite {
			return time.Time{}, fmt.Errorf("%w: %s does not say when it was begun, so conflicts cannot be found; make it with NewUpper, or set Overwrite",
				fs.ErrInvalid, path)
		}
	}
	return slices.MinFunc(times, time.Time.Compare), nil
}

// explainMissingSource blames the host for a renamed directory or a metacopy file whose
// contents the tree no longer has.
func explainMissingSource(err error) error {
	if errors.Is(err, layer.ErrNeedsLowers) {
		return fmt.Errorf("%w: what the layers build on is gone, and Overwrite cannot bring it back: %w", layer.ErrConflict, err)
	}
	return err
}

// refuse makes an error of conflicts, unless the caller has asked to overwrite.
func (p *promotion) refuse(conflicts []Change) error {
	if len(conflicts) == 0 || p.opts.Overwrite {
		return nil
	}
	const maxNamed = 10
	var names []string
	for _, c := range conflicts[:min(len(conflicts), maxNamed)] {
		names = append(names, fmt.Sprintf("%q", c.Path))
	}
	if len(conflicts) > maxNamed {
		names = append(names, fmt.Sprintf("and %d more", len(conflicts)-maxNamed))
	}
	p.report = conflicts
	return fmt.Errorf("%w: %s", layer.ErrConflict, strings.Join(names, ", "))
}

// markPromoted notes in the topmost layer's record that the tree holds it, so that no
// later call swaps its directories back. A layer that has gone needs no note.
func (p *promotion) markPromoted(j *journal) error {
	dir, err := dirfd.OpenRoot(j.layer, unix.O_RDONLY)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	r, err := record.Read(dirfd.Inode{FD: dir})
	if err != nil || !r.Exists() || r.Begun.UnixNano() != j.begun {
		return err
	}
	r.PromotedTo = p.id
	if err := record.Write(dir, r); err != nil {
		return err
	}
	if !r.InFile() {
		return dirfd.Fsync(dir)
	}
	file, err := dirfd.Open(dir, record.File, unix.O_RDONLY, 0)
	if err != nil {
		return err
	}
	defer unix.Close(file)
	return dirfd.Fsync(file)
}
