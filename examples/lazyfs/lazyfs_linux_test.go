package main

import (
	"bytes"
	"compress/bzip2"
	"compress/gzip"
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/examples/internal/sandbox"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

func TestMain(m *testing.M) {
	if os.Args[0] == walkerName {
		main()
	}
	testenv.Main(m)
}

func newScratch(t *testing.T) *sandbox.Scratch {
	t.Helper()
	testenv.NeedMount(t)
	if err := unix.Access("/dev/fuse", unix.R_OK|unix.W_OK); err != nil {
		testenv.Skip(t, "fuse", err.Error())
	}
	t.Setenv("TMPDIR", testenv.TempDir(t))
	scratch, err := sandbox.NewScratch(t.Context(), "")
	assert.NilError(t, err)
	return scratch
}

func index(t *testing.T, scratch *sandbox.Scratch, tars ...[]byte) ([]*layer, error) {
	t.Helper()
	var files []*os.File
	for i, data := range tars {
		name := filepath.Join(t.TempDir(), strconv.Itoa(i))
		assert.NilError(t, os.WriteFile(name, data, 0o644))
		file, err := os.Open(name)
		assert.NilError(t, err)
		t.Cleanup(func() { file.Close() })
		files = append(files, file)
	}
	return indexLayers(t.Context(), scratch, files)
}

func mount(t *testing.T, scratch *sandbox.Scratch, layers []*layer, xattrs policy) *union {
	t.Helper()
	u, err := mountUnion(t.Context(), scratch, layers, xattrs)
	assert.NilError(t, err)
	t.Cleanup(func() { assert.Check(t, u.close()) })
	return u
}

func never(*layer) bool { return false }

func TestOpaqueDirectoryKeepsXattrsOn(t *testing.T) {
	scratch := newScratch(t)
	for _, top := range [][]string{
		{"dir/.wh..wh..opq", "dir/new"},
		{"dir/new", ".wh.dir"},
		{"dir data=file", "dir/", "dir/new"},
	} {
		layers, err := index(t, scratch, layertest.Tar(t, "dir/", "dir/secret"), layertest.Tar(t, top...))
		assert.NilError(t, err)
		assert.Equal(t, layers[0].advice(), `xattrs on, since "dir" is opaque`)
		assert.Equal(t, layers[1].advice(), "xattrs off")
		assert.DeepEqual(t, layertest.List(t, mount(t, scratch, layers, asScanned).root+"/dir"), []string{"new"})
		assert.DeepEqual(t, layertest.List(t, mount(t, scratch, layers, never).root+"/dir"), []string{"new", "secret"})
	}
}

func TestWhiteoutsNeedNoXattrs(t *testing.T) {
	scratch := newScratch(t)
	layers, err := index(t, scratch,
		layertest.Tar(t, "dir/", "dir/gone", "dir/kept data=old"),
		layertest.Tar(t, "dir/.wh.gone", "new/.wh.nothing"))
	assert.NilError(t, err)
	assert.Equal(t, layers[0].advice(), "xattrs off")
	u := mount(t, scratch, layers, asScanned)
	assert.DeepEqual(t, layertest.List(t, u.root+"/dir"), []string{"kept"})
	assert.Check(t, is.Len(layertest.List(t, u.root+"/new"), 0))

	assert.NilError(t, os.Chmod(u.root+"/dir/kept", 0o600))
	copied, err := os.ReadFile(u.dir + "/upper/dir/kept")
	assert.NilError(t, err)
	assert.Equal(t, string(copied), "old")
}

func TestENOSYSStopsTheKernelAsking(t *testing.T) {
	const files = 100
	scratch := newScratch(t)
	var names []string
	for i := range files {
		names = append(names, "file"+strconv.Itoa(i))
	}
	layers, err := index(t, scratch, layertest.Tar(t, names...))
	assert.NilError(t, err)
	on, err := mount(t, scratch, layers, always).walk()
	assert.NilError(t, err)
	off, err := mount(t, scratch, layers, asScanned).walk()
	assert.NilError(t, err)
	assert.Check(t, on.xattr >= files, on.xattr)
	assert.Check(t, off.xattr <= 2, off.xattr) // one for getxattr, one for listxattr
}

func TestLayerCases(t *testing.T) {
	testenv.NeedRoot(t)
	scratch := newScratch(t)
	for _, c := range layertest.Cases(t) {
		t.Run(c.Name, func(t *testing.T) {
			layers, err := index(t, scratch, decompressed(c.Layers)...)
			if want, refused := cannotServe[c.Name]; refused || c.Error != nil {
				assert.ErrorContains(t, err, want)
				return
			}
			assert.NilError(t, err)
			layertest.Snapshot(t, mount(t, scratch, layers, always).root).Check(t, c.Tree)

			// With xattrs off, listing them fails, so the names are only counted.
			var names []string
			root := mount(t, scratch, layers, asScanned).root
			assert.NilError(t, filepath.Walk(root, func(name string, _ fs.FileInfo, err error) error {
				names = append(names, name)
				return err
			}))
			assert.Equal(t, len(names), len(c.Tree)+1, names)
		})
	}
}

// cannotServe has the reasons for refusing cases that can be unpacked.
var cannotServe = map[string]string{
	"char-device-0-0": "0:0 device",
	"sparse-gnu":      "sparse",
}

// decompressed leaves a layer as it is unless it is sound gzip, zstd or bzip2.
func decompressed(layers [][]byte) [][]byte {
	var plain [][]byte
	for _, layer := range layers {
		plain = append(plain, decompress(layer))
	}
	return plain
}

func decompress(layer []byte) []byte {
	decoder, _ := zstd.NewReader(bytes.NewReader(layer)) // fails only on bad options
	defer decoder.Close()
	readers := []io.Reader{decoder, bzip2.NewReader(bytes.NewReader(layer))}
	inflater, err := gzip.NewReader(bytes.NewReader(layer))
	if err == nil {
		readers = append(readers, inflater)
	}
	for _, r := range readers {
		data, err := io.ReadAll(r)
		if err == nil || errors.Is(err, gzip.ErrHeader) { // the second is junk after the last member
			return data
		}
	}
	return layer
}

// The skeletons must lead to the tree that the real tars unpack to.
func TestRandomStacksShowWhatApplyShows(t *testing.T) {
	testenv.NeedRoot(t)
	scratch := newScratch(t)
	for seed := range uint64(30) {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 0))
			flat := testenv.TempDir(t)
			var tars [][]byte
			for len(tars) < 3 {
				layer := layertest.Tar(t, layertest.RandomEntries(r, true)...)
				_, err := index(t, scratch, append(tars, layer)...)
				if errors.Is(err, whiteout.ErrDamaged) || errors.Is(err, unix.ELOOP) {
					continue
				}
				assert.NilError(t, err)
				_, err = whiteout.Apply(t.Context(), flat, bytes.NewReader(layer), whiteout.ApplyOptions{SharedStore: true, Format: whiteout.Flat})
				assert.NilError(t, err)
				tars = append(tars, layer)
			}
			layers, err := index(t, scratch, tars...)
			assert.NilError(t, err)
			assert.Equal(t, layertest.Snapshot(t, mount(t, scratch, layers, always).root).String(), layertest.Snapshot(t, flat).String())
		})
	}
}

func TestRun(t *testing.T) {
	scratch := newScratch(t)
	var out strings.Builder
	status, err := run(t.Context(), &out, "ls cache; cat etc/*; exit 3", nil)
	assert.NilError(t, err)
	assert.Equal(t, status, 3)
	assert.Equal(t, out.String(), "fresh\netc/new")

	small := scratch.Dir + "/small.tar"
	assert.NilError(t, writeTar(small, "a", "b"))
	_, err = run(t.Context(), &out, "", []string{small})
	assert.NilError(t, err)
	assert.Check(t, is.Regexp(`small.tar: xattrs off\n(.|\n)*CPU saved`, out.String()))
}

func TestImpliedParentsAndTheRoot(t *testing.T) {
	scratch := newScratch(t)
	layers, err := index(t, scratch,
		layertest.Tar(t, "./ mode=751", "f data=kept", "g/", "g/hidden"),
		layertest.Tar(t, "f/.wh.x", "f/deeper/.wh..wh..opq", "g data=file", "g/x"))
	assert.NilError(t, err)
	root := mount(t, scratch, layers, asScanned).root
	kept, err := os.ReadFile(root + "/f")
	assert.NilError(t, err)
	assert.Equal(t, string(kept), "kept")
	assert.DeepEqual(t, layertest.List(t, root+"/g"), []string{"x"})
	info, err := os.Stat(root)
	assert.NilError(t, err)
	assert.Equal(t, info.Mode(), fs.ModeDir|0o751)
}
