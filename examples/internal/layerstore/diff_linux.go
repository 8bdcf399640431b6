package layerstore

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"

	"github.com/unionkit/unionkit/whiteout"
)

// Diff returns the tar that turns the layer from into the layer id. An empty from
// stands for an empty tree.
func (s *Store) Diff(ctx context.Context, id, from string, opts whiteout.DiffOptions) (io.ReadCloser, error) {
	l, err := s.Load(id)
	if err != nil {
		return nil, err
	}
	return pipe(func(w io.Writer) error {
		return s.compare(ctx, l, from, opts, func(dir string, opts whiteout.DiffOptions) error {
			_, err := whiteout.Diff(ctx, w, dir, opts)
			return err
		})
	}), nil
}

// Changes lists what Diff would write, but for the root, which neither project lists.
func (s *Store) Changes(ctx context.Context, id, from string, opts whiteout.DiffOptions) (whiteout.ChangesResult, error) {
	var result whiteout.ChangesResult
	l, err := s.Load(id)
	if err != nil {
		return result, err
	}
	err = s.compare(ctx, l, from, opts, func(dir string, opts whiteout.DiffOptions) (err error) {
		result, err = whiteout.Changes(ctx, dir, opts)
		return err
	})
	result.Changes = slices.DeleteFunc(result.Changes, func(c whiteout.Change) bool { return c.Path == "." })
	return result, err
}

// compare calls diff with the directory and options that compare l with the layer
// from. Against its parent that is the layer's own directory. Against any other
// layer, both are mounted and compared as whole trees.
func (s *Store) compare(ctx context.Context, l Layer, from string, opts whiteout.DiffOptions, diff func(string, whiteout.DiffOptions) error) error {
	if s.Flush != nil && exists(l.Target) {
		if err := s.Flush(ctx, l.Target); err != nil {
			return err
		}
	}
	if from == l.Parent {
		opts.Format, opts.FUSE, opts.Lowers = s.Format, s.FUSE, l.Lowers
		return diff(l.Diff, opts)
	}
	opts.Format = whiteout.Flat
	return s.view(ctx, l, func(newTree string) error {
		if from == "" {
			return diff(newTree, opts)
		}
		old, err := s.Load(from)
		if err != nil {
			return err
		}
		return s.view(ctx, old, func(oldTree string) error {
			opts.Lowers = []string{oldTree}
			return diff(newTree, opts)
		})
	})
}

// view shows l as a whole tree while use runs. If l is not mounted, it does so in a
// place of its own, where it cannot be mistaken for a container's mount.
func (s *Store) view(ctx context.Context, l Layer, use func(root string) error) error {
	mounted, err := l.Mounted()
	if err != nil {
		return err
	}
	if mounted {
		if err := s.Get(ctx, l, s.ReadOnly(l.Stack()), false); err != nil {
			return err
		}
		err := use(l.Target)
		return errors.Join(err, s.Put(context.WithoutCancel(ctx), l.ID))
	}
	temp, err := s.NewTemp()
	if err != nil {
		return err
	}
	root := temp.mountPoint()
	err = os.Mkdir(root, 0o700)
	if err == nil {
		err = s.ReadOnly(l.Stack()).Mount(ctx, root)
	}
	if err == nil {
		err = use(root)
	}
	return errors.Join(err, temp.Remove(ctx))
}

// pipe returns a reader of what write writes, and of its error.
func pipe(write func(io.Writer) error) io.ReadCloser {
	r, w := io.Pipe()
	p := pipeReader{r, make(chan struct{})}
	go func() {
		defer close(p.done)
		w.CloseWithError(write(w))
	}()
	return p
}

type pipeReader struct {
	*io.PipeReader
	done chan struct{}
}

// Close waits for the writer, so that the caller can go on to remove the layer.
func (p pipeReader) Close() error {
	err := p.PipeReader.Close()
	<-p.done
	return err
}
