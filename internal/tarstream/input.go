package tarstream

import (
	"io"

	"github.com/unionkit/unionkit/internal/layer"
)

// input is the uncompressed tar on its way to the tar reader. It counts the bytes
// toward TotalBytes, and shows them to those who want them.
type input struct {
	bytes interface {
		ByteSource
		Close()
	}
	stream *Stream // bytes again, unless that seeks past what is skipped

	record io.Writer // gets every byte; may be nil
	copyTo io.Writer // gets what is skipped; may be nil

	offset, holes, limit int64
}

// expectFile refuses a file that would pass the limit before any of it is read.
// Its holes count too, since they cost as much as data to copy up or to commit.
func (in *input) expectFile(size, stored int64) error {
	if err := in.checkRoom(size); err != nil {
		return err
	}
	in.holes += size - stored
	return nil
}

func (in *input) checkRoom(n int64) error {
	if n > in.limit-in.offset-in.holes {
		return layer.OverLimit("TotalBytes", in.limit)
	}
	return nil
}

func (in *input) consume(data []byte) error {
	if err := in.checkRoom(int64(len(data))); err != nil {
		return err
	}
	in.offset += int64(len(data))
	if in.record == nil {
		return nil
	}
	_, err := in.record.Write(data)
	return err
}

func (in *input) Read(p []byte) (int, error) {
	n, readErr := in.bytes.Read(p)
	if err := in.consume(p[:n]); err != nil {
		return 0, err
	}
	return n, readErr
}

// Skip discards n bytes, or returns io.EOF if there are fewer.
func (in *input) Skip(n int64) error {
	if in.stream == nil {
		if err := in.bytes.Skip(n); err != nil {
			return err
		}
		err := in.checkRoom(n)
		in.offset += n
		return err
	}
	for n > 0 {
		data, err := in.stream.Take(n)
		if err != nil {
			return err
		}
		if err := in.consume(data); err != nil {
			return err
		}
		if in.copyTo != nil {
			if _, err := in.copyTo.Write(data); err != nil {
				return err
			}
		}
		n -= int64(len(data))
	}
	return nil
}
