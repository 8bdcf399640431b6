// Package promote writes the changes in a stack of layers into the tree beneath them.
//
// The layers may take renamed directories and file data from that very tree, so nothing
// in it changes until all has been read. There are three steps:
//
//  1. Plan: compare what the stack shows with the tree, and look for conflicts.
//  2. Stage: write every new file into a hidden directory of the tree, and then a
//     journal of where each belongs. A failure up to here changes nothing.
//  3. Replay the journal, by renames. That needs the layers no more, and can be repeated.
package promote
