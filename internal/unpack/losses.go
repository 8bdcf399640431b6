package unpack

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/unionkit/unionkit/internal/layer"
)

// LossKind has the values of whiteout.LossKind, which documents them.
type LossKind uint

// The kinds of loss.
const (
	Owners LossKind = 1 << iota
	Devices
	Xattrs
	ForeignXattrs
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
	budget  layer.Budget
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
