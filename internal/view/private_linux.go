package view

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// ReadOpaqueAndRedirect returns those of a directory's private xattrs that decide what it
// merges with: Opaque and Redirect. It reads no other xattr.
func ReadOpaqueAndRedirect(f layer.Format, dir dirfd.Inode) (layer.PrivateXattrs, error) {
	names, err := dir.XattrNames()
	if err != nil {
		return layer.PrivateXattrs{}, err
	}
	var stored []layer.Xattr
	for _, name := range names {
		if name != f.Xattr(layer.OpaqueXattr) && name != f.Xattr(layer.RedirectXattr) {
			continue
		}
		value, err := dir.Xattr(name)
		if err != nil && !errors.Is(err, unix.EACCES) {
			return layer.PrivateXattrs{}, err
		}
		stored = append(stored, layer.Xattr{Name: name, Value: value, Err: err})
	}
	private, _ := f.SplitXattrs(stored)
	return private, nil
}
