package podman

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

const reserveSize = 4 << 20

// manageReserve sets some space aside while the disk has plenty, and gives it up once
// the disk is full. podman rewrites its list of layers before it deletes one, so
// without that it could free nothing.
func manageReserve(home string) error {
	var disk unix.Statfs_t
	if err := unix.Statfs(home, &disk); err != nil {
		return &fs.PathError{Op: "statfs", Path: home, Err: err}
	}
	free := disk.Bavail * uint64(disk.Bsize)
	name := home + "/reserve"
	info, err := os.Stat(name)
	held := err == nil && info.Size() > 0
	switch {
	case held && free < reserveSize:
		return os.Truncate(name, 0) // XFS frees a deleted file only later
	case held || free < 4*reserveSize:
		return nil
	}
	file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	err = os.NewSyscallError("fallocate", unix.Fallocate(int(file.Fd()), 0, 0, reserveSize))
	return errors.Join(err, file.Close())
}
