package procmounts

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/mountsys"
)

func mounted(path string) (bool, error) {
	point, err := mountsys.StatPoint(path)
	return point.IsRoot && err == nil, err
}

func lookup(path string) (*Info, error) {
	point, err := mountPoint(path, mountsys.StatPoint)
	if err != nil {
		return nil, err
	}
	if point.Unique {
		info, err := infoByStatmount(point.ID)
		if err == nil {
			return info, nil
		}
	}
	return lookupInTable(path, readTable)
}

// mountPoint describes the mount at path, or fails with ErrNotMounted.
func mountPoint(path string, stat func(string) (mountsys.Point, error)) (mountsys.Point, error) {
	point, err := stat(path)
	switch {
	case mountsys.IsMissing(err):
		err = fmt.Errorf("%w: %w", ErrNotMounted, err)
	case err == nil && !point.IsRoot:
		err = fmt.Errorf("%s: %w", path, ErrNotMounted)
	}
	return point, err
}

func under(dir string) ([]*Info, error) {
	dir, err := mountsys.Resolve(dir)
	if mountsys.IsMissing(err) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	mounts, err := underByListmount(dir)
	if err == nil {
		return mounts, nil
	}
	return underInTable(dir, readTable)
}

func all() ([]*Info, error) {
	// Listing costs what the kernel spends on formatting, so listmount would
	// gain nothing here.
	return allInTable(readTable)
}

// maxReads bounds the reads of a table that lacks a mount known to exist.
// Before Linux 5.8 (9f6c61f96f2d) an unmount during a read makes the reader
// skip an unrelated line; the same line is seldom skipped twice.
const maxReads = 10

// errNoTable does not match ENOENT, which would say that the caller's path is absent.
var errNoTable = fmt.Errorf("cannot read the mount table because /proc is not mounted: %w", errors.ErrUnsupported)

type tableReader func() ([]*Info, error)

func readTable() ([]*Info, error) {
	runtime.LockOSThread() // thread-self must outlive the read
	defer runtime.UnlockOSThread()
	f, err := os.Open("/proc/thread-self/mountinfo")
	if mountsys.IsMissing(err) {
		return nil, errNoTable
	}
	if err != nil {
		return nil, err
	}
	defer f.Close()
	table, err := parse(f, "\n") // here any other white space is part of an option
	return withoutRepeats(table), err
}

func tornError(what string) error {
	return fmt.Errorf("%s was missing from %d reads of the mount table; try again: %w", what, maxReads, unix.EAGAIN)
}

func lookupInTable(path string, read tableReader) (*Info, error) {
	for range maxReads {
		before, err := mountPoint(path, mountsys.StatForTable)
		if err != nil {
			return nil, err
		}
		resolved, err := mountsys.Resolve(path)
		if err != nil {
			return nil, err
		}
		table, err := read()
		if err != nil {
			return nil, err
		}
		// The id alone could have been reused for a mount elsewhere.
		m := find(table, int(before.ID))
		if m != nil && m.Mountpoint == resolved {
			return m, nil
		}
	}
	return nil, tornError("the mount at " + path)
}

func underInTable(dir string, read tableReader) ([]*Info, error) {
	for range maxReads {
		top, err := mountsys.StatForTable(dir)
		if mountsys.IsMissing(err) {
			return nil, nil
		}
		if err != nil {
			return nil, err
		}
		holder, err := mountsys.StatForTable(filepath.Dir(dir))
		if err != nil {
			return nil, err
		}
		table, err := read()
		if err != nil {
			return nil, err
		}
		topEntry := find(table, int(top.ID))
		if missingParents(table) > 1 || top.IsRoot && topEntry == nil && dir != "/" {
			continue
		}
		if dir == "/" && topEntry != nil {
			return unmountOrder(table, dir, parentOf(topEntry)), nil
		}
		return unmountOrder(table, dir, int(holder.ID)), nil
	}
	return nil, tornError("a mount under " + dir)
}

func allInTable(read tableReader) ([]*Info, error) {
	for range maxReads {
		table, err := read()
		if err != nil || missingParents(table) <= 1 {
			return table, err
		}
	}
	return nil, tornError("a mount's parent")
}
