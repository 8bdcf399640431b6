package view

import (
	"errors"
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// XattrNames returns the sorted names of an inode's xattrs, without those that the
// host's security module or filesystem keeps for itself.
func XattrNames(inode dirfd.Inode) ([]string, error) {
	names, err := inode.XattrNames()
	return slices.DeleteFunc(names, func(name string) bool {
		return layer.IsHostLabel(name) || layer.BelongsToFilesystem(name)
	}), err
}

// ReadXattrs returns what XattrNames lists, as it is stored. One that the inode's
// mode keeps the caller from reading has Err set.
func ReadXattrs(inode dirfd.Inode) ([]layer.Xattr, error) { return readXattrs(inode, math.MaxInt64) }

// readXattrs bounds memory: one inode can have half a gigabyte of xattrs. The limit
// is on the file's own, so whoever stores them checks it exactly.
func readXattrs(inode dirfd.Inode, limit int64) ([]layer.Xattr, error) {
	const bookkeeping = 128 << 10 // room for escapes and overlay's own xattrs
	names, err := XattrNames(inode)
	if err != nil {
		return nil, err
	}
	var xattrs []layer.Xattr
	var size int64
	for _, name := range names {
		value, err := inode.Xattr(name)
		switch {
		case err == nil || errors.Is(err, unix.EACCES):
			xattrs = append(xattrs, layer.Xattr{Name: name, Value: value, Err: err})
		case !errors.Is(err, unix.ENODATA):
			return nil, err
		}
		size += int64(len(name) + len(value))
		if size-bookkeeping > limit {
			return nil, layer.OverLimit("XattrBytes", limit)
		}
	}
	return xattrs, nil
}

// ClearXattrs removes what XattrNames lists.
func ClearXattrs(inode dirfd.Inode) error {
	names, err := XattrNames(inode)
	if err != nil {
		return err
	}
	for _, name := range names {
		if err := inode.RemoveXattr(name); err != nil {
			return err
		}
	}
	return nil
}
