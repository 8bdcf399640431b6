package dirfd

import "golang.org/x/sys/unix"

// HasCapability reports whether this thread has a CAP_* capability in its own user
// namespace.
func HasCapability(capability int) bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[capability/32].Effective&(1<<(capability%32)) != 0
}
