package aufs

import (
	"context"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/unionmount"
)

// fakeKernel has one mount point and behaves as aufs on Linux 6.1 was seen to.
// Where that would crash, or silently do something else than was asked, it fails
// the test. Branches are real directories.
type fakeKernel struct {
	t           *testing.T
	pageSize    int
	maxBranches int
	lacks       []string        // options that it does not know
	afterCall   func(int) error // gets the number of calls so far
	onUppers    func()

	calls  []unionmount.Call
	mounts []*fakeMount // topmost last
	lastID uint64
}

type fakeMount struct {
	id       uint64
	flags    uintptr
	label    string
	options  []string
	branches []string // "PATH=PERMISSION", with the real path
}

func newFakeKernel(t *testing.T) *fakeKernel {
	return &fakeKernel{t: t, pageSize: 4096, maxBranches: 127}
}

func (k *fakeKernel) push(m *fakeMount) {
	k.lastID++
	m.id = k.lastID
	k.mounts = append(k.mounts, m)
}

func (k *fakeKernel) top(string) (mountsys.Point, error) {
	if len(k.mounts) == 0 {
		return mountsys.Point{}, nil
	}
	return mountsys.Point{IsRoot: true, Unique: true, ID: k.mounts[len(k.mounts)-1].id}, nil
}

func (k *fakeKernel) detach(string) error {
	k.mounts = k.mounts[:len(k.mounts)-1]
	return nil
}

func (k *fakeKernel) uppers(context.Context) (uppers []string, _ error) {
	if k.onUppers != nil {
		k.onUppers()
	}
	for _, m := range k.mounts {
		if len(m.branches) > 0 && strings.HasSuffix(m.branches[0], "=rw") {
			uppers = append(uppers, strings.TrimSuffix(m.branches[0], "=rw"))
		}
	}
	return uppers, nil
}

func (k *fakeKernel) mount(call unionmount.Call) error {
	k.calls = append(k.calls, call)
	if len(call.Data) >= k.pageSize {
		k.t.Fatalf("%d bytes of data would be cut", len(call.Data))
	}
	op, apply := "mount", k.mountNew
	if call.Flags&unix.MS_REMOUNT != 0 {
		op, apply = "remount", k.remount
	}
	err := apply(call)
	if err == nil && k.afterCall != nil {
		err = k.afterCall(len(k.calls))
	}
	if err != nil {
		return &unionmount.Error{Op: op, Path: call.Target, Err: err}
	}
	return nil
}

func (k *fakeKernel) mountNew(call unionmount.Call) error {
	if call.FSType != "aufs" {
		return unix.ENODEV
	}
	m, err := k.parse(call.Data, "br:")
	if err != nil {
		return err
	}
	specs := m.branches
	m.flags, m.branches = call.Flags, nil
	if err := k.addBranches(m, specs); err != nil {
		return err
	}
	if call.Target == os.DevNull {
		return unix.ENOTDIR
	}
	k.push(m)
	return nil
}

func (k *fakeKernel) remount(call unionmount.Call) error {
	if len(k.mounts) == 0 {
		return unix.EINVAL
	}
	m := k.mounts[len(k.mounts)-1]
	if len(m.branches) == 0 {
		k.t.Fatal("a remount changed the flags of someone else's mount")
	}
	parsed, err := k.parse(call.Data, "append:")
	if err != nil {
		return err
	}
	if parsed.label != "" && parsed.label != m.label {
		return unix.EINVAL
	}
	m.flags = call.Flags &^ unix.MS_REMOUNT // those that are not repeated are lost
	return k.addBranches(m, parsed.branches)
}

// contextOption matches the way SELinux finds its option: after an odd number of
// quotes, a comma separates nothing.
var contextOption = regexp.MustCompile(`^((?:[^"]|"[^"]*")*,)??context="([^"]*)"(?:,|$)`)

func (k *fakeKernel) parse(data, branchPrefix string) (*fakeMount, error) {
	m := new(fakeMount)
	if match := contextOption.FindStringSubmatch(data); match != nil {
		m.label, data = match[2], match[1]+data[len(match[0]):]
	}
	for option := range strings.SplitSeq(data, ",") {
		name, _, _ := strings.Cut(option, "=")
		switch list, isBranch := strings.CutPrefix(option, branchPrefix); {
		case option == "":
			k.t.Fatalf("an empty option would end %q", data)
		case isBranch && branchPrefix == "br:":
			m.branches = append(m.branches, strings.Split(list, ":")...)
			if len(m.branches)+len(m.options) > 84 {
				k.t.Fatal("the kernel would have crashed: too many branches in one list")
			}
		case isBranch:
			m.branches = append(m.branches, list)
		case slices.Contains([]string{"xino", "dio", "dirperm1", "acl"}, name) && !slices.Contains(k.lacks, name):
			m.options = append(m.options, option)
		default:
			return nil, unix.EINVAL
		}
	}
	if len(m.branches)+len(m.options) > 84 {
		return nil, unix.E2BIG
	}
	return m, nil
}

// addBranches keeps the branches before a bad one, as a remount does.
func (k *fakeKernel) addBranches(m *fakeMount, specs []string) error {
	for _, spec := range specs {
		path, permission, _ := strings.Cut(spec, "=")
		if permission != "rw" && permission != "ro+wh" {
			k.t.Fatalf("branch %q would ignore whiteouts", spec)
		}
		path, err := mountsys.Resolve(path)
		if info, statErr := os.Stat(path); err != nil || statErr != nil || !info.IsDir() {
			return unix.EINVAL
		}
		for _, other := range m.branches {
			other = other[:strings.LastIndex(other, "=")]
			if other == path {
				k.t.Fatalf("a repeated branch, %s, is an error or is silently skipped", path)
			}
			if mountsys.PathWithin(other, path) || mountsys.PathWithin(path, other) {
				return unix.EINVAL
			}
		}
		if len(m.branches) == k.maxBranches {
			return unix.ENOSPC
		}
		m.branches = append(m.branches, path+"="+permission)
	}
	return nil
}
