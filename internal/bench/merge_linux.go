package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/unionkit/unionkit/whiteout"
)

func (b *bench) merge() error {
	const deep, large = "merge 500 small layers", "merge large files"
	blobs, depth := b.memory+"/deep", 500
	if b.small {
		depth = 5
	}
	if !b.wants(deep, large) {
		return nil
	}
	defer os.RemoveAll(blobs)
	small, err := deepImage(blobs, depth)
	if err != nil {
		return err
	}
	return errors.Join(b.mergeLayers(deep, small), b.mergeLayers(large, []layer{b.largeFiles, small[0]}))
}

// mergeLayers takes the layers bottom first. Both contenders flush their result.
func (b *bench) mergeLayers(name string, layers []layer) error {
	store := b.dir + "/store"
	if !b.wants(name) {
		return nil
	}
	defer os.RemoveAll(store)
	if err := os.Mkdir(store, 0o700); err != nil {
		return err
	}
	var dirs []string
	for i, l := range layers {
		dir := fmt.Sprint(store, "/", i)
		if err := unpacker(applyOurs).into(dir, l.file("tar"), dirs); err != nil {
			return err
		}
		dirs = slices.Insert(dirs, 0, dir)
	}
	merged := store + "/merged"
	with := func(name string, merge func() error) contender {
		return contender{name, func(t *trial) error {
			err := t.time(merge)
			if err == nil && t.verify {
				t.result, err = describeTree(merged)
			}
			return errors.Join(err, whiteout.Remove(ctx, merged))
		}}
	}
	return b.contest(name, 1,
		with("unionkit", func() error { return whiteout.Merge(ctx, merged, dirs, whiteout.ConvertOptions{Base: true}) }),
		with("our Squash piped to Apply", func() error { return squashAndApply(merged, dirs) }))
}

func squashAndApply(dir string, layers []string) error {
	r, w := io.Pipe()
	defer r.Close()
	go func() {
		_, err := whiteout.Squash(ctx, w, layers, whiteout.DiffOptions{})
		w.CloseWithError(err)
	}()
	_, err := whiteout.Apply(ctx, dir, r, whiteout.ApplyOptions{Format: whiteout.Overlay, Base: true})
	return err
}
