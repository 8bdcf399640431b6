package main

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/containerd/v2/core/mount"
	containerd "github.com/containerd/containerd/v2/pkg/archive"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	buildkit "github.com/moby/buildkit/util/overlay"

	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

// differ writes its tar to tmpfs.
func (b *bench) differ(name string, write func(out *os.File) error) contender {
	file := b.memory + "/diff.tar"
	return contender{name, func(t *trial) error {
		err := withOutput(file, func(out *os.File) error { return t.time(func() error { return write(out) }) })
		if err == nil && t.verify {
			err = withInput(file, t.describeBlob)
		}
		return errors.Join(err, os.Remove(file))
	}}
}

func (t *trial) describeBlob(blob *os.File) error {
	plain, err := compression.DecompressStream(blob)
	if err != nil {
		return err
	}
	defer plain.Close()
	info, err := blob.Stat()
	if err != nil {
		return err
	}
	if plain.GetCompression() != compression.Uncompressed {
		t.size = info.Size()
	}
	t.result, err = describeTar(plain)
	return err
}

func (b *bench) ourDiffer(upper, lower string) contender {
	return b.differ("unionkit", func(out *os.File) error {
		_, err := whiteout.Diff(ctx, out, upper, whiteout.DiffOptions{Format: whiteout.Overlay, Lowers: []string{lower}})
		return err
	})
}

func (b *bench) diff() error {
	const small = "diff 200 entries"
	if !b.wants("diff "+b.trees()[0].name, "diff "+b.trees()[1].name, small) {
		return nil
	}
	dirs := []string{b.dir + "/0", b.dir + "/1"}
	for i, l := range b.trees() {
		defer os.RemoveAll(dirs[i])
		if err := unpacker(applyOurs).into(dirs[i], l.file("tar"), nil); err != nil {
			return err
		}
	}
	for i, l := range b.trees() {
		upper, lower := dirs[i], dirs[1-i]
		err := b.contest("diff "+l.name, 1, b.ourDiffer(upper, lower),
			b.differ("GNU tar", func(out *os.File) error {
				return command("tar", "-c", "--numeric-owner", "-f", out.Name(), "-C", upper, ".")
			}),
			b.differ("buildkit", func(out *os.File) error {
				return buildkit.WriteUpperdir(ctx, out, upper, []mount.Mount{{Type: "bind", Source: lower, Options: []string{"rbind", "ro"}}})
			}))
		if err != nil {
			return err
		}
	}
	return b.smallDiff(small, dirs[0])
}

func (b *bench) smallDiff(name, base string) (err error) {
	dir := b.dir + "/container"
	stack, target, err := newContainer(dir, []string{base})
	if err != nil {
		return err
	}
	if err := stack.Mount(ctx, target); err != nil {
		return err
	}
	defer func() {
		err = errors.Join(err, unionmount.Unmount(ctx, target, unionmount.UnmountOptions{}))
		if err == nil {
			err = os.RemoveAll(dir)
		}
	}()
	if err := makeChanges(target, stack); err != nil {
		return err
	}
	return b.contest(name, 2, b.ourDiffer(stack.Upper, base),
		b.differ("containerd", func(out *os.File) error { return containerd.WriteDiff(ctx, out, base, target) }))
}

// makeChanges rewrites, adds and deletes files all over the tree, until the upper
// directory has 200 entries.
func makeChanges(root string, stack overlay.Stack) error {
	const wanted, stride = 200, 40
	files := 0
	return filepath.WalkDir(root, func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		files++
		if files%stride != 0 {
			return nil
		}
		changes, err := whiteout.Changes(ctx, stack.Upper, whiteout.DiffOptions{Lowers: stack.Lowers})
		if err != nil || len(changes.Changes) >= wanted {
			return cmp.Or(err, fs.SkipAll)
		}
		switch files / stride % 4 {
		case 0:
			return os.Remove(name)
		case 1:
			name += ".new"
		}
		when := time.Unix(1700000000, 0)
		return errors.Join(os.WriteFile(name, make([]byte, 4000), 0o644), os.Chtimes(name, when, when))
	})
}
