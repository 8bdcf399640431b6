package upper

// Without Options.FUSE, the rules of fuse-overlayfs hold only in a directory that has
// both its marker file and an opaque xattr, and below that. The danger is the kernel's
// overlay, under which a container can make a file .wh.NAME and set user xattrs: that
// file must never delete anything.
//
// So the signs count only below the root, and only if the root has none of the
// kernel's own xattrs. The kernel marks the root impure at its first copy-up. Without
// that mark, all its directories are new ones, in which there is nothing to delete.

import (
	"fmt"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// detectFUSE reads the inode as fuse-overlayfs does, if that wrote it.
func (s *Source) detectFUSE(parent, inode *openInode) {
	inode.fuse = parent.fuse || s.opts.FUSE
	hasXattrs := inode.info.Private.Any || len(inode.info.Xattrs) > 0
	if !hasXattrs {
		return
	}
	asFUSE := layer.AsFUSE(inode.info)
	switch {
	case s.opts.FUSE:
	case s.kernelWrote || len(s.dirs) == 0: // the root
		return
	case asFUSE.IsDir() && asFUSE.Private.Opaque:
		// With no marker file, the xattr is the kernel's or came in a layer.
		marker, err := s.describeBriefly(dirfd.Inode{FD: inode.fd, Name: layer.OpaqueName})
		if err != nil || !layer.IsFUSEFile(&marker) {
			return
		}
		inode.fuse = true
	case asFUSE.IsDir() || !asFUSE.Private.FUSE:
		return
	}
	inode.info = asFUSE
}

// classify says what a name in dir means.
func (s *Source) classify(dir *openInode, name string, info *layer.Info) (layer.Kind, string, error) {
	isLikeFUSE := layer.IsFUSEFile(info) || layer.Overlay.IsDeviceWhiteout(&info.Entry)
	if s.opts.FUSE || dir.fuse && isLikeFUSE || s.isMarkerWithDevice(dir, name) {
		return layer.ClassifyFUSE(name, info)
	}
	kind, subject, err := s.opts.Format.Classify(name, info)
	if err != nil && isLikeFUSE && !s.kernelWrote {
		err = fmt.Errorf("%w; if fuse-overlayfs wrote the directory, set FUSE", err)
	}
	return kind, subject, err
}

// isMarkerWithDevice recognises the two entries that fuse-overlayfs 1.10 can put in
// an opaque directory. No process can make the 0:0 device through an overlay.
func (s *Source) isMarkerWithDevice(dir *openInode, name string) bool {
	if !s.opts.Format.IsOverlay() || name != layer.OpaqueName && name != layer.FUSEMarkerDevice {
		return false
	}
	device, err := s.describeBriefly(dirfd.Inode{FD: dir.fd, Name: layer.FUSEMarkerDevice})
	return err == nil && device.Kind == layer.Whiteout
}
