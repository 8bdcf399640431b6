// Package whiteout translates between OCI layers and the directories that union
// filesystems stack, and looks after those directories. Lowers is always topmost
// first. A directory's record tells its [Format] and id maps to every later call, so
// only an image's first layer, and directories that others wrote, need them given.
//
// A stack of layers shows the same tree in every format:
//
//   - Whiteouts and opaque markers hide only lower layers, wherever they stand.
//   - An entry replaces what had its path. A parent that is not listed keeps the
//     lower directory's attributes; if it is a symlink, it is followed.
//   - No name or link reaches outside the directory, and nothing is deleted on
//     another mount. [Apply] never changes the lowers.
//   - What a layer holds is stored, or is an error, or is a reported [Loss].
//   - What container runtimes tolerate, such as ".." above the root or entries
//     after the end marker, is a reported [Irregularity] unless Strict is set.
//   - A directory appears whole or not at all, also across a power loss.
//
// All functions are safe for concurrent use on different directories, which may
// share lowers. Apply does not guard against other processes that write to them.
// Translating single entries works everywhere. The rest needs Linux with /proc,
// and elsewhere returns [errors.ErrUnsupported]. The manual starts at docs/guide.md.
package whiteout
