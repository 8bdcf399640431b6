package whiteout_test

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/fstest"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

// ownStack is a stack that any user can unpack.
func ownStack(t *testing.T, format whiteout.Format, layers ...string) *stack {
	s := newStack(t, format)
	s.opts.AllowLoss = whiteout.LossOwners
	for _, entries := range layers {
		s.push(entries)
	}
	return s
}

func TestStackFSPassesFSTest(t *testing.T) {
	for _, format := range usable(allFormats) {
		t.Run(format.String(), func(t *testing.T) {
			s := ownStack(t, format,
				"etc/motd data=old, etc/gone, usr/lib/a size=5000, var/old, pipe fifo, empty/",
				"etc/motd data=new mode=4755, etc/.wh.gone, var/.wh..wh..opq, var/new, usr/lib/b hard=usr/lib/a, motd link=/etc/motd")
			assert.NilError(t, fstest.TestFS(s.openFS(), "etc/motd", "usr/lib/a", "usr/lib/b", "var/new", "pipe", "motd", "empty"))
		})
	}
}

func TestStackFSFollowsSymlinksInsideTheRoot(t *testing.T) {
	outside := t.TempDir()
	assert.NilError(t, os.WriteFile(outside+"/f", []byte("outside"), 0o644))
	s := ownStack(t, whiteout.AUFS, "f data=root, d/f data=d, d/e/f data=e, gone, caf\xe9/f data=latin1", ".wh.gone, "+
		"d/abs link=/f, d/rel link=f, d/up link=../../../f, deep link=d/e, back link=deep/../f, host link="+outside+
		", loop link=loop, slash link=f/, dangling link=gone, root link=/")
	fsys := s.openFS()
	for name, want := range map[string]string{
		"d/abs": "root", "d/rel": "d", "d/up": "root", "deep/f": "e", "back": "d", "root/root/d/f": "d", "caf\xe9/f": "latin1",
	} {
		data, err := fs.ReadFile(fsys, name)
		assert.NilError(t, err, name)
		assert.Equal(t, string(data), want, name)
	}
	for name, want := range map[string]error{
		"host/f": fs.ErrNotExist, "dangling": fs.ErrNotExist, ".wh.gone": fs.ErrNotExist, "f\x00": fs.ErrNotExist,
		strings.Repeat("x", 300): fs.ErrNotExist, "loop": unix.ELOOP, "slash": unix.ENOTDIR, "f/x": unix.ENOTDIR,
		"../f": fs.ErrInvalid, "/f": fs.ErrInvalid, "": fs.ErrInvalid, strings.Repeat("d/", 3000) + "f": whiteout.ErrLimit,
	} {
		_, err := fsys.Open(name)
		assert.ErrorIs(t, err, want, name)
		var pathErr *fs.PathError
		assert.Assert(t, errors.As(err, &pathErr) && pathErr.Path == name, err)
	}
	text, err := fsys.ReadLink("root/d/up")
	assert.NilError(t, err)
	assert.Equal(t, text, "../../../f")
	_, err = fsys.ReadLink("f")
	assert.ErrorIs(t, err, fs.ErrInvalid)
}

func TestStackFSStaysInsideALayerThatChanges(t *testing.T) {
	outside := t.TempDir()
	assert.NilError(t, os.Mkdir(outside+"/e", 0o755))
	assert.NilError(t, os.WriteFile(outside+"/e/secret", nil, 0o644))
	s := ownStack(t, whiteout.Flat, "d/e/")
	fsys := s.openFS()
	_, err := fsys.Stat("d/e")
	assert.NilError(t, err)
	shell(t, s.lowers[0], "mv d moved; ln -s "+outside+" d")
	_, err = fsys.Open("d/e/secret")
	assert.ErrorIs(t, err, whiteout.ErrChanged)
}

func TestStackFSGivesOwnersAndXattrs(t *testing.T) {
	testenv.NeedRoot(t)
	s := newStack(t, whiteout.Overlay)
	s.push("f uid=7 gid=8 mode=6750 x:security.capability=" + capability + " x:trusted.overlay.opaque=y, null char=1:3")
	fsys := s.openFS()
	info, err := fsys.Stat("f")
	assert.NilError(t, err)
	assert.Equal(t, info.Mode(), fs.ModeSetuid|fs.ModeSetgid|0o750)
	h, err := tar.FileInfoHeader(info, "")
	assert.NilError(t, err)
	assert.Equal(t, [2]int{h.Uid, h.Gid}, [2]int{7, 8})
	assert.DeepEqual(t, h.PAXRecords, map[string]string{"SCHILY.xattr.security.capability": capability, "SCHILY.xattr.trusted.overlay.opaque": "y"})
}

func TestStackFSAfterClose(t *testing.T) {
	fsys := ownStack(t, whiteout.AUFS, "f data=1").openFS()
	file, err := fsys.Open("f")
	assert.NilError(t, err)
	defer file.Close()
	dir, err := fsys.Open(".")
	assert.NilError(t, err)
	assert.NilError(t, fsys.Close())

	data, err := io.ReadAll(file)
	assert.NilError(t, err)
	assert.Equal(t, string(data), "1")
	_, err = dir.(fs.ReadDirFile).ReadDir(0)
	assert.ErrorIs(t, err, fs.ErrClosed)
	for _, closed := range []*whiteout.StackFS{fsys, {}} {
		_, err = closed.Open("f")
		assert.ErrorIs(t, err, fs.ErrClosed)
		assert.NilError(t, closed.Close())
	}
}

func TestStackFSIsSafeForConcurrentUse(t *testing.T) {
	const layers, readers = 20, 4
	s := ownStack(t, whiteout.OverlayUser)
	for i := range layers {
		s.push(fmt.Sprintf("shared/%d/, shared/%[1]d/f mode=400 data=%[1]d x:user.k=v", i))
	}
	fsys := s.openFS()
	var group sync.WaitGroup
	for range readers {
		group.Add(1)
		go func() {
			defer group.Done()
			for i := range 5 * layers {
				name := fmt.Sprintf("shared/%d/f", i%layers)
				data, err := fs.ReadFile(fsys, name)
				assert.Check(t, err == nil && string(data) == fmt.Sprint(i%layers), "%s: %q, %v", name, data, err)
				info, err := fsys.Stat(name)
				assert.Check(t, err == nil && info.Mode() == 0o400, "%s: %v, %v", name, info, err)
				entries, err := fs.ReadDir(fsys, "shared")
				assert.Check(t, err == nil && len(entries) == layers, err)
			}
		}()
	}
	group.Wait()
}
