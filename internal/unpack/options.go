// Package unpack writes a layer's entries into a directory. Package tree decides
// what they mean; this one makes the system calls, in each format's encoding.
//
// One goroutine adds the entries and makes the directories. Workers only create
// small files, under names that are known to be free, and are waited for before a
// name is reused or linked to. No call follows a symlink.
package unpack

import "github.com/unionkit/unionkit/internal/layer"

// Options are whiteout.ApplyOptions, checked.
type Options struct {
	Format layer.Format
	// Lowers is what lies below: for Flat, the directory itself.
	Lowers         []string
	Base           bool
	IgnoreRoot     bool
	IDs            layer.IDMapping
	IDMappedLowers bool
	AllowLoss      LossKind
	Workers        int
	// StartWriteback begins to flush large files while the rest is unpacked.
	StartWriteback bool

	// Budget accounts for the sink's memory, and has the limits.
	Budget    *layer.Budget
	Irregular *layer.Irregularities
}

// Result is what Finish has to report.
type Result struct {
	Size           int64 // bytes in regular files
	Losses         []Loss
	GuessedParents bool
}
