package layertest

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"gotest.tools/v3/assert"
)

// Case is a folder of testdata/layer-cases, whose README explains the fields.
type Case struct {
	Name      string
	Layers    [][]byte // lowest first
	Tree      map[string]Expected
	Scan      []struct{ Xattrs, Opaque, Whiteouts bool }
	Error     *struct{ Layer int }
	RefusedBy []string `json:"refused_by"`
}

// Expected is one path of a case. A nil field is not compared.
type Expected struct {
	Type, Mode, SHA256, Link, Dev *string
	UID, GID                      *uint32
	MTime                         *int64
	SameInode                     *string `json:"same_inode"`
	Xattrs                        map[string][]byte
}

// Testdata returns the path of the module's testdata folder.
func Testdata(t testing.TB) string {
	t.Helper()
	// Relative, since a test that has dropped privilege may not pass the parents.
	for _, dir := range []string{"../testdata", "../../testdata", "../../../testdata"} {
		if _, err := os.Stat(dir + "/layer-cases"); err == nil {
			return dir
		}
	}
	t.Fatal("no testdata/layer-cases above the working directory")
	return ""
}

// Cases loads all layer cases.
func Cases(t testing.TB) (cases []Case) {
	t.Helper()
	files, err := filepath.Glob(Testdata(t) + "/layer-cases/*/case.json")
	assert.NilError(t, err)
	assert.Assert(t, len(files) > 0)
	for _, file := range files {
		c := Case{Name: filepath.Base(filepath.Dir(file))}
		text, err := os.ReadFile(file)
		assert.NilError(t, err)
		assert.NilError(t, json.Unmarshal(text, &c), file)
		layers, err := filepath.Glob(filepath.Dir(file) + "/[0-9].tar*")
		assert.NilError(t, err)
		for _, path := range layers {
			layer, err := os.ReadFile(path)
			assert.NilError(t, err)
			c.Layers = append(c.Layers, layer)
		}
		cases = append(cases, c)
	}
	return cases
}
