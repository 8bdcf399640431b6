package whiteout

import (
	"context"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/unpack"
	"github.com/unionkit/unionkit/internal/view"
)

func removeLayer(ctx context.Context, dir string) error { return unpack.Remove(ctx, dir) }

func sweep(ctx context.Context, parent string) error { return unpack.Sweep(ctx, parent) }

func usage(ctx context.Context, dir string) (UsageResult, error) {
	if err := ctx.Err(); err != nil {
		return UsageResult{}, err
	}
	fd, err := dirfd.Open(unix.AT_FDCWD, dir, unix.O_PATH, 0)
	if err != nil {
		return UsageResult{}, err
	}
	defer unix.Close(fd)
	bytes, inodes, err := dirfd.Usage(ctx, fd)
	return UsageResult{Bytes: bytes, Inodes: inodes}, view.WithRemedy(err)
}
