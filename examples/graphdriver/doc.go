// Package graphdriver is a moby storage driver built on unionkit's public API.
// Importing it into a daemon registers the drivers unionkit-overlay, which keeps its
// layers in overlay2's store, and unionkit-aufs.
//
// The README says how to switch, and how to go back. The layers are kept by
// examples/internal/layerstore, which describes the files.
package graphdriver
