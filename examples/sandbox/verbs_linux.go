package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strconv"
	"strings"

	"github.com/unionkit/unionkit/examples/internal/sandbox"
	"github.com/unionkit/unionkit/whiteout"
)

func main() {
	if os.Args[0] == initName {
		os.Exit(runInit(os.Args[1], os.Args[2:]))
	}
	opts := parseFlags()
	if err := enterNamespace(); err != nil {
		say("%v", err)
		os.Exit(sandbox.StatusFailure)
	}
	ctx := sandbox.Context()
	status, err := do(ctx, opts)
	sandbox.Exit(ctx, "sandbox", status, sandbox.StatusFailure, err)
}

func do(ctx context.Context, opts options) (status int, err error) {
	b, err := openBox(ctx, opts)
	if err != nil {
		return 0, err
	}
	defer b.close()
	if err := b.recover(ctx, opts.verb == "promote" && opts.force); err != nil {
		return 0, err
	}
	switch opts.verb {
	case "run":
		return b.run(ctx, opts.command)
	case "changes":
		return 0, b.changes(ctx)
	case "undo":
		return 0, b.undo(ctx, opts.force)
	case "promote":
		return 0, b.promote(ctx, os.Stdout, opts.force)
	default:
		return 0, b.discard(ctx)
	}
}

func (b *box) changes(ctx context.Context) error {
	var result whiteout.ChangesResult
	var err error
	if len(b.snapshots) > 0 {
		opts := whiteout.DiffOptions{Lowers: []string{b.project}, SkipUnchanged: true}
		result, err = whiteout.SquashChanges(ctx, b.layers(b.snapshots), opts)
	}
	if err == nil && printChanges(os.Stdout, result.Changes) == 0 {
		say("no changes")
	}
	return err
}

// printChanges leaves out the directories that are listed only for what is in them.
func printChanges(w io.Writer, changes []whiteout.Change) (count int) {
	words := map[whiteout.ChangeKind]string{whiteout.Added: "added", whiteout.Modified: "modified", whiteout.Deleted: "deleted"}
	isParent := map[string]bool{".": true}
	for _, change := range changes {
		isParent[path.Dir(change.Path)] = true
	}
	for _, change := range changes {
		if change.Kind == whiteout.Modified && isParent[change.Path] {
			continue
		}
		name := change.Path
		if strings.ContainsFunc(name, func(r rune) bool { return !strconv.IsPrint(r) }) {
			name = strconv.Quote(name) // or it could act on the terminal
		}
		fmt.Fprintf(w, "%-9s %s\n", words[change.Kind], name)
		count++
	}
	return count
}

func (b *box) undo(ctx context.Context, force bool) error {
	if len(b.snapshots) == 0 {
		return errors.New("nothing to undo")
	}
	top := b.snapshots[0]
	if top.runs() > 1 && !force {
		return fmt.Errorf("%v have been merged; -force undoes them all", top)
	}
	if err := b.dropTop(ctx); err != nil {
		return err
	}
	say("undid %v", top)
	return nil
}

func (b *box) discard(ctx context.Context) error {
	if len(b.snapshots) == 0 {
		say("nothing to discard")
		return nil
	}
	if err := whiteout.Remove(ctx, b.stackDir); err != nil {
		return err
	}
	say("discarded %v", snapshot{1, b.snapshots[0].last})
	return nil
}

// promote first renames the snapshots' directory, which tells the next call to finish
// the job if this one is killed.
func (b *box) promote(ctx context.Context, listing io.Writer, overwrite bool) error {
	if len(b.snapshots) == 0 {
		say("nothing to promote")
		return nil
	}
	if err := b.moveStack(promotingDir); err != nil {
		return err
	}
	var result whiteout.ChangesResult
	err := waitWhile(ctx, whiteout.ErrInUse, "another promote to this project", func() (err error) {
		result, err = whiteout.Promote(ctx, b.project, b.layers(b.snapshots), whiteout.PromoteOptions{Overwrite: overwrite})
		return err
	})
	if err != nil {
		return b.giveUpPromoting(ctx, result.Changes, err)
	}
	printChanges(listing, result.Changes)
	say("promoted %v to %s", snapshot{1, b.snapshots[0].last}, b.project)
	if err := whiteout.Remove(ctx, b.stackDir); err != nil {
		return err
	}
	b.stackDir, b.snapshots = b.dir+snapshotsDir, nil
	return nil
}

// giveUpPromoting lets the snapshots be used again, if the project is wholly old or wholly new.
func (b *box) giveUpPromoting(ctx context.Context, conflicts []whiteout.Change, cause error) error {
	for _, conflict := range conflicts {
		say("you have also changed %q", conflict.Path)
	}
	_, unsettled := whiteout.Promote(context.WithoutCancel(ctx), b.project, nil, whiteout.PromoteOptions{})
	switch {
	case errors.Is(unsettled, whiteout.ErrConflict):
		return errors.New(`the project is partly promoted; save your changes elsewhere, and finish with "promote -force"`)
	case unsettled != nil:
		return fmt.Errorf("%w; the next sandbox command will try again", cause)
	case len(conflicts) > 0:
		cause = errors.New("nothing was promoted; -force overwrites your changes")
	}
	return errors.Join(cause, b.moveStack(snapshotsDir))
}
