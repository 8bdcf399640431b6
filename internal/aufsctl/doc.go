// Package aufsctl talks to a mounted aufs: it lists branches and flushes
// pseudo-links, for both the aufs package and unionmount.Unmount.
//
// When aufs copies up a file with several names it copies only the name that
// was written, and remembers the others as a pseudo-link until it is unmounted.
// A flush turns them into real hard links in the writable branch.
package aufsctl
