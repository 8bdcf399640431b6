package promote

// This file has the journal: what a promotion must do once its files are staged.

import (
	"bufio"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strconv"
	"time"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/view"
)

// An action says how a change comes about.
type action string

const (
	put      action = "put"    // a staged file or whole directory is renamed to the path
	carried  action = "inside" // it comes with a directory that is put
	remove   action = "delete"
	setAttrs action = "attrs" // the directory takes those of an empty one that is staged
)

type step struct {
	action action
	Change
	// hostState is what the plan found at the path.
	hostState string
}

// journal lists the steps, which are numbered from zero. docs/snapshots.md has its encoding.
type journal struct {
	// stage is the inode of the directory that holds the journal. It tells the journal
	// from one that came with the tree's files.
	stage uint64
	// layer and begun identify the topmost layer.
	layer string
	begun int64
	steps []step
}

func newJournal(topmost string, begun time.Time, changes []*change) *journal {
	j := &journal{layer: topmost, begun: begun.UnixNano()}
	counted := map[layer.Inode]bool{}
	for _, c := range changes {
		s := step{action: actionFor(c), Change: Change{Path: c.path, Existed: c.host != nil, Remains: c.shown != nil}, hostState: c.hostState}
		if c.shown != nil && !counted[c.shown.Identity] {
			s.Size, counted[c.shown.Identity] = c.shown.Size, true
		}
		j.steps = append(j.steps, s)
	}
	return j
}

func actionFor(c *change) action {
	switch {
	case c.shown == nil:
		return remove
	case c.keepsDir():
		return setAttrs
	case c.parent != nil && !c.parent.host.IsDir():
		return carried
	}
	return put
}

// stagedName is where a step's new file waits, and asideName where the old one goes.
func stagedName(step int) string { return strconv.Itoa(step) }
func asideName(step int) string  { return strconv.Itoa(step) + ".old" }

const (
	headerFormat = "unionkit-promote 1 %d %q %d %d\n"
	stepFormat   = "%s %q %t %t %d %q\n"
)

func (j *journal) writeTo(w io.Writer) error {
	buffered := bufio.NewWriter(w)
	fmt.Fprintf(buffered, headerFormat, j.stage, j.layer, j.begun, len(j.steps))
	for _, s := range j.steps {
		fmt.Fprintf(buffered, stepFormat, s.action, s.Path, s.Existed, s.Remains, s.Size, s.hostState)
	}
	return buffered.Flush()
}

var errForeignStage = fmt.Errorf("%w: %s was not left here by this version of Promote; remove it", fs.ErrInvalid, stageName)

// readJournal reads that of the stage with the given inode.
func readJournal(r io.Reader, stage uint64, budget *layer.Budget) (*journal, error) {
	buffered, j, count := bufio.NewReader(r), new(journal), 0
	_, err := fmt.Fscanf(buffered, headerFormat, &j.stage, &j.layer, &j.begun, &count)
	if err != nil || j.stage != stage {
		return nil, errors.Join(errForeignStage, err)
	}
	for range count {
		var s step
		_, err := fmt.Fscanf(buffered, stepFormat, &s.action, &s.Path, &s.Existed, &s.Remains, &s.Size, &s.hostState)
		clean, _ := layer.Clean(s.Path)
		if err != nil || clean == "" || clean != s.Path {
			return nil, errors.Join(errForeignStage, err)
		}
		if err := budget.Remember(s.Path); err != nil {
			return nil, err
		}
		j.steps = append(j.steps, s)
	}
	return j, nil
}

// stateOf returns a digest that changes when the host changes a file or anything in it,
// or "" for none. It leaves out the ctime, which changes when a step deletes another of
// the file's names. Unless visit is nil, it gets each file.
func stateOf(v *view.View, path string, file *view.File, visit func(string, *view.File) error) (string, error) {
	if file == nil {
		return "", nil
	}
	digest := sha256.New()
	var add func(path string, file *view.File) error
	add = func(path string, file *view.File) error {
		if file.Err != nil {
			return file.Err
		}
		fmt.Fprintln(digest, strconv.Quote(path), file.Type, file.Size, file.ModTime.UnixNano(), file.Mode, file.UID, file.GID)
		if visit != nil {
			if err := visit(path, file); err != nil {
				return err
			}
		}
		return v.Each(file, func(name string, child *view.File) error { return add(layer.Join(path, name), child) })
	}
	err := add(path, file)
	return fmt.Sprintf("%.12x", digest.Sum(nil)), err
}
