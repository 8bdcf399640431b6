package layer

import "io"

// Write gives data, unless it is empty, to a caller's writer. It returns an error for
// a short write even if the writer does not.
func Write(w io.Writer, data []byte) error {
	if len(data) == 0 {
		return nil
	}
	n, err := w.Write(data)
	if err == nil && n < len(data) {
		return io.ErrShortWrite
	}
	return err
}
