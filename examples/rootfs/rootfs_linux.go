package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/unionkit/unionkit/examples/internal/sandbox"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
	"github.com/unionkit/unionkit/xattrscan"
)

const anyLoss = whiteout.LossOwners | whiteout.LossDevices | whiteout.LossXattrs

func main() {
	if os.Args[0] == initName {
		os.Exit(runInit(os.Args[1], os.Args[2:]))
	}
	opts := parseFlags()
	status, err := 0, sandbox.Enter()
	ctx := sandbox.Context()
	switch {
	// An export needs the namespace only to read the files whose modes deny their owner.
	case opts.export != "" && (err == nil || errors.Is(err, sandbox.ErrNoNamespace)):
		err = export(ctx, opts)
	case err == nil:
		status, err = run(ctx, opts)
	}
	sandbox.Exit(ctx, "rootfs", status, sandbox.StatusFailure, err)
}

// A job takes one image from its layers to a mounted root and back.
type job struct {
	options
	dir      string           // for temporary files
	scratch  *sandbox.Scratch // what can be mounted in dir; nil for -export
	progress io.Writer
}

func run(ctx context.Context, opts options) (status int, err error) {
	j := job{options: opts, progress: os.Stdout}
	if len(opts.command) > 0 {
		j.progress = os.Stderr
	}
	j.scratch, err = sandbox.NewScratch(ctx, "rootfs-")
	if err != nil {
		return 0, err
	}
	j.dir = j.scratch.Dir
	defer func() { err = errors.Join(err, sandbox.Remove(j.dir)) }()

	img, err := j.openImage(ctx)
	if err != nil {
		return 0, err
	}
	defer img.close()
	var out *output
	if opts.commit != "" { // now, so that a bad path does not waste COMMAND's work
		out, err = createOutput("commit", opts.commit)
		if err != nil {
			return 0, err
		}
		defer out.discard()
	}
	if err := j.scan(ctx, img); err != nil {
		return 0, err
	}
	stack, err := j.makeStack(ctx, img)
	if err != nil {
		return 0, err
	}
	status, err = j.use(ctx, stack, img)
	if err != nil || out == nil {
		return status, err
	}
	return status, j.commitChanges(ctx, stack, out)
}

func (j job) report(step string, since time.Time, format string, args ...any) {
	fmt.Fprintf(j.progress, "%-8s %s (%.1f ms)\n", step, fmt.Sprintf(format, args...), time.Since(since).Seconds()*1000)
}

func (j job) openImage(ctx context.Context) (img *image, err error) {
	start := time.Now()
	if j.image == "" {
		img, err = demoImage()
	} else {
		img, err = openImage(ctx, j.image, j.ref, j.dir)
		if err != nil {
			err = fmt.Errorf("image %s: %w", j.image, err)
		}
	}
	if err != nil {
		return nil, err
	}
	j.report("image", start, "%s, %d layers", img.name, len(img.layers))
	return img, nil
}

func (j job) scan(ctx context.Context, img *image) error {
	start, plain := time.Now(), 0
	err := img.eachLayer(func(i int, _ layer, r io.Reader) error {
		report, err := xattrscan.Scan(ctx, r, xattrscan.Options{StopEarly: true})
		switch {
		case err != nil:
		case report.CanDisableXattrs():
			plain++
		case report.Opaque:
			fmt.Fprintf(j.progress, "%8s layer %d needs xattrs: %q is opaque\n", "", i+1, report.OpaquePath)
		default:
			fmt.Fprintf(j.progress, "%8s layer %d needs xattrs: %q has some\n", "", i+1, report.XattrsPath)
		}
		return err
	})
	if err == nil {
		j.report("scan", start, "%d of %d layers need no xattrs", plain, len(img.layers))
	}
	return err
}

// unpack applies every layer to a directory of its own, or for Flat all to one, and
// returns those, topmost first. As in Docker, no layer changes the root directory itself.
func (j job) unpack(ctx context.Context, img *image, opts whiteout.ApplyOptions) ([]string, error) {
	start := time.Now()
	opts.Base, opts.NoSync = true, true // nothing here outlives the program
	var entries, size, irregularities int64
	var losses int
	apply := func(i int, l layer, r io.Reader) error {
		dir := filepath.Join(j.dir, strconv.Itoa(i+1))
		if opts.Format == whiteout.Flat {
			dir, opts.Lowers = filepath.Join(j.dir, "tree"), nil
		}
		opts.WantDigest = l.diffID
		result, err := whiteout.Apply(ctx, dir, r, opts)
		opts.Lowers, opts.Base = slices.Insert(opts.Lowers, 0, dir), false
		entries += result.Entries
		size += result.Size
		losses += len(result.Losses)
		irregularities += result.IrregularCount
		return err
	}
	err := img.eachLayer(apply)
	if len(img.layers) == 0 {
		err = apply(0, layer{}, strings.NewReader(""))
	}
	if err != nil {
		return nil, err
	}
	j.report("apply", start, "%d entries, %.1f MB, format %v", entries, float64(size)/1e6, opts.Format)
	if losses > 0 {
		fmt.Fprintf(j.progress, "%8s %d owners, devices or xattrs could not be stored here\n", "", losses)
	}
	if irregularities > 0 {
		fmt.Fprintf(j.progress, "%8s %d irregularities were tolerated\n", "", irregularities)
	}
	return opts.Lowers, nil
}

// makeStack unpacks the image and puts an empty upper directory on top.
func (j job) makeStack(ctx context.Context, img *image) (overlay.Stack, error) {
	stack := j.scratch.Settings
	if len(img.layers) > overlay.MaxLowers {
		return stack, fmt.Errorf("%w: the image has %d, and overlay takes %d",
			unionmount.ErrTooManyLayers, len(img.layers), overlay.MaxLowers)
	}
	opts := whiteout.ApplyOptions{Format: j.scratch.Format(), AllowLoss: whiteout.LossDevices}
	if opts.Format != whiteout.Overlay { // a user namespace has one id and no devices
		opts.AllowLoss = anyLoss
	}
	var err error
	stack.Lowers, err = j.unpack(ctx, img, opts)
	if err != nil {
		return stack, err
	}
	stack.Upper, stack.Work = filepath.Join(j.dir, "upper"), filepath.Join(j.dir, "work")
	stack.Volatile = stack.FUSEProgram == "" && j.scratch.Features.Volatile == nil // nothing here outlives the program
	if err := whiteout.NewUpper(ctx, stack.Upper, whiteout.ApplyOptions{Lowers: stack.Lowers, NoSync: true}); err != nil {
		return stack, err
	}
	return stack, os.Mkdir(stack.Work, 0o700)
}

// use mounts the stack for as long as it takes to run the command or show the tree.
func (j job) use(ctx context.Context, stack overlay.Stack, img *image) (status int, err error) {
	root := filepath.Join(j.dir, "root")
	if err := os.Mkdir(root, 0o755); err != nil {
		return 0, err
	}
	start := time.Now()
	if err := stack.Mount(ctx, root); err != nil {
		return 0, err
	}
	j.report("mount", start, "%d layers on %s", len(stack.Lowers), root)
	if len(j.command) > 0 {
		status, err = runCommand(ctx, root, img.env, j.command)
	} else {
		err = showTree(os.Stdout, root, j.image == "")
	}
	start = time.Now()
	if unmountErr := unionmount.Unmount(ctx, root, unionmount.UnmountOptions{}); unmountErr != nil {
		return 0, errors.Join(err, unmountErr)
	}
	j.report("unmount", start, "%s", root)
	return status, err
}

func (j job) commitChanges(ctx context.Context, stack overlay.Stack, out *output) error {
	start := time.Now()
	opts := whiteout.DiffOptions{Lowers: stack.Lowers, Compression: compressionFor(j.commit), Digest: true}
	result, err := whiteout.Diff(ctx, out.file, stack.Upper, opts)
	if err == nil {
		err = out.keep()
	}
	if err != nil {
		return fmt.Errorf("commit: %w", err)
	}
	for _, socket := range result.Sockets {
		fmt.Fprintf(j.progress, "%8s left out the socket %q\n", "", socket)
	}
	j.report("commit", start, "%d entries to %s, %s", result.Entries, j.commit, result.Digest)
	return nil
}
