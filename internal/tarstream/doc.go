// Package tarstream turns a tar's bytes into entries, and back.
package tarstream
