package overlay

import (
	"cmp"
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/unionmount"
)

// A route is one way of giving a stack to the kernel. It returns errNoRoute if it
// cannot carry this stack on this kernel, and then has changed nothing.
//
// One mount(2) is the fastest, but takes only a page of options. Adding layers
// one by one has no such limit, but needs Linux 6.7. Short names fit any stack
// into a page on any kernel, but hide the real paths from the mount table.
type route func(*mounter) error

var errNoRoute = errors.New("layers cannot be added one by one with lowerdir+ (Linux 6.7)")

// allRoutes returns the routes in order of preference.
func allRoutes() []route {
	return []route{(*mounter).mountInOneCall, (*mounter).mountByAppending, (*mounter).mountByShortNames}
}

func (m *mounter) mountByAnyRoute() error {
	for _, try := range m.routes {
		if err := try(m); !errors.Is(err, errNoRoute) {
			return err
		}
	}
	return errNoRoute
}

// mountInOneCall makes one mount(2) with the real paths.
func (m *mounter) mountInOneCall() error {
	// This spares deep stacks the rendering of a page that cannot hold them.
	tooLong := func(dir directory) bool { return len(dir.name) >= unix.PathMax }
	if m.nameBytes() >= os.Getpagesize() || slices.ContainsFunc(m.dirs, tooLong) {
		return errNoRoute
	}
	call, err := m.call(m.source, m.target)
	if errors.Is(err, unionmount.ErrDataTooLong) {
		return errNoRoute
	}
	if err != nil {
		return err
	}
	// Only pages of 16 KiB and more can hold too much for the mount table.
	widest := len(call.Data) * widestEscape
	budget := m.tableBudget(widest)
	if widest > budget && tableWidth(call.Data) > budget {
		return errNoRoute
	}
	return m.withKernelMessage(call.Do())
}

// withKernelMessage explains an EINVAL from mount(2), which gives its reason only
// in the kernel's log. It repeats the request through fsopen, which returns one.
func (m *mounter) withKernelMessage(err error) error {
	if !errors.Is(err, unix.EINVAL) {
		return err
	}
	m.work.restore()
	filesystem, explained := m.create()
	if explained == nil {
		filesystem.Close()
	}
	if errors.Is(explained, unix.EINVAL) {
		return explained
	}
	return err
}

// mountByAppending mounts through fsopen, with one call for each layer.
func (m *mounter) mountByAppending() error {
	filesystem, err := m.create()
	if err != nil {
		return err
	}
	defer filesystem.Close()
	fd, err := filesystem.Mount(mountAttributes(m.flags))
	if err == nil {
		defer unix.Close(fd)
		err = mountsys.Attach(fd, m.target)
	}
	if errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EPERM) { // a seccomp filter that knows only some of the calls
		m.work.restore()
		return errNoRoute
	}
	if err != nil {
		return mountError(m.target, err)
	}
	return nil
}

// superblockFlags belong to the filesystem and not to one mount of it, so the new
// mount API takes them as options. Read-only belongs to both.
const superblockFlags = flagReadOnly | flagSync | flagDirSync

// mountAttributes translates MS_* flags into the MOUNT_ATTR_* flags of fsmount.
func mountAttributes(flags uintptr) int {
	attributes := int(flags & accessFlags) // these have the same values
	if flags&flagNoAtime != 0 {
		attributes |= unix.MOUNT_ATTR_NOATIME
	}
	if flags&flagNoDirAtime != 0 {
		attributes |= unix.MOUNT_ATTR_NODIRATIME
	}
	if flags&flagStrictAtime != 0 {
		attributes |= unix.MOUNT_ATTR_STRICTATIME
	}
	return attributes
}

// create builds the filesystem without mounting it.
func (m *mounter) create() (mountsys.FSContext, error) {
	filesystem, err := mountsys.OpenFS(fsType)
	if err != nil {
		// A seccomp filter may return any error. A real one will recur with mount(2).
		return filesystem, errNoRoute
	}
	err = m.configure(filesystem)
	if err != nil {
		filesystem.Close()
	}
	return filesystem, err
}

func (m *mounter) configure(filesystem mountsys.FSContext) error {
	options := slices.Clone(m.options)
	if m.stack.Label != "" {
		options = append(options, keyValue("context", m.stack.Label))
	}
	for _, flag := range m.stack.flagFields() {
		if *flag.field && flag.bit&superblockFlags != 0 {
			options = append(options, option{key: flag.name})
		}
	}
	tooLong := func(o option) bool { return len(o.key)+len(o.value) >= mountsys.MaxConfigString }
	if slices.ContainsFunc(options, tooLong) || filesystem.SetString("source", m.source) != nil || filesystem.IsLegacy() {
		return errNoRoute
	}
	if err := m.addDirectories(filesystem); err != nil {
		return err
	}
	for _, o := range options {
		var err error
		if o.hasValue {
			err = filesystem.SetString(o.key, o.value)
		} else {
			err = filesystem.SetFlag(o.key)
		}
		if err != nil {
			return mountError(m.target, err)
		}
	}
	if err := filesystem.Create(); err != nil {
		return mountError(m.target, err)
	}
	return nil
}

func (m *mounter) addDirectories(filesystem mountsys.FSContext) error {
	aliased, err := m.shorten(m.tableBudget, m.widthInTable, dirfd.Path)
	if err != nil {
		return err
	}
	firstLower := len(m.upperAndWork())
	for i, dir := range m.dirs {
		if aliased[i].name != dir.name {
			err = filesystem.SetString(dir.role.key(), aliased[i].name)
		} else {
			err = m.addByRealName(filesystem, dir)
		}
		if i == firstLower && isUnknownKey(err) {
			return errNoRoute
		}
		if err != nil {
			return mountError(dir.path, err)
		}
	}
	return nil
}

// isUnknownKey recognizes Linux 6.5 and 6.6, which parse options one by one but
// lack lowerdir+. A bad directory gets a message of its own.
func isUnknownKey(err error) bool {
	var refused *mountsys.KernelError
	return errors.As(err, &refused) && errors.Is(err, unix.EINVAL) &&
		(refused.Message == "" || strings.Contains(refused.Message, "Unknown parameter"))
}

func (m *mounter) addByRealName(filesystem mountsys.FSContext, dir directory) error {
	value := fsconfigValue(dir)
	if len(value) <= mountsys.MaxConfigString {
		return filesystem.SetString(dir.role.key(), value)
	}
	fd, err := m.open(dir)
	if err != nil {
		return err
	}
	// From Linux 6.15 this works, and puts the real path in the table. It is not
	// escaped there, so a backslash in Upper or Work would be misread.
	if value == dir.name && filesystem.SetFD(dir.role.key(), fd) == nil {
		return nil
	}
	if err := m.noteLowers(); err != nil {
		return err
	}
	return filesystem.SetString(dir.role.key(), dirfd.Path(fd))
}

// fsconfigValue escapes dir for fsconfig, which takes lowers literally.
func fsconfigValue(dir directory) string {
	if dir.role.isLower() {
		return dir.name
	}
	return strings.ReplaceAll(dir.name, `\`, `\\`)
}

// widthInTable returns the bytes that adding dir puts in the mount table.
func (m *mounter) widthInTable(dir directory) int {
	shown := fsconfigValue(dir)
	if len(shown) > mountsys.MaxConfigString {
		// It is passed as a descriptor, and shows with its symlinks resolved. A failure here
		// comes up again when it is added.
		fd, err := m.open(dir)
		if err == nil {
			resolved, _ := os.Readlink(dirfd.Path(fd))
			return len(",lowerdir+=") + max(tableWidth(resolved), len(dirfd.Path(fd)))
		}
	}
	return len(",lowerdir+=") + tableWidth(shown)
}

// mountByShortNames makes one mount(2) from a thread whose working directory
// holds this process's descriptors, so that a number names a layer.
func (m *mounter) mountByShortNames() error {
	const syntax = len(`context="",,lowerdir=,upperdir=,workdir=` + "\x00")
	page := cmp.Or(m.stack.PageSize, os.Getpagesize())
	budget := page - syntax - len(m.stack.Label) - m.optionBytes()
	budget = min(budget, m.tableBudget(budget*widestEscape)/widestEscape)
	width := func(dir directory) int {
		if len(dir.name) >= unix.PathMax {
			return budget + 1
		}
		if dir.role == roleData {
			return len("::") + len(escape(dir.name))
		}
		return len(":") + len(escape(dir.name))
	}
	dirs, err := m.shorten(func(int) int { return budget }, width, strconv.Itoa)
	if err != nil {
		return err
	}
	short := *m.spec
	short.dirs = dirs
	call, err := short.call(m.source, m.target)
	if err != nil {
		return err
	}
	return mountsys.RunInDir(descriptorDir, call.Do)
}

// tableBudget is lineBudget for the target as the table will show it, with its
// symlinks resolved. That is looked up only if need is large enough to matter.
func (m *mounter) tableBudget(need int) int {
	budget := m.lineBudget(m.target)
	if need <= budget-unix.PathMax*widestEscape {
		return budget
	}
	resolved, err := mountsys.Resolve(m.target)
	if err != nil { // the mount will fail for the same reason
		return budget
	}
	return min(budget, m.lineBudget(resolved))
}

// shorten returns m.dirs with names replaced by aliases of descriptors until
// their widths add up to no more than their budget, or none is left. It starts at
// the bottom, since Upper and the top layers say most about a mount.
func (m *mounter) shorten(budgetFor func(total int) int, width func(directory) int, alias func(fd int) string) ([]directory, error) {
	total := 0
	for _, dir := range m.dirs {
		total += width(dir)
	}
	budget := budgetFor(total)
	if total <= budget {
		return m.dirs, nil
	}
	if err := m.noteLowers(); err != nil {
		return nil, err
	}
	dirs := slices.Clone(m.dirs)
	for i := len(dirs) - 1; i >= 0 && total > budget; i-- {
		fd, err := m.open(dirs[i])
		if err != nil {
			return nil, mountError(dirs[i].path, err)
		}
		total -= width(dirs[i])
		dirs[i].name = alias(fd)
		total += width(dirs[i])
	}
	return dirs, nil
}
