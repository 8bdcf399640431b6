package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/unionkit/unionkit/whiteout"
)

// The peers of these operations are our own Diff and Apply.

func (b *bench) export() error {
	for _, l := range b.bySize() {
		name := "export " + l.name
		err := b.unpacked(l, []string{name}, func(dir string) error {
			export := b.differ("unionkit", func(out *os.File) error {
				_, err := whiteout.Export(ctx, out, []string{dir}, commitOptions("tar"))
				return err
			})
			return b.contest(name, 2, export, b.committer("our Diff", dir, "tar"))
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) squash() error {
	const byCPU, listing = "squash, by CPU time", "squash changes"
	return b.unpacked(b.smallFiles, []string{byCPU, listing}, func(dir string) error {
		layers, opts := []string{dir}, whiteout.DiffOptions{}
		squash := b.differ("unionkit", func(out *os.File) error {
			_, err := whiteout.Squash(ctx, out, layers, opts)
			return err
		})
		export := b.differ("our Export", func(out *os.File) error {
			_, err := whiteout.Export(ctx, out, layers, opts)
			return err
		})
		sizing := func(name string, size func() (int64, error)) contender {
			return contender{name, func(t *trial) error {
				return t.time(func() error {
					bytes, err := size()
					t.result = fmt.Sprint(bytes)
					return err
				})
			}}
		}
		return errors.Join(
			b.contest(byCPU, 3, squash.byCPU(), export.byCPU()),
			b.contest(listing, 3,
				sizing("unionkit", func() (int64, error) {
					result, err := whiteout.SquashChanges(ctx, layers, opts)
					return result.Size, err
				}),
				sizing("our Squash, to nowhere", func() (int64, error) {
					result, err := whiteout.Squash(ctx, io.Discard, layers, opts)
					return result.Size, err
				})))
	})
}

func (b *bench) recipe() error {
	for _, l := range b.bySize() {
		withRecipe := func(dir string, blob *os.File, lowers []string) error {
			return l.pullOurs(whiteout.ApplyOptions{Recipe: new(bytes.Buffer)})(dir, blob, lowers)
		}
		err := b.contest("pull with recipe "+l.name, 1,
			b.unpacking("unionkit", l.file("gzip"), withRecipe),
			b.unpacking("our Apply without", l.file("gzip"), l.pullOurs(whiteout.ApplyOptions{})))
		if err := errors.Join(err, b.reassemble(l)); err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) reassemble(l layer) error {
	name, dir := "reassemble "+l.name, b.dir+"/unpacked"
	verifyName := "verify " + l.name
	if !b.wants(name, verifyName) {
		return nil
	}
	defer os.RemoveAll(dir)
	var recipe bytes.Buffer
	if err := l.pullOurs(whiteout.ApplyOptions{Recipe: &recipe}).into(dir, l.file("tar"), nil); err != nil {
		return err
	}
	reassemble := b.differ("unionkit", func(out *os.File) error {
		return whiteout.Reassemble(ctx, out, dir, bytes.NewReader(recipe.Bytes()))
	})
	bare := b.differ("our Diff, no digest", func(out *os.File) error {
		_, err := whiteout.Diff(ctx, out, dir, whiteout.DiffOptions{Format: whiteout.Overlay})
		return err
	})
	if err := b.contest(name, 2, reassemble, b.committer("our Diff", dir, "tar"), bare); err != nil {
		return err
	}
	pushed, err := os.Create(b.memory + "/pushed.tar") // whose pages later rounds reuse
	if err != nil {
		return err
	}
	defer os.Remove(pushed.Name())
	defer pushed.Close()
	checking := func(name string, check func() ([]whiteout.Damage, error)) contender {
		return contender{name, func(t *trial) error {
			return t.time(func() error {
				damage, err := check()
				t.result = fmt.Sprint(damage)
				return err
			})
		}}
	}
	return b.contest(verifyName, 2,
		checking("unionkit", func() ([]whiteout.Damage, error) {
			return whiteout.Verify(ctx, dir, bytes.NewReader(recipe.Bytes()), whiteout.ApplyOptions{})
		}),
		checking("our Reassemble, to tmpfs", func() ([]whiteout.Damage, error) {
			return nil, whiteout.Reassemble(ctx, io.NewOffsetWriter(pushed, 0), dir, bytes.NewReader(recipe.Bytes()))
		}),
		checking("our Reassemble, to nowhere", func() ([]whiteout.Damage, error) {
			return nil, whiteout.Reassemble(ctx, io.Discard, dir, bytes.NewReader(recipe.Bytes()))
		}))
}
