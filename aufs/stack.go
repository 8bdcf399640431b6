package aufs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	pkgerrors "github.com/pkg/errors"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/unionmount"
)

// A Toggle turns an option on or off, or leaves that to the package.
type Toggle int

// The values of a [Toggle].
const (
	Auto Toggle = iota
	On
	Off
)

// A Stack describes one aufs mount.
type Stack struct {
	// Lowers are the read-only layers, topmost first. Their whiteouts are
	// honoured. A repeated one keeps its topmost place.
	Lowers []string
	// Upper takes the writes. Without it the mount is read-only.
	Upper string

	// ReadOnly mounts Upper, too, as a read-only layer.
	ReadOnly              bool
	NoSuid, NoDev, NoExec bool
	// Label is an SELinux label for every file of the mount.
	Label string

	// DirectIO sets the dio option.
	DirectIO bool
	// ACL enforces POSIX ACLs. With Auto it is on unless the kernel refuses it.
	ACL Toggle
	// DirPerm1 lets a directory's topmost copy alone decide who may use it, as
	// in overlay. With Auto, Mount turns it on unless the kernel refuses it, and
	// Plan leaves it off.
	DirPerm1 Toggle

	// Xino names the file in which aufs keeps its inode numbers. It must not
	// exist, nor be used by another mount, and is best on tmpfs. If it is empty
	// Mount chooses one, and Plan leaves it to the kernel, whose choice can
	// collide between read-only mounts.
	Xino string
	// PageSize bounds the data of one call. If it is zero Mount uses this
	// machine's, and Plan 4096, which fits every machine.
	PageSize int
}

var _ unionmount.Stack = Stack{}

// Mount mounts s on target. Paths may hold any character. If it fails, or ctx
// ends between two calls, it unmounts what it mounted and nothing else.
//
// It gives Upper a record, and refuses a recorded layer of another format. If another
// aufs writes to Upper or to the topmost lower, the error matches EBUSY.
//
// A stack deeper than the kernel was built for (usually 127 layers, Upper
// included) matches [unionmount.ErrTooManyLayers], a path that no call can hold
// [unionmount.ErrDataTooLong], and a kernel without aufs [errors.ErrUnsupported].
// So does an option that is set to On and that the kernel lacks. Errors are of
// type [*unionmount.Error].
func (s Stack) Mount(ctx context.Context, target string) error {
	return publicError("mount", target, s.mount(ctx, target))
}

// Verify returns nil if target shows the root of an aufs with exactly the layers
// and options of s. Otherwise the error matches [unionmount.ErrMismatch], or
// procmounts.ErrNotMounted if target is no mount point.
func (s Stack) Verify(ctx context.Context, target string) error {
	return publicError("verify", target, s.verify(ctx, target))
}

// Key is equal for stacks that mount the same. It goes by the text of paths,
// made absolute and tidied, and does not follow symlinks.
func (s Stack) Key() string {
	key := fmt.Appendf(nil, "aufs %#x %q %t %d %d", s.flags(), mountsys.CanonicalLabel(s.Label), s.DirectIO, s.ACL, s.DirPerm1)
	seen := make(map[string]bool)
	for _, b := range s.branches() {
		name, _ := mountsys.AbsPath(b.Path) // without a working directory, the stack cannot be mounted either
		if !seen[name] {
			seen[name] = !b.Writable // to repeat that one is an error
			key = append(append(key, 0), name...)
		}
	}
	return string(key)
}

// A Branch is what aufs calls a layer.
type Branch struct {
	Path     string
	Writable bool
	// Whiteouts says that the branch's whiteouts and opaque markers are obeyed.
	Whiteouts bool
}

// Branches lists the branches of the aufs that path is on, topmost first, by
// their present, real paths. On another filesystem the error matches
// [unionmount.ErrMismatch].
func Branches(path string) ([]Branch, error) {
	list, err := branches(path)
	return list, publicError("list branches of", path, err)
}

func (s Stack) writable() bool { return s.Upper != "" && !s.ReadOnly }

func (s Stack) branches() []Branch {
	var list []Branch
	if s.Upper != "" {
		list = append(list, Branch{Path: s.Upper, Writable: s.writable(), Whiteouts: true})
	}
	for _, lower := range s.Lowers {
		list = append(list, Branch{Path: lower, Whiteouts: true})
	}
	return list
}

// distinct returns the branches of s without repeats, which identify tells.
func distinct[ID comparable](s Stack, identify func(path string) (ID, error)) ([]Branch, error) {
	var list []Branch
	indexes := make(map[ID]int)
	for _, b := range s.branches() {
		if b.Path == "" {
			return nil, invalid("a lower layer has no path")
		}
		id, err := identify(b.Path)
		if err != nil {
			return nil, err
		}
		index, repeated := indexes[id]
		if !repeated {
			indexes[id] = len(list)
			list = append(list, b)
		} else if list[index].Writable {
			return nil, mountError(b.Path, invalid("the upper directory is also a lower"))
		}
	}
	if len(list) == 0 {
		return nil, invalid("an aufs stack needs a layer")
	}
	return list, nil
}

func invalid(reason string) error { return fmt.Errorf("%s: %w", reason, fs.ErrInvalid) }

// mountError names the path at fault, where that is not the target.
func mountError(path string, err error) error {
	return &unionmount.Error{Op: "mount", Path: path, Err: err}
}

// publicError is for exported functions. It returns err with a stack trace and as a
// *unionmount.Error, unless err holds one already. It returns nil for nil.
func publicError(op, path string, err error) error {
	if err != nil && !errors.As(err, new(*unionmount.Error)) {
		err = &unionmount.Error{Op: op, Path: path, Err: err}
	}
	return pkgerrors.WithStack(err)
}
