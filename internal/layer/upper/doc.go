// Package upper reads a layer directory as the entries of an OCI layer.
package upper
