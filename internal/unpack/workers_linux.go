package unpack

import (
	"cmp"
	"context"
	"io"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tree"
)

const (
	largestQueuedFile = 256 << 10
	firstBufferBytes  = 16 << 10
	batchBytes        = 512 << 10
	batchesPerWorker  = 4
	// A batch ends with its directory, so that workers seldom want the same
	// directory's lock, unless it would be too short to pay for the hand-over.
	shortestBatch = 16
	longestBatch  = 256
	// defaultMaxWorkers applies unless the caller names a number.
	defaultMaxWorkers = 8
	heldDirsPerWorker = 16
)

// batch is a run of jobs for one worker.
type batch struct {
	jobs   []job
	buffer []byte // for the jobs' data
	bytes  int    // that the jobs hold, in the buffer or not
}

// workers run jobs in no particular order. All methods are for one goroutine. No
// worker starts until a batch is full, so a small layer has none.
type workers struct {
	ctx      context.Context
	count    int
	run      func(*job) error
	current  *batch
	queued   chan *batch
	spare    chan *batch
	batches  int
	pending  sync.WaitGroup
	running  sync.WaitGroup
	firstErr atomic.Pointer[error]
}

// newWorkers returns at most limit workers, or with 0 the default number.
func newWorkers(ctx context.Context, limit int, run func(*job) error) *workers {
	count := min(runtime.GOMAXPROCS(0), cmp.Or(limit, defaultMaxWorkers))
	return &workers{ctx: ctx, count: count, run: run, current: new(batch), batches: 1}
}

// maxHeldDirs is how many directories the queued jobs may keep open.
func (w *workers) maxHeldDirs() int { return heldDirsPerWorker * w.count }

func (w *workers) failure() error {
	err := w.firstErr.Load()
	if err == nil {
		return nil
	}
	return *err
}

func (w *workers) fail(err error) { w.firstErr.CompareAndSwap(nil, &err) }

// queue reads the job's size bytes of data and has it run later.
func (w *workers) queue(j job, data io.Reader, size int) error {
	bytes := size + len(j.link) + layer.XattrFootprint(j.attrs.Xattrs)
	if w.current.isFull(j.dir, bytes) {
		w.handOver()
	}
	b := w.current
	j.data = b.allocate(size)
	if _, err := io.ReadFull(data, j.data); err != nil {
		return err
	}
	j.dir.hold()
	b.jobs = append(b.jobs, j)
	b.bytes += bytes
	if b.bytes > batchBytes { // xattrs that large must not pile up
		return w.drain()
	}
	return nil
}

func (b *batch) isFull(nextDir *openDir, nextBytes int) bool {
	count := len(b.jobs)
	if count == 0 {
		return false
	}
	leavesDir := b.jobs[count-1].dir != nextDir
	return count >= longestBatch || count >= shortestBatch && leavesDir || b.bytes+nextBytes > batchBytes
}

// allocate returns room for size bytes. When the buffer is outgrown, earlier jobs
// keep the old one, so nothing is copied.
func (b *batch) allocate(size int) []byte {
	if len(b.buffer)+size > cap(b.buffer) {
		b.buffer = make([]byte, 0, min(max(4*cap(b.buffer), 2*size, firstBufferBytes), batchBytes))
	}
	start := len(b.buffer)
	b.buffer = b.buffer[:start+size]
	return b.buffer[start:]
}

func (w *workers) handOver() {
	if w.count == 1 {
		w.runBatch(w.current)
		return
	}
	if w.queued == nil {
		w.start()
	}
	w.pending.Add(1)
	w.queued <- w.current
	if len(w.spare) == 0 && w.batches < cap(w.spare) {
		w.current = new(batch)
		w.batches++
	} else {
		w.current = <-w.spare
	}
}

func (w *workers) start() {
	w.queued = make(chan *batch, batchesPerWorker*w.count)
	w.spare = make(chan *batch, batchesPerWorker*w.count)
	w.running.Add(w.count)
	for range w.count {
		go func() {
			defer w.running.Done()
			for b := range w.queued {
				w.runBatch(b)
				w.spare <- b
				w.pending.Done()
			}
		}()
	}
}

func (w *workers) runBatch(b *batch) {
	for i := range b.jobs {
		j := &b.jobs[i]
		err := cmp.Or(w.failure(), w.ctx.Err())
		if err == nil {
			err = dirfd.PanicAsError(func() error { return w.run(j) })
		}
		if err != nil {
			w.fail(err)
		}
		j.dir.release()
	}
	clear(b.jobs)
	b.jobs, b.buffer, b.bytes = b.jobs[:0], b.buffer[:0], 0
}

// drain returns when every queued job has run.
func (w *workers) drain() error {
	w.runBatch(w.current)
	w.pending.Wait()
	return w.failure()
}

// stop drops the jobs that have not begun and ends the goroutines.
func (w *workers) stop() {
	w.fail(context.Canceled)
	_ = w.drain()
	if w.queued != nil {
		close(w.queued)
		w.running.Wait()
	}
}

// keptOpen is how many directories of the latest path stay open, besides the root.
const keptOpen = 16

// openDirs keeps the end of the latest path open, since the next entry usually
// lies near it.
type openDirs struct {
	// path starts with the root, and each of the rest lies below the one before.
	path []*openDir
	// count includes the directories that only queued jobs still hold.
	count atomic.Int32
}

// openDir is a directory that stays open while the path or a job uses it.
type openDir struct {
	node  *tree.Node
	fd    int
	users atomic.Int32
	count *atomic.Int32
}

func (d *openDir) hold() *openDir {
	d.users.Add(1)
	return d
}

func (d *openDir) release() {
	if d.users.Add(-1) == 0 {
		unix.Close(d.fd)
		d.count.Add(-1)
	}
}

func (o *openDirs) start(root *tree.Node, fd int) {
	o.push(root, fd).hold() // a second time, since the descriptor is the caller's to close
}

func (o *openDirs) push(n *tree.Node, fd int) *openDir {
	o.count.Add(1)
	dir := &openDir{node: n, fd: fd, count: &o.count}
	o.path = append(o.path, dir.hold())
	if len(o.path) > 1+keptOpen {
		o.path[1].release()
		o.path = slices.Delete(o.path, 1, 2)
	}
	return dir
}

func (o *openDirs) last() *openDir { return o.path[len(o.path)-1] }

// closeFrom closes the directories at depth or deeper.
func (o *openDirs) closeFrom(depth int) {
	for len(o.path) > 0 && o.last().node.Depth() >= depth {
		o.last().release()
		o.path = o.path[:len(o.path)-1]
	}
}

// open returns the directory n, which stays open until the next call.
func (o *openDirs) open(n *tree.Node) (*openDir, error) {
	var missing []*tree.Node // from n upwards
	nearest := len(o.path) - 1
	for ; ; n = n.Parent() {
		for o.path[nearest].node.Depth() > n.Depth() {
			nearest--
		}
		if o.path[nearest].node == n {
			break
		}
		missing = append(missing, n)
	}
	if len(missing) == 0 {
		return o.path[nearest], nil
	}
	o.closeFrom(n.Depth() + 1)
	slices.Reverse(missing)
	for len(missing) > keptOpen {
		levels := o.openMany(missing[:len(missing)-keptOpen])
		if levels == 0 {
			break
		}
		missing = missing[levels:]
	}
	for _, next := range missing {
		fd, err := dirfd.OpenDir(o.last().fd, next.Name())
		if err != nil {
			return nil, err
		}
		o.push(next, fd)
	}
	return o.last(), nil
}

// openMany goes down as many of the nodes as it can in one call, and returns their
// number. Without it, entries that alternate between two deep directories would
// take a call for each level. It needs openat2, which alone can refuse a symlink in
// the middle of a path.
func (o *openDirs) openMany(nodes []*tree.Node) int {
	var path strings.Builder
	count := 0
	for count < len(nodes) && path.Len()+len(nodes[count].Name())+1 < unix.PathMax {
		path.WriteString(nodes[count].Name() + "/")
		count++
	}
	fd, err := unix.Openat2(o.last().fd, path.String(), &unix.OpenHow{
		Flags:   unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_NO_SYMLINKS,
	})
	if err != nil {
		return 0 // going level by level will say what is wrong, if anything is
	}
	o.push(nodes[count-1], fd)
	return count
}
