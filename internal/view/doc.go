// Package view reads a stack of layer directories as the kernel would show it,
// without mounting. Every reader goes through Open, which makes every check.
//
// A directory of the merged tree consists of parts: the directories of that path
// in one or more layers, topmost first. Looking a name up tries each part in turn,
// and the first that has the name decides what it is. If it is a directory, its
// own lower parts are found only when a later lookup falls through to them. So
// a deep stack costs little while the answers lie near its top.
//
// A View changes nothing and enters no mount. It works from open directories, and
// keeps the few that it used last, however many layers there are. So it stays inside
// layers that change meanwhile, and reports that as ErrChanged. Only a Lazy one,
// whose layers nothing writes to, reaches a file by its full path.
package view
