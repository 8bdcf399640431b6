package overlay

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
)

func verify(ctx context.Context, s Stack, target string) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	info, err := procmounts.Lookup(target)
	if err != nil {
		return err
	}
	p, absolute, err := s.resolve(target)
	if err != nil {
		return err
	}
	err = p.asMounted().verify(info, absolute)
	if mountsys.IsMissing(err) || errors.Is(err, unix.ENOTCONN) || errors.Is(err, errReplaced) {
		return withCause(unionmount.ErrMismatch, err)
	}
	return err
}

func (p *spec) verify(info *procmounts.Info, target string) error {
	source := p.source() // as Mount computes it, before it looks up any directory
	sameData := true
	paths, data, hasData := strings.Cut(info.Source, dataSeparator)
	if hasData && strings.HasPrefix(paths, sourcePrefix) {
		info.Source = paths
		sameData = dataSeparator+data == p.dataDigest(target)
	}
	if err := p.dropAliases(target); err != nil {
		return err
	}
	difference := p.compareKind(info)
	if difference == "" && p.stack.FUSEProgram != "" {
		return p.verifyFUSE(info, target)
	}
	if difference == "" {
		difference = p.compareStack(info, source)
	}
	if difference != "" {
		return wrap(unionmount.ErrMismatch, difference)
	}
	if !sameData {
		return errReplaced
	}
	return p.checkStillThere(target)
}

// verifyFUSE needs the directories' identities to have been looked up.
func (p *spec) verifyFUSE(info *procmounts.Info, target string) error {
	if info.Source != p.source() {
		return wrap(unionmount.ErrMismatch, "it was not made of these directories and settings")
	}
	return checkServed(target)
}

var errReplaced = errors.New("its top directory or a data-only lower has been replaced")

// checkStillThere checks, through the mount, that no layer has been deleted and
// that the top directory is the one that its path leads to now.
func (p *spec) checkStillThere(target string) error {
	root, err := os.Open(target)
	if errors.Is(err, fs.ErrPermission) { // it has an owner from outside this user namespace
		return nil
	}
	if err != nil {
		return err
	}
	defer root.Close()
	// Listing the root lists every layer's, which fails if one has been deleted.
	if _, err := root.Readdirnames(1); err != nil && !errors.Is(err, io.EOF) {
		return wrap(err, "list the root of every layer")
	}
	// Where all layers are on one filesystem, inode numbers pass through.
	top := p.dirs[0].id
	elsewhere := func(dir directory) bool { return dir.id.dev != top.dev }
	if top.dev == 0 { // covered by the mount
		return nil
	}
	if p.needsFiller() || slices.ContainsFunc(p.dirs, elsewhere) {
		return checkListedTop(int(root.Fd()), p.dirs[0])
	}
	id, err := identifyAt(int(root.Fd()), "")
	if err == nil && id.ino != top.ino {
		return errReplaced
	}
	return err
}

// checkListedTop is for layers on several filesystems. The root then has an inode
// number of its own, but still lists "." with that of the top directory.
func checkListedTop(root int, top directory) error {
	dir, err := openDir(top.name)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	shown, want := listedInode(root), listedInode(dir)
	// With xino it is the number that stat gives, with a layer's in the high bits.
	if shown == 0 || want == 0 || shown == want || uint32(shown) == uint32(top.id.ino) {
		return nil
	}
	return errReplaced
}

// compareKind says how the mount's type, root or flags differ from p, or returns "".
func (p *spec) compareKind(info *procmounts.Info) string {
	wantType := fsType
	if p.stack.FUSEProgram != "" {
		wantType = fuseType
	}
	switch {
	case info.FSType != wantType:
		return "its type is " + info.FSType
	case info.Root != "/":
		return "it shows only " + info.Root
	case !p.hasSameFlags(info):
		return "its flags are " + info.Options
	}
	return ""
}

// compareStack says how the directories or options of a kernel overlay differ
// from p, or returns "".
func (p *spec) compareStack(info *procmounts.Info, source string) string {
	ours := strings.HasPrefix(info.Source, sourcePrefix) && len(info.Source) == len(source)
	settings, _, _ := strings.Cut(source, ".")
	switch {
	case info.Source == source:
		return ""
	case ours && !strings.HasPrefix(info.Source, settings):
		return "it was made with other options"
	case len(p.stack.UIDMap) > 0:
		return "it was not made of these paths"
	}
	shown, err := parseTableOptions(info.VFSOptions)
	if err != nil {
		return "its options cannot be read: " + err.Error()
	}
	if info.Source == paddedSource && p.needsFiller() && len(shown.dirs) == len(p.dirs)+1 {
		shown.dirs = shown.dirs[:len(p.dirs)] // without the filler
	}
	difference := p.compareDirectories(shown.dirs)
	if difference != "" || ours {
		return difference
	}
	if !mountsys.SameLabel(mountsys.MountLabel(info.VFSOptions), p.stack.Label) {
		return "it has another label"
	}
	return p.compareOptions(shown)
}

func (p *spec) hasSameFlags(info *procmounts.Info) bool {
	shown := strings.Split(info.Options+","+info.VFSOptions, ",")
	var mounted Stack
	for _, flag := range mounted.flagFields() {
		*flag.field = slices.Contains(shown, flag.name)
	}
	// The table shows strictatime as the absence of the other two.
	mounted.StrictAtime = !mounted.NoAtime && !slices.Contains(shown, "relatime")
	compared := accessFlags | p.flags
	return mounted.flags()&compared == p.flags && !slices.Contains(shown, "idmapped")
}

func (p *spec) compareDirectories(shown []directory) string {
	if len(shown) != len(p.dirs) {
		return "it has another number of directories"
	}
	for i, want := range p.dirs {
		name := mountsys.TidyPath(shown[i].name)
		// These meant something only to the process that mounted.
		if !strings.HasPrefix(name, "/") || mountsys.PathWithin(name, "/proc") || mountsys.PathWithin(name, "/dev/fd") {
			return "the mount table has only the short name " + name
		}
		same := name == want.name
		if !same {
			id, err := identifyPath(name)
			same = err == nil && id == want.id
		}
		if !same || shown[i].role != want.role {
			return "it has " + name + " in place of " + want.path
		}
	}
	return ""
}

func (p *spec) compareOptions(shown optionList) string {
	s := p.stack
	redirect := shown.effective("redirect_dir")
	switch {
	case redirect == "" || shown.effective("index") == "" || shown.effective("metacopy") == "":
		return "its features cannot be known without " + parameterDir
	case shown.has("userxattr") != s.UserXattr:
		return "it differs in userxattr"
	case (shown.has("volatile") || shown.has("fsync=volatile")) != s.Volatile:
		return "it differs in volatile"
	case shown.effective("index") != onOff(s.Index):
		return "it differs in index"
	case shown.effective("metacopy") != onOff(s.Metacopy):
		return "it differs in metacopy"
	// Following redirects is many kernels' default, and changes nothing that a
	// stack without any can show.
	case s.Upper != "" && (redirect == "on") != (s.RedirectDir == RedirectOn),
		s.RedirectDir != RedirectOff && redirect != "on" && redirect != "follow":
		return "it differs in redirect_dir"
	}
	for _, text := range s.Options {
		if !shown.has(text) {
			return "the mount table does not show " + text
		}
	}
	return ""
}

// dropAliases looks up every directory, and keeps only the topmost of lowers
// that are one directory under several names. Directories at or below covered,
// if that is not empty, are hidden by a mount and count as distinct.
func (p *spec) dropAliases(covered string) error {
	for i := range p.dirs {
		dir := &p.dirs[i]
		if covered != "" && mountsys.PathWithin(dir.name, covered) {
			dir.id = identity{ino: uint64(i)} // unique, since no device is 0
			continue
		}
		id, err := identifyPath(dir.name)
		if err != nil {
			return &fs.PathError{Op: "stat", Path: dir.path, Err: err}
		}
		dir.id = id
	}
	p.dirs = dropRepeats(p.dirs, func(dir *directory) identity { return dir.id })
	return nil
}

// dataDigest returns the end of the source of a stack with data-only lowers: a
// digest of their identities, which cannot be checked through the mount. It leaves
// out those that the mount on target covers.
func (p *spec) dataDigest(target string) string {
	if len(p.stack.DataLowers) == 0 {
		return ""
	}
	var text []byte
	for _, dir := range p.dirs {
		if dir.role == roleData && !mountsys.PathWithin(dir.name, target) {
			id, _ := identifyPath(dir.name) // the caller will get any error again, and report it
			text = id.appendTo(text)
		}
	}
	digest := sha256.Sum256(text)
	return fmt.Sprintf("%s%x", dataSeparator, digest[:8])
}

// listedInode returns the inode number with which dir lists ".", or 0 if it does
// not or cannot be read.
func listedInode(dir int) uint64 {
	fd, err := unix.Openat(dir, ".", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0
	}
	defer unix.Close(fd)
	ino, _ := dirfd.ListedInode(fd)
	return ino
}

// identifyPath returns the identity of the directory at a path of any length.
func identifyPath(path string) (id identity, err error) {
	err = dirfd.Inode{FD: unix.AT_FDCWD, Name: path}.WithShortName(func(dir dirfd.Inode) error {
		id, err = identifyAt(dir.FD, dir.Name)
		return err
	})
	return id, err
}

// identifyAt returns the identity of a directory below fd, or of fd itself.
func identifyAt(fd int, path string) (identity, error) {
	var st unix.Stat_t
	err := dirfd.RetryEINTR(func() error { return unix.Fstatat(fd, path, &st, unix.AT_EMPTY_PATH) })
	if err == nil && st.Mode&unix.S_IFMT != unix.S_IFDIR {
		err = unix.ENOTDIR
	}
	id := dirfd.IDOf(&st)
	return identity{dev: id.Dev, ino: id.Ino}, err
}

// openDir opens a directory by an absolute path of any length, with O_PATH.
func openDir(path string) (fd int, err error) {
	fd = -1
	err = dirfd.Inode{FD: unix.AT_FDCWD, Name: path}.WithShortName(func(dir dirfd.Inode) error {
		fd, err = dirfd.OpenPath(dir.FD, dir.Name)
		return err
	})
	return fd, err
}

func statfs(path string) (unix.Statfs_t, error) {
	var st unix.Statfs_t
	err := dirfd.RetryEINTR(func() error { return unix.Statfs(path, &st) })
	return st, err
}
