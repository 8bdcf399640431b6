// Package overlay mounts a [Stack] of directories as Linux's overlayfs, and
// says what the kernel can do ([Probe], [Advisories]) and which layer format and
// settings to use ([Features.Recommend]). [Stack.MountOptions] and [ParseOptions]
// serve programs that pass mounts around as lists of options.
//
// Every stack of up to [MaxLowers] lowers mounts, whatever the length and the
// characters of its paths. A mount has all of its layers and the features that
// were asked for, or it fails and leaves nothing behind. Index, metacopy and
// redirects are off unless asked for, whatever the module's defaults. The mount
// table shows real paths where it can, but never gets a line over 64 KiB.
//
// Layers that package whiteout wrote say what they are, and a stack that would misread
// one is refused. For other layers the caller must know [Stack.UserXattr]. No layer
// may change while it is mounted. The package needs Linux 4.19 and /proc. Use
// [unionmount.Unmount] to unmount.
//
// Everything is safe for concurrent use. [Stack.Mount], [Stack.Verify], [Probe]
// and [RunningKernel] return [errors.ErrUnsupported] except on Linux; the rest
// works on every system.
package overlay

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	pkgerrors "github.com/pkg/errors"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/unionmount"
)

// MaxLowers is the kernel's limit on Lowers and DataLowers together.
const MaxLowers = 500

// A Stack describes one overlay mount. It needs Lowers, or Upper and Work, or both.
type Stack struct {
	// Lowers are the read-only layers, topmost first. A directory that is there
	// twice, under whatever names, keeps its topmost position.
	Lowers []string
	// DataLowers lie below Lowers and are never listed: they only hold the data of
	// metacopy files. They need Linux 6.5 and Metacopy, or 6.16 without it.
	DataLowers []string
	// Upper receives the changes, and Work is the kernel's scratch directory on
	// the same mount. Without them the mount is read-only.
	Upper, Work string

	// ReadOnly forbids changes even though there is an Upper.
	ReadOnly bool
	// These are the mount flags of the same names. With neither NoAtime nor
	// StrictAtime, the mount is relatime.
	NoSuid, NoDev, NoExec            bool
	NoAtime, NoDirAtime, StrictAtime bool
	Sync, DirSync                    bool
	// Label is an SELinux label for every file of the mount.
	Label string

	// UserXattr says that the layers keep overlay's attributes in user.overlay.*
	// and not in trusted.overlay.*, as they must in a user namespace. Only layers
	// without a record need it said. It needs Linux 5.11, and rules out Index,
	// Metacopy and RedirectDir.
	UserXattr bool
	// Volatile skips every sync of Upper, at the price of [ErrVolatileMarker] on
	// the next mount. It needs Linux 5.10.
	Volatile bool
	// Index keeps hard links together when one is copied up. It is ignored without
	// Lowers or without Upper. The index is in Work, so such an Upper cannot become a
	// lower as it is: commit it with whiteout.Diff.
	Index bool
	// Metacopy copies up only the attributes of a file until it is written. It
	// implies RedirectOn. Use it only with layers that you trust.
	Metacopy bool
	// RedirectDir says whether lower directories can be renamed.
	RedirectDir RedirectMode
	// Xino says whether layers on several filesystems share one device number.
	Xino XinoMode
	// Options are further overlayfs options, one "key" or "key=value" each, such
	// as "fsync=strict". Those that have a field here are refused.
	Options []string

	// UIDMap and GIDMap, given together, make a file that a lower stores with a
	// ContainerID appear with the HostID. Upper is not mapped: it stores host ids,
	// and the root of the mount has its owner. They need Linux 5.19, and privilege
	// over the lowers' filesystem. A writable stack without them gets those that
	// Upper was made or mounted with.
	//
	// With FUSEProgram they work on any kernel, but Upper is mapped like the lowers:
	// make it and commit it without id maps.
	UIDMap, GIDMap []IDMap

	// FUSEProgram, if set, is the name or path of fuse-overlayfs, which then serves
	// the mount in place of the kernel's overlayfs and ends when it is unmounted.
	// The caller must be able to open /dev/fuse and to mount, if only in a user
	// namespace. It rules out DataLowers, Index, Metacopy, RedirectDir, Xino,
	// all Options but "noacl", a colon in Upper, and a layer at or below the target.
	// The mount is noatime unless StrictAtime is set.
	FUSEProgram string

	// PageSize is that of the machine that will mount. Zero means this one's.
	PageSize int
}

var _ unionmount.Stack = Stack{}

// An IDMap has the uint32 fields ContainerID, HostID and Size, and maps Size
// consecutive user or group ids. It is the same type as whiteout.IDMap.
type IDMap = record.IDMap

// A RedirectMode is a value of the redirect_dir option.
type RedirectMode string

const (
	// RedirectOff neither makes nor follows redirects. Renaming a lower directory
	// fails with EXDEV, upon which mv(1) copies it.
	RedirectOff RedirectMode = ""
	// RedirectFollow follows the redirects that layers have, and makes none.
	RedirectFollow RedirectMode = "follow"
	// RedirectOn follows and makes redirects.
	RedirectOn RedirectMode = "on"
)

// An XinoMode is a value of the xino option.
type XinoMode string

const (
	// XinoDefault leaves the choice to the module.
	XinoDefault XinoMode = ""
	// XinoOff lets each filesystem's files report a device number of their own.
	XinoOff XinoMode = "off"
	// XinoAuto is XinoOn where inode numbers can be kept across mounts.
	XinoAuto XinoMode = "auto"
	// XinoOn tells filesystems apart by the high bits of inode numbers.
	XinoOn XinoMode = "on"
)

// Mount mounts s on the directory target, on top of whatever is there.
//
// It makes one mount(2) if the paths fit a page. Otherwise it adds the layers
// one by one (Linux 6.7), or gives them short names. The mount's source is
// "overlay-" and a digest, by which [Stack.Verify] knows it.
//
// Mount notes in Upper's record what later calls must know: the format, the id maps,
// and the features that were on. It refuses a stack that would misread a recorded
// layer. If Upper, Work or the topmost lower is being written by another mount, in any
// mount namespace, it waits up to two seconds and then fails with EBUSY.
//
// Errors are of type [*unionmount.Error] and name the directory at fault. They
// match the errno, so a missing directory is [io/fs.ErrNotExist]; fields that
// contradict each other are [io/fs.ErrInvalid]. See also
// [unionmount.ErrTooManyLayers] and the errors of this package. A system call
// that has begun is not interrupted by ctx.
func (s Stack) Mount(ctx context.Context, target string) error {
	return publicError("mount", target, mount(ctx, s, target, allRoutes()))
}

// Verify returns nil if the topmost mount on target is s: the same directories
// in the same order, with the same options and flags, seen from its root. (It may
// have atime and sync flags that another program added.) If it is anything
// else the error matches [unionmount.ErrMismatch], and if there is
// none, procmounts.ErrNotMounted. If its fuse-overlayfs has ended, it also matches ENOTCONN.
//
// A mount that [Stack.Mount] made, in any process, is known by the digest in its
// source, however the mount table names its layers. Any other mount, or one made
// with other names for the directories, passes only if the table gives the absolute
// path of every directory. A layer that has been deleted does not pass, even if
// another has taken its name. But a path that has been made to lead elsewhere, by
// a rename or a symlink, is noticed only for the top directory (Upper, or else the
// first lower) and for the data-only lowers of a mount that Mount made. The top
// directory is known by its inode number alone, and not at all if the target
// covers it or the caller may not read it.
func (s Stack) Verify(ctx context.Context, target string) error {
	return publicError("verify", target, verify(ctx, s, target))
}

// Key is equal for stacks that mount the same. It compares paths as text, made
// absolute and cleaned, and does not follow symlinks. It has the settings that
// Mount takes from the records, and may differ between versions of this package.
func (s Stack) Key() string {
	spec, err := s.resolvePaths()
	if err != nil {
		return fmt.Sprintf("invalid %#v", s)
	}
	spec = spec.asMounted()
	return fmt.Sprintf("%s-%x", spec.source(), spec.flags)
}

var (
	// ErrDifferentMounts says that Upper and Work are not on one mount of one
	// filesystem, or not in one btrfs subvolume and one quota project.
	ErrDifferentMounts = errors.New("upper and work directories are on different filesystems or mounts")

	// ErrOverlap says that a lower is at or inside another directory of its stack,
	// or that Upper and Work overlap. Those two may lie inside a lower, except on
	// some kernels before 5.13.
	ErrOverlap = errors.New("directories overlap")

	// ErrVolatileMarker says that Work has served a volatile mount, so that Upper
	// may have lost data if the machine has crashed since. The Path of the
	// [unionmount.Error] is the marker. A caller who trusts Upper, and has
	// unmounted it, removes that with os.RemoveAll and mounts again.
	ErrVolatileMarker = errors.New("left by a volatile mount: the upper directory may be incomplete")

	// ErrDowngraded says that the kernel quietly made a writable stack read-only,
	// or turned off a feature that was asked for. The mount has been undone.
	ErrDowngraded = errors.New("the kernel mounted less than was asked for")
)

// withCause returns an error that matches both a sentinel and its cause.
func withCause(sentinel, cause error) error { return fmt.Errorf("%w: %w", sentinel, cause) }

func invalidf(format string, args ...any) error {
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), fs.ErrInvalid)
}

// An unsupportedError matches errors.ErrUnsupported without adding that
// error's text to the message.
type unsupportedError struct {
	reason string // may be empty
	cause  error
}

func unsupported(reason string, cause error) error { return &unsupportedError{reason, cause} }

func (e *unsupportedError) Error() string {
	if e.reason == "" {
		return e.cause.Error()
	}
	return e.reason + ": " + e.cause.Error()
}

func (e *unsupportedError) Is(target error) bool { return target == errors.ErrUnsupported }
func (e *unsupportedError) Unwrap() error        { return e.cause }

// wrap says what was being done when err occurred. It passes nil through.
func wrap(err error, action string) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", action, err)
}

// publicError is for exported functions. It returns err with a stack trace and as a
// *unionmount.Error, unless err holds one already. It returns nil for nil.
func publicError(op, path string, err error) error {
	if err != nil && !errors.As(err, new(*unionmount.Error)) {
		err = failureAt(op, path, err)
	}
	return pkgerrors.WithStack(err)
}

// failureAt keeps the kernel's message, if err has one.
func failureAt(op, path string, err error) *unionmount.Error {
	failure := &unionmount.Error{Op: op, Path: path, Err: err}
	var explained *mountsys.KernelError
	if errors.As(err, &explained) {
		failure.Err, failure.Message = explained.Err, explained.Message
	}
	return failure
}
