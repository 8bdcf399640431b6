// Package unpack writes a layer's entries into a directory. Package tree decides
// what they mean; this one makes the system calls, in each format's encoding.
//
// One goroutine adds the entries and makes the directories. Workers only create
// small files, under names that are known to be free, and are waited for before a
// name is reused or linked to. No call follows a symlink.
package unpack

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/record"
)

// Options are whiteout.ApplyOptions, checked and completed.
type Options struct {
	Format layer.Format
	// Lowers is what lies below: for Flat, the directory itself.
	Lowers         []string
	FUSE           bool
	Base           bool
	GuessParents   bool
	ApplyRoot      bool
	IDs            layer.IDMapping
	IDMappedLowers bool
	AllowLoss      LossKind
	SharedStore    bool
	NoSync         bool
	Workers        int
	// Record is what the finished directory is to say, as far as that is known beforehand.
	Record record.Record

	// Sources are the directories that the entries come from, if they do, topmost first.
	Sources []Source

	// Budget accounts for the call's memory, and has the limits.
	Budget    *layer.Budget
	Irregular *layer.Irregularities
}

// Source is a layer directory that may come to share its files.
type Source struct {
	Path string
	// Record is the one that it has, or else the one to give it.
	Record record.Record
}

// Result is what Build has to report.
type Result struct {
	Size           int64 // bytes in regular files
	Losses         []Loss
	GuessedParents bool

	// These are for the record.
	traits record.Traits
	shared bool
}

// LossKind is exported as whiteout.LossKind, which documents its values.
type LossKind uint

// The kinds of loss.
const (
	Owners LossKind = 1 << iota
	Devices
	Xattrs
	ForeignXattrs
	Times
)

// Loss is something that an entry has and the directory does not.
type Loss struct {
	Kind  LossKind
	Path  string
	Xattr string
	Err   error
}

// lossLog turns a loss into a report if the caller allows it, or else an error.
// It is safe for concurrent use.
type lossLog struct {
	allowed LossKind
	mutex   sync.Mutex
	losses  []Loss
	budget  *layer.Budget
}

// lossBytes covers a Loss, its error, and its copy in the caller's result.
const lossBytes = 256

// add records the loss of what, such as "the owner".
func (l *lossLog) add(what string, loss Loss) error {
	if l.allowed&loss.Kind == 0 {
		return fmt.Errorf("%s %w: %w", what, layer.ErrLoss, loss.Err)
	}
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.losses = append(l.losses, loss)
	return l.budget.AddBytes(lossBytes + len(loss.Path) + len(loss.Xattr))
}

func (l *lossLog) addXattr(kind LossKind, path, name string, cause error) error {
	return l.add(fmt.Sprintf("the xattr %q", name), Loss{Kind: kind, Path: path, Xattr: name, Err: cause})
}

func (l *lossLog) sorted() []Loss {
	slices.SortStableFunc(l.losses, func(a, b Loss) int {
		return cmp.Or(strings.Compare(a.Path, b.Path), cmp.Compare(a.Kind, b.Kind), strings.Compare(a.Xattr, b.Xattr))
	})
	return l.losses
}
