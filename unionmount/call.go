package unionmount

import (
	"os"

	pkgerrors "github.com/pkg/errors"
)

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
