//go:build exclude_graphdriver_overlay

package podman

// The tag has left the stock driver out, so its name is free.
func init() { register(stockName) }
