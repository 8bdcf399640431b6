// Package whiteout translates between OCI layers and the directories that union
// filesystems stack. [Apply] unpacks a layer, [Diff] and [Changes] read one back,
// [Convert] rewrites a directory in another format, and [ClassifyHeader] and the
// methods of [Format] translate single entries. Lowers is always topmost first.
//
// It guarantees that a stack of layers shows the same tree in every format; that
// no name, symlink or hard link in a layer reaches outside the directory and its
// lowers; that the lowers never change; and that nothing a layer holds is dropped
// without an error or a report. The rules are in docs/layers.md.
//
// It does not guard against other processes that write to a directory or its
// lowers during a call, and it does not mount. Give it the format that the
// directories have: nothing on disk says which that is.
//
// All functions are safe for concurrent use on different directories, which may
// share lowers. Translating entries works everywhere. The rest needs Linux with
// /proc mounted, and elsewhere returns [errors.ErrUnsupported].
package whiteout
