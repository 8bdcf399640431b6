// Package procmounts says what is mounted in the calling thread's mount
// namespace, correctly while other mounts come and go.
//
// It asks the kernel about single mounts where it can (statx from Linux 5.8,
// statmount and listmount from 6.13) and otherwise reads the mount table, with
// no limit on the length of a line. Both ways give the same entries. Bind
// mounts, stacked mounts, empty sources, deleted sources and dead FUSE mounts
// all work, and no call waits for the server of the mount that it is asked
// about. Paths may be relative, and symlinks in them are followed.
//
// An answer is true of some moment during the call; nothing keeps it true
// afterwards. Kernels before 5.8 can drop entries from the table while others
// mount. The table is read again when a mount that must exist is missing, but a
// listing cannot notice the loss of a mount that nothing else points to.
// If the reads run out, or an aufs on the path is in maintenance mode, the error
// matches EAGAIN. If /proc is needed and not mounted, it matches
// [errors.ErrUnsupported].
//
// All functions are safe for concurrent use. [Parse] works on every system; the
// rest return [errors.ErrUnsupported] except on Linux.
package procmounts
