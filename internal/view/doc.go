// Package view reads a stack of layer directories as the kernel would show it,
// without mounting.
//
// A directory of the merged tree consists of parts: the directories of that path
// in one or more layers, topmost first. Looking a name up tries each part in turn,
// and the first that has the name decides what it is. If it is a directory, its
// own lower parts are found only when a later lookup falls through to them. So
// a deep stack costs little while the answers lie near its top.
//
// A plain View is for layers that nothing writes to. It reaches a file by its full
// path, having seen each component to be a directory. Only in very deep trees does
// it keep directories open: two, or 16 for aufs.
//
// A guarded View works from open directories, and keeps the 16 that it used last.
// It stays inside layers that change meanwhile, reporting ErrChanged, and refuses
// a mount inside a layer. Where a mode denies the caller access to a file of its
// own, it adds the owner's permission for a few system calls.
//
// Either kind holds one descriptor more if a layer's path is relative, and up to
// three for each call in progress, however many layers there are.
package view
