package whiteout

import (
	"context"
	"io"
	"io/fs"

	pkgerrors "github.com/pkg/errors"
)

// Export writes all that a stack of layer directories shows to w, as a tar without
// whiteouts. The layers are topmost first, and opts.Lowers, if any, lie beneath
// them. A Flat stack is one directory.
//
// It neither mounts nor copies, and hard links stay links. What Diff says of the root,
// of sockets, of mounts and of ordinary users holds here too, for every layer.
func Export(ctx context.Context, w io.Writer, layers []string, opts DiffOptions) (DiffResult, error) {
	result, err := writeLayer(ctx, w, layers, opts, true)
	if err != nil {
		return DiffResult{}, pkgerrors.Wrap(err, "export")
	}
	return result, nil
}

// Squash writes layer directories, topmost first, to w as one layer that has the
// same effect on opts.Lowers. It keeps the whiteouts and markers that hide something
// there. Without Lowers it keeps all that could, and a renamed directory that may
// continue below is ErrNeedsLowers. Otherwise it is like Export.
func Squash(ctx context.Context, w io.Writer, layers []string, opts DiffOptions) (DiffResult, error) {
	if opts.Format == Flat {
		return DiffResult{}, pkgerrors.Wrap(opts.Format.checkLayered(), "squash")
	}
	result, err := writeLayer(ctx, w, layers, opts, false)
	if err != nil {
		return DiffResult{}, pkgerrors.Wrap(err, "squash")
	}
	return result, nil
}

// SquashChanges is to Squash as Changes is to Diff: it lists the effect of several
// layers on opts.Lowers.
func SquashChanges(ctx context.Context, layers []string, opts DiffOptions) (ChangesResult, error) {
	if opts.Format == Flat {
		return ChangesResult{}, pkgerrors.Wrap(opts.Format.checkLayered(), "list changes")
	}
	result, err := listChanges(ctx, layers, opts)
	if err != nil {
		return ChangesResult{}, pkgerrors.Wrap(err, "list changes")
	}
	return result, nil
}

// StackOptions configure OpenStack. Format and FUSE are needed only for layers without
// a record, as in DiffOptions.
type StackOptions struct {
	Format Format
	// FUSE shows the layers as fuse-overlayfs would, which obeys .wh. files too.
	FUSE bool
	// DataLowers are the stack's data-only layers.
	DataLowers []string
	// Limits applies PathBytes, PathDepth, XattrBytes and IndexBytes.
	Limits Limits
}

// StackFS is a stack of layer directories as a mount would show it. It is an
// [fs.StatFS], from Go 1.25 an fs.ReadLinkFS, and safe for concurrent use.
//
// Symlinks are followed as if the stack were the root directory, so none leads out
// of it. Regular files implement [io.ReaderAt] and [io.Seeker]; devices, FIFOs and
// sockets read as empty. The Sys method of a FileInfo returns a *tar.Header like
// the one that a [Filter] gets, with the xattrs and with the ids that stat shows.
type StackFS struct {
	stack openedStack // nil in the zero value
}

// openedStack is what StackFS needs from the code for Linux.
type openedStack interface {
	fs.StatFS
	Lstat(name string) (fs.FileInfo, error)
	ReadLink(name string) (string, error)
	Close()
}

// OpenStack opens layer directories, topmost first, for reading without a mount.
// A Flat stack is one directory. The layers must not be written to until Close. Once
// one has been moved or removed, what depends on it is ErrChanged.
func OpenStack(layers []string, opts StackOptions) (*StackFS, error) {
	stack, err := openStack(layers, opts)
	if err != nil {
		return nil, pkgerrors.Wrap(err, "open stack")
	}
	return &StackFS{stack}, nil
}

// Open opens a file or a directory.
func (s *StackFS) Open(name string) (fs.File, error) {
	if s.stack == nil {
		return nil, errNotOpen("open", name)
	}
	return s.stack.Open(name)
}

// Stat describes a file without opening it.
func (s *StackFS) Stat(name string) (fs.FileInfo, error) {
	if s.stack == nil {
		return nil, errNotOpen("stat", name)
	}
	return s.stack.Stat(name)
}

// Lstat is Stat, except that it describes a symlink itself.
func (s *StackFS) Lstat(name string) (fs.FileInfo, error) {
	if s.stack == nil {
		return nil, errNotOpen("lstat", name)
	}
	return s.stack.Lstat(name)
}

// ReadLink returns a symlink's text.
func (s *StackFS) ReadLink(name string) (string, error) {
	if s.stack == nil {
		return "", errNotOpen("readlink", name)
	}
	return s.stack.ReadLink(name)
}

// Close releases the layers. Other calls then fail with [fs.ErrClosed], but regular
// files that are open stay readable until they are closed themselves.
func (s *StackFS) Close() error {
	if s.stack != nil {
		s.stack.Close()
	}
	return nil
}

func errNotOpen(op, name string) error {
	return &fs.PathError{Op: op, Path: name, Err: fs.ErrClosed}
}
