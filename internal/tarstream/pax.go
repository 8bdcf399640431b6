package tarstream

import (
	"cmp"
	"strconv"
	"strings"
	"time"

	"github.com/unionkit/unionkit/internal/layer"
)

const sparsePrefix = "GNU.sparse."

// parseRecords splits "LENGTH KEY=VALUE\n" records, LENGTH counting itself.
func parseRecords(text string) ([]PAXRecord, error) {
	// Growing the slice would take several times its final size.
	const shortestRecord = len("5 k=\n")
	records := make([]PAXRecord, 0, min(strings.Count(text, "\n"), len(text)/shortestRecord))
	for text != "" {
		digits, _, _ := strings.Cut(text, " ")
		length, err := strconv.Atoi(digits)
		if err != nil || length < len(digits)+2 || length > len(text) || text[length-1] != '\n' {
			return nil, layer.Damaged("a PAX record has the wrong length")
		}
		key, value, ok := strings.Cut(text[len(digits)+1:length-1], "=")
		if !ok || key == "" || strings.Contains(key, "\x00") {
			return nil, layer.Damaged("a PAX record has no valid key")
		}
		records = append(records, PAXRecord{key, value})
		text = text[length:]
	}
	return records, nil
}

// takeRecords moves records into the header and returns those about holes. It
// reuses the slice. An empty value leaves a field as the plain header has it.
func (h *Header) takeRecords(records []PAXRecord) (sparse []PAXRecord, err error) {
	plain := *h
	h.Records = records[:0]
	for _, record := range records {
		value := record.Value
		switch record.Key {
		case "path":
			h.Name = cmp.Or(value, plain.Name)
		case "linkpath":
			h.Link = cmp.Or(value, plain.Link)
		case "uname":
			h.User = cmp.Or(value, plain.User)
		case "gname":
			h.Group = cmp.Or(value, plain.Group)
		case "uid":
			h.UID, err = numberOr(value, plain.UID)
		case "gid":
			h.GID, err = numberOr(value, plain.GID)
		case "size":
			h.Size, err = numberOr(value, plain.Size)
		case "mtime":
			h.ModTime, err = timeOr(value, plain.ModTime)
		case "atime":
			h.AccessTime, err = timeOr(value, plain.AccessTime)
		case "ctime": // cannot be set
		default:
			if strings.HasPrefix(record.Key, sparsePrefix) {
				sparse = append(sparse, record)
			} else {
				h.Records = append(h.Records, record)
			}
		}
		if err != nil {
			return nil, layer.Damaged("the PAX record " + record.Key + " is invalid")
		}
	}
	if h.Size < 0 {
		return nil, layer.Damaged("the size is negative")
	}
	return sparse, nil
}

func numberOr(value string, plain int64) (int64, error) {
	if value == "" {
		return plain, nil
	}
	return strconv.ParseInt(value, 10, 64)
}

func timeOr(value string, plain time.Time) (time.Time, error) {
	if value == "" {
		return plain, nil
	}
	whole, fraction, _ := strings.Cut(value, ".")
	seconds, err := strconv.ParseInt(whole, 10, 64)
	if err != nil || strings.Trim(fraction, "0123456789") != "" {
		return time.Time{}, strconv.ErrSyntax
	}
	var nanos int64
	for i := range 9 {
		nanos *= 10
		if i < len(fraction) {
			nanos += int64(fraction[i] - '0')
		}
	}
	if whole[0] == '-' {
		nanos = -nanos
	}
	return time.Unix(seconds, nanos), nil
}

func formatTime(t time.Time) string {
	sign, seconds, nanos := "", t.Unix(), t.Nanosecond()
	if nanos == 0 {
		return strconv.FormatInt(seconds, 10)
	}
	if seconds < 0 {
		sign, seconds, nanos = "-", -(seconds + 1), 1e9-nanos
	}
	text := strconv.AppendInt(append(make([]byte, 0, 32), sign...), seconds, 10)
	point := len(text)
	text = strconv.AppendInt(text, 1e9+int64(nanos), 10) // nine digits after a 1
	text[point] = '.'
	return strings.TrimRight(string(text), "0")
}

func appendRecord(out []byte, key, value string) []byte {
	rest := len(key) + len(value) + len(" =\n")
	length := rest + len(strconv.Itoa(rest))
	length = rest + len(strconv.Itoa(length))
	out = strconv.AppendInt(out, int64(length), 10)
	out = append(append(out, ' '), key...)
	out = append(append(out, '='), value...)
	return append(out, '\n')
}
