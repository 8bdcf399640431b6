package unionmount

import (
	"io/fs"
	"os"
	"strings"

	pkgerrors "github.com/pkg/errors"
)

// DataOptions bounds a [Data].
type DataOptions struct {
	// PageSize is that of the machine that will mount. Zero means this one's.
	PageSize int
	// MaxEntries bounds the number of successful calls of Add and Extend, for
	// filesystems that parse into a table of fixed size. Zero means no bound.
	MaxEntries int
	// Label is an SELinux label for every file of the mount. It takes up bytes
	// but no entry, since the kernel removes it before the filesystem looks.
	Label string
}

// Data builds the data argument of one mount(2) for any filesystem, and refuses
// what would not reach the filesystem whole. It does not escape, since every
// filesystem has its own rules for that. The zero Data is empty, has no label
// and is bounded by this machine's page. A Data must not be copied once used.
type Data struct {
	opts    DataOptions
	text    strings.Builder
	entries int
}

// NewData returns a Data that holds only the label. A label that could end its
// own quotes, or a negative bound, is an error that matches [fs.ErrInvalid].
func NewData(opts DataOptions) (*Data, error) {
	if opts.PageSize < 0 || opts.MaxEntries < 0 {
		return nil, pkgerrors.Wrapf(fs.ErrInvalid, "page size %d, entry limit %d", opts.PageSize, opts.MaxEntries)
	}
	if strings.ContainsAny(opts.Label, "\"\x00") {
		return nil, pkgerrors.Wrapf(fs.ErrInvalid, "SELinux label %q has a quote or NUL", opts.Label)
	}
	d := &Data{opts: opts}
	if opts.Label != "" {
		// It goes first because SELinux pairs up quotes as it splits options,
		// so that one in a path would hide a label that came later.
		d.text.WriteString(`context="` + opts.Label + `"`)
	}
	if err := checkLength(d.text.Len(), d.pageSize()); err != nil {
		return nil, pkgerrors.Wrap(err, "SELinux label")
	}
	return d, nil
}

// Add appends an option, such as "index=off". If it does not fit, the error
// matches [ErrDataTooLong] and d is unchanged.
func (d *Data) Add(option string) error {
	if d.text.Len() == 0 {
		return d.put("", option)
	}
	return d.put(",", option)
}

// Extend is like Add but continues the last option, which must be a list:
// Extend(":", "/b") turns "lowerdir=/a" into "lowerdir=/a:/b".
func (d *Data) Extend(separator, element string) error {
	if d.entries == 0 {
		return pkgerrors.Wrapf(fs.ErrInvalid, "no option for %q to extend", element)
	}
	return d.put(separator, element)
}

func (d *Data) put(separator, entry string) error {
	// Either would end the data, or a list in it, without an error.
	if entry == "" || strings.Contains(separator+entry, "\x00") {
		return pkgerrors.Wrapf(fs.ErrInvalid, "mount option %q is empty or has a NUL", entry)
	}
	if d.opts.MaxEntries > 0 && d.entries == d.opts.MaxEntries {
		return pkgerrors.Wrapf(ErrDataTooLong, "more than %d entries", d.opts.MaxEntries)
	}
	if err := checkLength(d.text.Len()+len(separator)+len(entry), d.pageSize()); err != nil {
		return err
	}
	d.text.WriteString(separator)
	d.text.WriteString(entry)
	d.entries++
	return nil
}

func (d *Data) pageSize() int {
	if d.opts.PageSize == 0 {
		return os.Getpagesize()
	}
	return d.opts.PageSize
}

// String returns the data for [Call].
func (d *Data) String() string { return d.text.String() }

// A Call holds the arguments of one mount(2).
type Call struct {
	Source, Target, FSType string
	Flags                  uintptr // Linux's MS_* values
	Data                   string
}

// Do makes the call. If this machine's kernel would cut Data short, Do fails
// with [ErrDataTooLong] instead. Its errors are of type [*Error].
func (c Call) Do() error {
	const msRemount = 0x20
	op := "mount"
	if c.Flags&msRemount != 0 {
		op = "remount"
	}
	err := checkLength(len(c.Data), os.Getpagesize())
	if err == nil {
		err = mount(c)
	}
	if err != nil {
		return newError(op, c.Target, err)
	}
	return nil
}

// checkLength allows for the NUL that the kernel puts in the page's last byte.
func checkLength(length, pageSize int) error {
	if length >= pageSize {
		return pkgerrors.Wrapf(ErrDataTooLong, "%d bytes where %d are allowed", length, pageSize-1)
	}
	return nil
}
