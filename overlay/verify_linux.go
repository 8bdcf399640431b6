package overlay

import (
	"context"
	"slices"
	"strings"

	pkgerrors "github.com/pkg/errors"

	"github.com/unionkit/unionkit/internal/mountid"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
)

func verify(ctx context.Context, s Stack, target string) error {
	if err := ctx.Err(); err != nil {
		return newError("verify", target, err)
	}
	info, err := procmounts.Lookup(target)
	if err != nil {
		return newError("verify", target, err)
	}
	p, _, err := identify("verify", s, target)
	if mountid.IsMissing(err) {
		return newError("verify", target, because(unionmount.ErrMismatch, err))
	}
	if err != nil {
		return err
	}
	if difference := p.compare(info); difference != "" {
		return newError("verify", target, pkgerrors.Wrap(unionmount.ErrMismatch, difference))
	}
	if s.FUSEProgram != "" {
		if err := checkServed(target); err != nil {
			return newError("verify", target, because(unionmount.ErrMismatch, err))
		}
	}
	return nil
}

// compare returns how the mount differs from p, or nothing.
func (p *spec) compare(info *procmounts.Info) string {
	wantType := fsType
	if p.stack.FUSEProgram != "" {
		wantType = fuseType
	}
	shown := parseOptions(info.VFSOptions)
	flags := strings.Split(info.Options, ",")
	mounted := Stack{
		ReadOnly: slices.Contains(flags, "ro") || shown.has("ro"),
		NoSuid:   slices.Contains(flags, "nosuid"),
		NoDev:    slices.Contains(flags, "nodev"),
		NoExec:   slices.Contains(flags, "noexec"),
	}
	switch {
	case info.FSType != wantType:
		return "its type is " + info.FSType
	case info.Root != "/":
		return "it shows only " + info.Root
	case mounted.flags() != p.flags || slices.Contains(flags, "idmapped"):
		return "its flags are " + info.Options
	case info.Source == p.source():
		return ""
	case strings.HasPrefix(info.Source, fsType+"-") && len(info.Source) == len(digest(nil)):
		return "it was made of other directories or with other options"
	case p.stack.FUSEProgram != "" || len(p.stack.UIDMap) > 0:
		return "the mount table cannot show that it is this stack"
	}
	if last := len(shown.dirs) - 1; info.Source == paddedSource && last == 1 {
		shown.dirs = shown.dirs[:last]
	}
	if difference := p.compareDirectories(shown.dirs); difference != "" {
		return difference
	}
	return p.compareOptions(shown)
}

func (p *spec) compareDirectories(shown []directory) string {
	if len(shown) != len(p.dirs) {
		return "it has another number of directories"
	}
	for i, want := range p.dirs {
		name := tidy("", shown[i].name)
		// These meant something only to the process that mounted.
		if !strings.HasPrefix(name, "/") || within(name, "/proc") || within(name, "/dev/fd") {
			return "the mount table has only the short name " + name
		}
		same := name == want.name
		if !same {
			id, err := finder{}.identify(name)
			same = err == nil && id == want.id
		}
		if !same || shown[i].role != want.role {
			return "it has " + name + " in place of " + want.path
		}
	}
	return ""
}

func (p *spec) compareOptions(shown tableOptions) string {
	s := p.stack
	redirect := shown.value("redirect_dir")
	// A label with commas is quoted, and has been split at them.
	rest := "," + strings.Join(shown.others, ",") + ","
	labelled := strings.Contains(rest, ",context="+s.Label+",") || strings.Contains(rest, `,context="`+s.Label+`",`)
	switch {
	case shown.has("userxattr") != s.UserXattr:
		return "it differs in userxattr"
	case (shown.has("volatile") || shown.has("fsync=volatile")) != s.Volatile:
		return "it differs in volatile"
	case shown.value("index") != onOff(s.Index):
		return "it differs in index"
	case shown.value("metacopy") != onOff(s.Metacopy):
		return "it differs in metacopy"
	// Following redirects is many kernels' default, and changes nothing that a
	// stack without any can show.
	case s.Upper != "" && (redirect == "on") != (s.RedirectDir == RedirectOn),
		s.RedirectDir != RedirectOff && redirect != "on" && redirect != "follow":
		return "it differs in redirect_dir"
	case s.Label != "" && !labelled, s.Label == "" && strings.Contains(rest, ",context="):
		return "it has another label"
	}
	for _, option := range s.Options {
		if !shown.has(option) {
			return "the mount table does not show " + option
		}
	}
	return ""
}
