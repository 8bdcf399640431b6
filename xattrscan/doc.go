// Package xattrscan says whether an OCI layer needs extended attributes.
//
// A FUSE filesystem that serves a layer under overlayfs saves a large part of
// its work by answering xattr requests with ENOSYS. That is safe only if the
// layer has no xattrs and no opaque directory, since overlayfs learns of those
// through an xattr and would otherwise show the files that they delete.
//
// The verdict is about the tar itself, served as a lower layer with character
// devices for whiteouts. It never says "no xattrs needed" wrongly: whatever is
// in doubt counts as a finding, and a damaged layer gets an error. It does not
// say that the layer can be applied, nor what its entries inherit from other
// layers.
//
// Scan is safe for concurrent use; a Scanner is not. The package works on every
// operating system.
package xattrscan
