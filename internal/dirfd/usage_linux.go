package dirfd

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Usage returns the bytes allocated to an open directory and all that is below
// it, and the number of inodes. A file with several names counts once. Other
// mounts, and files that vanish meanwhile, are left out. The descriptor can be an
// O_PATH one, and of a file of any type.
func Usage(ctx context.Context, dir int) (bytes, inodes int64, err error) {
	st, err := Inode{FD: dir}.Stat()
	if err != nil {
		return 0, 0, err
	}
	if st.Mode&unix.S_IFMT != unix.S_IFDIR {
		return st.Blocks * blockSize, 1, nil
	}
	c, err := countTree(ctx, dir)
	if err != nil {
		return 0, 0, err
	}
	return c.blocks.Load() * blockSize, c.inodes.Load(), nil
}

// HasOutsideLinks reports whether a file below an open directory also has a name elsewhere.
func HasOutsideLinks(ctx context.Context, dir int) (bool, error) {
	c, err := countTree(ctx, dir)
	if err != nil {
		return false, err
	}
	for _, unseen := range c.unseenNames {
		if unseen > 0 {
			return true, nil
		}
	}
	return false, nil
}

func countTree(ctx context.Context, dir int) (*counter, error) {
	mount, err := MountOf(Inode{FD: dir})
	if err != nil {
		return nil, err
	}
	c, err := count(ctx, mount, dir, false)
	if isOutOfDescriptors(err) {
		return count(ctx, mount, dir, true)
	}
	return c, err
}

func count(ctx context.Context, mount Mount, dir int, fewDescriptors bool) (*counter, error) {
	top, st, err := openPinned(dir, 0)
	if err != nil {
		return nil, err
	}
	defer top.close()
	c := &counter{mount: mount, unseenNames: map[ID]int64{}}
	c.add(&st)
	w := walk{op: "measure", visitor: c, fewDescriptors: fewDescriptors}
	return c, w.run(ctx, top.fd, "")
}

// blockSize is the unit of st_blocks on every filesystem.
const blockSize = 512

// counter is the visitor that adds up.
type counter struct {
	mount          Mount
	blocks, inodes atomic.Int64

	mu          sync.Mutex
	unseenNames map[ID]int64 // of each file with several that has been counted
}

func (c *counter) add(st *unix.Stat_t) {
	c.blocks.Add(st.Blocks)
	c.inodes.Add(1)
}

func (c *counter) isFirstName(st *unix.Stat_t) bool {
	if st.Nlink < 2 {
		return true
	}
	id := IDOf(st)
	c.mu.Lock()
	defer c.mu.Unlock()
	unseen, seen := c.unseenNames[id]
	if !seen {
		unseen = int64(st.Nlink)
	}
	c.unseenNames[id] = unseen - 1
	return !seen
}

func (c *counter) file(dir int, name string) (isDir bool, err error) {
	st, contained, err := c.mount.Stat(Inode{FD: dir, Name: name})
	if err != nil || !contained {
		return false, err
	}
	if st.Mode&unix.S_IFMT == unix.S_IFDIR {
		return true, nil
	}
	if c.isFirstName(&st) {
		c.add(&st)
	}
	return false, nil
}

func (c *counter) enter(dir int, name string) (*level, error) {
	sub, st, err := openLevel(dir, name, 0)
	if errors.Is(err, ErrOtherMount) {
		return nil, nil
	}
	if err == nil {
		c.add(&st)
	}
	return sub, err
}

func (c *counter) leave(int, *level) error { return nil }
