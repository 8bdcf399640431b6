package procmounts

import (
	"bufio"
	"errors"
	"io"
	"slices"
	"strconv"
	"strings"

	pkgerrors "github.com/pkg/errors"

	"github.com/unionkit/unionkit/internal/octal"
)

// Parse reads a mount table in the format of /proc/PID/mountinfo or of
// /proc/mounts, as its first line shows. The latter has only Source, Mountpoint,
// FSType and one list of options, which goes into both Options and VFSOptions.
// Lines may be of any length. A malformed one is an error that gives its number.
func Parse(r io.Reader) ([]*Info, error) {
	var (
		mounts    []*Info
		parseLine func(fields []string) (*Info, error)
	)
	lines := bufio.NewReaderSize(r, 64<<10)
	for number, atEnd := 1, false; !atEnd; number++ {
		line, err := lines.ReadString('\n')
		if atEnd = err == io.EOF; err != nil && !atEnd {
			return nil, pkgerrors.Wrap(err, "read mount table")
		}
		if line = strings.TrimSuffix(line, "\n"); line == "" {
			continue
		}
		// Not strings.Fields: a source can be empty.
		fields := strings.Split(line, " ")
		if parseLine == nil {
			parseLine = parseMountinfo
			// Spaces in its options give a line of /proc/mounts more fields.
			if len(fields) == mountsFields || len(fields) > mountsFields && strings.HasPrefix(fields[1], "/") {
				parseLine = parseMounts
			}
		}
		info, err := parseLine(fields)
		if err != nil {
			return nil, pkgerrors.Wrapf(err, "mount table, line %d (%.80q)", number, line)
		}
		mounts = append(mounts, info)
	}
	return mounts, nil
}

const (
	mountsFields  = 6 // SOURCE MOUNTPOINT TYPE OPTIONS 0 0
	leadingFields = 6 // ID PARENT MAJOR:MINOR ROOT MOUNTPOINT OPTIONS
)

// parseMountinfo reads the leading fields, any optional ones, and then
// "- TYPE SOURCE OPTIONS".
func parseMountinfo(fields []string) (*Info, error) {
	if len(fields) < leadingFields {
		return nil, errors.New("too few fields")
	}
	rest := fields[leadingFields:]
	dash := slices.Index(rest, "-")
	if dash < 0 || len(rest) < dash+4 {
		return nil, errors.New(`no "-" followed by type, source and options`)
	}
	major, minor, _ := strings.Cut(fields[2], ":")
	numbers, err := parseNumbers(fields[0], fields[1], major, minor)
	if err != nil {
		return nil, err
	}
	return &Info{
		ID:         numbers[0],
		Parent:     numbers[1],
		Major:      numbers[2],
		Minor:      numbers[3],
		Root:       octal.Unescape(fields[3]),
		Mountpoint: octal.Unescape(fields[4]),
		Options:    fields[5],
		Optional:   strings.Join(rest[:dash], " "),
		FSType:     octal.Unescape(rest[dash+1]),
		Source:     octal.Unescape(rest[dash+2]),
		// Some filesystems leave spaces in their options unescaped.
		VFSOptions: strings.Join(rest[dash+3:], " "),
	}, nil
}

func parseMounts(fields []string) (*Info, error) {
	if len(fields) < mountsFields {
		return nil, errors.New("too few fields")
	}
	end := len(fields) - 2
	if _, err := parseNumbers(fields[end:]...); err != nil {
		return nil, err
	}
	options := strings.Join(fields[3:end], " ")
	return &Info{
		Source:     octal.Unescape(fields[0]),
		Mountpoint: octal.Unescape(fields[1]),
		FSType:     octal.Unescape(fields[2]),
		Options:    options,
		VFSOptions: options,
	}, nil
}

func parseNumbers(fields ...string) ([]int, error) {
	numbers := make([]int, len(fields))
	for i, field := range fields {
		n, err := strconv.ParseUint(field, 10, 31)
		if err != nil {
			return nil, pkgerrors.Errorf("%.20q is not a number", field)
		}
		numbers[i] = int(n)
	}
	return numbers, nil
}
