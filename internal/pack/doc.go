// Package pack has the sources that read through a merged view: a whole
// stack (Flatten), its top layers as one (Squash), and the difference between two
// whole trees (Compare).
//
// Each sends the root first, then goes through a directory as the walk of an upper
// directory does: its marker, its whiteouts, and its entries in order of name. Each
// gives every name of an inode in full, and never a link to a file that it leaves
// out, so the layer can be applied without reading the layers below it.
package pack
