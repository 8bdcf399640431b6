package aufs

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/unionmount"
)

const (
	// maxEntries is the size of the table that aufs parses one call into. Each
	// branch and each option takes an entry.
	maxEntries = 84
	// A kernel is built for 127, 511, 1023 or 32767 branches.
	fewestMaxBranches, mostMaxBranches = 127, 32767

	smallestPage = 4096

	// separators cannot be escaped: "," ends an option, ":" a branch, and "=" a path.
	separators = ",:="
)

// Linux's mount flags, repeated here so that planning works on every system.
const (
	msReadOnly = 0x1
	msNoSuid   = 0x2
	msNoDev    = 0x4
	msNoExec   = 0x8
	msRemount  = 0x20
)

// Plan returns the calls that mount s on target, for callers who make them
// elsewhere. The first mounts as many layers as fit, and the rest are remounts
// that append the others. If one of those fails, the caller must unmount.
//
// Plan looks at no file, so it knows repeated layers only by their names. aufs's
// options cannot contain ",", ":" or "=" in a path, and the error for one matches
// [fs.ErrInvalid]; [Stack.Mount] takes such paths. Errors are of type
// [*unionmount.Error].
func (s Stack) Plan(target string) ([]unionmount.Call, error) {
	list, err := distinct(s, func(path string) (string, error) { return mountsys.TidyPath(path), nil })
	if err != nil {
		return nil, publicError("mount", target, err)
	}
	if s.ACL == Auto {
		s.ACL = On
	}
	calls, err := s.plan(target, list)
	return calls, publicError("mount", target, err)
}

// plan takes the layers from list, not from s.
func (s Stack) plan(target string, list []Branch) ([]unionmount.Call, error) {
	if err := s.check(target, list); err != nil {
		return nil, err
	}
	bounds := unionmount.DataOptions{PageSize: cmp.Or(s.PageSize, smallestPage), MaxEntries: maxEntries, Label: s.Label}
	data, count, err := firstData(bounds, s.options(), list)
	if err != nil {
		return nil, err
	}
	call := unionmount.Call{Source: "none", Target: target, FSType: "aufs", Flags: s.flags(), Data: data}
	calls := []unionmount.Call{call}

	// A remount keeps the label and the options, but clears the flags.
	call.Flags |= msRemount
	bounds.Label = ""
	for list = list[count:]; len(list) > 0; list = list[count:] {
		call.Data, count, err = appendData(bounds, list)
		if err != nil {
			return nil, err
		}
		calls = append(calls, call)
	}
	return calls, nil
}

func (s Stack) check(target string, list []Branch) error {
	switch {
	case target == "":
		return invalid("no target to mount on")
	case min(s.ACL, s.DirPerm1) < Auto || max(s.ACL, s.DirPerm1) > Off:
		return invalid("ACL and DirPerm1 must be Auto, On or Off")
	case strings.Contains(s.Xino, ","):
		return mountError(s.Xino, invalid("aufs mount options cannot contain ',' in the name of Xino"))
	case len(list) > mostMaxBranches:
		return fmt.Errorf("%d branches: %w", len(list), unionmount.ErrTooManyLayers)
	}
	for _, b := range list {
		if strings.ContainsAny(b.Path, separators) {
			return mountError(b.Path, invalid("aufs mount options cannot contain ',', ':' or '=' in a path; use Mount instead of Plan"))
		}
	}
	return nil
}

func (s Stack) flags() uintptr {
	var flags uintptr
	if !s.writable() {
		flags |= msReadOnly
	}
	if s.NoSuid {
		flags |= msNoSuid
	}
	if s.NoDev {
		flags |= msNoDev
	}
	if s.NoExec {
		flags |= msNoExec
	}
	return flags
}

func (s Stack) options() []string {
	var options []string
	if s.Xino != "" {
		options = append(options, "xino="+s.Xino)
	}
	if s.DirectIO {
		options = append(options, "dio")
	}
	if s.DirPerm1 == On {
		options = append(options, "dirperm1")
	}
	if s.ACL == On {
		options = append(options, "acl")
	}
	return options
}

func (b Branch) spec() string {
	if b.Writable {
		return b.Path + "=rw"
	}
	return b.Path + "=ro+wh"
}

// firstData renders the options and as many branches as fit beside them.
//
// The options go last: should some kernel's table be smaller than maxEntries,
// overflowing it there is an error, whereas within "br:" it is a crash.
func firstData(bounds unionmount.DataOptions, options []string, list []Branch) (string, int, error) {
	// Building it in the other order measures how many that is.
	trial, err := unionmount.NewData(bounds)
	if err == nil {
		err = addAll(trial, options)
	}
	if err != nil {
		return "", 0, err
	}
	count, err := fill(list, func(i int, spec string) error { return addToList(trial, i, spec) })
	if err != nil {
		return "", 0, err
	}
	data, err := unionmount.NewData(bounds)
	if err == nil {
		_, err = fill(list[:count], func(i int, spec string) error { return addToList(data, i, spec) })
	}
	if err == nil {
		err = addAll(data, options)
	}
	if err != nil {
		return "", 0, err
	}
	return data.String(), count, nil
}

func addToList(data *unionmount.Data, index int, spec string) error {
	if index == 0 {
		return data.Add("br:" + spec)
	}
	return data.Extend(":", spec)
}

func addAll(data *unionmount.Data, options []string) error {
	for _, option := range options {
		if err := data.Add(option); err != nil {
			return fmt.Errorf("aufs option %.40q: %w", option, err)
		}
	}
	return nil
}

func appendData(bounds unionmount.DataOptions, list []Branch) (string, int, error) {
	data, err := unionmount.NewData(bounds)
	if err != nil {
		return "", 0, err
	}
	count, err := fill(list, func(_ int, spec string) error { return data.Add("append:" + spec) })
	return data.String(), count, err
}

// fill adds branches until one does not fit, and returns how many did. If not
// even the first does, it never will.
func fill(list []Branch, add func(index int, spec string) error) (int, error) {
	for i, b := range list {
		err := add(i, b.spec())
		if i > 0 && errors.Is(err, unionmount.ErrDataTooLong) {
			return i, nil
		}
		if err != nil {
			return 0, mountError(b.Path, err)
		}
	}
	return len(list), nil
}
