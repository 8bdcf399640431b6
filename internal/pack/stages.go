package pack

// This file has the steps between a source and a sink. Each is a layer.Sink that
// edits or drops entries and passes the rest to the next one.
//
// Entries read from a directory go through them in this order:
//
//	SkipUnchanged      flags or drops what the lower layers show already
//	MapIDs             host ids become container ids
//	ClampTimes
//	DivertSockets
//	Filter             the caller's
//	HoldUnchangedDirs  drops the flagged directories in which nothing is left
//	HardLinks          later names of an inode become links
//	Limit
//
// A stage whose option is not set returns the next one, and so costs nothing.
