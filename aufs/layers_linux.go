package aufs

// This file checks a stack against what its directories say about themselves, and
// keeps an upper to one mount at a time.

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/internal/record"
)

// withLayers calls mount if the branches can be mounted, with the upper stamped.
func withLayers(ctx context.Context, k kernel, list []Branch, mount func() error) error {
	if !list[0].Writable {
		if _, err := checkLowers(ctx, k, list); err != nil {
			return err
		}
		return mount()
	}
	below, err := checkLowers(ctx, k, list[1:])
	if err != nil {
		return err
	}
	path := list[0].Path
	upper, err := mountsys.OpenUpper(ctx, path)
	if err != nil {
		return mountError(path, err)
	}
	defer upper.Close()
	if err := checkUpper(ctx, k, path, upper); err != nil {
		return mountError(path, err)
	}
	stamp := record.Record{Format: record.AUFS, OnLowers: len(list) > 1, Below: below.Traits()}
	if upper.IsNew() && !upper.Record.Exists() { // it will get the lowers' kind of ids
		stamp.UIDMap, stamp.GIDMap = below.UIDMap, below.GIDMap
	}
	if err := upper.Stamp(stamp); err != nil {
		return mountError(path, err)
	}
	err = mount()
	if err != nil {
		upper.Unstamp()
	}
	return err
}

func checkUpper(ctx context.Context, k kernel, path string, upper *mountsys.Upper) error {
	if err := checkRecord(upper.Record); err != nil {
		return err
	}
	if upper.Record.Shared {
		if err := mountsys.CheckUnshared(ctx, path); err != nil {
			return err
		}
	}
	if upper.IsNew() {
		return nil
	}
	return awaitUnused(ctx, k, path)
}

// checkLowers returns the topmost lower's record, which speaks for all.
func checkLowers(ctx context.Context, k kernel, lowers []Branch) (top record.Record, err error) {
	for i, lower := range lowers {
		r, err := mountsys.ReadRecord(lower.Path)
		if err == nil {
			err = checkRecord(r)
		}
		if err == nil && r.Mounted {
			err = awaitUnused(ctx, k, lower.Path)
		}
		if err != nil {
			return top, mountError(lower.Path, err)
		}
		if i == 0 {
			top = r
		}
		if r.Below&record.FUSE == 0 {
			break
		}
	}
	return top, nil
}

func checkRecord(r record.Record) error {
	switch {
	case r.Own&record.FUSE != 0:
		return invalid("fuse-overlayfs has written it, with whiteouts that aufs ignores; convert it")
	case r.Exists() && r.Format != record.AUFS:
		return invalid("it has the format " + string(r.Format) + ", whose whiteouts aufs ignores; convert it, or use package overlay")
	}
	return nil
}

// awaitUnused fails with EBUSY if dir stays the upper of a mount. aufs itself lets any
// number of mounts write to one directory.
func awaitUnused(ctx context.Context, k kernel, dir string) error {
	id, err := identify(dir)
	if err != nil {
		return err
	}
	isDir := func(upper string) bool {
		upperID, err := identify(upper)
		return err == nil && upperID == id
	}
	return mountsys.AwaitUnused(ctx, func() bool { return slices.ContainsFunc(k.uppers(), isDir) })
}

// listUppers reads aufs's directory in sysfs, where each mount has its top branch as
// PATH=PERMISSION. A mount that ends or is remounted meanwhile is left out.
func listUppers(sysfs string) (uppers []string) {
	files, _ := filepath.Glob(sysfs + "/si_*/br0") // fails only for a bad pattern
	for _, file := range files {
		text, _ := os.ReadFile(file)
		end := strings.LastIndexByte(string(text), '=')
		if end > 0 && strings.HasPrefix(string(text[end:]), "=rw") {
			uppers = append(uppers, mountsys.UnescapeOctal(string(text[:end])))
		}
	}
	return uppers
}
