//go:build !cgo || exclude_graphdriver_btrfs

package podman

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/opencontainers/go-digest"
	"go.podman.io/storage"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/examples/internal/storetest"
	"github.com/unionkit/unionkit/internal/testenv"
)

var steps = []string{"pull", "push", "commit"}

// BenchmarkAgainstStock times each step on a Debian root in podman's store, with
// its own driver and with ours in turn, and prints the medians. Each iteration is one
// round, so give their number: -benchtime 7x. Both make their layers durable: ours
// by default, and the stock one with sync=filesystem.
func BenchmarkAgainstStock(b *testing.B) {
	testenv.NeedRoot(b)
	image := newImage(b)
	drivers := []string{stock, Name}
	dir := testenv.TempDir(b)
	stores := map[string]podmanStore{stock: openStore(b, dir+"/stock", stock, "sync=filesystem"), Name: openStore(b, dir+"/ours", Name)}
	times := map[string]stopwatch{stock: {}, Name: {}}
	for b.Loop() {
		for _, driver := range drivers {
			image.round(b, stores[driver], times[driver])
		}
		slices.Reverse(drivers)
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "%d MB, median (range) of %d\tstock\tunionkit\tratio\n", image.size/1e6, b.N)
	for _, step := range steps {
		theirs, theirText := times[stock].median(step)
		ours, ourText := times[Name].median(step)
		fmt.Fprintf(table, "%s\t%s\t%s\t%.2f\n", step, theirText, ourText, theirs/ours)
	}
	assert.NilError(b, table.Flush())
}

// A stopwatch has the seconds that each step took in each round.
type stopwatch map[string][]float64

func (w stopwatch) time(step string, work func()) {
	syscall.Sync() // so that no step pays for the one before
	start := time.Now()
	work()
	w[step] = append(w[step], time.Since(start).Seconds())
}

func (w stopwatch) median(step string) (float64, string) {
	sorted := slices.Sorted(slices.Values(w[step]))
	median := sorted[len(sorted)/2]
	return median, fmt.Sprintf("%.2f s (%.2f-%.2f)", median, sorted[0], sorted[len(sorted)-1])
}

// An image is one layer, as a file and as a registry would serve it.
type image struct {
	file    string
	size    int64
	gzipped []byte
	// A pull has hashed the layer before it reaches the store.
	digests storage.LayerOptions
}

func newImage(b *testing.B) image {
	file := storetest.DebianRoot(b)
	plain, err := os.ReadFile(file)
	assert.NilError(b, err)
	var gzipped bytes.Buffer
	w := gzip.NewWriter(&gzipped)
	_, err = w.Write(plain)
	assert.NilError(b, errors.Join(err, w.Close()))
	digests := storage.LayerOptions{OriginalDigest: digest.FromBytes(gzipped.Bytes()), UncompressedDigest: digest.FromBytes(plain)}
	return image{file, int64(len(plain)), gzipped.Bytes(), digests}
}

func (i image) round(b *testing.B, s podmanStore, watch stopwatch) {
	var pulled *storage.Layer
	watch.time("pull", func() {
		var err error
		pulled, _, err = s.store.PutLayer("", "", nil, "", false, &i.digests, bytes.NewReader(i.gzipped))
		assert.NilError(b, err)
	})
	watch.time("push", func() {
		assert.NilError(b, storetest.CheckPush(s, pulled.ID, i.digests.UncompressedDigest.String()))
	})

	// A container writes the same files again. A commit saves its diff in a file, and
	// adds that to the store as a layer.
	container, root := s.run(b, pulled.ID, nil)
	assert.NilError(b, os.Mkdir(root+"/copy", 0o755))
	assert.NilError(b, exec.Command("tar", "-xpf", i.file, "-C", root+"/copy").Run())
	blob, err := os.CreateTemp(b.TempDir(), "")
	assert.NilError(b, err)
	watch.time("commit", func() {
		diff, err := s.Push(container.LayerID)
		assert.NilError(b, err)
		size, err := io.Copy(blob, diff)
		assert.NilError(b, errors.Join(err, diff.Close()))
		assert.Assert(b, size > i.size*9/10)
		_, _, err = s.Pull(pulled.ID, io.NewSectionReader(blob, 0, size))
		assert.NilError(b, err)
	})
	assert.NilError(b, errors.Join(blob.Close(), os.Remove(blob.Name()), s.store.Wipe()))
}
