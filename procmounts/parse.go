package procmounts

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/unionkit/unionkit/internal/mountsys"
)

// Parse reads a mount table in the format of /proc/PID/mountinfo or of
// /proc/mounts, as its first line shows. The latter has only Source, Mountpoint,
// FSType and one list of options, which goes into both Options and VFSOptions.
//
// Lines may be of any length and may end in CRLF, and columns may be aligned with
// spaces or tabs. A malformed line is an error that gives its number.
func Parse(r io.Reader) ([]*Info, error) { return withStack(parse(r, blanks+"\r\n")) }

// parse drops the characters of lineEnd from the end of each line.
func parse(r io.Reader, lineEnd string) ([]*Info, error) {
	var (
		mounts    []*Info
		parseLine func(line string) (*Info, error)
	)
	lines := bufio.NewReaderSize(r, 64<<10)
	for number, atEnd := 1, false; !atEnd; number++ {
		line, err := lines.ReadString('\n')
		atEnd = err == io.EOF
		if err != nil && !atEnd {
			return nil, fmt.Errorf("read mount table: %w", err)
		}
		if number == 1 {
			line = strings.TrimPrefix(line, byteOrderMark)
		}
		line = strings.TrimRight(line, lineEnd)
		if line == "" {
			continue
		}
		if parseLine == nil {
			if atEnd && strings.Contains(line, "\r") {
				return nil, errors.New("mount table has a carriage return but no line feed; end its lines with LF or CRLF")
			}
			parseLine = parserFor(line)
		}
		info, err := parseLine(line)
		if err != nil {
			return nil, fmt.Errorf("mount table, line %d (%.80q): %w", number, line, err)
		}
		mounts = append(mounts, info)
	}
	return mounts, nil
}

const (
	// blanks separate fields. The kernel escapes both in paths, types and sources,
	// but other white space it writes as it is.
	blanks        = " \t"
	byteOrderMark = "\uFEFF"
)

// cutField returns the first field of text and all that follows it, starting with
// the blanks in between.
func cutField(text string) (field, rest string) {
	text = strings.TrimLeft(text, blanks)
	end := strings.IndexAny(text, blanks)
	if end < 0 {
		return text, ""
	}
	return text[:end], text[end:]
}

// cutLastField is cutField from the other end.
func cutLastField(text string) (rest, field string) {
	text = strings.TrimRight(text, blanks)
	start := strings.LastIndexAny(text, blanks) + 1
	return text[:start], text[start:]
}

// parserFor goes by the second field, which is a number or a mount point.
func parserFor(line string) func(string) (*Info, error) {
	first, rest := cutField(line)
	second, _ := cutField(rest)
	if strings.HasPrefix(first, "/") || strings.HasPrefix(second, "/") {
		return parseMounts
	}
	return parseMountinfo
}

// isOptions reports whether text starts as the kernel starts every list of options.
func isOptions(text string) bool {
	first, _, _ := strings.Cut(text, ",")
	return first == "rw" || first == "ro"
}

// parseMountinfo reads "ID PARENT MAJOR:MINOR ROOT MOUNTPOINT OPTIONS", any
// optional fields, and then "- TYPE SOURCE OPTIONS".
func parseMountinfo(line string) (*Info, error) {
	var leading [6]string
	for i := range leading {
		leading[i], line = cutField(line)
	}
	if leading[5] == "" {
		return nil, errors.New("too few fields")
	}
	major, minor, _ := strings.Cut(leading[2], ":")
	numbers, err := parseNumbers(leading[0], leading[1], major, minor)
	if err != nil {
		return nil, err
	}
	var optional []string
	field, line := cutField(line)
	for field != "-" && field != "" {
		if isOptions(field) {
			return nil, errors.New(`too many fields before the options; write a space in a path as \040`)
		}
		optional = append(optional, field)
		field, line = cutField(line)
	}
	fsType, line := cutField(line)
	source, options := cutSource(line)
	if options == "" {
		return nil, errors.New(`no "-" followed by type, source and options`)
	}
	return &Info{
		ID:         numbers[0],
		Parent:     numbers[1],
		Major:      numbers[2],
		Minor:      numbers[3],
		Root:       mountsys.UnescapeOctal(leading[3]),
		Mountpoint: mountsys.UnescapeOctal(leading[4]),
		Options:    leading[5],
		Optional:   strings.Join(optional, " "),
		FSType:     mountsys.UnescapeOctal(fsType),
		Source:     mountsys.UnescapeOctal(source),
		VFSOptions: options,
	}, nil
}

// cutSource splits " SOURCE OPTIONS". The source can be empty, which the kernel
// shows as two spaces, and some filesystems leave spaces in their options. So after
// a wide gap, a field is the source only if options follow it.
func cutSource(text string) (source, options string) {
	source, options = cutField(text)
	options = strings.TrimLeft(options, blanks)
	both := strings.TrimLeft(text, blanks)
	gap := len(text) - len(both)
	if gap == 2 && options == "" || gap >= 2 && isOptions(source) && !isOptions(options) {
		return "", both
	}
	return source, options
}

// parseMounts reads "SOURCE MOUNTPOINT TYPE OPTIONS 0 0".
func parseMounts(line string) (*Info, error) {
	source, rest := cutField(line)
	mountpoint, afterMountpoint := cutField(rest)
	// No type starts with a slash, so an empty source can be told from indentation.
	if strings.ContainsAny(line[:1], blanks) && !strings.HasPrefix(mountpoint, "/") {
		source, mountpoint, afterMountpoint = "", source, rest
	}
	fsType, rest := cutField(afterMountpoint)
	rest, pass := cutLastField(rest)
	rest, frequency := cutLastField(rest)
	options := strings.Trim(rest, blanks) // which can have spaces within
	if options == "" {
		return nil, errors.New("too few fields")
	}
	if _, err := parseNumbers(frequency, pass); err != nil {
		return nil, err
	}
	return &Info{
		Source:     mountsys.UnescapeOctal(source),
		Mountpoint: mountsys.UnescapeOctal(mountpoint),
		FSType:     mountsys.UnescapeOctal(fsType),
		Options:    options,
		VFSOptions: options,
	}, nil
}

func parseNumbers(fields ...string) ([]int, error) {
	numbers := make([]int, len(fields))
	for i, field := range fields {
		n, err := strconv.ParseUint(field, 10, 31)
		if err != nil {
			return nil, fmt.Errorf("%.20q is not a number", field)
		}
		numbers[i] = int(n)
	}
	return numbers, nil
}
