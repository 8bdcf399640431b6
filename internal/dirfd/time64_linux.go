//go:build !(386 || arm || mips || mipsle || ppc)

package dirfd

import "golang.org/x/sys/unix"

const (
	hasShortTimes  = false
	sysUtimensat64 = unix.SYS_UTIMENSAT
)
