package graphdriver

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"

	"github.com/moby/go-archive"

	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/whiteout"
)

func (d *driver) diffOptions(l layer) whiteout.DiffOptions {
	return whiteout.DiffOptions{Format: d.format, Lowers: l.lowers, UIDMap: d.uids, GIDMap: d.gids}
}

func (d *driver) changes(l layer) (whiteout.ChangesResult, error) {
	if err := d.settle(ctx, l.target); err != nil {
		return whiteout.ChangesResult{}, err
	}
	return whiteout.Changes(ctx, l.diff, d.diffOptions(l))
}

func (d *driver) Diff(id, parent string) (io.ReadCloser, error) {
	l, err := d.load(id)
	if err != nil {
		return nil, err
	}
	if parent != l.parent {
		return d.naive.Diff(id, parent)
	}
	if err := d.settle(ctx, l.target); err != nil {
		return nil, err
	}
	r, w := io.Pipe()
	go func() {
		_, err := whiteout.Diff(ctx, w, l.diff, d.diffOptions(l))
		w.CloseWithError(err)
	}()
	return r, nil
}

func (d *driver) Changes(id, parent string) (changes []archive.Change, _ error) {
	l, err := d.load(id)
	if err != nil {
		return nil, err
	}
	if parent != l.parent {
		return d.naive.Changes(id, parent)
	}
	result, err := d.changes(l)
	for _, change := range result.Changes {
		changes = append(changes, archive.Change{Path: path.Join("/", change.Path), Kind: archive.ChangeType(change.Kind)})
	}
	return changes, err
}

func (d *driver) DiffSize(id, parent string) (int64, error) {
	l, err := d.load(id)
	if err != nil {
		return 0, err
	}
	if parent != l.parent {
		return d.naive.DiffSize(id, parent)
	}
	result, err := d.changes(l)
	return result.Size, err
}

// ApplyDiff fills a layer that has been created and not changed since.
func (d *driver) ApplyDiff(id, parent string, tar io.Reader) (int64, error) {
	l, err := d.load(id)
	if err != nil {
		return 0, err
	}
	before, err := d.changes(l)
	if err != nil {
		return 0, err
	}
	mounted, err := procmounts.Mounted(l.target)
	if err != nil || mounted || parent != l.parent || len(before.Changes) > 0 {
		return 0, errors.Join(fmt.Errorf("layer %s is not an empty, unmounted child of %q", id, parent), err)
	}
	// Built beside the empty layer, so that a failure leaves that in place.
	filled := l
	filled.diff += ".new"
	if err := os.RemoveAll(filled.diff); err != nil {
		return 0, err
	}
	result, err := d.apply(filled, tar)
	if err != nil {
		return 0, err
	}
	return result.Size, errors.Join(os.RemoveAll(l.diff), os.Rename(filled.diff, l.diff))
}
