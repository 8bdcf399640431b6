package layer

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
)

// These are documented where they are exported.
var (
	ErrDamaged         = errors.New("damaged layer")
	ErrCompression     = errors.New("unsupported compression")
	ErrTrailingData    = errors.New("other data follows the compressed data")
	ErrLimit           = errors.New("over a limit")
	ErrNeedsLowers     = errors.New("needs the lower layers")
	ErrUnrepresentable = errors.New("cannot be represented")
	ErrLoss            = errors.New("would be lost")
	ErrHiddenLinks     = errors.New("changes to hard links may lie outside the directory")
	ErrChanged         = errors.New("changed while being read")
	ErrConflict        = errors.New("the host has changed the same paths")
	ErrNotEmpty        = errors.New("layer directory is not empty")
	ErrInUse           = errors.New("layer directory is in use")
)

// Damaged returns an ErrDamaged with its reason.
func Damaged(reason string) error {
	return fmt.Errorf("%w: %s", ErrDamaged, reason)
}

// OverLimit returns an ErrLimit that names the field of Limits to raise.
func OverLimit(field string, limit int64) error {
	return fmt.Errorf("%w: Limits.%s is %d", ErrLimit, field, limit)
}

// Unrepresentable returns an ErrUnrepresentable with its reason.
func Unrepresentable(reason string) error {
	return fmt.Errorf("%w: %s", ErrUnrepresentable, reason)
}

// EntryError names the entry that err is about. It returns nil for nil.
func EntryError(name string, err error) error {
	if err == nil {
		return nil
	}
	const longest = 1024 // a name can be as long as a header
	if len(name) > longest {
		name = name[:longest/2] + "..." + name[len(name)-longest/2:]
	}
	return fmt.Errorf("entry %q: %w", cmp.Or(name, "."), err)
}

// ErrModified is the ErrChanged of a file that was written while it was read.
var ErrModified = fmt.Errorf("%w: it was modified; pause the processes that write to the directory", ErrChanged)

// OtherContents is the problem of a file whose data differs from its entry's.
const OtherContents = "its contents are not those that were applied"

// Irregularity is something that a sound layer would not have, but that the
// container runtimes tolerate.
type Irregularity struct {
	Path string // the root is "."
	Err  error  // what a strict reader fails with
}

// Irregularities collects them within a fixed amount of memory.
type Irregularities struct {
	// Strict makes each one an error.
	Strict bool
	// Count is how many there were, and List holds the first of them.
	Count int64
	List  []Irregularity

	bytes int
}

const (
	irregularityListBytes = 1 << 20
	irregularityOverhead  = 32
)

// Tolerate records an irregularity at path and returns nil, or if the reader is
// strict, returns cause.
func (r *Irregularities) Tolerate(path string, cause error) error {
	if r.Strict {
		return cause
	}
	r.Count++
	if r.bytes >= irregularityListBytes {
		return nil
	}
	r.bytes += irregularityOverhead + len(path) + len(cause.Error())
	// A clone, so that the path does not keep a whole header alive.
	r.List = append(r.List, Irregularity{Path: strings.Clone(cmp.Or(path, ".")), Err: cause})
	return nil
}
