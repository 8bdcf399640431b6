package unpack

// This file asks the mount table whether a directory is in use.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/internal/record"
)

// A use is a directory that a union mount is made of.
type use struct {
	path     string
	by       string
	writable bool
}

// readMounts returns no mounts where there is no /proc. A removal then still stops at
// any mount that it meets.
func readMounts() ([]*mountinfo.Info, error) {
	mounts, err := mountinfo.GetMounts(nil)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return mounts, err
}

// checkUnused refuses an open directory if a mount lies in it, or uses anything in it.
func checkUnused(ctx context.Context, dir int) error {
	if err := checkTable(ctx, dir); err != nil {
		return err
	}
	// fuse-overlayfs ends a moment after its unmount.
	return retryWhileInUse(ctx, time.Second, func() error { return checkUnclaimed(dir, ".", maxLayerDepth) })
}

func checkTable(ctx context.Context, dir int) error {
	mounts, err := readMounts()
	if err != nil || mounts == nil {
		return err
	}
	if err := checkNotMounted(dir, mounts); err != nil {
		return err
	}
	st, err := dirfd.Inode{FD: dir}.Stat()
	if err != nil {
		return err
	}
	uses, err := unionUses(ctx, mounts)
	if err != nil {
		return err
	}
	target, seen := dirfd.IDOf(&st), map[dirfd.ID]bool{}
	for _, u := range uses {
		// By inodes and not by text, since the path may go through symlinks and bind mounts.
		// One that leads nowhere belongs to another root directory, or to no live layer.
		_ = eachParent(dirfd.Inode{FD: unix.AT_FDCWD, Name: u.path + "/."}, func(st *unix.Stat_t) bool {
			id := dirfd.IDOf(st)
			isNew := !seen[id]
			seen[id] = true
			return isNew
		})
		if seen[target] {
			return fmt.Errorf("%w: %s has %s as a layer; unmount it first", layer.ErrInUse, u.by, u.path)
		}
	}
	return nil
}

// CheckUnused is checkUnused for a directory that the caller named.
func CheckUnused(ctx context.Context, path string) error {
	dir, err := dirfd.OpenRoot(path, unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	return checkUnused(ctx, dir)
}

// checkUnclaimed refuses a directory that fuse-overlayfs uses, which the mount table does
// not show. Below one that is no layer itself, it looks for layers down to depth.
func checkUnclaimed(parent int, name string, depth int) error {
	dir, err := dirfd.OpenDirWithin(parent, name)
	if err != nil {
		return nil // what cannot be opened is no layer of this user's mounts
	}
	defer unix.Close(dir)
	if isClaimed, _ := record.IsClaimed(dir); isClaimed { // a filesystem without locks has no claims
		return fmt.Errorf("%w: fuse-overlayfs uses it, or it is being mounted; unmount it first", layer.ErrInUse)
	}
	if own, _ := record.Read(dirfd.Inode{FD: dir}); depth == 0 || own.Exists() {
		return nil
	}
	var subdirs []string
	_ = dirfd.Each(dir, func(entry dirfd.Entry) { // another call may be removing it
		if entry.Type == unix.DT_DIR || entry.Type == unix.DT_UNKNOWN {
			subdirs = append(subdirs, entry.Name)
		}
	})
	for _, subdir := range subdirs {
		if err := checkUnclaimed(dir, subdir, depth-1); err != nil {
			return err
		}
	}
	return nil
}

// checkNotMounted refuses a directory that has a mount inside, which a rename would take
// out of its owner's sight, or of which a part is bound elsewhere.
func checkNotMounted(dir int, mounts []*mountinfo.Info) error {
	path, err := os.Readlink(dirfd.Path(dir))
	if err != nil {
		return err
	}
	id, err := dirfd.MountOf(dirfd.Inode{FD: dir})
	if err != nil {
		return err
	}
	var own *mountinfo.Info
	for _, m := range mounts {
		isOwn := m.ID == int(id)
		if (isOwn || m.Parent == int(id)) && mountsys.PathWithin(m.Mountpoint, path) {
			return fmt.Errorf("%s: %w", m.Mountpoint, dirfd.ErrOtherMount)
		}
		if isOwn {
			own = m
		}
	}
	if own == nil { // in a chroot, whose table leaves out the mount that holds it
		return nil
	}
	inFilesystem := filepath.Join(own.Root, strings.TrimPrefix(path, own.Mountpoint))
	for _, m := range mounts {
		isDeleted := strings.HasSuffix(m.Root, "//deleted")
		if m.Major == own.Major && m.Minor == own.Minor && !isDeleted && mountsys.PathWithin(m.Root, inFilesystem) {
			return fmt.Errorf("%w: %s is a bind mount of it, or of something in it; unmount it first", layer.ErrInUse, m.Mountpoint)
		}
	}
	return nil
}

// unionUses lists the directories of overlay and aufs mounts, each path once.
func unionUses(ctx context.Context, mounts []*mountinfo.Info) (uses []use, _ error) {
	type key struct {
		path     string
		writable bool
	}
	listed := map[key]bool{}
	add := func(u use) {
		if !listed[key{u.path, u.writable}] {
			listed[key{u.path, u.writable}] = true
			uses = append(uses, u)
		}
	}
	for _, m := range mounts {
		if m.FSType != "overlay" {
			continue
		}
		for _, u := range overlayUses(m) {
			add(u)
		}
	}
	err := mountsys.EachAUFSBranch(ctx, mounts, func(mount string, branch mountsys.AUFSBranch) {
		add(use{path: branch.Path, by: "the mount at " + mount, writable: branch.Writable})
	})
	return uses, err
}

func overlayUses(m *mountinfo.Info) (uses []use) {
	by, near := "the mount at "+m.Mountpoint, m.Mountpoint
	for _, dir := range mountsys.OverlayDirs(m.VFSOptions) {
		uses = append(uses, use{path: dir.Path, by: by, writable: dir.Writable})
		if dir.Writable && filepath.IsAbs(dir.Path) {
			near = dir.Path
		}
		if dir.IsWork {
			for _, lower := range mountsys.NotedLowers(dir.Path, m.Source) {
				uses = append(uses, use{path: lower, by: by})
			}
		}
	}
	start := ""
	for i, u := range uses {
		if filepath.IsAbs(u.path) {
			continue
		}
		if start == "" {
			start = findStart(u.path, near)
		}
		uses[i].path = start + "/" + u.path
	}
	return uses
}

// findStart guesses the directory from which a mount's relative paths start, which the
// table does not say. containerd, moby and podman shorten a long list so, from a
// directory above the upper or the mount point.
func findStart(relative, near string) string {
	for near != "/" && near != "." {
		near = filepath.Dir(near)
		if unix.Access(near+"/"+relative, unix.F_OK) == nil {
			break
		}
	}
	return near
}
