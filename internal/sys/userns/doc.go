// Package userns checks id maps, and makes a Linux user namespace to serve as one
// without executing any program.
package userns
