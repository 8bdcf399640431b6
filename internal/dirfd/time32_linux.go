//go:build 386 || arm || mips || mipsle || ppc

package dirfd

import "golang.org/x/sys/unix"

const (
	// hasShortTimes says that the seconds of a unix.Timespec have 32 bits.
	hasShortTimes = true
	// sysUtimensat64 takes seconds of 64 bits. It came in Linux 5.1.
	sysUtimensat64 = unix.SYS_UTIMENSAT_TIME64
)
