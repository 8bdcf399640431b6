package unpack

import (
	"bufio"
	"os"
	"runtime"
	"strconv"
	"strings"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/mountsys"
)

// FindMountBelow returns the path of some mount point below an open directory,
// without walking the tree. It returns "" if it finds none, which proves nothing:
// /proc may be missing, or a mount may come a moment later. It lets a caller
// refuse early what RemoveAll would refuse half way.
func FindMountBelow(dir int) string {
	path, err := os.Readlink(dirfd.Path(dir))
	if err != nil {
		return ""
	}
	for _, mountpoint := range mountpointsInTable(dir) {
		if mountsys.PathWithin(mountpoint, path) {
			return mountpoint
		}
	}
	return ""
}

// mountpointsInTable lists the children of dir's mount. The layer packages do not
// link procmounts, and need only two fields of each line.
func mountpointsInTable(dir int) []string {
	const parentField, mountpointField = 1, 4
	mount, err := dirfd.MountOf(dirfd.Inode{FD: dir})
	if err != nil {
		return nil
	}
	runtime.LockOSThread() // thread-self must outlive the read
	defer runtime.UnlockOSThread()
	table, err := os.Open("/proc/thread-self/mountinfo")
	if err != nil {
		return nil
	}
	defer table.Close()
	parent := strconv.FormatUint(uint64(mount), 10)
	var mountpoints []string
	lines := bufio.NewReader(table)
	for {
		line, err := lines.ReadString('\n')
		if err != nil {
			return mountpoints
		}
		fields := strings.SplitN(line, " ", mountpointField+2)
		if len(fields) > mountpointField && fields[parentField] == parent {
			mountpoints = append(mountpoints, strings.Clone(mountsys.UnescapeOctal(fields[mountpointField])))
		}
	}
}
