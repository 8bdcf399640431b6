package dirfd

// This file walks a tree of any depth for RemoveAll, Clear and Usage.
//
// A walker goes depth first and keeps its own stack. It holds the first few
// levels open. Below those it closes a directory on the way down, and on the
// way up opens ".." and checks that this is the directory it left.
//
// When a processor is free, a walker hands half of the names that wait in its
// shallowest open directory to a new walker. It does not wait for that walker,
// so a directory can be left while others are still working in it.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	// maxWalkers and openLevels bound the descriptors of a walk: each walker has
	// its open levels and three more.
	maxWalkers = 4
	openLevels = 6
	// worthSharing is the number of files that outweighs starting a goroutine.
	worthSharing = 32
	// listBytes holds about a thousand names.
	listBytes = 32 << 10
)

var errMoved = errors.New("a directory was moved during the call")

// A visitor does the work of a walk. Several goroutines call it at once.
type visitor interface {
	// file handles a name that the listing did not call a directory, and reports
	// whether it is one after all.
	file(dir int, name string) (isDir bool, err error)
	// enter opens a subdirectory, or returns nil to skip it.
	enter(dir int, name string) (*level, error)
	// leave is called after the entries of sub, a subdirectory of dir.
	leave(dir int, sub *level) error
}

// level is a directory that a walker is in.
type level struct {
	parent *level // nil at the top of the tree
	name   string
	fd     int // -1 while closed
	id     ID

	files, subdirs []Entry // listed and not yet visited
	listed         bool    // to the end
}

func (l *level) close() {
	if l.fd >= 0 {
		unix.Close(l.fd)
		l.fd = -1
	}
}

// pathError names an entry of l by its path from the top of the tree.
func (l *level) pathError(op, name string, err error) error {
	const mostNames = 64
	names := []string{name}
	for ; l.parent != nil && len(names) < mostNames; l = l.parent {
		names = append(names, l.name)
	}
	if l.parent != nil {
		names = append(names, "...")
	}
	slices.Reverse(names)
	return &os.PathError{Op: op, Path: strings.Join(names, "/"), Err: err}
}

// walk is what the walkers of one tree share.
type walk struct {
	op      string
	visitor visitor
	// fewDescriptors asks for one walker with the fewest descriptors.
	fewDescriptors bool

	ctx     context.Context
	idle    atomic.Int32 // how many more walkers may start
	helpers sync.WaitGroup
	failure atomic.Pointer[error] // the first
}

// run visits everything below the open directory dir or, given a name, only
// that entry and what is below it.
func (w *walk) run(ctx context.Context, dir int, name string) error {
	top := &level{fd: dir}
	if name != "" {
		top.files, top.listed = []Entry{{Name: name}}, true
	} else if err := rewind(dir); err != nil {
		return err
	}
	w.ctx = ctx
	if !w.fewDescriptors {
		w.idle.Store(int32(min(runtime.GOMAXPROCS(0), maxWalkers) - 1))
	}
	w.work(top)
	w.helpers.Wait()
	failure := w.failure.Load()
	if failure != nil {
		return *failure
	}
	return nil
}

// work runs one walker to its end. It leaves top open.
func (w *walk) work(top *level) {
	defer w.idle.Add(1)
	k := walker{walk: w, stack: []*level{top}}
	w.fail(PanicAsError(k.run))
	for _, l := range k.stack[1:] {
		l.close()
	}
}

func (w *walk) fail(err error) {
	if err != nil {
		w.failure.CompareAndSwap(nil, &err)
	}
}

// walker is one goroutine's part of a walk.
type walker struct {
	*walk
	stack  []*level
	buffer []byte
}

func (k *walker) run() error {
	for k.failure.Load() == nil {
		select {
		case <-k.ctx.Done():
			return k.ctx.Err()
		default:
		}
		if k.idle.Load() > 0 {
			k.share()
		}
		depth := len(k.stack) - 1
		current := k.stack[depth]
		var err error
		switch {
		case len(current.files) > 0:
			err = k.visitFile(current)
		case !current.listed && (len(current.subdirs) == 0 || !k.staysOpen(depth)):
			// A listing cannot be resumed once its descriptor has been closed.
			err = k.list(current)
		case len(current.subdirs) > 0:
			err = k.descend(current)
		case depth > 0:
			err = k.ascend()
		default:
			return nil
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (k *walker) staysOpen(depth int) bool {
	return depth == 0 || !k.fewDescriptors && depth < openLevels
}

func (k *walker) list(l *level) error {
	if k.buffer == nil {
		k.buffer = make([]byte, listBytes)
	}
	more, err := ReadEntries(l.fd, k.buffer, func(entry Entry) {
		if entry.Type == unix.DT_DIR {
			l.subdirs = append(l.subdirs, entry)
		} else {
			l.files = append(l.files, entry)
		}
	})
	l.listed = !more
	if err != nil && !errors.Is(err, unix.ENOENT) { // ENOENT: removed meanwhile
		return l.pathError(k.op, ".", err)
	}
	// Neighbouring inodes share disk blocks, while a listing is in hash order.
	slices.SortFunc(l.files, func(a, b Entry) int { return cmp.Compare(a.Ino, b.Ino) })
	return nil
}

// takeFirst removes the first entry of a list, and frees the list with its last.
func takeFirst(entries *[]Entry) Entry {
	first := (*entries)[0]
	*entries = (*entries)[1:]
	if len(*entries) == 0 {
		*entries = nil
	}
	return first
}

func (k *walker) visitFile(l *level) error {
	entry := takeFirst(&l.files)
	isDir, err := k.visitor.file(l.fd, entry.Name)
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return l.pathError(k.op, entry.Name, err)
	}
	if isDir {
		l.subdirs = append(l.subdirs, entry)
	}
	return nil
}

func (k *walker) descend(l *level) error {
	// The parent has stayed open until now, since most directories have no
	// subdirectories and are left at once.
	depth := len(k.stack) - 1
	if depth > 0 && !k.staysOpen(depth-1) {
		k.stack[depth-1].close()
	}
	entry := takeFirst(&l.subdirs)
	sub, err := k.visitor.enter(l.fd, entry.Name)
	switch {
	case errors.Is(err, unix.ENOTDIR) && entry.Type == unix.DT_DIR: // replaced meanwhile
		l.files = append(l.files, Entry{Name: entry.Name})
	case err != nil && !errors.Is(err, unix.ENOENT):
		return l.pathError(k.op, entry.Name, err)
	case sub != nil:
		sub.parent, sub.name = l, entry.Name
		k.stack = append(k.stack, sub)
	}
	return nil
}

func (k *walker) ascend() error {
	sub := k.stack[len(k.stack)-1]
	parent := sub.parent
	var err error
	if parent.fd < 0 {
		err = parent.reopenFrom(sub)
	}
	if err == nil {
		err = k.visitor.leave(parent.fd, sub)
		sub.close()
		k.stack = k.stack[:len(k.stack)-1]
	}
	if err != nil {
		return parent.pathError(k.op, sub.name, err)
	}
	return nil
}

func (l *level) reopenFrom(sub *level) error {
	fd, err := OpenDir(sub.fd, "..")
	if err != nil {
		return err
	}
	st, err := Inode{FD: fd}.Stat()
	if err == nil && IDOf(&st) != l.id {
		err = errMoved
	}
	if err != nil {
		unix.Close(fd)
		return err
	}
	l.fd = fd
	return nil
}

// share starts another walker if this one has work to spare.
func (k *walker) share() {
	current := k.stack[len(k.stack)-1]
	for _, l := range k.stack[:min(len(k.stack)-1, openLevels)] {
		if l.fd >= 0 && len(l.subdirs) > 0 {
			k.handOver(l)
			return
		}
	}
	if len(current.subdirs) > 1 || len(current.files) >= 2*worthSharing {
		k.handOver(current)
	}
}

func (k *walker) handOver(l *level) {
	if k.idle.Add(-1) < 0 {
		k.idle.Add(1)
		return
	}
	fd, err := unix.FcntlInt(uintptr(l.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return // out of descriptors, so go on with one walker fewer
	}
	half := &level{parent: l.parent, name: l.name, fd: fd, listed: true}
	l.files, half.files = halves(l.files)
	l.subdirs, half.subdirs = halves(l.subdirs)
	shared := k.walk
	shared.helpers.Add(1)
	go func() {
		defer shared.helpers.Done()
		defer half.close()
		shared.work(half)
	}()
}

func halves(entries []Entry) (first, second []Entry) {
	middle := len(entries) / 2
	return entries[:middle:middle], entries[middle:]
}

func isOutOfDescriptors(err error) bool {
	return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE)
}

// openLevel opens the directory name in dir and returns its status. It fails
// with ErrOtherMount, having changed nothing, if name is a mount point. The
// owner gets the permission bits in grant, if that is the caller.
func openLevel(dir int, name string, grant uint32) (*level, unix.Stat_t, error) {
	fd, err := unix.Openat2(dir, name, &unix.OpenHow{
		Flags:   unix.O_RDONLY | unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_NOATIME | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_NO_XDEV,
	})
	if errors.Is(err, unix.EXDEV) {
		return nil, unix.Stat_t{}, ErrOtherMount
	}
	if err == nil {
		st, err := Inode{FD: fd}.Stat()
		if err == nil && st.Mode&grant == grant {
			return &level{fd: fd, id: IDOf(&st)}, st, nil
		}
		unix.Close(fd)
	}
	// The mode is restrictive, the directory is another user's, or the kernel is
	// older than 5.6.
	pinned, err := Open(dir, name, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, unix.Stat_t{}, err
	}
	defer unix.Close(pinned)
	if err := requireSameMount(dir, pinned); err != nil {
		return nil, unix.Stat_t{}, err
	}
	return openPinned(pinned, grant)
}

// openPinned is openLevel for the directory behind an O_PATH descriptor.
func openPinned(pinned int, grant uint32) (*level, unix.Stat_t, error) {
	st, err := Inode{FD: pinned}.Stat()
	if err != nil {
		return nil, st, err
	}
	const ownerShift = 6
	mayGrant := st.Mode&grant != grant && st.Uid == uint32(os.Geteuid())
	if mayGrant && errors.Is(unix.Faccessat(pinned, ".", grant>>ownerShift, unix.AT_EACCESS), unix.EACCES) {
		if err := unix.Chmod(Path(pinned), st.Mode&0o7777|grant); err != nil {
			// Not wrapped: ENOENT would pass for a directory that has vanished.
			return nil, st, fmt.Errorf("%w, and chmod through /proc failed: %s", unix.EACCES, err.Error())
		}
	}
	fd, err := OpenQuietly(pinned, ".", unix.O_DIRECTORY)
	if err != nil {
		return nil, st, err
	}
	return &level{fd: fd, id: IDOf(&st)}, st, nil
}

func requireSameMount(first, second int) error {
	if first == second {
		return nil
	}
	mount, err := MountOf(Inode{FD: first})
	if err != nil {
		return err
	}
	return mount.Require(Inode{FD: second})
}
