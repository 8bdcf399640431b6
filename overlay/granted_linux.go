package overlay

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/procmounts"
)

// checkGranted compares the new mount with the request. The kernel falls back to
// read-only, or turns a feature off, with only a line in its log.
func (m *mounter) checkGranted() error {
	if !m.stack.ReadOnly {
		st, err := statfs(m.target)
		if err != nil {
			return wrap(err, "check that the mount is writable")
		}
		if st.Flags&unix.ST_RDONLY != 0 {
			return m.explainReadOnly()
		}
	}
	if !slices.ContainsFunc(m.options, mayBeDropped) {
		return nil
	}
	info, err := procmounts.Lookup(m.target)
	if err != nil {
		return err
	}
	shown, err := parseTableOptions(info.VFSOptions)
	if err != nil {
		return err
	}
	for _, o := range m.options {
		if !mayBeDropped(o) {
			continue
		}
		switch shown.effective(o.key) {
		case "":
			return fmt.Errorf("cannot tell whether the kernel granted %s without %s; mount /sys", o, parameterDir)
		case "off", "nofollow":
			return unsupported(o.String()+" needs xattrs or file handles, which a layer's filesystem lacks", ErrDowngraded)
		}
	}
	return nil
}

// explainReadOnly finds out why the kernel could not make its directory in Work, by
// trying the same.
func (m *mounter) explainReadOnly() error {
	dir, err := os.MkdirTemp(m.work.path, "")
	if err == nil {
		_ = unix.Rmdir(dir) // at worst an empty directory stays
		return fmt.Errorf("%w: it is read-only, since the kernel could not clear %s; empty it", ErrDowngraded, m.stack.Work)
	}
	return fmt.Errorf("%w: it is read-only, since the kernel could not write in %s: %w", ErrDowngraded, m.stack.Work, errors.Unwrap(err))
}

// mayBeDropped reports whether o turns on a feature that the kernel may turn off again.
func mayBeDropped(o option) bool {
	switch o.key {
	case "index", "metacopy", "nfs_export", "redirect_dir":
		return o.value == "on" || o.value == "follow"
	}
	return false
}

// effective returns the setting of a mount's feature. The mount table leaves out
// one that equals the module's default; if that cannot be read, the result is "".
func (l optionList) effective(feature string) string {
	if l.value(feature) != "" {
		return l.value(feature)
	}
	on, err := moduleParameter(feature)
	if err != nil {
		return ""
	}
	if feature == "redirect_dir" && !on {
		follows, _ := moduleParameter("redirect_always_follow")
		if follows {
			return string(RedirectFollow)
		}
	}
	return onOff(on)
}

const parameterDir = "/sys/module/overlay/parameters"

func moduleParameter(name string) (bool, error) {
	text, err := os.ReadFile(parameterDir + "/" + name)
	return strings.HasPrefix(string(text), "Y"), err
}
