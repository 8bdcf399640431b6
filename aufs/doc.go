// Package aufs mounts a stack of directories with aufs, and flushes the
// pseudo-links that aufs keeps in place of hard links.
//
// A stack is mounted whole or not at all, in as few calls as fit the kernel's
// page and its table of options; overflowing the first drops layers silently and
// the second crashes the kernel. Only a process that is killed between two calls
// leaves part of a stack, which [Stack.Verify] then rejects.
//
// Unmount with [unionmount.Unmount], which flushes first. Any other way silently
// returns the other hard links of a written file to their old data.
//
// aufs is in no mainline kernel, and mounting it needs CAP_SYS_ADMIN in the initial
// user namespace.
//
// Everything is safe for concurrent use. [Stack.Plan] and [Stack.Key] work on
// every system; the rest return [errors.ErrUnsupported] except on Linux.
package aufs
