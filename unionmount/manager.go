package unionmount

import (
	"context"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/unionkit/unionkit/internal/mountsys"
)

// ManagerOptions adjusts a [Manager].
type ManagerOptions struct {
	// Unmount applies to Put and Cleanup. For Put, Recursive means the mounts
	// within the one being released.
	Unmount UnmountOptions

	// MaxDeferred, if positive, makes the last Put of an overlay detach it and
	// return, leaving the teardown, which syncs the whole upper filesystem, to
	// the background. With that many pending, Put waits for its own. Other
	// filesystems are unmounted as usual.
	//
	// Such a Put cannot notice a busy mount. If a process still uses it, or a
	// child that has yet to execute has inherited it, Put and Wait succeed and
	// the overlay lives on until that ends. Mounts within it are detached too.
	MaxDeferred int

	// ForgetRemoved is for stores whose targets other processes also unmount. When
	// Get or Put finds that a held mount has been removed from outside, all
	// references to it are dropped. Otherwise they pass to the next mount there.
	ForgetRemoved bool

	// Observer is told of each [Event], concurrently for different targets and
	// in order for each. Calls for that target wait until it returns, so it must
	// not make one itself, nor call Cleanup or Close.
	Observer func(Event)
}

// A Manager mounts a [Stack] for its first user and unmounts it after its last.
//
// Calls for one target run one at a time, and stop waiting when their context ends.
// Calls for different targets never wait for each other. All paths to a directory,
// relative or through symlinks, are one target.
//
// A Manager keeps nothing on disk. A mount that it finds already there counts as
// one reference, held by a container that survived a restart. Two Managers must
// not share a target.
type Manager struct {
	opts     ManagerOptions
	deferred chan struct{} // holds one value for each pending teardown
	silenced atomic.Bool   // Close has returned
	table    tableCache

	mu      sync.Mutex // guards what follows, and is never held while waiting
	entries map[string]*entry
	calls   int // under way, pending teardowns included
	closed  bool
	drained chan struct{} // closed once closed is set and calls is 0
}

// An entry is the state of one target, kept while it is mounted or in use.
type entry struct {
	path   string
	users  int           // that hold or await the lock; guarded by Manager.mu
	locked chan struct{} // a lock that a context can interrupt: full while held

	// The rest belongs to whoever holds the lock.
	refs   int
	mount  mountsys.Point // the zero Point once it is known to be gone
	seenAt time.Time      // when mount was known to exist
	stack  Stack          // nil if adopted by Put
	key    string
	// teardown, if a call leaves one, inherits its lock and runs in the background.
	teardown func()
}

// NewManager returns a Manager that holds no mounts.
func NewManager(opts ManagerOptions) *Manager {
	return &Manager{
		opts:     opts,
		deferred: make(chan struct{}, max(opts.MaxDeferred, 0)),
		entries:  make(map[string]*entry),
		drained:  make(chan struct{}),
	}
}

// Get takes a reference to s at target, an existing directory, and mounts it if
// need be. If it fails it takes none, and the next caller in line tries afresh.
//
// The error matches [ErrMismatch] if target is held for a stack with another
// Key, or has a mount that s.Verify rejects; Get never mounts on top of one. A
// mount that was removed from outside is made again; for one that is only hidden
// or moved the error matches EBUSY. A FUSE mount of s whose server has ended is
// replaced, also after a restart.
func (m *Manager) Get(ctx context.Context, target string, s Stack) error {
	if err := ctx.Err(); err != nil {
		return newError("mount", target, err)
	}
	return m.withTarget(ctx, "mount", target, func(e *entry) error { return m.get(ctx, e, s) })
}

// Put gives up a reference to target, and with the last one unmounts it. If it
// fails the reference is still held, and Put can be called again.
//
// Put removes no mount but its own. If that has been removed from outside, Put
// succeeds; if another mount covers it or one of its parents, or it has been
// moved, the error matches EBUSY. For a target that is neither held nor mounted
// it matches procmounts.ErrNotMounted.
func (m *Manager) Put(ctx context.Context, target string) error {
	return m.withTarget(ctx, "unmount", target, func(e *entry) error { return m.put(ctx, e) })
}

// Wait returns once earlier calls for target have finished, a deferred teardown
// included. Call it between Put and deleting the upper directory.
func (m *Manager) Wait(ctx context.Context, target string) error {
	return m.withTarget(ctx, "wait for", target, func(*entry) error { return nil })
}

// Cleanup unmounts, in parallel, all that the mount table shows at or under dir,
// whoever mounted it, and forgets the references to it. It goes on past failures
// and returns them all. A held mount that is hidden from above dir, or has moved
// out of it, is such a failure. It does not stop a concurrent Get from mounting anew.
func (m *Manager) Cleanup(ctx context.Context, dir string) error {
	if !m.beginCall() {
		return newError("clean up", dir, ErrClosed)
	}
	defer m.endCall()
	return m.cleanup(ctx, dir)
}

// Close makes later calls fail with [ErrClosed], and waits for those under way
// and for deferred teardowns. Mounts that are held stay in place, for the next
// process to adopt. Once it has returned nil, the observer is never called.
//
// If ctx ends first the work goes on unobserved, except that an event which was
// already being delivered may yet arrive. Close can be called again to wait for it.
func (m *Manager) Close(ctx context.Context) error {
	defer m.silenced.Store(true)
	m.mu.Lock()
	idle := m.calls == 0
	if idle && !m.closed {
		close(m.drained)
	}
	m.closed = true
	m.mu.Unlock()
	if idle {
		return nil
	}
	select {
	case <-m.drained:
		return nil
	case <-ctx.Done():
		return newError("close", "the mount manager", ctx.Err())
	}
}

func (m *Manager) beginCall() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.closed {
		m.calls++
	}
	return !m.closed
}

func (m *Manager) endCall() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.calls--
	if m.closed && m.calls == 0 {
		close(m.drained)
	}
}

// withTarget runs work as one call, holding the lock of target.
func (m *Manager) withTarget(ctx context.Context, op, target string, work func(*entry) error) error {
	if !m.beginCall() {
		return newError(op, target, ErrClosed)
	}
	e, err := m.lockTarget(ctx, target)
	if err != nil {
		m.endCall()
		return newError(op, target, err)
	}
	defer m.finish(e)
	return work(e)
}

// finish unlocks e and ends its call, after any teardown that the call has left.
func (m *Manager) finish(e *entry) {
	teardown := e.teardown
	if teardown == nil {
		m.unlock(e)
		m.endCall()
		return
	}
	e.teardown = nil
	go func() {
		defer m.finish(e)
		teardown()
	}()
}

// lock returns the locked entry of a resolved path.
func (m *Manager) lock(ctx context.Context, path string) (*entry, error) {
	m.mu.Lock()
	e := m.entries[path]
	if e == nil {
		e = &entry{path: path, locked: make(chan struct{}, 1)}
		m.entries[path] = e
	}
	e.users++
	m.mu.Unlock()

	select {
	case e.locked <- struct{}{}: // even if ctx has ended, so that a late Put works
		return e, nil
	default:
	}
	select {
	case e.locked <- struct{}{}:
		return e, nil
	case <-ctx.Done():
		m.leave(e)
		return nil, ctx.Err()
	}
}

func (m *Manager) unlock(e *entry) {
	<-e.locked
	m.leave(e)
}

func (m *Manager) leave(e *entry) {
	m.mu.Lock()
	defer m.mu.Unlock()
	e.users--
	// With no users nobody holds the lock, so refs can be read.
	if e.users == 0 && e.refs == 0 {
		delete(m.entries, e.path)
	}
}

func (m *Manager) observe(event Event) {
	if m.opts.Observer != nil && !m.silenced.Load() {
		m.opts.Observer(event)
	}
}

// EventKind says what happened to a target.
type EventKind int

// The kinds of [Event]. For each target Mounted and Unmounted alternate,
// beginning with Mounted.
const (
	Mounted   EventKind = iota + 1 // mounted, or adopted
	Unmounted                      // unmounted and torn down, or found to be gone
	Failed                         // a mount, adoption or unmount failed
)

func (k EventKind) String() string {
	switch k {
	case Mounted:
		return "mounted"
	case Unmounted:
		return "unmounted"
	case Failed:
		return "failed"
	}
	return "EventKind(" + strconv.Itoa(int(k)) + ")"
}

// An Event tells a [Manager]'s observer about one target.
type Event struct {
	Kind EventKind
	// Target is absolute and free of symlinks.
	Target string
	// Duration is how long the work took, without the wait for earlier calls.
	Duration time.Duration
	// Adopted is set for Mounted if the mount was already there.
	Adopted bool
	// Err is set for Failed.
	Err error
}
