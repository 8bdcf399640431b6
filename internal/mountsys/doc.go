// Package mountsys wraps the kernel's mount interfaces: filesystem contexts, mount
// ids, statmount, user namespaces for id maps, and the paths and labels in mounts.
package mountsys
