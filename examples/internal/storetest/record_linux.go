package storetest

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/record"
)

// RecordsStayHidden has the stock driver mount and commit a container whose every
// directory has unionkit's record. layers is a pattern for them, relative to dir.
func RecordsStayHidden(t *testing.T, dir, layers string, ours, stock Opener) {
	s := ours(t, dir)
	base := Pull(t, s, "", "./", "gone", "kept data=1", "old")
	top := Pull(t, s, base.ID, ".wh.old")
	s.Create(t, "container", top.ID)
	assert.NilError(t, os.WriteFile(s.Start(t, "container")+"/first", nil, 0o644))
	s.Stop(t, "container")
	s.Close(t)

	recorded, err := filepath.Glob(filepath.Join(dir, layers))
	assert.NilError(t, err)
	assert.Assert(t, len(recorded) >= 3, recorded)
	for _, layer := range recorded {
		r, err := record.ReadPath(layer)
		assert.NilError(t, err)
		assert.Assert(t, r.Exists(), layer)
	}

	s = stock(t, dir)
	root := s.Start(t, "container")
	assert.NilError(t, errors.Join(os.Remove(root+"/gone"), os.WriteFile(root+"/second", nil, 0o644), os.Chmod(root, 0o750)))
	assert.DeepEqual(t, layertest.List(t, root), []string{"first", "kept", "second"})
	names := make([]byte, 4096)
	size, err := unix.Listxattr(root, names)
	assert.NilError(t, err)
	assert.Check(t, !strings.Contains(string(names[:size]), "unionkit"), "%q", names[:size])
	s.Stop(t, "container")

	commit := s.Commit(t, "container")
	assert.Check(t, is.DeepEqual(layertest.Names(t, commit), []string{"first", ".wh.gone", "second"}))
	assert.Check(t, !bytes.Contains(commit, []byte("unionkit")))
	assert.NilError(t, errors.Join(CheckPush(s, base.ID, base.DiffID), CheckPush(s, top.ID, top.DiffID)))
}
