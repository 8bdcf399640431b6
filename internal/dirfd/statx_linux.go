package dirfd

import (
	"time"

	"golang.org/x/sys/unix"
)

func (i Inode) statx(flags, mask int) (st unix.Statx_t, err error) {
	flags |= unix.AT_SYMLINK_NOFOLLOW | unix.AT_NO_AUTOMOUNT | unix.AT_EMPTY_PATH
	err = uninterrupted("statx", func() error { return unix.Statx(i.FD, i.Name, flags, mask, &st) })
	return st, err
}

// plainStat converts the result of statx to that of stat.
func plainStat(from *unix.Statx_t) unix.Stat_t {
	st := unix.Stat_t{
		Ino:    from.Ino,
		Mode:   uint32(from.Mode),
		Uid:    from.Uid,
		Gid:    from.Gid,
		Size:   int64(from.Size),
		Blocks: int64(from.Blocks),
		Atim:   nearestTimespec(time.Unix(from.Atime.Sec, int64(from.Atime.Nsec))),
		Mtim:   nearestTimespec(time.Unix(from.Mtime.Sec, int64(from.Mtime.Nsec))),
		Ctim:   nearestTimespec(time.Unix(from.Ctime.Sec, int64(from.Ctime.Nsec))),
	}
	assign(&st.Dev, unix.Mkdev(from.Dev_major, from.Dev_minor))
	assign(&st.Rdev, unix.Mkdev(from.Rdev_major, from.Rdev_minor))
	assign(&st.Nlink, uint64(from.Nlink))
	assign(&st.Blksize, uint64(from.Blksize))
	return st
}

// assign sets a field whose type depends on the architecture.
func assign[T int32 | int64 | uint32 | uint64](field *T, value uint64) { *field = T(value) }
