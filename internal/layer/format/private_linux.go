package format

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/sys/dirfd"
)

// ReadOpaqueAndRedirect returns those of a directory's private xattrs that decide what it
// merges with: Opaque and Redirect. It reads no other xattr.
func ReadOpaqueAndRedirect(f Format, dir dirfd.Inode) (PrivateXattrs, error) {
	names, err := dir.XattrNames()
	if err != nil {
		return PrivateXattrs{}, err
	}
	var stored []layer.Xattr
	for _, name := range names {
		if name != f.Xattr(OpaqueXattr) && name != f.Xattr(redirectXattr) {
			continue
		}
		value, err := dir.Xattr(name)
		if err != nil && !errors.Is(err, unix.EACCES) {
			return PrivateXattrs{}, err
		}
		stored = append(stored, layer.Xattr{Name: name, Value: value, Err: err})
	}
	private, _ := f.SplitXattrs(stored)
	return private, nil
}
