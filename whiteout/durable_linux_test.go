package whiteout_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

type disk struct {
	name, fsType string
	mkfs         []string
}

var (
	journaledDisks = []disk{{"ext4", "ext4", nil}, {"xfs", "xfs", nil}, {"btrfs", "btrfs", nil}}
	allDisks       = append([]disk{
		{"ext4 without a journal", "ext4", []string{"-O", "^has_journal"}}, {"ext4 with fast commits", "ext4", []string{"-O", "fast_commit"}},
	}, journaledDisks...)
)

func eachDisk(t *testing.T, disks []disk, test func(t *testing.T, store string)) {
	for _, d := range disks {
		t.Run(d.name, func(t *testing.T) {
			store := testenv.LoopDir(t, d.fsType, d.mkfs...)
			syncfs(t, store)
			test(t, store)
		})
	}
}

func syncfs(t *testing.T, dir string) {
	file := must(os.Open(dir))
	defer file.Close()
	assert.NilError(t, unix.Syncfs(int(file.Fd())))
}

// variedLayer has more files than stay open for flushing, and every kind of inode.
func variedLayer(t *testing.T) []byte {
	entries := []string{"d/ x:user.k=v", "large size=3000000", "hard hard=large", "pipe fifo", fmt.Sprintf("long link=%0200d", 0), "empty"}
	for i := range 100 {
		entries = append(entries, fmt.Sprintf("d/f%d size=%d x:user.n=%d", i, 1+i*97, i))
	}
	return layertest.Tar(t, entries...)
}

// postponedLayer has so many small files that some are flushed only at the end.
func postponedLayer(t *testing.T) []byte {
	var entries []string
	for i := range 400 {
		entries = append(entries, fmt.Sprintf("d%d/f%d data=%d", i/100, i, i))
	}
	return layertest.Tar(t, entries...)
}

// Each writer has the last word once, since a later call's flush would cover for it.
func TestPowerCutAfterTheCall(t *testing.T) {
	layer := variedLayer(t)
	apply := func(t *testing.T, dir string, opts whiteout.ApplyOptions) {
		opts.Base = true
		must(whiteout.Apply(t.Context(), dir, bytes.NewReader(layer), opts))
	}
	writers := map[string]func(t *testing.T, dir string){
		"absent, with a recipe": func(t *testing.T, dir string) {
			recipe := must(os.Create(dir + "/recipe"))
			defer recipe.Close()
			apply(t, dir+"/layer", whiteout.ApplyOptions{Format: whiteout.Overlay, Recipe: recipe})
		},
		"existing": func(t *testing.T, dir string) { apply(t, dir, whiteout.ApplyOptions{Format: whiteout.AUFS}) },
		"Flat, twice": func(t *testing.T, dir string) {
			must(whiteout.Apply(t.Context(), dir, bytes.NewReader(tarOf(t, "large data=old, d/f1 data=old")), whiteout.ApplyOptions{Format: whiteout.Flat}))
			apply(t, dir, whiteout.ApplyOptions{Format: whiteout.Flat})
		},
		"converted from what was not flushed": func(t *testing.T, dir string) {
			source := filepath.Dir(filepath.Dir(dir)) + "/source"
			apply(t, source, whiteout.ApplyOptions{Format: whiteout.AUFS, NoSync: true})
			assert.NilError(t, whiteout.Convert(t.Context(), dir+"/layer", source, whiteout.ConvertOptions{From: whiteout.AUFS, To: whiteout.Overlay, Base: true}))
		},
		"many files": func(t *testing.T, dir string) {
			must(whiteout.Apply(t.Context(), dir, bytes.NewReader(postponedLayer(t)), baseLayer))
		},
		"an upper": func(t *testing.T, dir string) {
			assert.NilError(t, whiteout.NewUpper(t.Context(), dir+"/upper", whiteout.ApplyOptions{Format: whiteout.AUFS, Base: true}))
		},
	}
	eachDisk(t, allDisks, func(t *testing.T, store string) {
		var checks []func()
		for name, write := range writers {
			assert.NilError(t, os.Mkdir(store+"/"+name, 0o700))
			syncfs(t, store)
			write(t, store+"/"+name)
			mountCopy := testenv.CopyDisk(t, store)
			want := layertest.Snapshot(t, store+"/"+name)
			checks = append(checks, func() {
				after := mountCopy()
				assert.Check(t, is.DeepEqual(layertest.Snapshot(t, after+"/"+name), want), name)
				unmount(t, filepath.Dir(after))
			})
		}
		unmount(t, filepath.Dir(store))
		for _, check := range checks {
			check()
		}
	})
}

func TestPowerCutDuringTheCall(t *testing.T) {
	layer := manyFiles(t)
	eachDisk(t, allDisks, func(t *testing.T, store string) {
		assert.NilError(t, os.Mkdir(store+"/existing", 0o755))
		syncfs(t, store)
		var mountCopy func() string
		halfway := func(act func()) whiteout.ApplyOptions {
			return whiteout.ApplyOptions{Format: whiteout.Overlay, Base: true, Filter: func(h *tar.Header) (bool, error) {
				if h.Name == "d19/f399" {
					act()
				}
				return true, nil
			}}
		}
		must(whiteout.Apply(t.Context(), store+"/absent", bytes.NewReader(layer), halfway(func() {
			must(whiteout.Apply(t.Context(), store+"/existing", bytes.NewReader(layer), halfway(func() {
				syncfs(t, store) // the worst that the kernel could write by itself
				mountCopy = testenv.CopyDisk(t, store)
			})))
		})))
		want := layertest.Snapshot(t, store).String()
		unmount(t, filepath.Dir(store))

		after := mountCopy()
		assert.ErrorIs(t, unix.Access(after+"/absent", unix.F_OK), fs.ErrNotExist)
		_, err := whiteout.Changes(t.Context(), after+"/existing", whiteout.DiffOptions{Format: whiteout.Overlay})
		assert.ErrorIs(t, err, whiteout.ErrUnfinished)
		for _, name := range []string{"/absent", "/existing"} {
			must(whiteout.Apply(t.Context(), after+name, bytes.NewReader(layer), halfway(func() {})))
		}
		assert.Equal(t, layertest.Snapshot(t, after).String(), want)
	})
}

// The kernel may write the neighbour's data by itself, but not at every try.
func TestPowerCutShowsThatNeighboursAreNotFlushed(t *testing.T) {
	data := bytes.Repeat([]byte("n"), 4<<20)
	for _, d := range journaledDisks {
		t.Run(d.name, func(t *testing.T) {
			for range 3 {
				store := testenv.LoopDir(t, d.fsType, d.mkfs...)
				assert.NilError(t, os.WriteFile(store+"/neighbour", data, 0o644))
				must(whiteout.Apply(t.Context(), store+"/layer", bytes.NewReader(postponedLayer(t)), baseLayer))
				want := layertest.Snapshot(t, store+"/layer")
				after := testenv.CutPower(t, store)
				assertEqualTrees(t, layertest.Snapshot(t, after+"/layer"), want)
				if survived, _ := os.ReadFile(after + "/neighbour"); !bytes.Equal(survived, data) {
					return
				}
			}
			t.Error("the neighbour's data was flushed")
		})
	}
}

func TestFlatKeepsTheOldFileOnAFullDisk(t *testing.T) {
	s := newStack(t, whiteout.Flat)
	testenv.Tmpfs(t, s.dir, "size=1m")
	s.push("small data=old, large data=old")
	filler := testenv.FillDisk(t, s.dir)
	before := s.tree().String()
	for _, entries := range []string{"small size=9000", "large size=900000"} {
		_, err := s.apply(tarOf(t, entries))
		assert.ErrorIs(t, err, unix.ENOSPC)
		assert.Equal(t, s.tree().String(), before)
	}
	assert.NilError(t, os.Remove(filler))
	s.push("small data=new")
	assert.Equal(t, s.tree().String(), "large data=old, small data=new")
}

func TestFlatHasOneWriterAtATime(t *testing.T) {
	dir, flat := testenv.TempDir(t)+"/flat", whiteout.ApplyOptions{Format: whiteout.Flat}
	var others []error
	first := flat
	first.Filter = func(*tar.Header) (bool, error) {
		_, err := whiteout.Apply(t.Context(), dir, bytes.NewReader(tarOf(t, "second")), flat)
		others = append(others, err, whiteout.Remove(t.Context(), dir))
		return true, nil
	}
	must(whiteout.Apply(t.Context(), dir, bytes.NewReader(tarOf(t, "first")), first))
	assert.Assert(t, errors.Is(others[0], whiteout.ErrInUse) && errors.Is(others[1], whiteout.ErrInUse), others)
	assert.DeepEqual(t, layertest.List(t, dir), []string{"first"})
}
