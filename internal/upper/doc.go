// Package upper is the source that reads one layer directory, usually the upper
// directory of a mount, as the entries of an OCI layer.
//
// The walk lists a directory, asks package format what each name means, and sends
// the marker, the whiteouts and then the other entries. It opens one component at a
// time and checks each against the listing, so a directory that is still being
// written gives ErrChanged and never leads the walk outside.
//
// Most layers need no more. The lower layers are consulted only where overlay has
// left part of a change in them: see resolve_linux.go.
package upper
