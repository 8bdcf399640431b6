package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/unionkit/unionkit/whiteout"
)

// export writes the image's tree as one tar. It mounts nothing.
func export(ctx context.Context, opts options) (err error) {
	j := job{options: opts, progress: os.Stderr} // the tar may go to /dev/stdout
	j.dir, err = os.MkdirTemp("", "rootfs-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, whiteout.Remove(context.WithoutCancel(ctx), j.dir)) }()
	img, err := j.openImage(ctx)
	if err != nil {
		return err
	}
	defer img.close()
	out, err := createOutput("export", j.export)
	if err != nil {
		return err
	}
	defer out.discard()

	// A Flat directory is plain files, which any user can make on any filesystem.
	applyOpts := whiteout.ApplyOptions{Format: whiteout.Flat, AllowLoss: anyLoss}
	if os.Geteuid() != 0 { // the user stands for the image's root
		applyOpts.UIDMap = []whiteout.IDMap{{HostID: uint32(os.Geteuid()), Size: 1}}
		applyOpts.GIDMap = []whiteout.IDMap{{HostID: uint32(os.Getegid()), Size: 1}}
	}
	layers, err := j.unpack(ctx, img, applyOpts)
	if err != nil {
		return err
	}
	start := time.Now()
	result, err := whiteout.Export(ctx, out.file, layers, whiteout.DiffOptions{
		Format:      applyOpts.Format,
		UIDMap:      applyOpts.UIDMap,
		GIDMap:      applyOpts.GIDMap,
		Compression: compressionFor(j.export),
		Digest:      true,
	})
	if err == nil {
		err = out.keep()
	}
	if err != nil {
		return fmt.Errorf("export: %w", err)
	}
	j.report("export", start, "%d entries to %s, %s", result.Entries, j.export, result.Digest)
	return nil
}
