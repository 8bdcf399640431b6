package storetest

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
)

// A Store is podman's or moby's layer store, with one driver.
type Store interface {
	// Pull adds a layer on top of parent, which may be "".
	Pull(parent string, layer io.Reader) (id, diffID string, err error)
	// Push returns a layer's uncompressed tar.
	Push(id string) (io.ReadCloser, error)
	// Mount mounts a container on the layer until the test ends.
	Mount(t *testing.T, id string) (root string)
	DeleteLayer(t *testing.T, id string)

	// Create makes a container on the layer top, and the rest take its name.
	Create(t *testing.T, container, top string)
	Start(t *testing.T, container string) (root string)
	Stop(t *testing.T, container string)
	// Commit returns a tar of the container's changes.
	Commit(t *testing.T, container string) []byte
	Delete(t *testing.T, container string)

	Close(t testing.TB)
}

// CanReach reports whether a user of the group gid who owns nothing may pass through
// every directory that lies between top and path.
func CanReach(t *testing.T, gid uint32, top, path string) bool {
	for dir := filepath.Dir(path); dir != top; dir = filepath.Dir(dir) {
		var stat syscall.Stat_t
		assert.NilError(t, syscall.Stat(dir, &stat))
		search := uint32(0o001)
		if stat.Gid == gid {
			search = 0o010
		}
		if stat.Mode&search == 0 {
			return false
		}
	}
	return true
}

// A trip is how far a stack came.
type trip struct {
	top     string
	pulled  int      // layers, before the first that was refused
	pullErr error    // why that one was
	pushErr []error  // for each layer that was pulled
	pushed  []Pulled // those without an error
}

func travel(store Store, layers [][]byte) trip {
	var result trip
	for _, layer := range layers {
		id, diffID, err := store.Pull(result.top, bytes.NewReader(layer))
		if err != nil {
			result.pullErr = err
			break
		}
		result.top = id
		result.pulled++
		err = CheckPush(store, id, diffID)
		result.pushErr = append(result.pushErr, err)
		if err == nil {
			result.pushed = append(result.pushed, Pulled{id, diffID})
		}
	}
	return result
}

var errOtherBytes = errors.New("pushed other bytes than were pulled")

// CheckPush returns nil if the layer comes back with the given digest.
func CheckPush(store Store, id, diffID string) error {
	tar, err := store.Push(id)
	if err != nil {
		return err
	}
	defer tar.Close()
	hash := sha256.New()
	if _, err := io.Copy(hash, tar); err != nil {
		return err
	}
	pushed := fmt.Sprintf("sha256:%x", hash.Sum(nil))
	if pushed != diffID {
		return fmt.Errorf("%w: %s in place of %s", errOtherBytes, pushed, diffID)
	}
	return nil
}

// assertNoWorse checks that ours pulled and pushed whatever stock did.
func assertNoWorse(t *testing.T, ours, stock trip) {
	t.Helper()
	assert.Assert(t, ours.pulled >= stock.pulled, "only the stock driver pulls layer %d: %v", ours.pulled, ours.pullErr)
	assert.Assert(t, !errors.Is(errors.Join(ours.pushErr...), errOtherBytes), ours.pushErr)
	for i, stockErr := range stock.pushErr {
		if stockErr == nil {
			assert.NilError(t, ours.pushErr[i], "only the stock driver pushes layer %d", i)
		}
	}
}

// PullThenPush takes every layer case and, unless tests are short, a Debian root
// through both stores. It also checks the trees that ours mounts.
func PullThenPush(t *testing.T, ours, stock Store) {
	layerCases(t, ours, stock)
	if !testing.Short() {
		t.Run("Debian", func(t *testing.T) { debian(t, ours, stock) })
	}
}

func layerCases(t *testing.T, ours, stock Store) {
	var pulled, pushed [2]int
	for _, c := range layertest.Cases(t) {
		t.Run(c.Name, func(t *testing.T) {
			trips := [2]trip{travel(ours, c.Layers), travel(stock, c.Layers)}
			for i, trip := range trips {
				pulled[i] += trip.pulled
				for _, err := range trip.pushErr {
					if err == nil {
						pushed[i]++
					} else {
						t.Logf("%s cannot push: %v", [2]string{"ours", "the stock driver"}[i], err)
					}
				}
			}
			// moby's driver stops reading at the end marker, so it never sees the bad checksum.
			if c.Name == "error-gzip-checksum" {
				assert.Equal(t, trips[0].pulled, c.Error.Layer)
				return
			}
			assertNoWorse(t, trips[0], trips[1])
			// The drivers let overlay lose what it cannot hold, as the stock ones do.
			if trips[0].pullErr == nil && c.Error == nil && c.RefusedBy == nil {
				layertest.Snapshot(t, ours.Mount(t, trips[0].top)).Check(t, c.Tree)
			}
		})
	}
	t.Logf("ours pulled %d layers and pushed %d; the stock driver pulled %d and pushed %d", pulled[0], pushed[0], pulled[1], pushed[1])
	assert.Assert(t, pushed[1] > 0, "the stock driver pushed nothing, so nothing was compared")
}

func debian(t *testing.T, ours, stock Store) {
	layer, err := os.ReadFile(DebianRoot(t))
	assert.NilError(t, err)
	var trees []layertest.Tree
	for _, store := range []Store{ours, stock} {
		result := travel(store, [][]byte{layer})
		assert.NilError(t, result.pullErr)
		assert.NilError(t, result.pushErr[0])
		tree := layertest.Snapshot(t, store.Mount(t, result.top))
		root := tree["."]
		root.MTime = 0 // of the container's creation
		tree["."] = root
		trees = append(trees, tree)
	}
	assert.DeepEqual(t, trees[0], trees[1])
}

// PullAll pulls a stack, and returns the ids of the layers that can be pushed back.
func PullAll(store Store, layers [][]byte) (ids []string) {
	for _, layer := range travel(store, layers).pushed {
		ids = append(ids, layer.ID)
	}
	return ids
}
