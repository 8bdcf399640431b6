package dirfd

import "golang.org/x/sys/unix"

// ID tells an inode from all others, whatever its name.
type ID struct{ Dev, Ino uint64 }

// IDOf returns the ID in a status.
func IDOf(st *unix.Stat_t) ID {
	return ID{uint64(st.Dev), st.Ino} //nolint:unconvert // Dev has 32 bits on MIPS
}
