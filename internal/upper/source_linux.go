package upper

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/view"
)

// Options say how to read the directory.
type Options struct {
	Format layer.Format
	// FUSE says that fuse-overlayfs wrote the directory.
	FUSE               bool
	Lowers, DataLowers []string
	Limits             *layer.Limits
	// LinkInto is the format of a sink that would rather link to files than copy
	// them. Disk.Name is set for the inodes that it would store the same way.
	LinkInto layer.Format
	// AllowWrites accepts a directory that gains a name while it is being walked. It is
	// for a sink that needs no contents: a file that is being written may lack Disk.FD.
	AllowWrites bool
}

// Source reads one directory, once.
type Source struct {
	ctx       context.Context
	opts      Options
	inspector *view.Inspector
	euid      uint32
	top       int // the directory, opened with O_PATH
	mount     dirfd.Mount
	layers    view.Options // the directory and its lowers
	lowers    *view.Finder
	mounted   *view.Finder // see findMounted
	sink      layer.Sink

	dirs        []*openInode // from the root to the directory being walked
	listedBytes int64        // of those directories' listings
	buffer      []byte       // for listing
	kernelWrote bool         // the root shows that the kernel's overlay mounted it
	renamed     renamedLinks

	// Only one entry that is no directory is open at a time. Reusing its memory saves a
	// thirtieth of a plain Diff.
	file      openInode
	fileEntry layer.EntryBuffer
}

// Open returns a Source for dir. The caller must call Close.
func Open(ctx context.Context, dir string, opts Options) (*Source, error) {
	if err := view.CheckReadable(opts.Format); err != nil {
		return nil, err
	}
	layers := view.Options{
		Format: opts.Format, FUSE: opts.FUSE, Limits: opts.Limits,
		Layers: append([]string{dir}, opts.Lowers...), DataLayers: opts.DataLowers,
	}
	stack, err := view.New(ctx, layers)
	if err != nil {
		return nil, err
	}
	top, err := dirfd.OpenRoot(dir, unix.O_PATH)
	if err != nil {
		stack.Close()
		return nil, err
	}
	return &Source{
		ctx: ctx, opts: opts, inspector: view.NewInspector(opts.Format, opts.Limits), euid: uint32(os.Geteuid()),
		top: top, layers: layers, lowers: view.NewFinder(stack, 1),
		renamed: renamedLinks{
			firstName: map[layer.Inode]string{}, sent: map[string]bool{}, dropped: map[string]bool{},
			withheld: map[string]*layer.Disk{}, budget: layer.Budget{Limits: opts.Limits},
		},
	}, nil
}

// Close releases the directory and its lowers.
func (s *Source) Close() {
	unix.Close(s.top)
	s.lowers.View.Close()
	if s.mounted != nil {
		s.mounted.View.Close()
	}
}

// Lowers looks up paths in the lower layers.
func (s *Source) Lowers() *view.Finder { return s.lowers }

// Check returns the errors that Walk finds in the root of dir: that it has the other
// overlay format, or that changes to hard links may lie outside it.
func Check(ctx context.Context, dir string, opts Options) error {
	s, err := Open(ctx, dir, opts)
	if err != nil {
		return err
	}
	defer s.Close()
	parent, entry, err := s.listRoot()
	if err != nil {
		return err
	}
	root, err := s.open(parent, entry)
	if err != nil {
		return err
	}
	err = s.checkRoot(root.fd, &root.info)
	return errors.Join(err, root.close())
}

// listRoot notes the root's mount, and returns the root as an entry of a directory.
func (s *Source) listRoot() (parent *openInode, _ listed, err error) {
	s.mount, err = dirfd.MountOf(dirfd.Inode{FD: s.top})
	if err != nil {
		return nil, listed{}, err
	}
	st, err := s.stat(dirfd.Inode{FD: s.top})
	if err != nil {
		return nil, listed{}, err
	}
	if s.euid != 0 && st.Mode&unix.S_IXUSR == 0 { // looking up "." takes that permission
		return &openInode{fd: unix.AT_FDCWD}, listedAs(dirfd.Path(s.top)+"/", &st), nil
	}
	return &openInode{fd: s.top}, listedAs(".", &st), nil
}

// Walk sends the root, whose Path is "", and then in each directory the opaque
// marker, the whiteouts and the other entries, in order of name.
func (s *Source) Walk(sink layer.Sink) error {
	s.sink = sink
	parent, root, err := s.listRoot()
	if err != nil {
		return err
	}
	if err := s.walkEntry("", parent, root); err != nil {
		return withEntry("", err)
	}
	if err := s.sendOtherNames(); err != nil {
		return err
	}
	return s.lowers.View.CheckLayers(1)
}

// entryError keeps an error from being named again by each parent.
type entryError struct{ error }

func (e entryError) Unwrap() error { return e.error }

// withEntry names the entry that err is about, unless it names one already.
func withEntry(path string, err error) error {
	if err == nil || errors.As(err, new(entryError)) {
		return err
	}
	return entryError{layer.EntryError(path, err)}
}

// checkPath is called for each entry, so it also notices an ended context.
func (s *Source) checkPath(path string) error {
	if err := s.ctx.Err(); err != nil {
		return err
	}
	return layer.CheckPath(path, s.opts.Limits)
}

// walkEntry sends an entry of parent, and for a directory all that is in it.
func (s *Source) walkEntry(path string, parent *openInode, entry listed) (err error) {
	if err := s.checkPath(path); err != nil {
		return err
	}
	opened, err := s.open(parent, entry)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, opened.close()) }()
	info := &opened.info
	if path == "" {
		s.kernelWrote = info.Private.Kernel || info.Private.Origin
		if err := s.checkRoot(opened.fd, info); err != nil {
			return err
		}
	} else if info.NeedsLowers() {
		return s.walkResolved(path, info.Identity)
	}
	s.detectFUSE(parent, opened)

	buffer := &s.fileEntry
	if info.IsDir() {
		buffer = new(layer.EntryBuffer)
	}
	e := info.EntryIn(buffer, path)
	e.Disk.FD = opened.fd
	if s.mayShare(info) {
		e.Disk.Dir, e.Disk.Name = parent.fd, entry.name
	}
	err = s.sink.Add(e)
	if errors.Is(err, layer.ErrSkipDir) {
		return s.renamed.recordDropped(path)
	}
	if err != nil || !info.IsDir() {
		return err
	}
	info.Xattrs, e.Xattrs = nil, nil // or every level would hold its own
	if err := s.walkChildren(path, opened, entry.besideWhiteout || info.Private.Opaque); err != nil {
		return err
	}
	return s.renamed.recordWithheld(path, e)
}

// mayShare reports whether the sink would store the very same inode.
func (s *Source) mayShare(info *layer.Info) bool {
	from, to := s.opts.Format, s.opts.LinkInto
	if to == 0 || info.IsDir() {
		return false
	}
	if info.Private.Any && (from != to || !to.IsOverlay()) {
		return false // the bookkeeping would show
	}
	return !slices.ContainsFunc(info.Xattrs, func(x layer.Xattr) bool { return from.Escape(x.Name) != to.Escape(x.Name) })
}

// checkRoot reads the traces that mounting leaves in an upper directory's root.
func (s *Source) checkRoot(fd int, root *layer.Info) error {
	switch {
	case s.opts.Format == layer.AUFS:
		return checkFlushed(fd)
	case root.Private.Origin:
		return s.checkIndex()
	}
	return s.opts.Format.CheckRoot(root)
}

// checkFlushed refuses an aufs branch that has pseudo-links.
func checkFlushed(root int) error {
	dir, err := dirfd.OpenQuietly(root, layer.PseudoLinkDir, unix.O_DIRECTORY)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err != nil {
		return withEntry(layer.PseudoLinkDir, err)
	}
	defer unix.Close(dir)
	count := 0
	err = dirfd.Each(dir, func(dirfd.Entry) { count++ })
	if count > 0 {
		return fmt.Errorf("%w: %d pseudo-links have not been flushed; flush them before unmounting", layer.ErrHiddenLinks, count)
	}
	return err
}

func (s *Source) walkChildren(path string, dir *openInode, opaque bool) (err error) {
	s.enter(dir)
	defer func() { err = errors.Join(err, s.leave()) }()
	listing, err := s.list(path, dir)
	if err != nil {
		return err
	}
	defer func() { s.listedBytes -= listing.bytes }()
	if (opaque || listing.hasMarker) && path != "" { // kernels ignore it in the root
		if err := s.sendDeletion(layer.Opaque, path); err != nil {
			return err
		}
	}
	for _, name := range listing.whiteouts {
		if err := s.sendDeletion(layer.Whiteout, layer.Join(path, name)); err != nil {
			return err
		}
	}
	for _, entry := range listing.entries {
		child := layer.Join(path, entry.name)
		if err := s.walkEntry(child, dir, entry); err != nil {
			return withEntry(child, err)
		}
	}
	if s.opts.AllowWrites {
		return nil
	}
	// An entry that has moved here from a directory not yet walked would be lost.
	return asChanged(view.CheckUnmodified(&dir.info, dirfd.Inode{FD: dir.fd}))
}

// sendDeletion sends a whiteout or a marker.
func (s *Source) sendDeletion(kind layer.Kind, path string) error {
	if err := s.ctx.Err(); err != nil {
		return err
	}
	return withEntry(layer.TarName(kind, path), s.sink.Add(&layer.Entry{Kind: kind, Path: path}))
}
