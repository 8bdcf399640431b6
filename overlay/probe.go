package overlay

import (
	"context"
	"errors"

	"github.com/unionkit/unionkit/internal/mountsys"
)

// Features says what works for this process in one directory. Each answer is an
// error: nil is yes, one that matches [errors.ErrUnsupported] is no, and its text
// is the reason; any other means that [Probe] could not tell. A Features can
// be saved as JSON.
type Features struct {
	// Mount: layers there can be mounted, read-only at least.
	Mount error
	// Upper: it can hold Upper and Work, and files can be changed and deleted.
	Upper error

	// DType: its listings give file types, without which whiteouts are listed.
	DType error
	// Xattrs: it stores overlay's attributes, in trusted.* or in user.*.
	Xattrs error
	// Whiteouts: whiteout devices can be made there, by mknod and by rename.
	Whiteouts error

	// TrustedXattr and UserXattr: a directory can be made opaque with
	// [Stack.UserXattr] off and on. See [Features.NeedsUserXattr].
	TrustedXattr, UserXattr error
	// LowerdirPlus: layers can be added one by one, so that deep stacks keep
	// their real paths in the mount table.
	LowerdirPlus error
	// EscapedXattrs: overlay's own attributes show through when a layer has them
	// escaped, as an overlay nested in a container needs.
	EscapedXattrs error
	// The fields of [Stack] with these names work; IDMap is UIDMap and GIDMap.
	Volatile, Metacopy, RedirectDir, Index, IDMap, DataLowers error

	// FUSE: fuse-overlayfs is in $PATH and can serve containers there. It is tried
	// only where the kernel's overlayfs cannot.
	FUSE error
	// FUSEFormat names the layer format for fuse-overlayfs where it is needed. It is
	// set even if the program is missing, for a caller who has it elsewhere.
	FUSEFormat string

	// Defaults are what mounts by other programs get.
	Defaults ModuleDefaults
}

// ModuleDefaults are the parameters of the kernel's overlay module.
type ModuleDefaults struct {
	Index, Metacopy, RedirectDir, RedirectAlwaysFollow, XinoAuto, NFSExport bool
	// Err says why they could not be read, and that the rest means nothing.
	Err error
}

// NeedsUserXattr reports whether stacks are known to work only with
// [Stack.UserXattr], as in a user namespace. It is false where the kernel's
// overlayfs does not work at all; [Features.Recommend] covers that case too.
func (f Features) NeedsUserXattr() bool { return isNo(f.TrustedXattr) && f.UserXattr == nil }

var errNotTried = errors.New("not tried")

func isNo(answer error) bool { return errors.Is(answer, errors.ErrUnsupported) }

// metFullDisk reports whether some answer is missing for lack of room.
func (f Features) metFullDisk() bool {
	for _, answer := range f.answers() {
		if mountsys.IsDiskFull(*answer) {
			return true
		}
	}
	return false
}

// Probe finds out what works with layers in dir, by mounting small stacks in a
// temporary directory there and watching how they behave. It remembers nothing, and
// removes what a killed Probe has left. From Linux 5.10 it does not flush the
// filesystem. What is refused may be noted in the kernel's log.
//
// If dir is on a full ext4, XFS, btrfs, f2fs or tmpfs, the stacks are mounted on a
// private tmpfs instead. An answer that this cannot give matches ENOSPC.
//
// The error is for a dir that cannot be written or cleaned up, or for the end of
// ctx. Every answer is then that error.
func Probe(ctx context.Context, dir string) (Features, error) {
	f, err := probe(ctx, dir)
	if err == nil {
		return f, nil
	}
	err = publicError("probe", dir, err)
	f = Features{}
	for _, answer := range f.answers() {
		*answer = err
	}
	return f, err
}
