package unpack

import (
	"slices"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/tree"
)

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
