package mountsys

// This file tells which mount a path is on, and whether it is that
// mount's root, without reading the mount table or waiting for the filesystem.
//
// A mount has two ids. The one in the mount table is given to the next mount as
// soon as it is free. The unique one, from Linux 6.8, is never reused, and is
// what statmount takes.

// Point describes the mount that a path leads to.
type Point struct {
	// IsRoot says that the path is a mount point.
	IsRoot bool
	// ID is the unique id if Unique is set, and otherwise the table's.
	ID     uint64
	Unique bool
	// TableID is the id in the mount table, or 0 if it is not known.
	TableID uint64
	// Dev and Ino are the file's, or 0 where the filesystem would not say.
	Dev, Ino uint64
}

// SameMount reports whether two mount points may be those of one mount. Only
// unique ids make that certain.
func (p Point) SameMount(q Point) bool {
	switch {
	case !p.IsRoot || !q.IsRoot:
		return false
	case p.Unique != q.Unique: // the filesystem refused statx for one of them
		return p.TableID == q.TableID || p.TableID == 0 || q.TableID == 0
	case p.Unique || p.Ino == 0 || q.Ino == 0:
		return p.ID == q.ID
	}
	return p == q
}
