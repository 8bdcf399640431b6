package overlay

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"slices"
	"syscall"

	pkgerrors "github.com/pkg/errors"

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

// The layer formats, as whiteout.Format prints them.
const (
	formatOverlay     = "Overlay"
	formatOverlayUser = "OverlayUser"
	formatAUFS        = "AUFS"
)

// fuseProgram is the program that Probe tries.
const fuseProgram = "fuse-overlayfs"

// Recommend says what works for the probed user, kernel and directory: the format
// to unpack layers in, as a name for whiteout.ParseFormat, and a Stack with the
// settings to mount them with, to which the caller adds the directories.
//
//	Where                                     Format       Settings
//	root                                      Overlay      none
//	a user namespace, from Linux 5.11         OverlayUser  UserXattr
//	a user namespace, Linux 5.8 to 5.10       OverlayUser  FUSEProgram
//	a user namespace, before Linux 5.8        AUFS         FUSEProgram
//	no whiteout devices or no xattrs          AUFS         FUSEProgram
//
// If nothing works, the error matches [errors.ErrUnsupported] and says why. Any
// other error means that the probe could not tell.
//
// The answer can change with the kernel, but the layers of one stack must share a format,
// unless fuse-overlayfs mounts them. Apply takes it from the lowers' records.
func (f Features) Recommend() (format string, settings Stack, err error) {
	kernel := f.kernelOverlay()
	switch {
	case kernel == nil && f.TrustedXattr == nil:
		return formatOverlay, Stack{}, nil
	case kernel == nil:
		return formatOverlayUser, Stack{UserXattr: true}, nil
	case !isNo(kernel):
		// Going on to the next choice would fix a worse format for good.
		err = fmt.Errorf("cannot tell whether the kernel's overlayfs works here: %w", kernel)
	case f.FUSE == nil && f.FUSEFormat != "":
		return f.FUSEFormat, Stack{FUSEProgram: fuseProgram, UserXattr: f.FUSEFormat == formatOverlayUser}, nil
	case isNo(f.FUSE):
		err = fmt.Errorf("neither the kernel's overlayfs (%w) nor fuse-overlayfs (%w) works here", kernel, f.FUSE)
	default:
		// The kernel's no is not wrapped, since it is not a no to the whole question.
		err = fmt.Errorf("the kernel's overlayfs does not work here (%s), and fuse-overlayfs could not be tried: %w",
			kernel.Error(), cmp.Or(f.FUSE, errNotTried))
	}
	return "", Stack{}, pkgerrors.WithStack(err)
}

// kernelOverlay answers whether the kernel's overlayfs can serve containers, with
// either kind of xattr.
func (f Features) kernelOverlay() error {
	opaqueDirs := f.TrustedXattr
	if isNo(opaqueDirs) {
		opaqueDirs = f.UserXattr
	}
	return cmp.Or(f.Mount, f.Upper, f.DType, f.Whiteouts, opaqueDirs)
}

// answers returns the answers of f by their names in JSON.
func (f *Features) answers() map[string]*error {
	return map[string]*error{
		"Mount": &f.Mount, "Upper": &f.Upper, "DType": &f.DType, "Xattrs": &f.Xattrs, "Whiteouts": &f.Whiteouts,
		"TrustedXattr": &f.TrustedXattr, "UserXattr": &f.UserXattr, "LowerdirPlus": &f.LowerdirPlus,
		"EscapedXattrs": &f.EscapedXattrs, "Volatile": &f.Volatile, "Metacopy": &f.Metacopy,
		"RedirectDir": &f.RedirectDir, "Index": &f.Index, "IDMap": &f.IDMap, "DataLowers": &f.DataLowers,
		"FUSE": &f.FUSE, "Defaults": &f.Defaults.Err,
	}
}

// featuresJSON is the stored form of Features. A null answer is yes.
type featuresJSON struct {
	Answers    map[string]*answerJSON
	FUSEFormat string `json:",omitempty"`
	Defaults   ModuleDefaults
}

type answerJSON struct {
	Text    string
	Errno   syscall.Errno `json:",omitempty"`
	Matches []string      `json:",omitempty"` // names from sentinels
}

// sentinels are the errors that a restored answer still matches.
var sentinels = [...]struct {
	name string
	err  error
}{
	{"unsupported", errors.ErrUnsupported},
	{"invalid", fs.ErrInvalid},
	{"permission", fs.ErrPermission},
	{"not-exist", fs.ErrNotExist},
	{"no-program", exec.ErrNotFound},
	{"canceled", context.Canceled},
	{"deadline", context.DeadlineExceeded},
	{"downgraded", ErrDowngraded},
}

// MarshalJSON saves f, so that a short-lived program need not probe on every run.
// The answers hold only for the same user, directory and running kernel.
func (f Features) MarshalJSON() ([]byte, error) {
	saved := featuresJSON{Answers: map[string]*answerJSON{}, FUSEFormat: f.FUSEFormat, Defaults: f.Defaults}
	saved.Defaults.Err = nil // it is among the answers
	for name, answer := range f.answers() {
		saved.Answers[name] = saveAnswer(*answer)
	}
	return json.Marshal(saved)
}

// UnmarshalJSON restores what [Features.MarshalJSON] saved. Each answer keeps its
// text and errno, and whether it matches [errors.ErrUnsupported]. One that the
// data lacks means "could not tell", never yes.
//
// A result that lacks an answer because the disk was full is not restored. The error
// then matches ENOSPC, and the caller probes again.
func (f *Features) UnmarshalJSON(data []byte) error {
	var saved featuresJSON
	if err := json.Unmarshal(data, &saved); err != nil {
		return pkgerrors.WithStack(err)
	}
	*f = Features{FUSEFormat: saved.FUSEFormat, Defaults: saved.Defaults}
	for name, answer := range f.answers() {
		stored, found := saved.Answers[name]
		if !found {
			stored = &answerJSON{Text: "not in the saved result; call Probe again"}
		}
		*answer = stored.restore()
	}
	if f.metFullDisk() {
		return pkgerrors.Wrap(syscall.ENOSPC, "the saved result is from a full disk; call Probe again")
	}
	return nil
}

func saveAnswer(answer error) *answerJSON {
	if answer == nil {
		return nil
	}
	saved := &answerJSON{Text: answer.Error()}
	errors.As(answer, &saved.Errno)
	for _, sentinel := range sentinels {
		if errors.Is(answer, sentinel.err) {
			saved.Matches = append(saved.Matches, sentinel.name)
		}
	}
	return saved
}

func (a *answerJSON) restore() error {
	if a == nil {
		return nil
	}
	answer := restoredAnswer{text: a.Text, errno: a.Errno}
	for i, sentinel := range sentinels {
		answer.matches[i] = slices.Contains(a.Matches, sentinel.name)
	}
	return answer
}

// A restoredAnswer is comparable, so that Features restored from the same data are equal.
type restoredAnswer struct {
	text    string
	errno   syscall.Errno
	matches [len(sentinels)]bool
}

func (a restoredAnswer) Error() string { return a.text }

func (a restoredAnswer) Unwrap() []error {
	var causes []error
	if a.errno != 0 {
		causes = append(causes, a.errno)
	}
	for i, sentinel := range sentinels {
		if a.matches[i] {
			causes = append(causes, sentinel.err)
		}
	}
	return causes
}
