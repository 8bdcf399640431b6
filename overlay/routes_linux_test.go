package overlay

import (
	"encoding/binary"
	"slices"
	"unsafe"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/mountsys"
)

// routes force each way of mounting. Where the kernel lacks one, the next serves.
var routes = map[string][]route{
	"best":           allRoutes(),
	"append":         {(*mounter).mountByAppending, (*mounter).mountByShortNames},
	"append as 6.7":  {refuseDetachedLayers, appendWithoutDescriptors, (*mounter).mountByShortNames},
	"mount(2) alone": {refuseDetachedLayers, (*mounter).mountInOneCall, (*mounter).mountByShortNames},
	"numbers":        {(*mounter).mountByShortNames},
}

// refuseDetachedLayers answers as kernels before 6.15 do to a layer on a mount
// that is not attached. It leaves any other stack to the next route.
func refuseDetachedLayers(m *mounter) error {
	table, err := mountinfo.GetMounts(nil)
	if err != nil {
		return err
	}
	for _, dir := range m.dirs {
		if !mountsys.PathWithin(dir.name, descriptorDir) {
			continue
		}
		point, err := mountsys.StatForTable(dir.name)
		if err != nil || !slices.ContainsFunc(table, func(info *mountinfo.Info) bool { return uint64(info.ID) == point.ID }) {
			return unix.EINVAL
		}
	}
	return errNoRoute
}

// appendWithoutDescriptors appends on a thread for which FSCONFIG_SET_FD fails,
// as it does before 6.15.
func appendWithoutDescriptors(m *mounter) error {
	// The low half of the second argument, in struct seccomp_data.
	commandOffset := uint32(24)
	if binary.NativeEndian.Uint16([]byte{0, 1}) == 1 {
		commandOffset += 4
	}
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: 0},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_FSCONFIG, Jf: 3},
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: commandOffset},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.FSCONFIG_SET_FD, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EBADF)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	return mountsys.RunInDir("/", func() error {
		_, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program)))
		if errno != 0 {
			return wrap(errno, "install a seccomp filter")
		}
		return m.mountByAppending()
	})
}
