// Package podman is a storage driver for podman, buildah and CRI-O, built on
// unionkit's public API. It keeps its layers in the store of the stock overlay
// driver, which can take them back at any time.
//
// Importing it registers the driver "unionkit" with go.podman.io/storage. With the
// build tag exclude_graphdriver_overlay it is also the driver "overlay".
//
// The README lists its options and limits. The layers are kept by
// examples/internal/layerstore, which describes the files.
package podman

// Name is the name under which the driver is always registered.
const Name = "unionkit"

// stockName is that of the driver whose store this one uses.
const stockName = "overlay"
