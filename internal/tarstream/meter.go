package tarstream

import "github.com/unionkit/unionkit/internal/layer"

const endMarkerSize = 2 * BlockSize

// Meter is a sink that only encodes the headers and adds up the tar's size. It
// refuses a tar that is over Limits.HeaderBytes or Limits.TotalBytes.
type Meter struct {
	Limits *layer.Limits
	size   int64  // without the end marker
	header []byte // of the latest entry
}

// Add accounts for an entry, before any of its data is read.
func (m *Meter) Add(e *layer.Entry) error {
	h := headerOf(e)
	m.header = AppendHeader(m.header[:0], &h)
	if PAXSize(m.header) > m.Limits.HeaderBytes {
		return layer.OverLimit("HeaderBytes", m.Limits.HeaderBytes)
	}
	// One at a time, since a file's size can be close to the largest int64.
	for _, n := range [...]int64{int64(len(m.header)), h.Size, Padding(h.Size)} {
		if err := m.checkRoom(n); err != nil {
			return err
		}
		m.size += n
	}
	return nil
}

// Finish accounts for the end marker, for which Add has left room if it was called.
func (m *Meter) Finish() error { return m.checkRoom(0) }

func (m *Meter) checkRoom(n int64) error {
	if n > m.Limits.TotalBytes-endMarkerSize-m.size {
		return layer.OverLimit("TotalBytes", m.Limits.TotalBytes)
	}
	return nil
}

func headerOf(entry *layer.Entry) Header {
	e := entry.AsInTar()
	h := Header{
		Type: e.Type, Name: e.Path, Link: e.Link, Size: e.Size,
		Mode: int64(e.Mode), UID: int64(e.UID), GID: int64(e.GID), ModTime: e.ModTime,
		DevMajor: int64(e.DevMajor), DevMinor: int64(e.DevMinor),
	}
	// Also on a hard link: some extractors chown it, which clears capabilities.
	for _, x := range e.Xattrs {
		h.Records = append(h.Records, XattrRecord(x))
	}
	return h
}
