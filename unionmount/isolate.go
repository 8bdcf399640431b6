package unionmount

// Propagation says which other mount namespaces see the mounts under a
// directory. See mount_namespaces(7).
type Propagation int

const (
	// Shared receives mounts and unmounts from the directory's parent mount, and sends
	// its own to the namespaces that are created afterwards.
	Shared Propagation = iota
	// Slave only receives them.
	Slave
	// Private neither sends nor receives them.
	Private
)

// IsolateDir makes dir, the directory that holds a driver's targets, a mount of
// its own with the given propagation. Call it at startup, before the first Get.
//
// For each layer of a new overlay the kernel scans all mounts attached to the
// layer's own mount. With the targets among them, each container slows down the
// next; on their own mount they cost nothing. So keep the layers outside dir.
//
// A new mount namespace starts with a copy of every mount, which keeps an upper
// directory in use after Unmount, so that its next mount is refused. With [Shared],
// the unmount also removes the copies, except in a namespace that has made its own
// private. Removing the target directory removes those too.
//
// If dir is a mount point already, as after a restart, only its propagation is
// set. If it is not, but has mounts under it, which a new mount would hide, the
// error matches EBUSY. [Unmount] or [Manager.Cleanup] of dir undoes it.
func IsolateDir(dir string, propagation Propagation) error {
	if err := isolateDir(dir, propagation); err != nil {
		return newError("isolate", dir, err)
	}
	return nil
}
