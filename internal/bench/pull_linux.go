package main

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"

	"github.com/containerd/containerd/v2/core/mount"
	containerd "github.com/containerd/containerd/v2/pkg/archive"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/klauspost/compress/gzip"

	"github.com/unionkit/unionkit/internal/compress"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/whiteout"
)

// A decompressor is one of the ways in which containerd opens a layer.
type decompressor func(layer io.Reader) (io.ReadCloser, error)

// withIgzip runs igzip for a gzip layer.
func withIgzip(layer io.Reader) (io.ReadCloser, error) { return compression.DecompressStream(layer) }

// withoutIgzip is what containerd does with a gzip layer when neither igzip nor pigz
// is installed. It decides that once for the whole process, so we cannot ask it to.
func withoutIgzip(layer io.Reader) (io.ReadCloser, error) {
	return gzip.NewReader(bufio.NewReaderSize(layer, 32<<10))
}

func inProcess(encoding string) decompressor {
	if encoding == "gzip" {
		return withoutIgzip
	}
	return withIgzip
}

func (l layer) checkDiffID(diffID string) error {
	if diffID != l.diffID {
		return fmt.Errorf("the DiffID is %s, and should be %s", diffID, l.diffID)
	}
	return nil
}

// pullOurs unpacks l with opts, and verifies its digest.
func (l layer) pullOurs(opts whiteout.ApplyOptions) unpacker {
	return func(dir string, blob *os.File, lowers []string) error {
		opts.Format, opts.Lowers, opts.Base, opts.Digest = whiteout.Overlay, lowers, len(lowers) == 0, true
		result, err := whiteout.Apply(ctx, dir, blob, opts)
		if err != nil {
			return err
		}
		return l.checkDiffID(result.Digest)
	}
}

// pullContainerd makes the calls that containerd's applier makes for an overlay snapshot.
func (l layer) pullContainerd(open decompressor) unpacker {
	return func(dir string, blob *os.File, lowers []string) error {
		plain, err := open(blob)
		if err != nil {
			return err
		}
		defer plain.Close()
		digest := sha256.New()
		hashed := io.TeeReader(plain, digest)
		if err := unpackContainerd(dir, hashed, lowers); err != nil {
			return err
		}
		_, err = io.Copy(io.Discard, hashed)
		return errors.Join(err, l.checkDiffID(fmt.Sprintf("sha256:%x", digest.Sum(nil))))
	}
}

func unpackContainerd(dir string, plain io.Reader, lowers []string) error {
	_, err := containerd.Apply(ctx, dir, plain, containerd.WithConvertWhiteout(containerd.OverlayConvertWhiteout), containerd.WithParents(lowers))
	return err
}

func pullPipeline(dir string, blob *os.File, _ []string) error {
	return shell(`igzip -dc "$1" | tar -xp --numeric-owner -C "$2"`, blob.Name(), dir)
}

func (b *bench) pullGzip(name string, l layer) error {
	return b.contest(name, 1,
		b.unpacking("unionkit", l.file("gzip"), l.pullOurs(whiteout.ApplyOptions{})),
		b.unpacking("containerd with igzip", l.file("gzip"), l.pullContainerd(withIgzip)),
		b.unpacking("igzip | tar, no digest", l.file("gzip"), pullPipeline))
}

func (b *bench) pull() error {
	for _, l := range b.bySize() {
		if err := b.pullGzip("pull gzip "+l.name, l); err != nil {
			return err
		}
	}
	return nil
}

// thenSync is how containerd makes a layer durable, if it is told to.
func (b *bench) thenSync(unpack unpacker) unpacker {
	return func(dir string, blob *os.File, lowers []string) error {
		return errors.Join(unpack(dir, blob, lowers), b.sync())
	}
}

func (b *bench) durablePull() error {
	for _, l := range b.bySize() {
		err := b.contest("durable pull "+l.name, 1,
			b.unpacking("unionkit", l.file("gzip"), l.pullOurs(whiteout.ApplyOptions{})),
			b.unpacking("containerd, not flushing", l.file("gzip"), l.pullContainerd(withIgzip)),
			b.unpacking("containerd, then syncfs", l.file("gzip"), b.thenSync(l.pullContainerd(withIgzip))))
		if err != nil {
			return err
		}
	}
	return nil
}

// besideNeighbour pulls a small layer just after another program has written much.
func (b *bench) besideNeighbour() error {
	const name = "durable pull beside a neighbour"
	if !b.wants(name) {
		return nil
	}
	blobs, dirty := b.memory+"/small", 512<<20
	if b.small {
		dirty = 1 << 20
	}
	defer os.RemoveAll(blobs)
	layers, err := deepImage(blobs, 1)
	if err != nil {
		return err
	}
	l, data := layers[0], bytes.Repeat([]byte{1}, dirty)
	with := func(name string, unpack unpacker) contender {
		return contender{name, func(t *trial) error {
			neighbour := b.dir + "/neighbour"
			if err := os.WriteFile(neighbour, data, 0o644); err != nil {
				return err
			}
			return errors.Join(b.unpacking(name, l.file("gzip"), unpack).run(t), os.Remove(neighbour))
		}}
	}
	return b.contest(name, 1,
		with("unionkit", l.pullOurs(whiteout.ApplyOptions{})),
		with("containerd, then syncfs", b.thenSync(l.pullContainerd(withoutIgzip))))
}

func (b *bench) inflate() error {
	for _, l := range b.bySize() {
		with := func(name string, inflate func(out io.Writer, blob *os.File) error) contender {
			return contender{name, func(t *trial) error {
				return withInput(l.file("gzip"), func(blob *os.File) error {
					if !t.verify {
						return t.time(func() error { return inflate(io.Discard, blob) })
					}
					digest := sha256.New()
					err := inflate(digest, blob)
					t.result = fmt.Sprintf("%x", digest.Sum(nil))
					return err
				})
			}}
		}
		if err := b.contest("inflate "+l.name, 1, with("unionkit", inflateOurs), with("igzip", inflateIgzip)); err != nil {
			return err
		}
	}
	return nil
}

func inflateOurs(out io.Writer, blob *os.File) error {
	plain, err := compress.NewReader(blob, 0)
	if err != nil {
		return err
	}
	_, err = io.Copy(out, plain)
	return err
}

func inflateIgzip(out io.Writer, blob *os.File) error {
	cmd := exec.Command("igzip", "-dc", blob.Name())
	if out != io.Discard { // or it writes to /dev/null, and pays for no pipe
		cmd.Stdout = out
	}
	return cmd.Run()
}

// deepPull leaves igzip out: a process for each layer would only slow containerd down.
func (b *bench) deepPull() error {
	name, peer, finish := "pull 120 layers ", "containerd", func(unpack unpacker) unpacker { return unpack }
	if b.fsType != "tmpfs" {
		name, peer, finish = "durable pull 120 layers ", "containerd, syncfs after each", b.thenSync
	}
	if !b.wants(name+"tar", name+"gzip") {
		return nil
	}
	blobs := b.memory + "/deep"
	defer os.RemoveAll(blobs)
	layers, err := deepImage(blobs, 120)
	if err != nil {
		return err
	}
	for _, encoding := range []string{"tar", "gzip"} {
		ours := func(l layer) unpacker { return l.pullOurs(whiteout.ApplyOptions{}) }
		theirs := func(l layer) unpacker { return finish(l.pullContainerd(inProcess(encoding))) }
		err := b.contest(name+encoding, 5, b.stacking("unionkit", layers, encoding, ours), b.stacking(peer, layers, encoding, theirs))
		if err != nil {
			return err
		}
	}
	return nil
}

// stacking unpacks each layer over the ones before it.
func (b *bench) stacking(name string, layers []layer, encoding string, pull func(layer) unpacker) contender {
	store := b.dir + "/store"
	return contender{name, func(t *trial) error {
		defer os.RemoveAll(store)
		if err := os.MkdirAll(store+"/root", 0o755); err != nil {
			return err
		}
		var lowers []string
		for i, l := range layers {
			dir := fmt.Sprint(store, "/", i)
			if err := t.time(func() error { return pull(l).into(dir, l.file(encoding), lowers) }); err != nil {
				return err
			}
			lowers = slices.Insert(lowers, 0, dir)
		}
		if !t.verify {
			return nil
		}
		err := overlay.Stack{Lowers: lowers}.Mount(ctx, store+"/root")
		if err != nil {
			return err
		}
		t.result, err = describeTree(store + "/root")
		return errors.Join(err, mount.Unmount(store+"/root", 0))
	}}
}
