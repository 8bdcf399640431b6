// Package hostmount makes the mounts of the three adapters agree with those of the
// stock drivers, whose stores they take over.
package hostmount
