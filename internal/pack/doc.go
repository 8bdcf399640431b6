// Package pack turns a view into the entries of a layer: all that it shows, its Layers
// as one over the Lowers, or the difference between two whole trees.
//
// A walk (squash_linux.go, compare_linux.go) gives files to a visitor: the root first,
// and in each directory its marker, its whiteouts, and its files in order of name. It
// gives every name of an inode in full, so that any of them may be dropped.
//
// An output (output_linux.go) makes entries of them, with the container's ids and
// clamped times. They then go through the caller's filter and the stages
// (stages_linux.go) to a sink: a tar (write_linux.go), a list, or another directory.
package pack
