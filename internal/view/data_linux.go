package view

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
)

// OpenListed is LookupListed for a walk, which must call Close on the result. It opens
// files and directories first and asks the descriptor, which takes half the time of
// asking by name. Anything but a directory may be returned in spare.
func (v *View) OpenListed(dir *File, name Name, spare *File) (*File, error) {
	if name.listedAs != unix.DT_REG && name.listedAs != unix.DT_DIR || dir.dir.asAUFS && name.listedAs == unix.DT_DIR {
		return v.LookupListed(dir, name)
	}
	s := search{in: dir.dir, name: name}
	at, _, ok, err := v.advance(&s, AllLayers)
	if !ok {
		return nil, err
	}
	file := spare
	if name.listedAs == unix.DT_DIR {
		file = new(File)
	}
	if !v.openAndDescribe(at, file) {
		return v.LookupListed(dir, name)
	}
	if name.listedAs == unix.DT_REG && v.isSelfContained(file) {
		return file, nil
	}
	if name.listedAs == unix.DT_DIR && file.IsDir() && !v.layers[at.dir.layer].onFUSE {
		kept := v.keepOpen(file.asPart(), file.fd)
		defer kept.release()
		kept.unread.Store(true)
		file.isOpen = false
		if v.startDirectory(file, kept.part, s) == nil {
			return file, nil
		}
	}
	file.Close()
	return v.LookupListed(dir, name)
}

// isSelfContained reports whether a regular file is all that it seems. In every
// format, such a file hides what is below it.
func (v *View) isSelfContained(file *File) bool {
	return file.Type == layer.TypeFile && file.Kind == layer.Ordinary && !file.Private.Metacopy && v.hasPlainLinks(file)
}

// openAndDescribe reports whether it has filled in file. If not, a lookup will tell why.
func (v *View) openAndDescribe(at location, file *File) bool {
	if v.lacksOpenat2 {
		return false
	}
	parent, err := v.openPart(at.dir)
	if err != nil {
		return false
	}
	fd, err := dirfd.OpenWithinMount(parent.fd, at.name)
	parent.release()
	if err != nil {
		v.lacksOpenat2 = errors.Is(err, unix.ENOSYS)
		return false
	}
	*file = File{location: at, fd: fd, isOpen: true}
	inode := dirfd.Inode{FD: fd}
	st, err := inode.Stat()
	if err != nil || v.inspect(file, inode, &st) != nil {
		file.Close()
		return false
	}
	return true
}

// Close releases the descriptor that OpenListed or Data has left with the file.
func (f *File) Close() {
	if f.isOpen {
		unix.Close(f.fd)
		f.isOpen = false
	}
}

// Data returns a regular file's contents, which stay open until the file's Close.
func (v *View) Data(file *File) (int, error) {
	if file.isOpen {
		return file.fd, nil
	}
	fd, err := v.OpenData(file)
	file.fd, file.isOpen = fd, err == nil
	return fd, err
}

// OpenData opens a regular file's contents for the caller to close.
func (v *View) OpenData(file *File) (int, error) {
	if file.Err != nil {
		return -1, file.Err
	}
	data, err := v.findData(file)
	if err != nil {
		return -1, err
	}
	fd := -1
	err = v.at(data.location, func(inode dirfd.Inode) (err error) {
		fd, err = dirfd.OpenQuietly(inode.FD, inode.Name, 0)
		return err
	})
	if err != nil {
		return -1, v.errorAt(data.location, err)
	}
	// The name may have been given to something else.
	st, err := dirfd.Inode{FD: fd}.Stat()
	if err == nil && (dirfd.IDOf(&st) != idOf(&data.Info) || !isRegular(&st) || st.Size != data.Size) {
		err = layer.ErrChanged
	}
	if err != nil {
		unix.Close(fd)
		return -1, v.errorAt(data.location, err)
	}
	return fd, nil
}

// MayLink reports whether a layer of the given format, with the topmost layer's ids,
// would store the file as this very inode. The Lowers may be a host's directory, whose
// files are still written to.
func (v *View) MayLink(file *File, to layer.Format) bool {
	from := &v.layers[file.Identity.Layer]
	switch {
	case file.IsDir() || file.Err != nil || file.Identity.Layer >= v.top:
		return false
	case file.Private.Metacopy || file.masked || !from.ids.equal(&v.layers[0].ids):
		return false
	case file.Private.FUSE || file.Private.Any && (from.format != to || !to.IsOverlay()):
		return false // the bookkeeping would show
	}
	return !slices.ContainsFunc(file.Xattrs, func(x layer.Xattr) bool { return from.format.Escape(x.Name) != to.Escape(x.Name) })
}

// WithName calls use with the file's name in its open directory.
func (v *View) WithName(file *File, use func(dirfd.Inode) error) error {
	dir, err := v.openPart(file.location.dir)
	if err != nil {
		return v.errorAt(file.location, err)
	}
	defer dir.release()
	return use(dirfd.Inode{FD: dir.fd, Name: file.location.name})
}

// SameMetadata reports whether two files are known to be equal in all but their
// contents and their other names.
func (v *View) SameMetadata(a, b *File) bool {
	return sameKind(a, b) && a.ModTime.Equal(b.ModTime) && v.SameAttrs(a, b)
}

func sameKind(a, b *File) bool {
	return a.Type == b.Type && a.Size == b.Size && a.Link == b.Link && a.DevMajor == b.DevMajor && a.DevMinor == b.DevMinor
}

// SameContents reports whether two files have the same type and hold the same. It
// skips what is a hole in both.
func (v *View) SameContents(a, b *File) (bool, error) {
	if !sameKind(a, b) || a.Size == 0 {
		return sameKind(a, b), nil
	}
	same, err := v.sameData(a, b)
	if v.HasVanished(err) {
		return false, nil
	}
	return same, err
}

func (v *View) sameData(a, b *File) (bool, error) {
	first, err := v.OpenData(a)
	if err != nil {
		return false, err
	}
	defer unix.Close(first)
	second, err := v.OpenData(b)
	if err != nil {
		return false, err
	}
	defer unix.Close(second)
	return v.sameBytes(first, second, a.Size)
}

const compareSize = 128 << 10

var compareBuffers = sync.Pool{New: func() any { return new([2][compareSize]byte) }}

// sameBytes says that the files differ if a no longer has the size. That is no error
// here: a sink that reads the file notices for itself.
func (v *View) sameBytes(a, b int, size int64) (bool, error) {
	buffers := compareBuffers.Get().(*[2][compareSize]byte)
	defer compareBuffers.Put(buffers)
	for offset := int64(0); offset < size; {
		if err := v.ctx.Err(); err != nil {
			return false, err
		}
		length := min(size-offset, compareSize)
		first, second := buffers[0][:length], buffers[1][:length]
		err := errors.Join(dirfd.ReadFull(a, first, offset), dirfd.ReadFull(b, second, offset))
		if errors.Is(err, io.ErrUnexpectedEOF) {
			return false, nil
		}
		if err != nil || !bytes.Equal(first, second) {
			return false, err
		}
		offset += length
		if offset < size && first[length-1] == 0 { // perhaps in a hole
			offset = min(dirfd.NextData(a, offset, size), dirfd.NextData(b, offset, size))
		}
	}
	// To NextData, the part that was cut off a file looks like a hole.
	st, err := dirfd.Inode{FD: a}.Stat()
	return err == nil && st.Size == size, err
}
