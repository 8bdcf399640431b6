package whiteout_test

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/unionkit/unionkit/whiteout"
)

// layerOf makes a layer of empty files that belong to the caller.
func layerOf(names ...string) io.Reader {
	var layer bytes.Buffer
	w := tar.NewWriter(&layer)
	for _, name := range names {
		check(w.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Uid: os.Geteuid(), Gid: os.Getegid()}))
	}
	check(w.Close())
	return &layer
}

func ExampleApply() {
	ctx, store := context.Background(), must(os.MkdirTemp("", "store"))
	defer os.RemoveAll(store)

	var lowers []string // topmost first
	for i, layer := range []io.Reader{layerOf("motd", "hosts"), layerOf(".wh.motd", "issue")} {
		dir := fmt.Sprint(store, "/", i)
		must(whiteout.Apply(ctx, dir, layer, whiteout.ApplyOptions{Format: whiteout.AUFS, Lowers: lowers, Base: i == 0}))
		lowers = append([]string{dir}, lowers...)
	}
	fmt.Println(must(os.ReadDir(lowers[0])))
	// Output: [- .wh..wh.unionkit - .wh.motd - issue]
}

func ExampleReassemble() {
	ctx, store := context.Background(), must(os.MkdirTemp("", "store"))
	defer os.RemoveAll(store)

	// Pull: keep the recipe beside the directory.
	var recipe bytes.Buffer
	opts := whiteout.ApplyOptions{Format: whiteout.AUFS, Base: true, Digest: true, Recipe: &recipe}
	pulled := must(whiteout.Apply(ctx, store+"/layer", layerOf("motd", ".wh.gone", "motd"), opts))

	// Push: the tar has the digest that it came with.
	pushed := sha256.New()
	check(whiteout.Reassemble(ctx, pushed, store+"/layer", &recipe))
	fmt.Println(fmt.Sprintf("sha256:%x", pushed.Sum(nil)) == pulled.Digest)
	// Output: true
}

func ExampleApply_filter() {
	ctx, store := context.Background(), must(os.MkdirTemp("", "store"))
	defer os.RemoveAll(store)

	withoutLogs := func(h *tar.Header) (keep bool, err error) {
		return !strings.HasSuffix(h.Name, ".log"), nil
	}
	opts := whiteout.ApplyOptions{Format: whiteout.Flat, Filter: withoutLogs}
	must(whiteout.Apply(ctx, store, layerOf("motd", "build.log"), opts))
	fmt.Println(must(os.ReadDir(store)))
	// Output: [- motd]
}

func ExampleDiff() {
	ctx, store := context.Background(), must(os.MkdirTemp("", "store"))
	defer os.RemoveAll(store)
	must(whiteout.Apply(ctx, store+"/upper", layerOf("issue", ".wh.motd"), whiteout.ApplyOptions{Format: whiteout.AUFS}))

	var layer bytes.Buffer
	result := must(whiteout.Diff(ctx, &layer, store+"/upper", whiteout.DiffOptions{Format: whiteout.AUFS}))
	fmt.Println(result.Entries, must(tar.NewReader(&layer).Next()).Name)
	// Output: 2 .wh.motd
}

func ExampleChanges() {
	ctx, store := context.Background(), must(os.MkdirTemp("", "store"))
	defer os.RemoveAll(store)
	lowers := []string{store + "/base"}
	must(whiteout.Apply(ctx, lowers[0], layerOf("hosts", "motd"), whiteout.ApplyOptions{Format: whiteout.AUFS, Base: true}))
	must(whiteout.Apply(ctx, store+"/upper", layerOf("hosts", "issue", ".wh.motd"), whiteout.ApplyOptions{Format: whiteout.AUFS, Lowers: lowers}))

	fmt.Println(must(whiteout.Changes(ctx, store+"/upper", whiteout.DiffOptions{Format: whiteout.AUFS, Lowers: lowers})).Changes)
	// Output: [{C hosts} {A issue} {D motd}]
}

func ExampleConvert() {
	ctx, store := context.Background(), must(os.MkdirTemp("", "store"))
	defer os.RemoveAll(store)
	must(whiteout.Apply(ctx, store+"/aufs", layerOf(".wh.motd"), whiteout.ApplyOptions{Format: whiteout.AUFS}))

	check(whiteout.Convert(ctx, store+"/overlay", store+"/aufs", whiteout.ConvertOptions{From: whiteout.AUFS, To: whiteout.OverlayUser}))
	fmt.Println(must(os.ReadDir(store + "/overlay")))
	// Output: [Dc motd]
}
