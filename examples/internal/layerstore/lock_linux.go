package layerstore

// Locks, and the temporary directories that they keep alive. A lock is an open file,
// and ends when that is closed or its process dies.

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

const tempPrefix = "unionkit-"

func lockFile(name string, flags, how int) (*os.File, error) {
	file, err := os.OpenFile(name, flags, 0o600)
	if err != nil {
		return nil, err
	}
	err = unix.EINTR
	for errors.Is(err, unix.EINTR) {
		err = unix.Flock(int(file.Fd()), how)
	}
	if err != nil {
		file.Close()
		return nil, &fs.PathError{Op: "flock", Path: name, Err: err}
	}
	return file, nil
}

// unlock does not rely on Close alone, since a child that has yet to execute its
// program holds the descriptor too.
func unlock(file *os.File) {
	_ = unix.Flock(int(file.Fd()), unix.LOCK_UN) // Close is the second try
	file.Close()
}

// lockStore excludes other users of the directories tempdirs and, once, layers.
func (s *Store) lockStore() (*os.File, error) { return lockFile(s.Dir+"/l", os.O_RDONLY, unix.LOCK_EX) }

// lock waits for a layer. If that is absent by then, the error is fs.ErrNotExist.
// Nobody changes a borrowed layer, so its lock is always shared.
func (l Layer) lock(how int) (*os.File, error) {
	name, flags := l.Dir+"/link", os.O_RDWR
	if l.Borrowed {
		flags, how = os.O_RDONLY, unix.LOCK_SH
	}
	for {
		file, err := lockFile(name, flags, how)
		if err != nil {
			return nil, err
		}
		locked, lockedErr := file.Stat()
		current, currentErr := os.Stat(name)
		err = errors.Join(lockedErr, currentErr)
		if err == nil && os.SameFile(locked, current) {
			return file, nil
		}
		unlock(file)
		if err != nil {
			return nil, err
		}
	}
}

// A Temp is a directory on the store's filesystem, which Sweep deletes if the
// process dies.
type Temp struct {
	Dir  string
	lock *os.File
}

// TempRoot returns the directory that holds each Temp, and those of podman's driver.
func (s *Store) TempRoot() string { return s.Dir + "/tempdirs" }

// NewTemp makes a Temp.
func (s *Store) NewTemp() (*Temp, error) {
	store, err := s.lockStore() // or Sweep could find it before it is locked
	if err != nil {
		return nil, err
	}
	defer unlock(store)
	if err := os.MkdirAll(s.TempRoot(), 0o700); err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp(s.TempRoot(), tempPrefix)
	if err != nil {
		return nil, err
	}
	lock, err := lockFile(dir+"/lock", os.O_RDWR|os.O_CREATE, unix.LOCK_EX)
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	return &Temp{dir, lock}, nil
}

// mountPoint is the one place in t where something may be mounted.
func (t *Temp) mountPoint() string { return t.Dir + "/mount" }

// Remove deletes t.
func (t *Temp) Remove(ctx context.Context) error {
	if t.lock != nil {
		defer unlock(t.lock)
	}
	if err := unionmount.Unmount(ctx, t.mountPoint(), unionmount.UnmountOptions{Lazy: true}); err != nil {
		return err
	}
	return whiteout.Remove(ctx, t.Dir)
}

// Sweep deletes what killed processes have left of their pulls and removals.
func (s *Store) Sweep(ctx context.Context) error {
	stale, err := s.staleTemps()
	for _, temp := range stale {
		err = errors.Join(err, temp.Remove(ctx))
	}
	ids, listErr := s.ids()
	err = errors.Join(err, listErr)
	for _, id := range ids {
		err = errors.Join(err, Layer{Dir: filepath.Join(s.Dir, id)}.sweep(ctx))
	}
	if exists(s.TempRoot()) {
		err = errors.Join(err, whiteout.Sweep(ctx, s.TempRoot()))
	}
	return errors.Join(err, whiteout.Sweep(ctx, s.Dir))
}

// sweep deletes the layer's staged directory, unless a live process is filling it.
func (l Layer) sweep(ctx context.Context) error {
	if !exists(l.Dir + "/staged") {
		return nil
	}
	lock, err := l.lock(unix.LOCK_EX | unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer unlock(lock)
	return whiteout.Remove(ctx, l.Dir+"/staged")
}

// staleTemps locks and returns each Temp that nobody holds.
func (s *Store) staleTemps() (stale []*Temp, err error) {
	store, err := s.lockStore()
	if err != nil {
		return nil, err
	}
	defer unlock(store)
	entries, err := os.ReadDir(s.TempRoot())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), tempPrefix) {
			continue
		}
		dir := filepath.Join(s.TempRoot(), entry.Name())
		lock, err := lockFile(dir+"/lock", os.O_RDWR, unix.LOCK_EX|unix.LOCK_NB)
		switch {
		case err == nil, errors.Is(err, fs.ErrNotExist):
			stale = append(stale, &Temp{dir, lock})
		case !errors.Is(err, unix.EWOULDBLOCK):
			return stale, err
		}
	}
	return stale, nil
}
