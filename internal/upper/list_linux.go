package upper

import (
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/view"
)

// listing is a directory's names, sorted and classified.
type listing struct {
	hasMarker bool
	whiteouts []string
	entries   []listed
	bytes     int64 // of memory
}

// listed is what it takes to open an entry, and to see that it is still the same.
type listed struct {
	name           string
	ino            uint64
	mode, uid      uint32 // as stat gives them
	besideWhiteout bool
}

func listedAs(name string, st *unix.Stat_t) listed {
	return listed{name: name, ino: st.Ino, mode: st.Mode, uid: st.Uid}
}

func (l listed) entryType() byte { return view.EntryType(l.mode) }

func (l listed) matches(info *layer.Info) bool {
	return info.Identity.Ino == l.ino && info.Type == l.entryType()
}

func (s *Source) list(path string, dir *openInode) (*listing, error) {
	l := new(listing)
	names, err := s.readNames(dir.fd, l)
	if err != nil {
		return nil, err
	}
	l.entries = make([]listed, 0, len(names))
	for _, name := range names {
		if err := s.ctx.Err(); err != nil {
			return nil, err
		}
		if err := s.addName(l, dir, name); err != nil {
			return nil, withEntry(layer.Join(path, name), err)
		}
	}
	l.pairWhiteouts()
	if err := s.whiteOutSockets(l, path); err != nil {
		return nil, err
	}
	err = layer.Sort(s.ctx, l.whiteouts, strings.Compare)
	l.whiteouts = slices.Compact(l.whiteouts) // fuse-overlayfs can write one both ways
	return l, err
}

// readNames returns a directory's sorted names, and accounts for the listing that
// they will become.
func (s *Source) readNames(dir int, l *listing) (names []string, err error) {
	const perName = int64(unsafe.Sizeof(listed{}) + 3*unsafe.Sizeof(""))
	if s.buffer == nil {
		s.buffer = make([]byte, 8<<10)
	}
	for more := true; more; {
		more, err = dirfd.ReadEntries(dir, s.buffer, func(entry dirfd.Entry) {
			names = append(names, entry.Name)
			l.bytes += perName + int64(len(entry.Name))
		})
		switch {
		case err != nil:
			return nil, asChanged(err)
		case s.ctx.Err() != nil:
			return nil, s.ctx.Err()
		case l.bytes > s.opts.Limits.IndexBytes-s.listedBytes:
			return nil, layer.OverLimit("IndexBytes", s.opts.Limits.IndexBytes)
		}
	}
	s.listedBytes += l.bytes
	return names, layer.Sort(s.ctx, names, strings.Compare)
}

func (s *Source) addName(l *listing, dir *openInode, name string) error {
	inode := dirfd.Inode{FD: dir.fd, Name: name}
	st, err := s.stat(inode)
	if err != nil {
		return err
	}
	info := view.FromStat(s.opts.Format, 0, &st)
	if s.opts.Format.MayBeXattrWhiteout(&info.Entry) {
		info, err = s.describe(inode)
		if err != nil {
			return err
		}
	}
	kind, subject, err := s.classify(dir, name, &info)
	switch {
	case err != nil:
		return err
	case kind == layer.Opaque:
		l.hasMarker = true
	case kind == layer.Whiteout:
		l.whiteouts = append(l.whiteouts, subject)
	case kind == layer.Ordinary:
		l.entries = append(l.entries, listedAs(name, &st))
	}
	return nil
}

// pairWhiteouts moves a whiteout to the entry of the same name. An aufs layer that
// was unpacked as it came can hold both.
func (l *listing) pairWhiteouts() {
	byName := func(e listed, name string) int { return strings.Compare(e.name, name) }
	l.whiteouts = slices.DeleteFunc(l.whiteouts, func(name string) bool {
		i, found := slices.BinarySearchFunc(l.entries, name, byName)
		if found {
			l.entries[i].besideWhiteout = true
		}
		return found
	})
}

// whiteOutSockets keeps a lower file deleted when the socket that took its place
// is left out of the layer.
func (s *Source) whiteOutSockets(l *listing, path string) error {
	for _, entry := range l.entries {
		if entry.entryType() != layer.TypeSocket {
			continue
		}
		if err := s.ctx.Err(); err != nil {
			return err
		}
		lower, err := s.lowers.Find(layer.Join(path, entry.name))
		if err != nil {
			return err
		}
		if lower != nil {
			l.whiteouts = append(l.whiteouts, entry.name)
		}
	}
	return nil
}
