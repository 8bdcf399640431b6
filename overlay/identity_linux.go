package overlay

import (
	"encoding/binary"
	"errors"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// identify returns s with every directory looked up and no lower repeated, and
// target as an absolute path.
func identify(op string, s Stack, target string) (*spec, string, error) {
	p, err := s.resolvePaths()
	if err == nil {
		err = checkTarget(target)
	}
	base := ""
	if err == nil && target[0] != '/' {
		base, err = os.Getwd()
	}
	if err != nil {
		return nil, "", newError(op, target, err)
	}
	target = tidy(base, target)
	finder := newFinder(p.lowers())
	defer finder.close()
	for i := range p.dirs {
		dir := &p.dirs[i]
		if within(dir.name, target) {
			continue // Verify will not be able to see it, so it goes by its name
		}
		if dir.id, err = finder.identify(dir.name); err != nil {
			return nil, "", newError(op, dir.path, err)
		}
	}
	p.dirs = dropRepeats(p.dirs, directory.mark)
	return p, target, nil
}

// A mark tells a directory from all others.
type mark struct {
	id   identity
	name string
}

func (d directory) mark() mark {
	if d.id == (identity{}) {
		return mark{name: d.name}
	}
	return mark{id: d.id}
}

// source returns the name under which p is mounted: a digest of its settings
// and of the identities of its directories. It is the only record that every
// route can leave in the mount table, and that goes when the mount does. The
// mount pins its directories, so no other can take on their identities.
//
// Mounts outlive the program that made them, so the result must never change.
func (p *spec) source() string {
	text := p.appendSettings(make([]byte, 0, 128+18*len(p.dirs)))
	for _, dir := range p.dirs {
		m := dir.mark()
		text = append(text, byte(dir.role))
		text = binary.BigEndian.AppendUint64(text, m.id.dev)
		text = binary.BigEndian.AppendUint64(text, m.id.ino)
		text = append(append(text, m.name...), 0)
	}
	return digest(text)
}

// A finder looks up paths from the directory that most of them share, which
// spares the kernel walking to it for every layer.
type finder struct {
	prefix string // empty, or ending in a slash
	fd     int
}

func newFinder(dirs []directory) finder {
	const worthOpening = 8
	if len(dirs) < worthOpening {
		return finder{}
	}
	prefix := dirs[0].name
	for _, dir := range dirs {
		for !strings.HasSuffix(prefix, "/") || !strings.HasPrefix(dir.name, prefix) {
			prefix = prefix[:len(prefix)-1] // absolute paths share at least "/"
		}
	}
	fd, err := openDir(prefix)
	if err != nil {
		return finder{} // the first lookup will fail in the same way, and name a layer
	}
	return finder{prefix, fd}
}

func (f finder) close() {
	if f.prefix != "" {
		unix.Close(f.fd)
	}
}

func (f finder) identify(path string) (identity, error) {
	from, rest := unix.AT_FDCWD, path
	if f.prefix != "" && len(path) > len(f.prefix) && strings.HasPrefix(path, f.prefix) {
		from, rest = f.fd, path[len(f.prefix):]
	}
	if len(rest) >= unix.PathMax {
		fd, err := openDir(path)
		if err != nil {
			return identity{}, err
		}
		defer unix.Close(fd)
		from, rest = fd, ""
	}
	return identifyAt(from, rest)
}

// identifyAt returns the identity of a directory below fd, or of fd itself.
func identifyAt(fd int, path string) (identity, error) {
	var st unix.Stat_t
	err := unix.Fstatat(fd, path, &st, unix.AT_EMPTY_PATH)
	for errors.Is(err, unix.EINTR) { // FUSE can be interrupted
		err = unix.Fstatat(fd, path, &st, unix.AT_EMPTY_PATH)
	}
	if err == nil && st.Mode&unix.S_IFMT != unix.S_IFDIR {
		err = unix.ENOTDIR
	}
	return identity{dev: uint64(st.Dev), ino: st.Ino}, err //nolint:unconvert // Dev has 32 bits on MIPS
}

// openDir opens a directory by an absolute path of any length, for naming only.
func openDir(path string) (int, error) {
	fd := unix.AT_FDCWD
	for {
		piece, rest := path, ""
		if len(path) >= unix.PathMax {
			if cut := strings.LastIndexByte(path[:unix.PathMax], '/'); cut > 0 {
				piece, rest = path[:cut], path[cut+1:]
			}
		}
		next, err := unix.Openat(fd, piece, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if fd != unix.AT_FDCWD {
			unix.Close(fd)
		}
		if err != nil || rest == "" {
			return next, err
		}
		fd, path = next, rest
	}
}

const descriptorDir = "/proc/self/fd"

// descriptorPath returns a name for whatever fd is open on.
func descriptorPath(fd int) string { return descriptorDir + "/" + strconv.Itoa(fd) }
