// Package dirfd works on files relative to open directories. No call follows a
// final symlink, so a caller who passes one component at a time stays inside
// the directory it started from.
//
// Opening a name does enter whatever is mounted on it. [Mount] tells when that
// has happened, and the functions that walk a tree never let it happen.
package dirfd
