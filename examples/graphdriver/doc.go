// Package graphdriver is a moby storage driver built on unionkit's public API,
// with no system calls of its own. Importing it into a daemon registers the
// drivers unionkit-overlay and unionkit-aufs.
//
// Its home directory holds:
//
//	layers/ID/parent  the id of the layer below
//	layers/ID/diff    the layer's files
//	layers/ID/work    overlay's work directory
//	mnt/ID            where the layer is mounted; mnt is a mount of its own
package graphdriver
