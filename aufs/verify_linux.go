package aufs

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/unionkit/unionkit/internal/aufsctl"
	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
)

func branches(path string) ([]Branch, error) {
	fs, err := open(path)
	if err != nil {
		return nil, err
	}
	defer fs.Close()
	found, err := fs.Branches()
	if err != nil {
		return nil, err
	}
	var list []Branch
	for _, b := range found {
		list = append(list, Branch{Path: b.Path, Writable: b.Writable, Whiteouts: b.Whiteouts})
	}
	return list, nil
}

// open opens a directory of a mounted aufs.
func open(path string) (*aufsctl.FS, error) {
	fs, err := aufsctl.Open(path)
	if errors.Is(err, aufsctl.ErrNotAUFS) {
		err = fmt.Errorf("%w: %w", unionmount.ErrMismatch, err)
	}
	return fs, err
}

func (s Stack) verify(ctx context.Context, target string) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	var difference string
	err := mountsys.Retry(ctx, 0, aufsctl.IsTransient, func() error {
		info, err := procmounts.Lookup(target)
		if err != nil {
			return err
		}
		difference = s.compareOptions(info)
		if difference != "" {
			return nil
		}
		mounted, err := branches(target)
		difference = s.compareBranches(mounted)
		return err
	})
	if err == nil && difference != "" {
		return fmt.Errorf("%w: %s", unionmount.ErrMismatch, difference)
	}
	return err
}

// compareOptions describes the first difference between info and s, if any.
func (s Stack) compareOptions(info *procmounts.Info) string {
	if info.FSType != "aufs" {
		return "its type is " + info.FSType
	}
	if info.Root != "/" {
		return "it shows only " + info.Root
	}
	label := mountsys.MountLabel(info.VFSOptions)
	if !mountsys.SameLabel(label, s.Label) {
		return fmt.Sprintf("its label is %q", label)
	}
	present := strings.Split(info.Options+","+info.VFSOptions, ",")
	for _, option := range []struct {
		name string
		want Toggle
	}{
		{"ro", toggle(!s.writable())},
		{"nosuid", toggle(s.NoSuid)},
		{"nodev", toggle(s.NoDev)},
		{"noexec", toggle(s.NoExec)},
		{"dio", toggle(s.DirectIO)},
		{"acl", s.ACL},
		{"dirperm1", s.DirPerm1},
		// Each of these breaks hard links, or shows whiteouts.
		{"noxino", Off},
		{"noplink", Off},
		{"shwh", Off},
	} {
		has := slices.Contains(present, option.name)
		if has && option.want == Off {
			return "it has " + option.name
		}
		if !has && option.want == On {
			return "it lacks " + option.name
		}
	}
	return ""
}

func toggle(on bool) Toggle {
	if on {
		return On
	}
	return Off
}

// compareBranches is like compareOptions. It knows directories by identity.
func (s Stack) compareBranches(mounted []Branch) string {
	want, err := distinct(s, identify)
	if err != nil {
		return err.Error()
	}
	if len(mounted) != len(want) {
		return fmt.Sprintf("it has %d branches, not %d", len(mounted), len(want))
	}
	for i, got := range mounted {
		gotID, gotErr := identify(got.Path)
		wantID, wantErr := identify(want[i].Path)
		if gotErr != nil || wantErr != nil || gotID != wantID {
			return fmt.Sprintf("branch %d is %s, not %s", i, got.Path, want[i].Path)
		}
		if got.Writable != want[i].Writable || !got.Whiteouts {
			return fmt.Sprintf("branch %d is not mounted as %s", i, want[i].spec())
		}
	}
	return ""
}
