// Package overlay mounts a [Stack] of directories as Linux's overlayfs, and
// says what the kernel can do ([Probe], [Advisories]) and which layer format and
// settings to use ([Features.Recommend]). [Stack.MountOptions] and [ParseOptions]
// serve programs that pass mounts around as lists of options.
//
// Every stack of up to [MaxLowers] lowers mounts, whatever the length and the
// characters of its paths. A mount has all of its layers and the features that
// were asked for, or it fails and leaves nothing behind. Index, metacopy and
// redirects are off unless asked for, whatever the module's defaults. The mount
// table shows real paths where it can, but never gets a line over 64 KiB.
//
// Layers that package whiteout wrote say what they are, and a stack that would misread
// one is refused. For other layers the caller must know [Stack.UserXattr]. No layer
// may change while it is mounted. The package needs Linux 4.19 and /proc. Use
// [unionmount.Unmount] to unmount.
//
// Everything is safe for concurrent use. [Stack.Mount], [Stack.Verify], [Probe]
// and [RunningKernel] return [errors.ErrUnsupported] except on Linux; the rest
// works on every system.
package overlay
