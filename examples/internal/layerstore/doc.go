// Package layerstore keeps layers in the layout of podman's overlay driver and moby's
// overlay2, so that each of those can open a store that ours has used, and ours
// theirs. It is what the two drivers have in common, and uses only unionkit's public API.
//
// A store's directory holds:
//
//	l/LINK           a symlink to one layer's diff
//	ID/link          that LINK; the layer exists once this file is written
//	ID/lower         l/LINK for each layer below, topmost first, joined by colons
//	ID/lower-layers  the same list by ID, which podman prefers
//	ID/diff          the layer's files
//	ID/diff1, ...    the files below with other owners; see Store.Shift
//	ID/work          overlay's work directory
//	ID/empty         what podman's driver mounts below a base layer
//	ID/merged        the mount point
//
// These are ours alone, and the stock drivers pass over them:
//
//	format               a symlink whose text says how the layers store whiteouts
//	reserve              space that podman's driver gives up when the disk is full
//	tempdirs/unionkit-*  work in progress, each locked by the process that does it
//	ID/recipe            what Reassemble needs besides diff, if the layer was pulled
//	ID/staged            the next diff, while it is made
//
// Layers hold setuid programs and world-writable files, so ID is closed to the
// host's users. Several processes may share a store: whatever changes or mounts a
// layer holds a lock on its link file.
package layerstore
