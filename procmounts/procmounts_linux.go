package procmounts

import (
	"fmt"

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
